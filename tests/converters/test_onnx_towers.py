"""An exported tower that computes something else is left out, with the reason."""

import json
import shutil

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from jaxinfer.converters import towers
from jaxinfer.converters.conversion import read_source
from jaxinfer.converters.onnx.flow import Flow
from jaxinfer.converters.onnx.graph import Stage, read_graph
from jaxinfer.multimodal.qwen import QwenVisionProcessor
from tests.multimodal.test_models import assert_twins
from tests.support.onnx_files import build_with_mobius, edit_graph
from tests.support.senses import save_gemma, save_phi
from tests.support.senses_onnx import export_gemma, export_phi
from tests.support.tiny import edit_json
from tests.support.vision import picture

pytestmark = pytest.mark.filterwarnings("ignore")  # those of the exporters

GRAPHS = {"vision": "vision_encoder/model.onnx", "audio": "audio_encoder/model.onnx"}
PHI_GRAPHS = {"vision": "vision.onnx", "audio": "speech.onnx"}


@pytest.fixture(scope="module")
def exports(seeing, tmp_path_factory):
    root = tmp_path_factory.mktemp("towers")
    return {
        "gemma": export_gemma(save_gemma(root / "a", standardize=False), root / "gemma", "cpu"),
        "phi": export_phi(save_phi(root / "b"), root / "phi", "fp32", is_fused=True),
        "qwen": build_with_mobius(seeing["qwen2_5_vl"], root / "qwen"),
    }


def last(graph, op):
    return [node for node in graph.node if node.op_type == op][-1]


def replaced(op, by):
    def change(graph):
        (node := last(graph, op)).op_type = by
        node.ClearField("attribute")

    return change


def with_attribute(op, **attribute):
    return lambda graph: last(graph, op).attribute.append(
        helper.make_attribute(*attribute.popitem())
    )


def added(op, operand, values):
    """To what the last attention adds to its scores."""

    def change(graph):
        node = last(graph, op)
        graph.initializer.append(numpy_helper.from_array(values.astype(np.float32), "more"))
        graph.node.append(helper.make_node("Add", [node.input[operand], "more"], ["sum"]))
        node.input[operand] = "sum"

    return change


def unmasked(op, operand):
    def change(graph):
        del last(graph, op).input[operand:]

    return change


def band(size, reach, outside=-1e9):
    return np.where(abs(np.subtract.outer(*[np.arange(size)] * 2)) < reach, 0, outside)


CHANGES = {
    "gemma vision": [
        (replaced("Gelu", "Relu"), "activation number 2 is relu, not gelu"),
        (added("Softmax", 0, band(630, 100)), "layer 1 hides positions that are no padding"),
    ],
    "gemma audio": [(replaced("Relu", "Elu"), "activation number 2 is Elu, not relu")],
    "phi vision": [
        (replaced("BiasGelu", "Add"), "activation number 3 is none, not gelu"),
        (unmasked("Attention", 3), "layer 1 attends to padding"),
        (with_attribute("Attention", unidirectional=1), "masks that do not fit"),
        (added("Attention", 5, band(1024, 64)), "layer 1 hides positions that are no padding"),
    ],
    "phi audio": [
        (replaced("Sigmoid", "Relu"), "activation number 11 is relu, not silu"),
        (with_attribute("MultiHeadAttention", unidirectional=1), "layer 1 hides positions"),
        (added("MultiHeadAttention", 5, band(500, 400)), "layer 1 hides positions"),
        (added("MultiHeadAttention", 5, band(500, 18, -1)), "favours some positions"),
    ],
    "qwen vision": [
        (replaced("Sigmoid", "Softplus"), "activation number 3 is Softplus, not silu"),
        (added("Attention", 3, band(1024, 40)), "layer 2 hides patches"),
        (with_attribute("Attention", left_window_size=9), "has a sliding window"),
    ],
}


def left_out(folder):
    return read_source(str(folder)).info.left_out


def test_as_they_are_exported_none_is_left_out(exports, tmp_path):
    for family, folder in exports.items():
        without_config = shutil.ignore_patterns("config.json")
        assert not left_out(shutil.copytree(folder, tmp_path / family, ignore=without_config))


@pytest.mark.parametrize(
    ("tower", "change", "reason"),
    [
        pytest.param(name, *case, id=f"{name}: {case[1]}")
        for name in CHANGES
        for case in CHANGES[name]
    ],
)
def test_another_activation_or_mask_is_refused(exports, tmp_path, tower, change, reason):
    family, sense = tower.split()
    folder = shutil.copytree(exports[family], tmp_path / family)
    edit_graph(folder / (PHI_GRAPHS if family == "phi" else GRAPHS)[sense], change)
    ((refused, said),) = left_out(folder).items()
    assert (refused, reason in said) == (sense, True), said


def test_a_layer_that_tracing_repeated_counts_once_and_gelu_may_be_spelt_out(tmp_path):
    once = """h{n} = MatMul(x, w)
        t{n} = Tanh(h{n})
        s{n} = Add(t{n}, one)
        y{n} = Mul(h{n}, s{n})"""
    model = onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["" : 17]>
        g (float[1, 1] x) => (float[1, 1] y) <float[1, 1] w = {{2}}, float one = {{1}}> {{
        {once.format(n=0)} {once.format(n=1)} y = Add(y0, y1) }}""")
    onnx.save(model, path := tmp_path / "a.onnx")
    assert Flow(read_graph([Stage(path)]), ["y"]).activations() == ["gelu_new"]


def with_steps(folder, file, **changes):
    """Each step gets those attributes, and is added if it is not there."""
    content = json.loads((folder / file).read_text())
    (steps,) = (x for section in content.values() for x in section.values() if isinstance(x, list))
    for name, attributes in changes.items():
        known = [step["operation"] for step in steps if step["operation"]["type"] == name]
        if not known:
            steps.append({"operation": {"type": name, "attrs": attributes}})
        for operation in known:
            operation["attrs"] |= attributes
    edit_json(folder / file, **content)


@pytest.mark.parametrize(
    ("family", "file", "step", "attributes", "reason"),
    [
        ("qwen", "processor_config", "CenterCrop", {}, "the step 'CenterCrop'"),
        ("qwen", "processor_config", "Resize", {"interpolation": "NEAREST"}, "'NEAREST'"),
        ("phi", "processor_config", "Phi4VisionProcessor", {"dyhd_base_resolution": 32}, "size"),
        (
            "phi",
            "audio_processor_config",
            "Phi4AudioEmbed",
            {"stft_normal/win_fn": "hann"},
            "win_fn",
        ),
        ("gemma", "audio_feature_extraction", "Gemma4LogMel", {"fft_overdrive": 1}, "overdrive"),
        ("gemma", "audio_feature_extraction", "Gemma4LogMel", {"hop_length_ms": 5.0}, "hop_length"),
    ],
    ids=str,
)
def test_another_processor_is_refused(exports, tmp_path, family, file, step, attributes, reason):
    folder = shutil.copytree(exports[family], tmp_path / family)
    with_steps(folder, f"{file}.json", **{step: attributes})
    (said,) = left_out(folder).values()
    assert reason in said


@pytest.mark.usefixtures("hasty")
def test_qwen_as_mobius_exports_it(seeing, exports, tmp_path):
    """Its processor rescales otherwise here, as does that of its twin."""
    source = shutil.copytree(seeing["qwen2_5_vl"], tmp_path / "source")
    folder = shutil.copytree(exports["qwen"], tmp_path / "onnx")
    rescaling, sizes = {"rescale_factor": 0.005}, {"min_pixels": 4000, "max_pixels": 70_000}
    with_steps(folder, "processor_config.json", Rescale=rescaling, Resize=sizes)
    edit_json(source / "preprocessor_config.json", "image_mean", "image_std", **rescaling)
    assert_twins(source, folder)


def test_a_processor_without_smart_resize_gives_one_size(exports, tmp_path):
    folder = shutil.copytree(exports["qwen"], tmp_path / "onnx")
    with_steps(folder, "processor_config.json", Resize={"smart_resize": 0, "height": 56})
    config = towers.configure("qwen2.5", read_source(str(folder)).info.vision, folder)
    (frame,) = QwenVisionProcessor(config, 1000, 1000).image(picture(300, 100)).frames
    assert frame.sizes == (56 // 28, 448 // 28)
