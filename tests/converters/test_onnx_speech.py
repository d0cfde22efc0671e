"""onnxruntime-genai's speech folders, against their safetensors twins and that runtime itself."""

import functools
import json
import shutil

import numpy as np
import pytest
from onnx import helper, numpy_helper
from tokenizers import Tokenizer

import jaxinfer
from jaxinfer.config import Options
from jaxinfer.converters.conversion import read_source
from jaxinfer.converters.onnx.languages import prompt_fields
from jaxinfer.converters.silero import packaged_file, read_silero
from jaxinfer.frontend.params import sampling_params
from jaxinfer.loader.settings import configure
from tests.support.onnx_files import build_onnx, edit_graph
from tests.support.onnx_speech import export_transducer, fuse_attention, genai_tokens, pack_matrices
from tests.support.speech import RATE, babble, read_wav, real_whisper, save_conformer, save_whisper

EXACT = {"precision": "exact"}
TDT, STREAMING, PROMPTED = "parakeet_tdt", "nemotron_asr_streaming", "nemotron3_5_asr"
BARE = {"attention_bias": False, "convolution_bias": False, "scale_input": False}  # as published
VAD = {"filename": "vad.onnx", "threshold": 0.3, "silence_duration_ms": 960, "prefix_padding_ms": 0}


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    """A model's safetensors folder and its ONNX one."""

    @functools.cache
    def make(kind):
        home = tmp_path_factory.mktemp(kind)
        if kind == "whisper":
            source = save_whisper(home / "source", encoder_ffn_dim=128)
            out = build_onnx(source, home / "out", "fp32")
        else:
            source = save_conformer(home / "source", kind, **({} if kind == STREAMING else BARE))
            out = export_transducer(source, home / "out")
        shutil.copy(packaged_file(), out / "vad.onnx")
        return source, out

    return make


@pytest.fixture
def copy(twins, tmp_path):
    return lambda kind: shutil.copytree(twins(kind)[1], tmp_path / "copy")


def read(folder, **overlay):
    return read_source(str(folder), json.dumps(overlay) if overlay else None)


def tensors(bundle):
    """With each batch norm folded into the convolution before it."""
    found = {name: tensor.decode() for name, tensor in bundle.read_tensors()}
    for conv in [name.removesuffix(".norm.running_var") for name in found if "running_var" in name]:
        weight, bias, mean, variance = (
            found.pop(f"{conv}.norm.{name}")
            for name in ("weight", "bias", "running_mean", "running_var")
        )
        scale, taps = weight / np.sqrt(variance + 1e-5), f"{conv}.depthwise_conv"
        found[f"{taps}.weight"] = found[f"{taps}.weight"].reshape(len(scale), -1) * scale[:, None]
        found[f"{taps}.bias"] = (found.get(f"{taps}.bias", 0) - mean) * scale + bias
    return found


def assert_same_tensors(bundle, twin, tolerance=1e-5):
    ours, theirs = tensors(bundle), tensors(twin)
    assert ours.keys() == theirs.keys()
    for name, expected in theirs.items():
        np.testing.assert_allclose(ours[name], expected, rtol=0, atol=tolerance, err_msg=name)


def decoded(bundle, ids):
    return Tokenizer.from_str(bundle.tokenizer_json).decode(ids).strip()


@pytest.mark.parametrize("kind", ["whisper", TDT, STREAMING, PROMPTED])
def test_a_speech_folder_converts_to_its_twin(twins, kind):
    twin, bundle = map(read, twins(kind))
    if kind == PROMPTED:  # which of its 32 languages is the usual one is not in the folder
        twin.info.config["prompt"]["default"] = 0
    if kind == "whisper":  # nor is it in the folder that this one suppresses nothing
        bundle.info.config.update(suppress_tokens=(), begin_suppress_tokens=())
    assert (bundle.info.family, bundle.info.config) == (kind, twin.info.config)
    assert_same_tensors(bundle, twin)
    assert decoded(bundle, range(1, 33)) == decoded(twin, range(1, 33))


def test_a_batch_norm_may_be_a_node_of_its_own(tmp_path):
    source = save_conformer(tmp_path / "source", TDT)
    out = export_transducer(source, tmp_path / "out", folds=False)
    assert b"BatchNormalization" in (out / "encoder.onnx").read_bytes()
    assert_same_tensors(read(out), read(source))


def test_fused_attention_holds_a_bias_of_the_queries(twins, copy):
    edit_graph((folder := copy(TDT)) / "encoder.onnx", fuse_attention)
    assert b"MultiHeadAttention" in (folder / "encoder.onnx").read_bytes()
    assert_same_tensors(read(folder), read(twins(TDT)[0]))


@pytest.mark.parametrize("bits", [4, 32])
def test_parakeet_says_what_onnxruntime_genai_does(copy, bits, hasty):
    folder, sound = copy(TDT), babble(3)
    if bits == 4:
        pack_matrices(folder / "encoder.onnx")
    assert (bundle := read(folder)).is_packed == (bits == 4)
    assert len(set(ids := genai_tokens(folder, sound))) > 3
    with jaxinfer.load(folder, engine=EXACT) as model:
        assert model.transcribe(sound).text == decoded(bundle, ids)


@pytest.mark.parametrize(("precision", "provider"), [("fp16", "cuda"), ("int4", "cpu")])
def test_whisper_in_fewer_bits(twins, tmp_path, precision, provider):
    source = twins("whisper")[0]
    bundle = read(build_onnx(source, tmp_path / "out", precision, provider=provider))
    assert bundle.tensors["layers.1.encoder_attn.v_proj.weight"].format.name.startswith(
        {"fp16": "float16", "int4": "int4"}[precision]
    )
    ours, theirs = tensors(bundle), tensors(read(source))
    theirs["lm_head.weight"] = theirs["embed_tokens.weight"]
    for name, values in ours.items():
        step = np.abs(theirs[name]).max() * (2**-11 if precision == "fp16" else 2**-3)
        np.testing.assert_allclose(values, theirs[name], rtol=0, atol=step, err_msg=name)


@pytest.mark.exhaustive(when=lambda precision: precision == "fp32")
@pytest.mark.parametrize("precision", ["fp32", "int4"])
def test_the_real_whisper_says_what_onnxruntime_genai_does(data, tmp_path, precision, hasty):
    folder = build_onnx(real_whisper("tiny"), tmp_path / "out", precision)
    sound = read_wav(data / "audio" / "jfk.wav")
    ids = genai_tokens(folder, sound, "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>")
    with jaxinfer.load(folder, engine=EXACT) as model:
        text = model.transcribe(sound, language="en").text
    assert text == decoded(read(folder), ids)
    assert "ask not what your country" in text
    ours, published = read(folder).info.config, read(real_whisper("tiny")).info.config
    assert list(ours["suppress_tokens"]) == [n for n in published["suppress_tokens"] if n < 50257]
    assert ours["begin_suppress_tokens"] == published["begin_suppress_tokens"]


def test_whisper_reads_a_generation_config(copy):
    given = {"alignment_heads": [[0, 1]], "suppress_tokens": [3, 5], "begin_suppress_tokens": [7]}
    ((folder := copy("whisper")) / "generation_config.json").write_text(json.dumps(given))
    assert json.loads(json.dumps(read(folder).info.config)).items() >= given.items()


def test_whisper_with_other_frames_is_refused(copy):
    path = (folder := copy("whisper")) / "audio_processor_config.json"
    path.write_text(path.read_text().replace('"hop_length": 160', '"hop_length": 80'))
    with pytest.raises(jaxinfer.Error, match="hop_length 80"):
        read(folder)


def test_keys_become_the_config(twins):
    features = {"fft_size": 256, "win_length": 200, "hop_length": 80, "preemph": 0, "log_eps": 0.5}
    context = {"chunk_samples": 1920, "left_context": 9, "max_symbols_per_step": 7, "blank_id": 2}
    config = read(twins(STREAMING)[1], model=features | context).info.config
    assert list(config["features"].values())[:5] == list(features.values())
    assert (config["lookahead"], config["left_context"], config["blank"]) == (2, 9, 2)
    assert config["predictor"]["max_symbols_per_step"] == 7
    assert read(twins(TDT)[1], model={"norm_eps": 0.5}).info.config["features"]["norm_eps"] == 0.5


def test_keys_become_settings(twins):
    def settings(kind, **overlay):
        layer = jaxinfer.config.Layer("test", {"model.overlay": json.dumps(overlay)})
        return configure(twins(kind)[1], layer, log_level="warning").settings

    windowed = settings(TDT, model={"encoder": {"session_options": {"intra_op_num_threads": 1}}})
    speech = windowed.speech
    assert (speech.chunk, speech.left_context, speech.right_context) == (6000, 10_000, 2000)
    assert windowed.engine.threads == 1
    assert settings(STREAMING, search={"blank_penalty": 1.5}).speech.blank_penalty == 1.5
    search = settings("whisper", search={"num_beams": 3, "num_return_sequences": 2})
    assert (search.generation.search.num_beams, search.generation.search.num_return_sequences) == (
        3,
        1,
    )
    hot = {"do_sample": True, "temperature": 0.5, "top_k": 4, "repetition_penalty": 1.25}
    sampling = settings("whisper", search=hot).generation.sampling
    assert (sampling.temperature, sampling.top_k, sampling.repetition_penalty) == (0.5, 4, 1.25)


@pytest.mark.parametrize(("top_k", "meant"), [(4, (4, 0.5)), (1, (0, 1))])
def test_whispers_filters_apply_when_only_the_request_samples(twins, top_k, meant):
    info = read(twins("whisper")[1], search={"top_k": top_k, "top_p": 0.5}).info
    assert not any(key.startswith("generation.sampling") for key in info.settings)
    assert sampling_params(Options(), info.generation, 1).temperature == 0
    hot = sampling_params(Options(temperature=0.7), info.generation, 1)
    assert (hot.top_k, hot.top_p) == meant


@pytest.mark.parametrize(
    ("kind", "overlay", "listed"),
    [
        (STREAMING, {}, ""),
        (
            STREAMING,
            {"model": {"norm_eps": 1, "pre_encode_cache_size": 3}, "search": {"num_beams": 2}},
            "model.pre_encode_cache_size, model.norm_eps, search.num_beams",
        ),
        (
            TDT,
            {"search": {"blank_penalty": 1}},
            "model.context_length, model.speech.config_filename, search.blank_penalty",
        ),
    ],
)
def test_keys_without_effect_are_listed(twins, kind, overlay, listed, caplog):
    read(twins(kind)[1], **overlay)
    notices = "".join(record.message for record in caplog.records if "jaxinfer" in record.name)
    assert notices.partition("no effect here: ")[2] == listed


@pytest.mark.parametrize("kind", ["whisper", TDT, STREAMING])
def test_the_detector_goes_into_the_checkpoint(twins, kind, tmp_path, command):
    """onnxruntime-genai runs it for a streaming model alone."""
    overlay, out = json.dumps({"model": {"vad": VAD}}), tmp_path / "checkpoint"
    assert command("convert", twins(kind)[1], out, "--set", f"model.overlay={overlay}")[0] == 0
    assert_same_tensors(read(out).within("vad."), read_silero(packaged_file()), 0)
    vad = configure(out, log_level="warning").settings.speech.vad
    assert (vad.threshold, vad.silence_duration_ms, vad.prefix_padding_ms) == (0.3, 960, 0)
    assert vad.enabled == (kind == STREAMING)
    status, printed, _ = command("inspect", twins(kind)[1], "--set", f"model.overlay={overlay}")
    assert (status, "Will run" in printed) == (0, True)


@pytest.mark.parametrize("kind", ["whisper", STREAMING])
def test_a_folder_listens_with_its_own_detector(twins, data, kind, monkeypatch, hasty):
    source, out = twins(kind)
    sound = np.pad(read_wav(data / "audio" / "jfk.wav")[: 2 * RATE], (2 * RATE, 0))
    tuning = {name: value for name, value in VAD.items() if name != "filename"}
    with jaxinfer.load(source, engine=EXACT) as twin:
        expected = twin.transcribe(sound, **tuning).text
    monkeypatch.setattr("jaxinfer.speech.transcriber.packaged_file", lambda: None)
    with jaxinfer.load(out, engine=EXACT, model={"overlay": {"model": {"vad": VAD}}}) as model:
        assert model.transcribe(sound, vad=kind == "whisper" or None).text == expected != ""


def test_the_published_languages_have_the_ids_that_transformers_gives_them(tmp_path):
    from transformers.models.nemotron3_5_asr import processing_nemotron3_5_asr as theirs

    config = {"encoder_config": {"hidden_size": 64}, "processor": {}}
    fields = prompt_fields(tmp_path, config, (32, 64 + 128))
    assert fields["default_prompt_id"] == theirs.DEFAULT_PROMPT_DICTIONARY["auto"]
    listed = theirs.DEFAULT_PROMPT_DICTIONARY.items()
    for code, number in fields["processor"]["prompt_dictionary"].items():
        assert number in [n for name, n in listed if code in (name, name.partition("-")[0])], code
    own = {"prompt_dictionary": {"auto": 3, "cy": 1}}
    (tmp_path / "processor_config.json").write_text(json.dumps(own))
    fields = prompt_fields(tmp_path, config, (32, 64 + 128))
    assert (fields["default_prompt_id"], fields["processor"]) == (3, own)


@pytest.mark.parametrize(
    ("kind", "model", "message"),
    [
        (TDT, {"sample_rate": 8000}, "sample_rate is 8000, and must be 16000"),
        (TDT, {"num_mels": 79}, "does not have 79 mel bins"),
        (TDT, {"blank_id": None}, "lacks model.blank_id"),
        (TDT, {"blank_id": 99}, "the blank is not in the vocabulary"),
        (TDT, {"tdt_durations": [8]}, r"decoder.head is \(39, 32\)"),
        (TDT, {"subsampling_factor": 4}, "does not hold a parakeet_tdt model"),
        (TDT, {"encoder": {"num_hidden_layers": 3}}, "each of 3 layers needs a matrix"),
        (TDT, {"decoder": {"num_hidden_layers": 1}}, "does not hold a parakeet_tdt model"),
        (TDT, {"decoder": {"outputs": {"outputs": "x"}}}, "decoder.onnx has no output called x"),
        (TDT, {"joiner": {"inputs": {"encoder_outputs": "x"}}}, "no input called x"),
        (TDT, {"joiner": {"filename": "../source/config.json"}}, "outside its folder"),
        (TDT, {"vad": {"filename": "joiner.onnx"}}, "is not Silero's detector"),
        (TDT, {"speech": {"filename": "x.onnx"}}, "has model.speech, which is not supported"),
        (TDT, {"type": "llama"}, "has model.encoder, which is not supported"),
        (TDT, {"type": "marian-ssru"}, "Marian with a recurrent decoder .* transformers has no"),
        (STREAMING, {"chunk_samples": 2000}, "chunk_samples must be a multiple of 1280"),
        (STREAMING, {"conv_context": 8}, "depthwise_conv"),
        ("whisper", {"encoder": {"num_attention_heads": 4}}, "has 2 heads, not 4"),
        ("whisper", {"encoder": {"num_hidden_layers": 1}}, "does not hold a whisper model"),
        ("whisper", {"decoder": {"num_hidden_layers": 3}}, "no output called present_key_cross_2"),
        ("whisper", {"context_length": 99}, r"embed_positions is \(99, 64\)"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(twins, kind, model, message):
    with pytest.raises(jaxinfer.Error, match=message):
        read(twins(kind)[1], model=model)


@pytest.mark.parametrize(
    ("file", "op", "change", "message"),
    [
        ("joiner", "Relu", "Tanh", "activation number 12 is Tanh, not relu"),
        ("encoder", "Relu", "Softplus", "activation number 1 is Softplus, not relu"),
        ("encoder", "Sigmoid", "HardSigmoid", "activation number 4 is HardSigmoid, not silu"),
        ("encoder", "MatMul", "MatMulInteger", "only integer products"),
        ("encoder", "LayerNormalization", {"epsilon": 1e-3}, "epsilon of"),
        ("encoder", "Conv", {"strides": [1, 1]}, "strides"),
        ("decoder", "LSTM", {"direction": "reverse"}, "direction"),
    ],
)
def test_a_graph_that_computes_something_else_is_refused(copy, file, op, change, message):
    def edit(graph):
        node = next(node for node in graph.node if node.op_type == op)
        if isinstance(change, str):
            node.op_type = change
        else:
            node.attribute.extend(helper.make_attribute(*item) for item in change.items())

    edit_graph((folder := copy(TDT)) / f"{file}.onnx", edit)
    with pytest.raises(jaxinfer.Error, match=message):
        read(folder)


@pytest.mark.parametrize("kind", [TDT, STREAMING])
@pytest.mark.parametrize("how", ["Where", "Add"])
def test_a_mask_may_hide_only_what_is_out_of_the_context(copy, kind, how):
    """Frames see so far ahead, by a mask that is made from the shape of the scores."""

    def masked(ahead, graph):
        at, softmax = next(pair for pair in enumerate(graph.node) if pair[1].op_type == "Softmax")
        scores, softmax.input[0] = softmax.input[0], "masked"
        constants = {"ahead": np.array(ahead), "hidden": np.float32(-1e4), "zero": np.float32(0)}
        graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in constants.items())
        true = numpy_helper.from_array(np.array([True]))
        nodes = [
            helper.make_node("Shape", [scores], ["shape"]),
            helper.make_node("ConstantOfShape", ["shape"], ["all"], value=true),
            helper.make_node("Trilu", ["all", "ahead"], ["seen"], upper=0),
            helper.make_node("Where", ["seen", "zero", "hidden"], ["bias"]),
            helper.make_node(
                how, [scores, "bias"] if how == "Add" else ["seen", scores, "hidden"], ["masked"]
            ),
        ]
        for node in reversed(nodes):
            graph.node.insert(at, node)

    original = (path := (folder := copy(kind)) / "encoder.onnx").read_bytes()
    edit_graph(path, functools.partial(masked, 5000 if kind == TDT else 8))
    assert read(folder).info.family == kind
    path.write_bytes(original)
    edit_graph(path, functools.partial(masked, 256 if kind == TDT else 1))
    with pytest.raises(jaxinfer.Error, match="the mask of layer 0 hides frames"):
        read(folder)


@pytest.mark.parametrize(
    ("file", "op", "change", "message"),
    [
        ("encoder", "Attention", {"unidirectional": 1}, "hides positions"),
        ("encoder", "Attention", {"scale": 1.0}, "the scale of"),
        ("decoder", "MultiHeadAttention", {"unidirectional": 0}, "is not causal"),
        ("encoder", "Gelu", {"approximate": "tanh"}, "number 1 is gelu_new, not gelu"),
        ("decoder", "Gelu", {"approximate": "tanh"}, "number 5 is gelu_new, not gelu"),
    ],
)
def test_a_whisper_that_computes_something_else_is_refused(copy, file, op, change, message):
    def edit(graph):
        node = next(node for node in graph.node if node.op_type == op)
        for attribute in (a for a in node.attribute if a.name in change):
            attribute.CopyFrom(helper.make_attribute(attribute.name, change[attribute.name]))

    edit_graph((folder := copy("whisper")) / f"{file}.onnx", edit)
    with pytest.raises(jaxinfer.Error, match=message):
        read(folder)


def test_whispers_activation_is_that_of_its_graphs(copy):
    def edit(graph):
        for node in (n for n in graph.node if n.op_type == "Gelu" and "mlp" in n.name):
            node.op_type = "Relu"
            node.ClearField("attribute")

    folder = copy("whisper")
    for file in ("encoder", "decoder"):
        edit_graph(folder / f"{file}.onnx", edit)
    assert read(folder).info.config["activation"] == "relu"


def test_a_graph_that_the_config_does_not_name_is_refused(twins):
    with pytest.raises(jaxinfer.Error, match="not among the graphs"):
        read(twins(TDT)[1] / "vad.onnx")
