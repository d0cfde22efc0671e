"""ONNX twins of transformers folders from onnxruntime-genai's builder, and onnxruntime's logits."""

import runpy
import sys
from unittest import mock

import numpy as np
import onnx
import pytest


def build_onnx(source, out, precision, *options, provider="cpu"):
    pytest.importorskip("onnxruntime_genai")
    flags = ["-i", source, "-o", out, "-p", precision, "-e", provider, "-c", out.parent / "scratch"]
    flags += ["--extra_options", "hf_token=false", *options]
    with mock.patch.object(sys, "argv", ["builder", *map(str, flags)]):
        runpy.run_module("onnxruntime_genai.models.builder", run_name="__main__")
    return out


def onnxruntime_logits(path, ids, *, rounding=False):
    """Without `rounding`, integer weights multiply float32 activations."""
    import onnxruntime

    model = onnx.load(path)
    for attribute in (a for node in model.graph.node for a in node.attribute):
        if attribute.name == "accuracy_level" and not rounding:
            attribute.i = 1
    session = onnxruntime.InferenceSession(model.SerializeToString())
    head_dim = next((2 * t.dims[1] for t in model.graph.initializer if t.name == "cos_cache"), 16)
    rows = {"input_ids": ids, "attention_mask": [1] * len(ids), "position_ids": range(len(ids))}
    feeds = {
        value.name: np.array([rows[value.name]])
        if value.name in rows
        else np.zeros((1, value.shape[1], 0, head_dim), "f2" if "16" in value.type else "f4")
        for value in session.get_inputs()
    }
    return session.run(["logits"], feeds)[0][0].astype(np.float32)


def edit_graph(path, change):
    model = onnx.load(path, load_external_data=False)
    change(model.graph)
    path.write_bytes(model.SerializeToString())
