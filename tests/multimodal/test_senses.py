"""Gemma 4 and Phi-4-multimodal, against transformers' processors and models."""

import base64
import json
import re
import shutil

import numpy as np
import peft
import pytest
import transformers
from safetensors.numpy import load_file, save_file

import jaxinfer
from jaxinfer.converters.conversion import read_source
from tests.models.test_flagships import edit_tensors
from tests.serve.conftest import serving
from tests.support.senses import save_gemma, save_phi, sensed_by_oracle
from tests.support.senses_onnx import adapted_logits, export_gemma, export_phi
from tests.support.speech import RATE, babble, recorded
from tests.support.tiny import edit_json
from tests.support.vision import encoded, picture, processed

pytestmark = [pytest.mark.usefixtures("hasty"), pytest.mark.filterwarnings("ignore::UserWarning")]

EXPORTS = pytest.mark.filterwarnings("ignore")  # those of the exporters
ENGINE = {"precision": "exact", "prefill_chunk": 256, "max_concurrency": 4, "max_context": 4096}
GREEDY = {"max_tokens": 6, "ignore_eos": True, "temperature": 0}
NOISE = np.random.default_rng(0).normal(0, 0.01, 42 * RATE).astype(np.float32)
SOUND = babble(3)[:40_123] + NOISE[:40_123]
# Phi pads these and does not resize them, which torchvision would round otherwise than Pillow.
WIDE, TALL = picture(41, 128), picture(64, 37, seed=1)
# What each prompt has, and the adapter that Phi uses for it.
CASES = {
    "pictures": ([WIDE, TALL], [], "vision-lora"),
    "a sound": ([], [SOUND], "speech-lora"),
    "both": ([TALL], [SOUND[:9000]], "vision-lora"),
    "text": ([], [], None),
}
LONG = np.resize(SOUND, len(NOISE)) + NOISE
RESIZED = [picture(300, 500), picture(30, 45), picture(700, 90)]


def asked(pictures, sounds):
    parts = [{"type": "image", "image": image} for image in pictures]
    parts += [{"type": "audio", "audio": sound} for sound in sounds]
    words = [{"type": "text", "text": text} for text in ("Look: ", " What is it?")]
    return [{"role": "user", "content": [words[0], *parts, words[1]] if parts else "Hello"}]


def load(folder, engine=None, **sections):
    senses = {"vision": True, "audio": True}
    return jaxinfer.load(folder, model=senses, engine=ENGINE | (engine or {}), **sections)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("senses")
    return {"gemma": save_gemma(root / "gemma"), "phi": save_phi(root / "phi")}


@pytest.fixture(scope="module")
def inputs(folders):
    given = {(family, name): case[:2] for family in folders for name, case in CASES.items()}
    given |= {("phi", "long"): ([], [LONG])} | {("phi", n): ([RESIZED[n]], []) for n in range(3)}
    jobs = [(folders[f], asked(*its), its[0], [], its[1]) for (f, _), its in given.items()]
    return dict(zip(given, processed(jobs), strict=True))


@pytest.fixture(scope="module")
def expected(folders, inputs):
    def of(family, name):
        adapter = CASES[name][2] if family == "phi" else None
        return sensed_by_oracle(folders[family], inputs[family, name], 6, adapter)

    return {family: {name: of(family, name) for name in CASES} for family in folders}


@pytest.mark.exhaustive(when=lambda parallel: "tp" in parallel)
@pytest.mark.parametrize(
    ("family", "engine", "parallel"),
    [
        ("gemma", {}, {}),
        ("phi", {}, {}),
        ("gemma", {"kernels": "reference"}, {"tp": 2}),
        ("phi", {"kernels": "reference"}, {"tp": 2}),
    ],
    ids=["gemma", "phi", "gemma divided", "phi divided"],
)
def test_logits_and_replies_alone_together_and_again(folders, expected, family, engine, parallel):
    prompts = [asked(*case[:2]) for case in CASES.values()]
    logits, replies = zip(*expected[family].values(), strict=True)
    with load(folders[family], engine, distributed={"parallel": parallel}) as llm:
        for prompt, wanted in zip(prompts, logits, strict=True):
            np.testing.assert_allclose(llm.logits(prompt), wanted, rtol=0, atol=1e-3)
        for _ in range(2):
            outs = llm.generate_batch(prompts, cache_salt="cold", **GREEDY)
            assert tuple(out.token_ids for out in outs) == replies
    assert min(out.usage.cached_tokens for out in outs[:3]) > 0


def test_a_warm_start_builds_no_model(folders, warm):
    def reply():
        with load(folders["phi"]) as llm:
            messages = asked(*next(case for case in CASES.values() if all(case[:2]))[:2])
            return llm.generate(messages, max_tokens=4, temperature=0, logprobs=1).logprobs

    expected = reply()
    with warm():
        assert reply() == expected


def test_phi_hears_a_long_sound_in_parts_and_resizes_as_it_was_trained(folders, inputs):
    logits, _ = sensed_by_oracle(folders["phi"], inputs["phi", "long"], 1, "speech-lora")
    with load(folders["phi"]) as llm:
        np.testing.assert_allclose(llm.logits(asked([], [LONG])), logits, rtol=0, atol=1e-3)
        for n, image in enumerate(RESIZED):
            prompt, wanted = llm._processor.encode(asked([image], []), {}), inputs["phi", n]
            assert prompt.ids == wanted["input_ids"][0].tolist()
            ours = np.stack([frame.patches for frame in prompt.encoder_inputs.frames])
            ours = ours.reshape(-1, 32, 32, 3, 2, 2).transpose(0, 3, 1, 4, 2, 5)
            theirs = wanted["image_pixel_values"][0].reshape(ours.shape)
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=2 * 2 / 255)


def test_phi_in_microsofts_own_layout(folders, expected, tmp_path):
    """By the names that transformers' conversion script replaces."""
    folder = shutil.copytree(folders["phi"], tmp_path / "phi")
    names = {
        r"(^model\.layers.*_proj)": r"\1.base_layer",
        r"(feed_forward_\w+)\.gate_up_proj": r"\1.net.0.linear",
        r"(feed_forward_\w+)\.down_proj": r"\1.net.2",
        r"(encoders.*self_attn)\.o_proj": r"\1.linear_out",
        r"(encoders.*self_attn)\.([qkv])_proj": r"\1.linear_\2",
        "img_projection_up": "img_projection.0",
        "img_projection_down": "img_projection.2",
        "global_img_feature_extensor": "glb_GN",
        "sub_img_feature_extensor": "sub_GN",
        r"up_proj_for_(vision|speech)\w*": r"audio_projection.\1.0",
        r"down_proj_for_(vision|speech)\w*": r"audio_projection.\1.2",
    }
    tensors = load_file(folder / "model.safetensors")
    for ours, theirs in names.items():
        tensors = {re.sub(ours, theirs, name): values for name, values in tensors.items()}
    for own in ("vision", "speech"):
        for name, values in load_file(folder / f"{own}-lora/adapter_model.safetensors").items():
            tensors[name.removeprefix("base_model.model.").replace(".w", f".{own}.w")] = values
        shutil.rmtree(folder / f"{own}-lora")
        edit_json(folder / "config.json", **{f"{own}_lora": {"lora_alpha": 8}})
    save_file(tensors, folder / "model.safetensors")
    audio = {"attention_dim": 64, "attention_heads": 2, "linear_units": 96, "num_blocks": 2}
    audio["nemo_conv_settings"] = {"conv_channels": 32}
    audio["relative_attention_bias_args"] = {"t5_bias_max_distance": 20}
    token = json.loads((folder / "config.json").read_text())["audio_config"]["audio_token_id"]
    older = {"audio_processor": {"config": audio | {"audio_token_id": token}}}
    edit_json(folder / "config.json", "audio_config", model_type="phi4mm", **older)
    with load(folder) as llm:
        logits = llm.logits(asked(*CASES["both"][:2]))
    np.testing.assert_allclose(logits, expected["phi"]["both"][0], rtol=0, atol=1e-3)


def test_gemma_in_bfloat16_as_it_is_published(folders, inputs, tmp_path):
    folder = shutil.copytree(folders["gemma"], tmp_path / "gemma")
    edit_tensors(folder, lambda tensors: {name: x.bfloat16() for name, x in tensors.items()})
    wanted, _ = sensed_by_oracle(folder, inputs["gemma", "both"], 1, None)
    with load(folder) as llm:
        np.testing.assert_allclose(llm.logits(asked(*CASES["both"][:2])), wanted, rtol=0, atol=1e-3)


def test_gemma_with_an_adapter_on_all_linear_maps(folders, inputs, tmp_path):
    folder = shutil.copytree(folders["gemma"], tmp_path / "gemma")
    model = transformers.Gemma4ForConditionalGeneration.from_pretrained(folder)
    lora = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    peft.get_peft_model(model, lora).save_pretrained(folder / "lora")
    wanted, _ = sensed_by_oracle(folder, inputs["gemma", "text"], 1, "lora")
    tensors = load_file(path := folder / "lora" / "adapter_model.safetensors")
    untrained = re.compile(r"(audio_tower|embed_audio)\..*lora_B")
    save_file({name: x * (not untrained.search(name)) for name, x in tensors.items()}, path)
    heard, _ = sensed_by_oracle(folder, inputs["gemma", "a sound"], 1, "lora")
    senses = {"vision": True, "audio": True}
    with jaxinfer.load(folder, engine=ENGINE, model=senses, adapters={"a": folder / "lora"}) as llm:
        for case, expected in [("text", wanted), ("a sound", heard)]:
            logits = llm.logits(asked(*CASES[case][:2]), adapter="a")
            np.testing.assert_allclose(logits, expected, rtol=0, atol=1e-3)
        for ask in (llm.logits, llm.generate):
            with pytest.raises(jaxinfer.Error, match=r"'a' changes the vision tower, as in model"):
                ask(asked([WIDE], []), adapter="a")


def test_phi_sees_without_its_adapter_only_if_its_config_says_so(folders, tmp_path):
    folder = shutil.copytree(folders["phi"], tmp_path / "phi")
    shutil.rmtree(folder / "vision-lora")
    with pytest.raises(jaxinfer.Error, match=r"left out: .* lacks its vision adapter"):
        load(folder)
    stated = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(stated | {"vision_lora": None}))
    bundle = read_source(str(folder))
    assert bundle.info.vision and not bundle.within("adapters.vision.").tensors
    assert bundle.within("adapters.audio.").tensors


def test_what_gemma_cannot_take_is_named(folders):
    only_audio = {"audio": True, "vision": False}
    with jaxinfer.load(folders["gemma"], model=only_audio, engine=ENGINE) as llm:
        assert not any("vision" in name for name in llm._processor.plan.sharding.bundle.tensors)
        prompt = llm._processor.encode(asked([], [LONG]), {})
        assert [frame.tokens for frame in prompt.encoder_inputs.frames] == [525, 525]
        for given, message in [
            ({"images": WIDE}, "model.vision is off"),
            ({"audios": SOUND[:100]}, "shorter than 20 ms"),
            ({"audios": b"RIFF"}, "damaged"),
            ({"audios": np.tile(LONG, 3)}, "longer than the 123 s"),
        ]:
            with pytest.raises(jaxinfer.Error, match=message):
                llm.generate("What is it?", **given)


def test_the_server_and_the_command_line(folders, expected, command, tmp_path):
    (tmp_path / "a.wav").write_bytes(wav := recorded(SOUND[:9000], "wav", "pcm_f32le"))
    sound = {"data": base64.b64encode(wav).decode(), "format": "wav"}
    url = "data:image/png;base64," + base64.b64encode(encoded(TALL)).decode()
    (turn,) = asked([TALL], [SOUND])
    turn["content"][1] = {"type": "image_url", "image_url": {"url": url}}
    turn["content"][2] = {"type": "input_audio", "input_audio": sound}
    settings = ["model.vision=true", "model.audio=true", "engine.precision=exact"]
    settings += ["engine.max_concurrency=1", "engine.max_context=1024", "server.model_id=m"]
    with serving(folders["phi"], tmp_path / "log", *settings) as server:
        how = {"max_tokens": 6, "temperature": 0, "extra_body": {"ignore_eos": True}}
        out = server.client().chat.completions.create(model="m", messages=[turn], **how)
        assert server.client().models.retrieve("m").input_modalities == ["text", "image", "audio"]
    with load(folders["phi"]) as llm:
        assert out.choices[0].message.content == llm.tokenizer.decode(expected["phi"]["both"][1])
        reply = llm.generate("Hi", audios=wav, max_tokens=6).token_ids
    flags = "--prompt=Hi", "--max-tokens=6", "--print-token-ids", "--set=engine.precision=exact"
    status, _, said = command("run", folders["phi"], *flags, "--audio", tmp_path / "a.wav")
    assert (status, said.splitlines()[-1]) == (0, " ".join(map(str, reply)))


def assert_twins(source, folder):
    with load(source) as twin, load(folder) as llm:
        for name in ("a sound", "both", "text"):
            prompt = asked(*CASES[name][:2])
            np.testing.assert_allclose(llm.logits(prompt), twin.logits(prompt), rtol=0, atol=1e-3)


@pytest.mark.exhaustive(when=lambda provider: provider == "default")
@EXPORTS
@pytest.mark.parametrize("provider", ["cpu", "default"])
def test_gemma_as_mobius_exports_it(tmp_path, provider):
    hearing = {"attention_chunk_size": 6, "attention_context_left": 7, "attention_logit_cap": 3.0}
    source = save_gemma(tmp_path / "source", standardize=False, hearing=hearing)
    assert_twins(source, export_gemma(source, tmp_path / "onnx", provider))


@EXPORTS
@pytest.mark.exhaustive
def test_phi_as_a_genai_folder(folders, tmp_path):
    assert_twins(folders["phi"], folder := export_phi(folders["phi"], tmp_path / "onnx", "fp32"))
    # Tracing has fixed the length of the speech graph's mask, so only its config.json tells.
    (folder / "config.json").rename(kept := tmp_path / "config.json")
    assert (
        "Put the model's config.json beside it" in read_source(str(folder)).info.left_out["audio"]
    )
    stated = json.loads(kept.read_text())
    edit_json(folder / "config.json", audio_config=stated["audio_config"] | {"chunk_size": 4})
    assert "chunk_size 4" in read_source(str(folder)).info.left_out["audio"]
    (file := folder / "speech.onnx_adapter").write_bytes(file.read_bytes()[:-900])
    with pytest.raises(jaxinfer.Error, match="is not an adapter of ONNX Runtime"):
        load(folder)


@pytest.mark.exhaustive
@EXPORTS
def test_phi_with_int4_adapters_and_fused_attention(folders, tmp_path):
    folder = export_phi(folders["phi"], tmp_path / "onnx", "int4", is_fused=True)
    wanted = adapted_logits(folder, "vision", ids := list(range(40, 60)))
    with load(folders["phi"]) as twin:
        towers = dict(twin._processor.plan.sharding.bundle.within("vision.").read_tensors())
        towers |= dict(twin._processor.plan.sharding.bundle.within("audio.").read_tensors())
    with load(folder) as llm:
        np.testing.assert_allclose(llm.logits(ids, adapter="vision"), wanted, rtol=0, atol=1e-3)
        assert np.abs(llm.logits(ids) - wanted).max() > 0.1
        for sense in ("vision.", "audio."):
            for name, tensor in llm._processor.plan.sharding.bundle.within(sense).read_tensors():
                np.testing.assert_array_equal(tensor.decode(), towers.pop(name).decode(), name)
    assert not towers
