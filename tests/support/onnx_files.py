"""ONNX twins of transformers folders from onnxruntime-genai's builder, and onnxruntime's logits."""

import runpy
import sys
from unittest import mock

import numpy as np
import onnx


def build_onnx(source, out, precision, *options, provider="cpu"):
    flags = ["-i", source, "-o", out, "-p", precision, "-e", provider, "-c", out.parent / "scratch"]
    flags += ["--extra_options", "hf_token=false", *options]
    with mock.patch.object(sys, "argv", ["builder", *map(str, flags)]):
        runpy.run_module("onnxruntime_genai.models.builder", run_name="__main__")
    return out


def onnxruntime_logits(path, ids, *, rounding=False, head_dim=None):
    """Without `rounding`, integer weights multiply float32 activations."""
    import onnxruntime

    model = onnx.load(path)
    for attribute in (a for node in model.graph.node for a in node.attribute):
        if attribute.name == "accuracy_level" and not rounding:
            attribute.i = 1
        if attribute.name == "sliding_window_cache":  # a ring buffer, which we do not supply
            attribute.i = 0
    session = onnxruntime.InferenceSession(model.SerializeToString())
    tables = (2 * t.dims[1] for t in model.graph.initializer if t.name == "cos_cache")
    head_dim = head_dim or next(tables, 16)
    rows = {"input_ids": ids, "attention_mask": [1] * len(ids), "position_ids": range(len(ids))}

    def feed(value):
        if value.name in rows:
            return np.tile(rows[value.name], (3, 1, 1) if len(value.shape) == 3 else (1, 1))
        sizes = (value.shape[1], 0, head_dim) if "key_values" in value.name else value.shape[1:]
        return np.zeros((1, *sizes), "f2" if "16" in value.type else "f4")

    feeds = {value.name: feed(value) for value in session.get_inputs()}
    return session.run(["logits"], feeds)[0][0].astype(np.float32)


def edit_graph(path, change):
    model = onnx.load(path, load_external_data=False)
    change(model.graph)
    path.write_bytes(model.SerializeToString())


def build_with_mobius(folder, out, provider="cpu"):
    flags = ["build", "--config", folder, "--runtime", "ort-genai", "--ep", provider, out]
    with mock.patch.object(sys, "argv", ["mobius", *map(str, flags)]):
        runpy.run_module("mobius", run_name="__main__")
    return out
