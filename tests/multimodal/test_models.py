"""Against transformers' processors and models."""

import functools
import json
import shutil

import numpy as np
import onnx
import pytest
from safetensors.numpy import load_file, save_file

import jaxinfer
from jaxinfer.config.schema import Model
from jaxinfer.converters.conversion import read_source
from jaxinfer.errors import OutOfReach
from jaxinfer.loader.sources import open_model
from jaxinfer.multimodal import images
from jaxinfer.runtime.encoders import cache
from jaxinfer.runtime.encoders.towers import TowerRunner
from tests.support.onnx_files import build_with_mobius
from tests.support.tiny import edit_json, fill_vocabulary
from tests.support.vision import (
    FAMILIES,
    encoded,
    film,
    picture,
    processed,
    save_seeing,
    seen_by_oracle,
)
from tests.support.vision_files import (
    edit_tensors,
    quantize_tower,
    save_genai_folder,
    save_gguf_pair,
    split_tower,
)

pytestmark = pytest.mark.usefixtures("hasty")

EXPORTS = pytest.mark.filterwarnings("ignore")  # those of torch's exporter
ENGINE = {"precision": "exact", "prefill_chunk": 128, "max_concurrency": 2}
GREEDY = {"max_tokens": 8, "ignore_eos": True, "temperature": 0}
IMAGES = [picture(333, 411), picture(29, 95, seed=1)]  # one is shrunk, and the other enlarged


def frames_for(family, height=3, width=2):
    side = 28 if family == "qwen2_5_vl" else 32
    return [picture(int(height * side), int(width * side), seed=n) for n in range(17)]


def conversation(first, second, video=None):
    def text(words):
        return {"type": "text", "text": words}

    pictures = [{"type": "image", "image": first}, text("and"), {"type": "image", "image": second}]
    return [
        {"role": "user", "content": [text("Compare "), *pictures]},
        {"role": "assistant", "content": "They differ."},
        {
            "role": "user",
            "content": [*[{"type": "video", "video": video}] * bool(video), text("So")],
        },
    ]


def load(folder, engine=None, **sections):
    return jaxinfer.load(folder, model={"vision": True}, engine=ENGINE | (engine or {}), **sections)


def asked(family):
    return conversation(encoded(IMAGES[0]), IMAGES[1], film(frames_for(family)))


@pytest.fixture(scope="module")
def inputs(seeing):
    """By family: for two images and a video, and for a video that has to be resized."""
    odd = [{"role": "user", "content": [{"type": "video"}]}]
    jobs = [
        (seeing[family], messages, pictures, [(np.stack(frames), 5)])
        for family in FAMILIES
        for messages, pictures, frames in [
            (conversation(0, 0, 1), IMAGES, frames_for(family)),
            (odd, [], frames_for(family, 2.6, 4.3)),
        ]
    ]
    results = iter(processed(jobs))
    return {family: (next(results), next(results)) for family in FAMILIES}


@pytest.fixture(scope="module")
def expected(seeing, inputs):
    return {family: seen_by_oracle(seeing[family], inputs[family][0], 8) for family in FAMILIES}


def pixel_values(llm, messages):
    prompt, config = (
        llm._processor.encode(messages, {}),
        llm._processor.plan.encoders.towers["vision"].network.config,
    )
    values = np.concatenate([frame.patches for frame in prompt.encoder_inputs.frames]) / 255
    by_colour = values.reshape(len(values), 3, -1).swapaxes(1, 2)
    normalized = (by_colour - config.image_mean) / config.image_std
    return prompt.ids, normalized.swapaxes(1, 2).reshape(values.shape)


@pytest.mark.parametrize("family", FAMILIES)
def test_tokens_and_pixel_values(seeing, inputs, family):
    mixed, odd = inputs[family]
    video = {"type": "video", "video": film(frames_for(family, 2.6, 4.3))}
    with load(seeing[family]) as llm:
        ids, values = pixel_values(llm, asked(family))
        assert ids == mixed["input_ids"][0].tolist()
        wanted = np.concatenate([mixed["pixel_values"], mixed["pixel_values_videos"]])
        np.testing.assert_allclose(values, wanted, rtol=0, atol=1e-5)
        ids, values = pixel_values(llm, [{"role": "user", "content": [video]}])
    assert ids == odd["input_ids"][0].tolist()
    level = 1 / 255 / 0.2  # torchvision's resizing rounds otherwise than Pillow's
    np.testing.assert_allclose(values, odd["pixel_values_videos"], rtol=0, atol=2.01 * level)


def assert_matches(llm, messages, logits, reply):
    np.testing.assert_allclose(llm.logits(messages), logits, rtol=0, atol=1e-3)
    outs = llm.generate_batch(["Some text", messages], cache_salt="cold", **GREEDY)
    assert outs[1].token_ids == reply


@pytest.mark.parametrize(
    ("family", "engine", "parallel"),
    [
        *[(family, {}, {}) for family in FAMILIES],
        ("qwen2_5_vl", {"kernels": "reference"}, {}),
        ("qwen3_vl", {}, {"adp": 2, "pp": 2}),
    ],
    ids=str,
)
def test_logits_and_the_reply(seeing, expected, family, engine, parallel):
    with load(seeing[family], engine, distributed={"parallel": parallel}) as llm:
        assert_matches(llm, asked(family), *expected[family])


def transpose_experts(folder):
    """As the published files have them, and as llama.cpp's converter expects them."""
    tensors = load_file(path := folder / "model.safetensors")
    stacks = [name for name in tensors if ".experts." in name]
    save_file(tensors | {name: tensors[name].swapaxes(1, 2).copy() for name in stacks}, path)
    return stacks


@pytest.mark.exhaustive
def test_experts_in_either_layout(tmp_path):
    folder, messages = save_seeing(tmp_path, "qwen3_vl_moe"), conversation(*IMAGES)
    (inputs,) = processed([(folder, conversation(0, 0), IMAGES, [])])
    expected = seen_by_oracle(folder, inputs, 8)
    for _ in range(2):
        with load(folder) as llm:
            assert_matches(llm, messages, *expected)
        assert transpose_experts(folder)


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"])
def test_what_llama_cpp_converts(tmp_path, llama_convert, family):
    folder = save_seeing(tmp_path / "model", family)
    fill_vocabulary(folder)
    transpose_experts(folder)
    llama_convert(folder, tmp_path / "mmproj-F32.gguf", mmproj=True)
    path = llama_convert(folder, tmp_path / "model-F32.gguf")
    side = 252 if family == "qwen2_5_vl" else 256  # which the limits of neither resize
    messages = conversation(picture(side, side), picture(side, side, seed=1))
    with load(folder) as llm, load(path) as converted:
        np.testing.assert_allclose(converted.logits(messages), llm.logits(messages), atol=1e-3)


def test_drafts_change_nothing(seeing, expected):
    speculative = {"backend": "draft", "model": seeing["qwen3_vl"]}
    with load(seeing["qwen3_vl"], speculative=speculative) as llm:
        out = llm.generate(asked("qwen3_vl"), **GREEDY)
    assert (out.token_ids, out.timings.drafted_tokens > 0) == (expected["qwen3_vl"][1], True)


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl"])
def test_a_gguf_with_its_mmproj(seeing, tmp_path, family):
    model, messages = save_gguf_pair(seeing[family], tmp_path), conversation(*IMAGES)
    with load(seeing[family]) as twin, load(model) as llm:
        np.testing.assert_allclose(llm.logits(messages), twin.logits(messages), rtol=0, atol=1e-3)
    (tmp_path / "mmproj-F32.gguf").rename(tmp_path / "other.gguf")
    with pytest.raises(jaxinfer.Error, match="there are 0 mmproj files"):
        load(model)
    jaxinfer.load(model, model={"vision": True, "mmproj": tmp_path / "other.gguf"}).close()


@pytest.fixture(scope="module")
def exported(seeing, tmp_path_factory):
    """Gives a family's safetensors folder and its onnxruntime-genai twin."""

    @functools.cache
    def export(family):
        root, source = tmp_path_factory.mktemp("exported"), seeing[family]
        if family == "qwen2_5_vl":
            source = save_seeing(root / "source", family, depth=3, fullatt_block_indexes=[1])
        folder = save_genai_folder(source, root / "onnx")
        if family == "qwen2_5_vl":  # its graph is for a frame of one window
            shutil.copy(source / "config.json", folder)
        return source, folder

    return export


def copies(folders, root):
    return [shutil.copytree(folder, root / str(n)) for n, folder in enumerate(folders)]


def assert_twins(source, folder):
    messages = conversation(*IMAGES)
    with load(source) as twin, load(folder) as llm:
        np.testing.assert_allclose(llm.logits(messages), twin.logits(messages), rtol=0, atol=1e-3)


@EXPORTS
@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_5"])
def test_an_onnxruntime_genai_folder(exported, family):
    assert_twins(*exported(family))


@EXPORTS
def test_the_layers_with_windows_are_known_from_the_files_or_refused(exported, tmp_path):
    source, folder = copies(exported("qwen2_5_vl"), tmp_path)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").unlink()
    assert "which layers have windows" in read_source(str(folder)).info.left_out["vision"]

    stated = config.pop("vision_config")
    edit_json(source / "config.json", vision_config=stated | {"window_size": 84})
    tower = build_with_mobius(source, tmp_path / "mobius") / "vision_encoder" / "model.onnx"
    onnx.save(onnx.load(tower), folder / "vision.onnx")
    stale = stated | {"fullatt_block_indexes": [2]}
    edit_json(folder / "config.json", **config, vision_config=stale)
    shown = read_source(str(folder)).info.vision
    assert (list(shown["fullatt_block_indexes"]), shown["window_size"]) == ([1], 84)
    assert_twins(source, folder)


@EXPORTS
def test_a_vision_pipeline(exported, tmp_path):
    source, folder = copies(exported("qwen2_5_vl"), tmp_path)
    split_tower(source, folder)
    assert_twins(source, folder)


@EXPORTS
@pytest.mark.parametrize(
    ("family", "options"),
    [("qwen2_5_vl", {"block_size": 32, "is_symmetric": True}), ("qwen3_5", {})],
    ids=["qwen2_5_vl", "qwen3_5"],
)
def test_an_int4_onnx_tower(exported, tmp_path, family, options):
    source, folder = copies(exported(family), tmp_path)
    rounded = quantize_tower(folder / "vision.onnx", **options)
    assert "visual.blocks.0.attn.qkv.weight" in rounded
    assert ("visual.pos_embed.weight" in rounded) == (family == "qwen3_5")
    edit_tensors(source, rounded.pop)
    assert not rounded
    assert_twins(source, folder)


@EXPORTS
def test_a_genai_qwen3_vl_has_no_deepstack(exported, tmp_path):
    source, folder = copies(exported("qwen3_vl"), tmp_path)
    config = json.loads((source / "config.json").read_text())
    config["vision_config"]["deepstack_visual_indexes"] = []
    (source / "config.json").write_text(json.dumps(config))
    edit_tensors(source, lambda name, values: None if "deepstack" in name else values)
    assert_twins(source, folder)


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5"])
def test_only_the_same_picture_is_reused(seeing, monkeypatch, family):
    work = []
    for owner, name in [(cache, "_Encoded"), (images, "open_image")]:
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given, real=real: work.append(1) or real(*given))
    first, other = picture(250, 280), picture(250, 280)
    other.putpixel((279, 249), (1, 2, 3))

    def ask(image, prompt="What is it?", **options):
        work.clear()
        out = llm.generate(prompt, images=encoded(image), logprobs=1, **GREEDY | options)
        return out.usage.cached_tokens, len(work), [entry.logprob for entry in out.logprobs]

    with load(seeing[family]) as llm:
        _, done, cold = ask(first)
        cached, again, warm = ask(first)
        assert (done, again, cached > 64) == (2, 0, True)
        np.testing.assert_allclose(warm, cold, atol=1e-4)
        cached, done, _ = ask(other)
        assert (done, cached <= len("|user: |")) == (2, True)
        assert ask(first, cache_salt="another tenant")[:2] == (0, 2)
        assert ask(first, "Who?", cache_salt="another tenant")[1] == 0


def test_frames_that_no_longer_fit_are_encoded_again_within_the_budget(seeing):
    pictures = [picture(224, 224, seed=n) for n in range(4)]
    with load(seeing["qwen3_vl"], {"max_context": 512}, vision={"memory_budget": "6MiB"}) as llm:
        plan = llm._processor.plan
        assert plan.encoders.towers["vision"].lengths == (64,)
        program = TowerRunner(plan, plan.encoders.towers["vision"]).program(1, 64)
        assert program.memory_analysis().temp_size_in_bytes < 4 * 2**20
        assert llm.generate("", images=IMAGES[0], max_tokens=1).usage.prompt_tokens < 64 + 24
        kept = llm._processor.engine._loops[0]._runner.encoder_cache._recent
        object.__setattr__(plan.encoders.towers["vision"], "kept_bytes", 2**17)
        replies = [llm.generate("", images=p, **GREEDY).token_ids for p in pictures]
        assert len(kept) == 2
        assert (
            llm.generate("", images=pictures[0], cache_salt="a", **GREEDY).token_ids == replies[0]
        )
    with pytest.raises(jaxinfer.Error, match=r"vision.memory_budget must be more than"):
        load(seeing["qwen3_vl"], vision={"memory_budget": "1MiB"})


def test_without_vision_the_tower_is_not_loaded(seeing, tiny):
    with jaxinfer.load(seeing["qwen3_5"], model={"vision": False}) as llm:
        assert not any("vision" in name for name in llm._processor.plan.sharding.bundle.tensors)
        with pytest.raises(jaxinfer.Error, match=r"model.vision is off"):
            llm.generate("What is it?", images=IMAGES[0])
    with pytest.raises(jaxinfer.Error, match="has no vision tower"):
        load(tiny)


def test_the_command_line(seeing, command, tmp_path):
    IMAGES[1].save(tmp_path / "a b.png")
    parts = '[{"type": "image", "image": "a b.png"}, {"type": "text", "text": "Hi"}]'
    (tmp_path / "messages.json").write_text(f'[{{"role": "user", "content": {parts}}}]')
    run = "run", seeing["qwen3_vl"], "--max-tokens=6", "--print-token-ids"
    by_flag = command(*run, "--prompt=Hi", "--image", tmp_path / "a b.png")
    by_file = command(*run, "--messages", tmp_path / "messages.json", "--set=model.vision=true")
    with jaxinfer.load(seeing["qwen3_vl"], model={"vision": True}) as llm:
        reply = llm.generate("Hi", images=[str(tmp_path / "a b.png")], max_tokens=6).token_ids
    for status, _, said in (by_flag, by_file):
        assert (status, said.splitlines()[-1]) == (0, " ".join(map(str, reply)))
    assert "there is no file at" in command(*run, "--prompt=Hi", "--image=absent.png")[2]


def test_a_tower_that_cannot_be_read_just_now_is_not_cached_as_left_out(
    seeing, tmp_path, monkeypatch
):
    def unreadable(folder):
        raise OutOfReach(f"cannot read {folder}: Input/output error")

    folder = shutil.copytree(seeing["qwen3_vl"], tmp_path / "model")
    with monkeypatch.context() as patch, pytest.raises(jaxinfer.Error, match="Input/output"):
        patch.setattr("jaxinfer.converters.towers.processors", unreadable)
        open_model(Model(str(folder)))
    assert open_model(Model(str(folder))).info.vision
