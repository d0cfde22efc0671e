import json
import shutil
import sys

import numpy as np
import onnx
import pytest
import torch

import jaxinfer
from jaxinfer.config import Layer
from jaxinfer.converters.conversion import convert, read_source
from jaxinfer.loader.settings import configure
from tests.models.test_families import CASES, assert_matches
from tests.support.onnx_files import build_onnx, edit_graph, onnxruntime_logits
from tests.support.oracle import kl_divergence, load_oracle, oracle_logits, random_ids
from tests.support.tiny import EOS, HYBRIDS, edit_json, save_tiny, with_vision_tower

EXACT = {"precision": "exact"}
IDS = random_ids(100)


@pytest.fixture(scope="module")
def built(tiny, tmp_path_factory):
    return build_onnx(tiny, tmp_path_factory.mktemp("onnx") / "built", "fp32")


@pytest.fixture
def folder(built, tmp_path):
    return shutil.copytree(built, tmp_path / "copy")


def logits(source, **sections):
    with jaxinfer.load(source, engine=EXACT, **sections) as llm:
        return llm.logits(IDS)


@pytest.mark.parametrize("case", ["llama3 rope", "qwen2 windows", "phi3 longrope", "qwen3"])
def test_the_builders_float_graphs_match_transformers(tmp_path, case):
    family, config = CASES[case]
    source = save_tiny(tmp_path / "source", family, **config | {"head_dim": 16})
    assert_matches(
        out := build_onnx(source, tmp_path / "out", "fp32"), oracle := load_oracle(source)
    )
    if "rope" not in case:  # those scalings hide it
        expected = {"rope_freq_base": oracle.config.rope_parameters["rope_theta"]}
        jaxinfer.load(out, model={"expect": expected}).close()


def build_hybrid(folder, case, precision, *options, provider="cpu", **changes):
    """Gives its source too. The builder takes Qwen3.5 only as published, with a vision tower."""
    source = given = save_tiny(folder / "source", HYBRIDS[case][0], **HYBRIDS[case][1] | changes)
    if case.startswith("qwen"):
        given = with_vision_tower(source, folder / "whole")
        options = (*options, "exclude_embeds=false")
    return source, build_onnx(given, folder / "out", precision, *options, provider=provider)


@pytest.mark.parametrize(
    ("case", "changes"),
    [("qwen3_5", {}), ("qwen3_5_moe", {}), ("lfm2", {}), ("lfm2", {"conv_L_cache": 5})],
)
def test_the_builders_hybrids_match_transformers(tmp_path, case, changes, caplog):
    source, out = build_hybrid(tmp_path, case, "fp32", **changes)
    assert_matches(out, load_oracle(source))
    assert "conv" not in "".join(r.message for r in caplog.records if "jaxinfer" in r.name)


def test_gemma3_has_a_rope_for_its_windows_and_one_for_the_rest(tmp_path, monkeypatch):
    """The builder reads Gemma's RoPE keys as transformers 4 had them."""
    from onnxruntime_genai.models import builder as builders

    del sys.modules[builders.__name__]  # it is about to run as a script
    start = builders.Gemma3Model.__init__

    def with_old_keys(self, config, *others):
        config.rope_parameters = {"rope_type": "default", "rope_theta": 1e5}
        config.rope_theta, config.rope_local_base_freq = 1e5, 500.0
        start(self, config, *others)

    monkeypatch.setattr(builders.Gemma3Model, "__init__", with_old_keys)
    changes = {"final_logit_softcapping": None, "query_pre_attn_scalar": 20}
    _, out = build_hybrid(tmp_path, "gemma3", "fp32", **changes)
    expected = onnxruntime_logits(out / "model.onnx", IDS, head_dim=32)
    np.testing.assert_allclose(logits(out), expected, rtol=0, atol=1e-3)
    assert read_source(str(out)).info.config["windows"] == [40, None, 40]


def test_integer_experts_match_onnxruntime(tmp_path):
    _, out = build_hybrid(tmp_path, "qwen3_5_moe", "int4")
    stack = read_source(str(out)).tensors["layers.0.mlp.experts.up_proj.weight"]
    assert stack.format.name == "int4-g32-float32"
    expected = onnxruntime_logits(out / "model.onnx", IDS, head_dim=32)
    np.testing.assert_allclose(logits(out), expected, rtol=0, atol=2e-3)


@pytest.mark.parametrize(
    ("op", "name", "value", "message"),
    [
        ("MoE", "normalize_routing_weights", 0, "another input to layers.3.mlp.experts.down"),
        ("MoE", "activation_alpha", 1.702, "activation_alpha = 1.70"),
        ("CausalConvWithState", "activation", "none", "another input to layers.2.self_attn.out"),
        ("LinearAttention", "update_rule", "delta", "update_rule"),
    ],
)
def test_a_hybrid_that_computes_something_else_is_refused(
    hybrid, tmp_path, op, name, value, message
):
    folder = shutil.copytree(hybrid, tmp_path / "copy")
    edit_graph(folder / "model.onnx", lambda graph: set_attribute(graph, name, value, op))
    with pytest.raises(jaxinfer.Error, match=message):
        read_source(str(folder))


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return build_hybrid(tmp_path_factory.mktemp("hybrid"), "qwen3_5_moe", "fp32")[1]


def test_windows_are_those_of_the_graph(tmp_path):
    source = save_tiny(tmp_path / "source", "mistral", sliding_window=None)
    graph = build_onnx(source, tmp_path / "out", "fp32") / "model.onnx"
    edit_graph(graph, lambda graph: set_attribute(graph, "local_window_size", 7))
    np.testing.assert_allclose(logits(graph), onnxruntime_logits(graph, IDS), rtol=0, atol=1e-3)


@pytest.mark.parametrize(("provider", "case"), [("cpu", "llama"), ("cuda", "qwen3")])
def test_fp16_graphs(tmp_path, provider, case):
    """Their RoPE tables are rounded too, and are refined back."""
    source = save_tiny(tmp_path / "source", case, dtype=torch.half, head_dim=16)
    actual = logits(build_onnx(source, tmp_path / "out", "fp16", provider=provider))
    assert kl_divergence(oracle_logits(load_oracle(source), IDS), actual).max() < 1e-6


@pytest.mark.parametrize(
    ("precision", "options", "formats"),
    [
        ("int4", ["shared_embeddings=true"], {"int4-g32-float32"}),
        (
            "int4",
            ["is_symmetric=false", "block_size=16", "op_types_to_quantize=MatMul/Gather"],
            {"int4-g16-zp-float32"},
        ),
        ("int4", ["op_types_to_quantize=MatMul/Gather", "fuse_qkv=false"], {"int4-g32-float32"}),
        (
            "int4",
            ["is_symmetric=false", "fuse_mlp_gate_up=true"],
            {"int4-g32-zp-float32", "float32"},
        ),
        (
            "int8",
            ["is_symmetric=false", "block_size=64"],
            {"int8-g64-zp-float32", "int8-g32-zp-float32", "float32"},
        ),
    ],
)
def test_integer_graphs_match_onnxruntime(tmp_path, precision, options, formats):
    source = save_tiny(tmp_path / "source", "qwen2", tie_word_embeddings="shared" in options[0])
    out = build_onnx(source, tmp_path / "out", precision, *options)
    assert {t.format.name for t in read_source(str(out)).tensors.values() if t.shape[1:]} == formats
    np.testing.assert_allclose(logits(out), onnxruntime_logits(out / "model.onnx", IDS), atol=1e-3)


def test_the_published_gpt2_gives_its_tokens_and_logits(data):
    expected = json.loads((data / "onnx" / "expected.json").read_text())["tiny-random-gpt2-fp32"]
    greedy, published = expected["greedy"], expected["logits"]
    with jaxinfer.load(data / "onnx" / "tiny-random-gpt2-fp32", engine=EXACT) as llm:
        for row, (prompt, whole) in enumerate(
            zip(greedy["input_ids"], greedy["expected"], strict=True)
        ):
            assert prompt + llm.generate(prompt, max_tokens=6).token_ids == whole
            rows = [*published["prompt"][row], published["after_feeding_first_greedy_token"][row]]
            actual = llm.logits(whole[:5])[:, published["vocab_ids"]]
            np.testing.assert_allclose(actual, rows, rtol=0, atol=published["atol"])


def test_the_dummy_lfm2_is_refused(data):
    with pytest.raises(jaxinfer.Error, match=r"does not compute a lfm2 model.*no attention"):
        jaxinfer.load(data / "onnx" / "tiny-random-lfm2-fp32")


@pytest.mark.parametrize("family", ["llama", "qwen2", "gpt2"])
def test_optimums_exports_match_transformers(data, family):
    """Optimum needs an older transformers, so these were exported beforehand."""
    if not (folder := data / "onnx" / f"optimum-{family}").is_dir():
        pytest.skip(f"{folder} is absent")
    assert_matches(folder / "onnx", load_oracle(folder))


def test_a_config_that_misdescribes_a_traced_graph_is_refused(data, tmp_path):
    if not (source := data / "onnx" / "optimum-llama" / "onnx").is_dir():
        pytest.skip(f"{source} is absent")
    for change, where in [({"rope_theta": 11_000}, "o_proj"), ({"rms_norm_eps": 1e-5}, "q_proj")]:
        folder = shutil.copytree(source, tmp_path / where)
        edit_json(folder / "config.json", "rope_parameters", **change)
        with pytest.raises(jaxinfer.Error, match=f"another input to layers.0.self_attn.{where}"):
            read_source(str(folder))


def last(graph, op):
    return [node for node in graph.node if node.op_type == op][-1]


def set_attribute(graph, name, value, op="GroupQueryAttention"):
    attributes = last(graph, op).attribute
    next(a for a in attributes if a.name == name).CopyFrom(onnx.helper.make_attribute(name, value))


def skip_the_residual(graph):
    node = last(graph, "SkipSimplifiedLayerNormalization")
    node.input[0] = node.input[1]


def squash_the_logits(graph):
    last(graph, "MatMul").output[0] = "raw"
    graph.node.append(onnx.helper.make_node("Tanh", ["raw"], ["logits"]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda g: setattr(last(g, "Sigmoid"), "op_type", "Tanh"), "layers.1.mlp.down_proj"),
        (lambda g: setattr(last(g, "Sigmoid"), "op_type", "Mine"), "Mine node .* does not know"),
        (lambda g: set_attribute(g, "scale", 0.3), "another input to layers.1.self_attn.o_proj"),
        (lambda g: set_attribute(g, "do_rotary", 0), "another input to layers.1.self_attn.o_proj"),
        (lambda g: set_attribute(g, "softcap", 50.0), "softcap = 50.0 is not supported"),
        (skip_the_residual, "another input to lm_head"),
        (squash_the_logits, "changes the logits after the head"),
    ],
)
def test_a_graph_that_computes_something_else_is_refused(folder, change, message):
    edit_graph(folder / "model.onnx", change)
    with pytest.raises(jaxinfer.Error, match=f"does not compute a llama model.*{message}"):
        read_source(str(folder))


def test_weights_are_found_whatever_they_are_called(folder, built):
    def rename(graph):
        names = {tensor.name: f"w{i * 7919 % 101}" for i, tensor in enumerate(graph.initializer)}
        for tensor in graph.initializer:
            tensor.name = names[tensor.name]
        for node in graph.node:
            node.name, node.input[:] = "", [names.get(name, name) for name in node.input]

    edit_graph(folder / "model.onnx", rename)
    np.testing.assert_array_equal(logits(folder), logits(built))


@pytest.mark.parametrize("location", ["../outside.data", "ABSOLUTE", "link"])
def test_external_data_must_be_in_the_folder(folder, location):
    outside = (folder / "model.onnx.data").rename(folder.parent / "outside.data")
    (folder / "link").symlink_to(outside)

    def relocate(graph):
        for entry in (e for t in graph.initializer for e in t.external_data if e.key == "location"):
            entry.value = location.replace("ABSOLUTE", str(outside))

    edit_graph(folder / "model.onnx", relocate)
    with pytest.raises(jaxinfer.Error, match="outside its folder"):
        jaxinfer.load(folder)


@pytest.mark.parametrize(
    ("file", "size", "message"),
    [
        ("model.onnx", 5000, "model.onnx is truncated"),
        ("model.onnx", 0, "model.onnx is truncated"),
        ("model.onnx.data", 5000, "model.onnx.data is truncated"),
        ("model.onnx.data", None, "model.onnx.data, which is missing"),
    ],
)
def test_a_truncated_or_missing_file_is_named(folder, file, size, message):
    kept = (folder / file).read_bytes()[:size]
    (folder / file).unlink() if size is None else (folder / file).write_bytes(kept)
    with pytest.raises(jaxinfer.Error, match=message):
        jaxinfer.load(folder)


def test_a_pipeline_of_stages_with_names_of_its_own(folder, built):
    model = onnx.load(folder / "model.onnx")
    graph, cut = model.graph, last(model.graph, "SkipSimplifiedLayerNormalization").output[0]
    names = {"input_ids": "tokens", "logits": "scores"}
    names |= {f"past_key_values.{i}.{k}": f"{k}_in_{i}" for i in (0, 1) for k in ("key", "value")}
    for value in [*graph.input, *graph.output]:
        value.name = names.get(value.name, value.name)
    for node in graph.node:
        node.input[:], node.output[:] = (
            [names.get(n, n) for n in v] for v in (node.input, node.output)
        )

    def save(file, nodes, inputs, outputs):
        used = [t for t in graph.initializer if any(t.name in node.input for node in nodes)]
        inputs, outputs = (
            [onnx.ValueInfoProto(name=v) if isinstance(v, str) else v for v in values]
            for values in (inputs, outputs)
        )
        part = onnx.helper.make_graph(nodes, file, inputs, outputs, used)
        onnx.save(onnx.helper.make_model(part, opset_imports=model.opset_import), folder / file)

    *body, head = graph.node
    head.input[0] = "hidden"
    save("body.onnx", body, graph.input, [cut, *(v for v in graph.output if v.name != "scores")])
    save("head.onnx", [head], ["hidden"], ["scores"])
    (folder / "model.onnx").unlink()
    decoder = {
        "inputs": {
            "input_ids": "tokens",
            "past_key_names": "key_in_%d",
            "past_value_names": "value_in_%d",
        },
        "outputs": {"logits": "scores"},
        "pipeline": [
            {"body": {"filename": "body.onnx", "output_names_forwarder": {cut: "hidden"}}},
            {"again": {"filename": "absent.onnx", "run_on_prompt": False}},
            {"head": {"filename": "head.onnx"}},
        ],
    }
    actual = logits(folder, model={"overlay": {"model": {"decoder": decoder}}})
    np.testing.assert_array_equal(actual, logits(built))
    decoder["inputs"]["past_key_names"] = "k%d"
    with pytest.raises(jaxinfer.Error, match="no input called k0"):
        jaxinfer.load(folder, model={"overlay": {"model": {"decoder": decoder}}})


def test_search_and_token_ids_act_as_in_onnxruntime_genai(built):
    import onnxruntime_genai as genai

    def both(overlay):
        config = genai.Config(str(built))
        config.overlay(json.dumps(overlay))
        model = genai.Model(config)
        generator = genai.Generator(model, genai.GeneratorParams(model))
        generator.append_tokens(IDS[:8])
        while not generator.is_done():
            generator.generate_next_token()
        with jaxinfer.load(built, model={"overlay": overlay}, engine=EXACT) as llm:
            return llm.generate(IDS[:8]), generator.get_sequence(0).tolist()[8:]

    for search in (
        {"repetition_penalty": 1.5},
        {"num_beams": 3, "past_present_share_buffer": False},
    ):
        ours, theirs = both({"search": {"max_length": 20} | search})
        assert ours.token_ids == theirs
    ours, theirs = both({"search": {"max_length": 20}})
    assert (ours.token_ids, ours.finish_reason, len(theirs)) == (theirs, "length", 12)
    ours, cut = both({"model": {"eos_token_id": [theirs[5]]}, "search": {"max_length": 20}})
    assert (ours.token_ids, ours.finish_reason) == ([*cut, theirs[5]], "stop")


def test_its_settings_are_defaults_that_a_checkpoint_keeps(folder, tmp_path, caplog):
    session = {"intra_op_num_threads": 1, "enable_mem_pattern": True}
    session["provider_options"] = [
        {"cuda": {"device_id": "0", "enable_cuda_graph": "1"}},
        {"qnn": {}},
    ]
    overlay = {
        "model": {"decoder": {"session_options": session}, "eos_token_id": [5]},
        "search": {
            "do_sample": True,
            "top_k": 7,
            "temperature": 0.5,
            "random_seed": 3,
            "chunk_size": 200,
        },
        "engine": {"dynamic_batching": {"max_batch_size": 3, "num_blocks": 40, "block_size": 32}},
    }
    (tmp_path / "overlay.json").write_text(
        json.dumps(overlay, indent=1), "utf-8-sig", newline="\r\n"
    )
    given = Layer("test", {"model.overlay": tmp_path / "overlay.json"})
    convert(configure(folder, given, log_level="warning").settings.model, tmp_path / "out")
    (notice,) = [message for message in caplog.messages if "no effect" in message]
    for name in [
        "enable_mem_pattern",
        "cuda.enable_cuda_graph",
        "qnn",
        "past_present_share_buffer",
    ]:
        assert notice.count(name) == 1

    for source, layers in [(folder, [given]), (tmp_path / "out", [])]:
        config = configure(
            source, *layers, Layer("user", {"engine.threads": 2}), log_level="warning"
        )
        engine = config.settings.engine
        assert (engine.threads, engine.max_concurrency, engine.prefill_chunk) == (2, 3, 256)
        assert config.sources["engine.device"] == "genai_config.json"
    with jaxinfer.load(tmp_path / "out") as llm:
        assert "1 thread:" in repr(llm) and "for 1280 tokens" in repr(llm)
        stated = llm.generate("hi", max_tokens=9, top_k=7, temperature=0.5, seed=3).token_ids
        assert llm.generate("hi", max_tokens=9).token_ids == stated
    assert read_source(str(tmp_path / "out")).info.generation.eos_token_ids == (EOS, 5)


@pytest.mark.parametrize(
    ("overlay", "message"),
    [
        ({"search": {"num_beams": 99}}, "genai_config.json: search.num_beams"),
        ({"search": {"max_length": 9999}}, "max_length exceeds model.context_length, 512"),
        ({"search": {"top_p": "high"}}, "search.top_p is not valid"),
        ({"engine": {"dynamic_batching": {"gpu_utilization_factor": 1e-9}}}, "too little for"),
        (
            {
                "model": {
                    "decoder": {
                        "session_options": {"provider_options": [{"cuda": {"device_id": "99"}}]}
                    }
                }
            },
            "engine.device is 99",
        ),
        ({"model": {"decoder": {"filename": "../other.onnx"}}}, "outside its folder"),
        ({"model": {"decoder": {"num_hidden_layers": 1}}}, r"lm_head is \(261, 64\), but it has"),
        ({"model": {"type": "qwen3"}}, "does not compute a qwen3 model"),
        ({"model": {"joiner": {}}}, "has model.joiner, which is not supported"),
        ("{oops", "expected a JSON object"),
    ],
)
def test_what_cannot_be_honoured_is_named(built, overlay, message):
    with pytest.raises(jaxinfer.Error, match=message):
        jaxinfer.load(built, model={"overlay": overlay})
