"""Compiling for an H100, through ptxas, with no GPU."""

import json
import math
import re
from collections import Counter

import numpy as np
import pytest

from jaxinfer.cli import main
from jaxinfer.config import file_layer, flag_layer, read_config
from jaxinfer.config.schema import Engine, Model, Settings, Speculative
from jaxinfer.converters.matching import family_and_config
from jaxinfer.converters.random_weights import random_bundle
from jaxinfer.layers.ranks import Ranks
from jaxinfer.loader.planning import plan_for
from jaxinfer.ops import AttentionParams, Pages, QKTransform
from jaxinfer.ops.pallas.words import codec_for
from jaxinfer.pallas_kernels.architecture import Architecture
from jaxinfer.platform.device import describe_target
from jaxinfer.quant import Affine, Floats, Tensor
from jaxinfer.quant.kv import KV_FORMATS
from jaxinfer.runtime.chunks import Bucket
from jaxinfer.runtime.encoders.conformer import ConformerRunner
from jaxinfer.runtime.encoders.conformer_plan import make_conformer_plan
from jaxinfer.runtime.encoders.pooling import PoolingRunner, make_pooling_plan
from jaxinfer.runtime.encoders.towers import TowerRunner
from jaxinfer.runtime.planner import make_plan
from jaxinfer.runtime.programs import Programs
from jaxinfer.runtime.runner import Runner
from jaxinfer.spec_decode.programs import SpeculativePrograms
from tests.conftest import ROOT
from tests.support.h100 import compile_for_h100
from tests.support.matrices import FORMATS
from tests.support.thunks import dumped, needs_cuda_plugin

pytestmark = needs_cuda_plugin


def shape(name):
    return json.loads((ROOT / "configs" / "shapes" / f"{name.lower()}.json").read_text())


QWEN3_8B = shape("Qwen3-8B")
# Formats with one codec share one kernel, which is compiled only once.
BY_CODEC = {
    codec_for(format, Architecture()) or format: format
    for format in FORMATS
    if not isinstance(format, Floats)
}


@pytest.fixture
def h100(monkeypatch, capfd):
    """Also checks what ptxas says of each kernel compiled meanwhile."""
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")
    yield describe_target("h100")
    report = "".join(capfd.readouterr())
    assert set(re.findall(r"for '(sm_\w+)'", report)) == {"sm_90a"}
    assert set(re.findall(r"(\d+) bytes (?:spill|stack)", report)) == {"0"}
    assert "Performance Loss" not in report  # such as serialized wgmma


def aligned(compile):
    """A whole program, none of whose kernels gets an operand that Mosaic would refuse."""
    dump = dumped(compile)
    assert not dump.misplaced
    return dump.program


def forward(plan, bucket):
    return aligned(lambda: Programs(plan).forward(bucket))


def made_by_kernels(program):
    """The number of elements in each array that the entry computation writes, but cuBLAS's own."""
    entry = program.as_text().partition("\nENTRY")[2]
    for result, operation in re.findall(
        r"^\s+%\S+ = (.*?) ([\w-]+)\((?:%|\))", entry, re.MULTILINE
    ):
        if operation not in ("bitcast", "get-tuple-element", "tuple"):
            yield from (
                math.prod(map(int, s.split(",")))
                for s in re.findall(r"(?<!s8)\[([\d,]+)\]", result)
            )


@pytest.mark.parametrize("name", ["Qwen3-8B", "Qwen3.5-0.8B", "Qwen3.5-27B", "Qwen3.6-35B-A3B"])
def test_our_shapes_are_the_published_ones(data, name):
    published = json.loads(next((data / "configs").glob(f"{name}*.json")).read_text())
    assert family_and_config(shape(name)) == family_and_config(published)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("packing", "kv_dtype"), [(None, "bf16"), ("fp8", "fp8"), ("nvfp4", "nvfp4")]
)
def test_qwen3_8b(h100, packing, kv_dtype):
    settings = Engine(kv_dtype=kv_dtype, context_capacity=30 * 2**30, kernels="pallas")
    smallest_weight = 1024 * 4096
    # In a chunk of 96 tokens every activation is smaller than any weight, which tells them apart.
    for layers, bucket in [
        (36, Bucket(1, 1, 1)),
        (36, Bucket(2048, 8, 8)),
        (2, Bucket(96, 8, 8)),
    ]:
        bundle = random_bundle("Qwen3-8B", QWEN3_8B | {"num_hidden_layers": layers}, packing)
        plan = make_plan(bundle, settings, h100)
        program, kv_cache = forward(plan, bucket), plan.kv.layout.kv_caches(plan.kv.blocks)[0]
        memory, activations = program.memory_analysis(), bucket.tokens * 12288 * 4 * 6
        assert program.as_text().count("mosaic_gpu") >= layers
        assert memory.alias_size_in_bytes == plan.kv.bytes
        assert memory.temp_size_in_bytes < 8 * 2**20 + activations < kv_cache.size * 2
        if bucket.tokens < 2048:
            large = [size for size in made_by_kernels(program) if size >= smallest_weight]
            assert (
                large == [kv_cache.size] * layers
            )  # each layer's update of its KV array, in place


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["Qwen3.5-27B", "Qwen3.6-35B-A3B"])
def test_the_hybrids_in_nvfp4_at_their_whole_context(h100, name):
    settings = Engine(max_context=262_144, kv_dtype="fp8", kernels="pallas")
    plan = make_plan(random_bundle(name, shape(name), "nvfp4"), settings, h100)
    assert plan.ops.describe().endswith("delta rule")
    assert plan.kv.tokens > 4 * plan.max_context
    # One layer of each kind has every kernel, and compiles sooner.
    two = {"num_hidden_layers": 2, "full_attention_interval": 2}
    period = random_bundle(name, shape(name) | two, "nvfp4")
    room, plan = h100.memory - plan.weight_bytes - plan.kv.room, make_plan(period, settings, h100)
    for bucket in (Bucket(1, 1, 1), Bucket(2048, 8, 8)):
        memory = forward(plan, bucket).memory_analysis()
        assert memory.alias_size_in_bytes == plan.kv.bytes
        assert memory.temp_size_in_bytes < 2**20 * (16 + bucket.tokens / 2)  # no KV array is copied
        assert memory.temp_size_in_bytes < room


def request_states(program):
    """The kind of each collective, and the size of its result."""
    kinds = "all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute"
    text = program.as_text()  # which may have computations that nothing calls
    parts = re.findall(r"^((?:ENTRY )?%\S+) (.*?)^}", text, re.MULTILINE | re.DOTALL)
    called = set(re.findall(r"=(%[\w.-]+)", text))
    live = "".join(body for name, body in parts if name[0] == "E" or name in called)
    found = re.findall(rf"\[([\d,]+)\]\S* ({kinds})(?:-start)?\(", live)
    return Counter((kind, math.prod(map(int, shape.split(",")))) for shape, kind in found)


@pytest.mark.exhaustive(when=lambda layers: layers == 80)
@pytest.mark.parametrize(("packing", "layers"), [(None, 80), ("fp8", 2)])
def test_a_70b_llama_on_four_gpus(h100, packing, layers):
    bundle = random_bundle("70B", shape("Llama-3.3-70B") | {"num_hidden_layers": layers}, packing)
    settings = Engine(max_context=131_072, kernels="pallas")
    plan = make_plan(bundle, settings, describe_target("h100", 4), ranks=Ranks(tp=4))
    assert plan.weight_bytes < 0.251 * sum(tensor.bytes for tensor in bundle.tensors.values())
    for bucket in [Bucket(1, 1, 1), Bucket(2048, 8, 8)][: 1 + (layers < 80)]:
        memory = (program := forward(plan, bucket)).memory_analysis()
        assert request_states(program) == {
            ("all-reduce", bucket.tokens * 8192): 2 * layers + 1,  # and one for the embeddings
            ("all-gather", bucket.num_logits * 128_256): 1,  # the logits
        }
        assert set(re.findall(r"= (\w+)\S+ all-reduce", program.as_text())) == {"bf16"}
        assert memory.alias_size_in_bytes == plan.kv.bytes
        assert memory.temp_size_in_bytes < 2**20 * (16 + bucket.tokens / 2)


@pytest.mark.exhaustive
def test_stages_lanes_and_whole_experts_on_four_gpus(h100):
    config = shape("Qwen3.6-35B-A3B") | {"num_hidden_layers": 4, "full_attention_interval": 2}
    bundle, ranks = random_bundle("35B", config, "nvfp4"), Ranks(tp=2, ep=2, adp=2, pp=2)
    plan = make_plan(bundle, Engine(kernels="pallas"), describe_target("h100", 4), ranks=ranks)
    memory = forward(plan, Bucket(4, 4, 4)).memory_analysis()
    assert memory.alias_size_in_bytes > plan.kv.bytes > 2**26
    assert memory.temp_size_in_bytes < 2**25  # no KV array or weight is copied


def planned(example, model, tmp_path, *flags, **changes):
    """One of our example configs, on random weights of a published shape."""
    (file := tmp_path / "config.json").write_text(json.dumps(shape(model) | changes))
    flags = flag_layer([f"model.path={file}", "model.random_weights=true", *flags])
    settings = read_config(file_layer(ROOT / "configs" / example), flags).settings
    return plan_for(settings, device=describe_target("h100", settings.distributed.parallel.tp))


def test_flash_next_on_one_gpu_with_experts_on_the_host(h100, tmp_path):
    plan = planned("flash-next.toml", "Qwen3.8-Flash-Next", tmp_path)
    assert plan.kv.tokens >= plan.max_context == 262_144
    assert plan.host_bytes > 16 * 2**30
    # Two layers have every kernel, and compile sooner.
    two = {"num_hidden_layers": 2, "full_attention_interval": 2, "ple_layer_ids": [1]}
    plan = planned(
        "flash-next.toml", "Qwen3.8-Flash-Next", tmp_path, "engine.host_experts=2", **two
    )
    memory = forward(plan, Bucket(1, 1, 1)).memory_analysis()
    assert memory.host_argument_size_in_bytes == plan.host_bytes > 2**31
    assert memory.temp_size_in_bytes < 2**28  # the chosen experts come, and not all


@pytest.mark.exhaustive
def test_glm_on_four_gpus(h100, tmp_path):
    plan = planned("glm-flash.toml", "GLM-5.3-Flash", tmp_path)
    assert plan.kv.tokens >= plan.max_context == 262_144
    assert not plan.host_bytes
    plan = planned("glm-flash.toml", "GLM-5.3-Flash", tmp_path, num_hidden_layers=4)
    memory = forward(plan, Bucket(4, 4, 4)).memory_analysis()
    assert memory.alias_size_in_bytes >= plan.kv.bytes
    assert memory.temp_size_in_bytes < 2**28  # no KV array or weight is copied


@pytest.mark.exhaustive(when=lambda family: family == "qwen3_vl")
@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl"])
def test_a_vision_tower_at_its_largest_stays_within_its_budget(h100, family):
    tower = {"depth": 2, "num_heads": 16, "out_hidden_size": 4096, "fullatt_block_indexes": [1]}
    if family == "qwen3_vl":
        tower |= {"hidden_size": 1152, "intermediate_size": 4304, "deepstack_visual_indexes": [0]}
    else:
        tower |= {"hidden_size": 1280, "intermediate_size": 3420}
    config = QWEN3_8B | {"model_type": family, "num_hidden_layers": 1, "vision_config": tower}
    plan = make_plan(random_bundle(family, config), Engine(), h100, budgets={"vision": 2**30})
    its = plan.encoders.towers["vision"]
    program = TowerRunner(plan, its).program(1, most := its.longest)
    assert most >= 1024
    assert "mosaic_gpu" in program.as_text()
    assert program.memory_analysis().temp_size_in_bytes < 0.7 * 2**30


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["gemma4", "phi4_multimodal"])
def test_a_model_that_sees_and_hears(h100, family):
    """At the widths that are transformers' defaults."""
    text = {"hidden_size": 3072, "intermediate_size": 8192, "vocab_size": 262_144}
    text |= {"num_hidden_layers": 2, "num_attention_heads": 24, "num_key_value_heads": 8}
    towers = {"vision_config": {"num_hidden_layers": 2}}
    towers["audio_config"] = {"num_hidden_layers": 1, "num_blocks": 1}
    config = {"model_type": family, **text, "text_config": text, **towers}
    budgets = dict.fromkeys(["vision", "audio"], 2**30)
    plan = make_plan(random_bundle(family, config), Engine(), h100, budgets=budgets)
    assert "mosaic_gpu" in forward(plan, Bucket(1, 1, 1)).as_text()
    for its in plan.encoders.towers.values():
        program = TowerRunner(plan, its).program(1, its.longest)
        assert program.memory_analysis().temp_size_in_bytes < 0.7 * 2**30


_SIGLIP = {"hidden_size": 1152, "intermediate_size": 4304, "num_attention_heads": 16}
_PIXTRAL = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16}
_SEEING = {
    "smolvlm": ("llama", _SIGLIP | {"image_size": 384, "patch_size": 16}),
    "gemma3": ("gemma3_text", _SIGLIP | {"image_size": 896, "patch_size": 14}),
    "mistral3": ("mistral", _PIXTRAL | {"image_size": 1540, "patch_size": 14}),
    "gemma4_unified": ("gemma4_unified_text", {}),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", _SEEING)
def test_the_other_towers_stay_within_their_budget(h100, family):
    text = {"hidden_size": 1024, "intermediate_size": 2048, "vocab_size": 1024, "head_dim": 128}
    text |= {"num_hidden_layers": 2, "num_attention_heads": 8, "num_key_value_heads": 2}
    text["model_type"], tower = _SEEING[family]
    config = {"text_config": text, "vision_config": tower | {"num_hidden_layers": 2}}
    bundle = random_bundle(family, config | {"model_type": family})
    plan = make_plan(bundle, Engine(), h100, budgets={"vision": 2**30})
    assert "mosaic_gpu" in forward(plan, Bucket(1, 1, 1)).as_text()
    its = plan.encoders.towers["vision"]
    program = TowerRunner(plan, its).program(1, its.longest)
    assert program.memory_analysis().temp_size_in_bytes <= 2**30


def test_whisper_large_writes_its_source_in_place(h100):
    stack = {"layers": 1, "attention_heads": 20, "ffn_dim": 5120}
    config = {f"{side}coder_{name}": n for side in ("en", "de") for name, n in stack.items()}
    config |= {"model_type": "whisper", "d_model": 1280, "num_mel_bins": 128, "vocab_size": 51866}
    plan = make_plan(random_bundle("large", config), Engine(context_capacity=2**32), h100)
    encode = aligned(lambda: Runner(plan).source.program(1, plan.encoders.source.longest))
    for program in (encode, forward(plan, Bucket(1, 1, 1))):
        assert "mosaic_gpu" in program.as_text()
        assert program.memory_analysis().alias_size_in_bytes == plan.kv.bytes
        assert program.memory_analysis().temp_size_in_bytes < min(2**29, plan.kv.bytes)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "bert", "hidden_size": 384, "intermediate_size": 1536},
        {"model_type": "mpnet"},
        {"model_type": "modernbert", "num_hidden_layers": 2},
    ],
    ids=lambda config: config["model_type"],
)
def test_texts_that_pool_run_on_the_attention_kernel_in_one_graph(config):
    bundle = random_bundle("pooler", {"num_hidden_layers": 1} | config)
    plan = make_pooling_plan(
        bundle, Settings(engine=Engine(kernels="pallas")), describe_target("h100")
    )
    dump = dumped(lambda: PoolingRunner(plan).program(*plan.bucket_for(1, 8192)))
    assert (dump.outermost, dump.misplaced) == (["kCommandBuffer"], [])
    assert "paged_attention" in dump.program.as_text()
    assert dump.program.memory_analysis().temp_size_in_bytes < plan.workspace


def test_a_transducer_decodes_within_its_program():
    config = {"model_type": "parakeet_tdt", "encoder_config": {"num_hidden_layers": 1}}
    config |= {"vocab_size": 8193, "blank_token_id": 8192}
    plan = make_conformer_plan(random_bundle("tdt", config), Settings(), describe_target("h100"))
    program = ConformerRunner(plan).program(3, plan.lengths[-1])
    assert plan.rows_of(plan.lengths[-1]) == [1, 3]
    assert program.memory_analysis().temp_size_in_bytes < 2**30
    assert " while(" in program.as_text()


@pytest.mark.exhaustive(when=lambda backend: backend == "dflash2")
@pytest.mark.parametrize("backend", ["mtp", "dflash2"])
def test_a_round_of_speculation(h100, tmp_path, backend):
    drafter = shape("Qwen3.5-27B-DFlash2") | {"num_hidden_layers": 1}
    drafter["layer_types"], drafter["dflash_config"]["target_layer_ids"] = (
        ["sliding_attention"],
        [0],
    )
    period = shape("Qwen3.5-27B") | {"num_hidden_layers": 2, "full_attention_interval": 2}
    for name, config in [("target", period), ("drafter", drafter)]:
        (tmp_path / name).write_text(json.dumps(config))
    companion = "" if backend == "mtp" else str(tmp_path / "drafter")
    settings = Settings(
        Model(str(tmp_path / "target"), random_weights=True, quantize="nvfp4"),
        Engine(max_context=262_144, kernels="pallas"),
        speculative=Speculative(backend, model=companion, proposal_head="optimized"),
    )
    plan = plan_for(settings, device=h100)
    bucket = plan.buckets.verifying()[0]

    def whole_round():
        around = SpeculativePrograms(programs := Programs(plan))
        drafting = around.draft(around.draft_buckets[0])
        return programs.forward(bucket), drafting, around.follow(bucket), around.commit(bucket)

    for program in aligned(whole_round):
        memory = program.memory_analysis()
        assert memory.alias_size_in_bytes > 2**30
        assert memory.temp_size_in_bytes < 2**26  # no KV array or weight is copied


@pytest.mark.exhaustive(when=lambda format: isinstance(format, Affine))
@pytest.mark.parametrize("format", [Floats("bfloat16"), Affine(6, 16, 16)], ids=lambda f: f.name)
def test_experts_in_every_tiling(h100, format):
    from jaxinfer.ops.pallas.backend import PallasKernels

    ops = PallasKernels()
    stacks = [Tensor(format, (8, 512, 512), ops.layout(format, (8, 512, 512)))] * 3
    for tokens in (1, 64, 512):
        x, ids = np.zeros((tokens, 512), np.float32), np.zeros((tokens, 2), np.int32)
        program = compile_for_h100(ops.mix_experts, x, ids, x[:, :2], stacks, np.int32(1))
        assert "mosaic_gpu" in program.as_text()


@pytest.mark.exhaustive(when=lambda format: format.name not in ("fp8", "nvfp4", "int6-g16x16"))
@pytest.mark.parametrize("format", BY_CODEC.values(), ids=lambda f: f.name)
def test_every_packed_format_in_every_tiling(h100, format):
    from jaxinfer.ops.pallas.backend import PallasKernels

    ops = PallasKernels()
    weight = Tensor(format, (2048, 2048), ops.layout(format, (2048, 2048)))
    for tokens in (1, 32, 64, 2048):
        x = np.zeros((tokens, 2048), np.float32)
        assert "mosaic_gpu" in compile_for_h100(ops.project, x, [weight], np.int32(1)).as_text()


@pytest.mark.exhaustive(when=lambda name, dim: dim < 256 or name in ("int8", "k8v4"))
@pytest.mark.parametrize("name", list(KV_FORMATS)[1:])
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_every_kv_type_and_head_size(h100, name, dim):
    from jaxinfer.ops.pallas.backend import PallasKernels

    block = KV_FORMATS[name].block(2, dim)
    q, k = np.zeros((128, 6, dim), np.float32), np.zeros((128, 2, dim), np.float32)
    pages = Pages(np.zeros(3, np.int32), np.zeros(2, np.int32), np.zeros((2, 8), np.int32))

    def attend(q, k, v, kv_cache, pages):
        ops, how = PallasKernels(), AttentionParams(KV_FORMATS[name], 0.1, 100)
        transform = QKTransform([q[0, 0]] * 2, 1e-6, [q[:, 0, : dim // 2]] * 2)
        mixed, kv_cache = ops.attend(q, k, v, kv_cache, pages, how, transform)
        return ops.evaluate(mixed, pages.starts[-1]), kv_cache

    kv_cache = np.zeros((16, *block.shape), block.dtype)
    assert "mosaic_gpu" in compile_for_h100(attend, q, k, k, kv_cache, pages).as_text()


@pytest.mark.exhaustive(when=lambda bucket: bucket.tokens == 100)
@pytest.mark.parametrize("bucket", [Bucket(20, 4, 20), Bucket(100, 100, 100)], ids=str)
def test_a_bucket_that_is_no_multiple_of_a_tile(h100, bucket):
    small = {"num_hidden_layers": 1, "hidden_size": 256, "intermediate_size": 256}
    plan = make_plan(random_bundle("small", QWEN3_8B | small, "fp8"), Engine(), h100)
    assert "packed_matmul" in forward(plan, bucket).as_text()


@pytest.mark.parametrize("cuda_graph", [True, False])
def test_cuda_graph_decides_whether_xla_makes_command_buffers(cuda_graph):
    bundle = random_bundle("one layer", QWEN3_8B | {"num_hidden_layers": 1})
    plan = make_plan(bundle, Engine(cuda_graph=cuda_graph), describe_target("h100"))
    kinds = dumped(lambda: Programs(plan).forward(Bucket(1, 1, 1))).kinds
    assert "kCustomCall" in kinds
    assert ("kCommandBuffer" in kinds) == cuda_graph


def test_the_compile_command_reports_what_fits(tmp_path, capsys, monkeypatch):
    (tmp_path / "small.json").write_text(json.dumps(QWEN3_8B | {"num_hidden_layers": 1}))
    monkeypatch.setenv("JAXINFER_VRAM_BUDGET_MIB", "8192")
    flags = ["model.random_weights=true", "engine.max_concurrency=1", "engine.prefill_chunk=128"]
    with pytest.raises(SystemExit) as exited:
        main(
            [
                "compile",
                str(tmp_path / "small.json"),
                "--target=H100",
                *(f"--set={f}" for f in flags),
            ]
        )
    out = capsys.readouterr().out
    assert exited.value.code == 0
    assert re.search(r"H100.*Pallas.* 2\.678 GiB of weights", out)
    assert re.search(r"prefill 128 .* of workspace", out)
    rate = int(re.search(r"at 3352 GB/s sets a ceiling of (\d+) tokens a second", out)[1])
    assert rate == pytest.approx(3352e9 / (2 * 4096 * (151_936 + 47_104)), rel=0.01)
    tokens = int(re.search(r"8 GiB of memory has room for (\d+) tokens", out)[1])
    assert 4.5 < tokens * 4096 / 2**30 < 8 - 2.678 - 0.5
