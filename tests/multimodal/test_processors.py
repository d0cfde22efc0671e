"""Each key of a processor's files, and towers of random sizes, against transformers."""

import copy
import inspect
import json
import random
import re

import numpy as np
import pytest
import transformers

import jaxinfer
from jaxinfer.converters import towers
from jaxinfer.converters.text_files import with_audio_files
from jaxinfer.models.registry import TOWERS, find_family
from jaxinfer.multimodal.qwen import QwenVisionProcessor
from tests.multimodal.test_models import pixel_values
from tests.multimodal.test_senses import NOISE, SOUND, asked
from tests.support.senses import save_gemma, save_phi, sensed_by_oracle
from tests.support.tiny import ABSENT, drawn, edit_json
from tests.support.vision import film, picture, processed, save_seeing

pytestmark = [pytest.mark.usefixtures("hasty"), pytest.mark.filterwarnings("ignore::UserWarning")]

HARMLESS = {
    "what is returned, and where": """data_format device return_tensors disable_grouping
        return_metadata return_attention_mask""",
    "of the input, which is decoded here": "input_data_format do_convert_rgb video_metadata",
    "whether the caller has sampled the frames": "do_sample_frames",
    "these processors do not read them": """default_to_square crop_size do_center_crop do_pad
        pad_size image_seq_length audio_seq_length audio_ms_per_token""",
    "transformers fails unless the model's config agrees": """patch_size temporal_patch_size
        merge_size num_prompts""",
    "it fills only what is masked": "padding_value",
    "read with the tokenizer": "chat_template",
}
HARMLESS_IN = {
    # Gemma takes no video, and sizes by tokens. Its weights show the bins, noise is for training,
    # and preemphasis is refused.
    "gemma4": """video_processor size feature_size dither preemphasis_htk_flavor""",
    "phi4_multimodal": "do_resize",  # it always does
    # The weights show the bins, and the model's config has its blank and its kind of decoder.
    "parakeet_ctc": "feature_size blank_token decoder_type",
    "nemotron_asr_streaming": "feature_size blank_token",
    "nemotron3_5_asr": "feature_size blank_token decoder_type",
}
VALUES = [False, True, 2, 0.5, 5000, [3], [0.1, 0.2, 0.3], {"longest_edge": 9000}, {"a": 1}, "x"]

COLOURS = {
    "image_mean": [ABSENT, 0.3, [0.4, 0.5, 0.6]],
    "image_std": [ABSENT, [0.3, 0.25, 0.2]],
    "do_normalize": [ABSENT, True, True, False, None],
    "rescale_factor": [ABSENT, ABSENT, 1 / 200],
    "do_center_crop": [ABSENT, False],
    "do_pad": [ABSENT, True],
}
QWEN_SIZES = {
    "size": [ABSENT, *({"shortest_edge": n, "longest_edge": 9 * n} for n in (3000, 9000))],
    "min_pixels": [ABSENT, ABSENT, None, 2000, 30_000],
    "max_pixels": [ABSENT, ABSENT, 30_000],
}
SAMPLING = {
    "fps": [ABSENT, 1, 3.5],
    "min_frames": [ABSENT, 6],
    "max_frames": [ABSENT, 7, 10],
    "cap_pixels_per_frame": [ABSENT, False, True],
    "max_video_tokens": [ABSENT, 6, 60],
}
QWEN = {
    "num_heads": [2, 4],
    ("patch_size", "spatial_merge_size"): [(14, 2), (16, 2), (28, 1), (10, 3)],
    "temporal_patch_size": [2, 2, 1, 3],
    "rope_parameters": [ABSENT, {"rope_type": "axial", "rope_theta": 50.0}],
}
WINDOWS = {"window_size": [56, 112], "fullatt_block_indexes": [[], [0, 2]]}
WINDOWS["tokens_per_second"] = [1, 4, 25]
DEEP = {"num_position_embeddings": [4, 36, 400], "deepstack_visual_indexes": [[], [1], [2, 0]]}
GEMMA_VISION = {
    "num_key_value_heads": [1, 2],
    "head_dim": [16, 32],
    "rms_norm_eps": [ABSENT, 1e-2],
    "pooling_kernel_size": [2, 3, 4],
    "use_clipped_linears": [True, False],
    "standardize": [True, False],
    "attention_bias": [False, True],
    "rope_parameters": [ABSENT, {"rope_type": "axial", "rope_theta": 7.0}],
}
GEMMA_AUDIO = {
    ("attention_chunk_size", "attention_context_left"): [(12, 13), (4, 5), (7, 8)],
    "attention_logit_cap": [ABSENT, 2.0],
    "conv_kernel_size": [ABSENT, 3],
    "residual_weight": [ABSENT, 0.8],
    "rms_norm_eps": [ABSENT, 1e-2],
    "gradient_clipping": [ABSENT, 2.0],
    "use_clipped_linears": [True, False],
    "subsampling_conv_channels": [[128, 8], [64, 16]],
}
PHI_VISION = {"feature_layer": [-2, -1, 1], "num_attention_heads": [2, 4]}
PHI_AUDIO = {"kernel_size": [1, 3, 5], "bias_max_distance": [3, 50], "left_chunk": [0, 18]}
PHI_AUDIO["num_attention_heads"] = [2, 4]


def write_processors(rng, folder, image, other, section):
    """In one of the layouts that transformers has had."""
    for path in folder.glob("*processor_config.json"):
        path.unlink()
    if rng.random() < 0.5:
        edit_json(folder / "processor_config.json", image_processor=image, **{section: other})
    elif section != "video_processor":
        edit_json(folder / "preprocessor_config.json", **image | other)
    else:
        edit_json(folder / "preprocessor_config.json", **image)
        edit_json(folder / "video_preprocessor_config.json", **other)


def random_qwen(rng, folder, family):
    tower = drawn(rng, QWEN | (WINDOWS if family == "qwen2_5_vl" else DEEP))
    save_seeing(folder, family, **tower)
    text = json.loads((folder / "config.json").read_text())["text_config"]
    edit_json(folder / "config.json", text_config=text | {"max_position_embeddings": 4096})
    shared = {key: tower[key] for key in ("patch_size", "temporal_patch_size")}
    shared |= drawn(rng, COLOURS) | {"merge_size": tower["spatial_merge_size"]}
    if family != "qwen2_5_vl":  # whose two processors have other defaults
        shared |= {key: shared.get(key) or 0.4 for key in ("image_mean", "image_std")}
    image, video = shared | drawn(rng, QWEN_SIZES), shared | drawn(rng, QWEN_SIZES | SAMPLING)
    if family == "qwen2_5_vl" and "fps" not in video:
        video |= drawn(rng, {"num_frames": [ABSENT, 5, 8]})
    write_processors(rng, folder, image, video, "video_processor")
    size = rng.randint(20, 90), rng.randint(20, 90)
    frames = [picture(*size, seed=n) for n in range(rng.randint(9, 20))]
    return [picture(rng.randint(20, 200), rng.randint(20, 200))], [(frames, rng.choice([4, 5]))], []


def random_gemma(rng, folder, _):
    vision, audio = drawn(rng, GEMMA_VISION), drawn(rng, GEMMA_AUDIO)
    save_gemma(folder, hearing=audio, seeing=vision, num_kv_shared_layers=0)
    image = drawn(rng, COLOURS | {"max_soft_tokens": [70, 140]})
    image |= {"patch_size": 4, "pooling_kernel_size": vision["pooling_kernel_size"]}
    mel = drawn(rng, {"padding_value": [ABSENT, 1.0], "preemphasis_htk_flavor": [ABSENT, False]})
    mel["feature_size"] = audio["subsampling_conv_channels"][0]
    write_processors(rng, folder, image, mel, "feature_extractor")
    shown = picture(rng.randint(5, 200), rng.randint(5, 200))
    return [shown], [], [SOUND[: rng.randint(400, 20_000)]]


def random_phi(rng, folder, _):
    """Its pictures need no resizing, which torchvision would round otherwise than Pillow."""
    save_phi(folder, drawn(rng, PHI_AUDIO), drawn(rng, PHI_VISION))
    sizes = {"size": [64, {"height": 64, "width": 64}], "dynamic_hd": [ABSENT, 4]}
    image = drawn(rng, COLOURS | sizes) | {"patch_size": 2}
    write_processors(rng, folder, image, {"padding_value": 1.0}, "audio_processor")
    sides = rng.sample([rng.choice([64, 128]), rng.randint(10, 128)], 2)
    return [picture(*sides)], [], [(SOUND + NOISE[: len(SOUND)])[: rng.randint(400, 20_000)]]


MAKERS = dict.fromkeys(["qwen2_5_vl", "qwen3_vl"], random_qwen)
MAKERS |= {"gemma4": random_gemma, "phi4_multimodal": random_phi}
SEEDS = [0]  # more of them search further


def conversation(pictures, videos, sounds):
    (turn,) = asked(pictures, sounds)
    turn["content"] += [{"type": "video", "video": film(*video)} for video in videos]
    return [turn]


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    """By family and seed: a folder, a prompt and transformers' inputs. By family: its keys."""
    made, jobs = {}, []
    for family, seed in ((family, seed) for family in MAKERS for seed in SEEDS):
        folder, rng = tmp_path_factory.mktemp(family), random.Random(f"{family} {seed}")
        pictures, videos, sounds = given = MAKERS[family](rng, folder, family)
        made[family, seed] = folder, (messages := conversation(*given))
        jobs.append((folder, messages, pictures, [(np.stack(f), r) for f, r in videos], sounds))
    results = iter(processed(jobs + [made[family, SEEDS[0]][:1] for family in MAKERS]))
    cases = {case: (*own, next(results)) for case, own in made.items()}
    return cases | dict(zip(MAKERS, results, strict=True))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("family", MAKERS)
def test_a_random_tower_against_transformers(cases, family, seed):
    folder, messages, inputs = cases[family, seed]
    senses = {"vision": True, "audio": not family.startswith("qwen")}
    engine = {"precision": "exact", "max_context": 4096, "max_concurrency": 1}
    with jaxinfer.load(folder, model=senses, engine=engine) as llm:
        assert llm._processor.encode(messages, {}).ids == inputs["input_ids"][0].tolist()
        if "pixel_values_videos" in inputs:  # torchvision's resizing rounds otherwise than Pillow's
            ours = pixel_values(llm, messages)[1][len(inputs["pixel_values"]) :].astype(np.float32)
            tower = llm._processor.plan.encoders.towers["vision"].network
            level = 1 / 255 / min(tower.config.image_std)
            np.testing.assert_allclose(ours, inputs["pixel_values_videos"], 0, 2.01 * level)
            inputs = inputs | {"pixel_values_videos": ours}
        logits = llm.logits(messages)
    adapter = "vision-lora" if family == "phi4_multimodal" else None
    np.testing.assert_allclose(logits, sensed_by_oracle(folder, inputs, 1, adapter)[0], 0, 1e-3)


def test_qwens_images_get_transformers_sizes_in_any_range_of_pixels(seeing):
    config = json.loads((seeing["qwen2_5_vl"] / "config.json").read_text())
    kind, rng = TOWERS["qwen2.5"], random.Random(0)
    for _ in range(40):
        own = drawn(rng, QWEN_SIZES | {"min_pixels": [ABSENT, 30_000, 60_000]}) | {"do_pad": False}
        fields = kind.read_config(config, {"image": own, "video": own})
        sizes = towers.configure(kind.name, fields, "")
        media_processor = QwenVisionProcessor(sizes, kind.model_type(sizes).most_tokens, 10**6)
        image = picture(rng.choice([3, 50, 400]), rng.randint(20, 500))
        expected = transformers.Qwen2VLImageProcessorPil(**copy.deepcopy(own))([image])
        (frame,) = media_processor.image(image).frames
        assert [2 * n for n in frame.sizes] == list(expected["image_grid_thw"][0][1:]), own


def unlisted(family, sections, folder, read):
    """The keys that are read the same whatever their value, and are not listed as harmless."""

    def outcome(section, **own):
        files = {name: {"do_normalize": True, "image_mean": 0.7} for name in sections if name}
        files |= {section: files[section] | own} if section else own
        (folder / "processor_config.json").write_text(json.dumps(files))
        try:
            return read()
        except jaxinfer.Error as error:
            return "refused" if re.search("|".join(own), str(error)) else outcome(section)

    listed = {*" ".join(HARMLESS.values()).split(), *HARMLESS_IN.get(family, "").split()}
    return [
        (section, key)
        for section, keys in sections.items()
        for key in (keys - listed if section not in listed else ())
        if all(outcome(section, **{key: value}) == outcome(section) for value in VALUES)
    ]


@pytest.mark.parametrize("family", MAKERS)
def test_every_key_of_a_towers_processors_acts_or_is_refused_or_is_harmless(
    cases, tmp_path, family
):
    config = json.loads((cases[family, SEEDS[0]][0] / "config.json").read_text())
    config["vision_config"].pop("pooling_kernel_size", None)

    def read():
        given, kinds = towers.processors(tmp_path), towers.kinds_of(find_family(family))
        return [towers.configure(k.name, k.read_config(config, given), "") for k in kinds]

    assert not unlisted(family, cases[family], tmp_path, read)


@pytest.mark.parametrize(
    ("family", "whole", "extractor"),
    [
        ("parakeet_ctc", "Parakeet", "Parakeet"),
        ("nemotron_asr_streaming", "NemotronAsrStreaming", "NemotronAsrStreaming"),
        ("nemotron3_5_asr", "Nemotron3_5Asr", "NemotronAsrStreaming"),
    ],
)
def test_and_every_key_of_a_conformers(tmp_path, family, whole, extractor):
    def keys(name):
        given = inspect.signature(getattr(transformers, name).__init__).parameters
        return given.keys() - {"self", "kwargs", "feature_extractor", "tokenizer"}

    def read():
        return find_family(family).configure(with_audio_files(tmp_path, config))

    config = json.loads(transformers.AutoConfig.for_model(family).to_json_string(use_diff=False))
    sections = {None: keys(f"{whole}Processor")}
    sections["feature_extractor"] = keys(f"{extractor}FeatureExtractor")
    assert not unlisted(family, sections, tmp_path, read)


def test_a_streaming_conformer_looks_ahead_by_the_first_that_its_processor_supports():
    config = transformers.AutoConfig.for_model("nemotron_asr_streaming").to_dict()
    config["processor"] = {"supported_num_lookahead_tokens": [6, 13]}
    assert find_family(config["model_type"]).configure(config)["lookahead"] == 6


def test_a_video_processor_that_differs_refuses_only_videos(tmp_path):
    folder = save_seeing(tmp_path, "qwen3_vl")
    edit_json(folder / "video_preprocessor_config.json", image_mean=[0.1, 0.1, 0.1])
    with jaxinfer.load(folder, model={"vision": True}) as llm:
        assert llm._processor.encode(asked([picture(64, 64)], []), {}).encoder_inputs.frames
        with pytest.raises(jaxinfer.Error, match=r"video processor .* image_mean \(0.1, 0.1"):
            llm.generate("", videos=film([picture(64, 64)] * 4))
