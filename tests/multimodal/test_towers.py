"""The towers that llama.cpp's converter also takes, against transformers' processors and models."""

import shutil

import numpy as np
import pytest
from transformers.models.gemma4_unified import modeling_gemma4_unified as unified

import jaxinfer
from tests.multimodal.test_senses import GREEDY, SOUND, asked
from tests.support.senses import sensed_by_oracle
from tests.support.tiny import edit_json, fill_vocabulary
from tests.support.towers import SAVERS
from tests.support.vision import picture, processed

pytestmark = [pytest.mark.usefixtures("hasty"), pytest.mark.filterwarnings("ignore::UserWarning")]

ENGINE = {"precision": "exact", "prefill_chunk": 384, "max_concurrency": 4, "max_context": 2048}
PICTURES = [picture(41, 128), picture(64, 37, seed=1)]
# The unified model's processor resizes with torchvision, which rounds otherwise than Pillow.
UNRESIZED = [picture(168, 240), picture(336, 120, seed=1)]
IN_CI = "gemma3", "gemma4_unified", "mistral3"


def given(family):
    sounds = [SOUND[:9000]] if "gemma4" in family else []
    return UNRESIZED if family == "gemma4_unified" else PICTURES, sounds


@pytest.fixture(scope="module")
def subjects(tmp_path_factory, pytestconfig):
    """The folder of each, its logits and its reply."""
    root, names = (
        tmp_path_factory.mktemp("towers"),
        SAVERS if pytestconfig.getoption("exhaustive") else IN_CI,
    )
    folders = {name: SAVERS[name](root / name) for name in names}
    jobs = [(its, asked(*given(n)), given(n)[0], [], given(n)[1]) for n, its in folders.items()]
    pairs = zip(folders.items(), processed(jobs), strict=True)
    with pytest.MonkeyPatch.context() as patch:
        # Its `forward` lets global layers look ahead too, unlike its `generate` and llama.cpp.
        patch.setattr(unified, "create_masks_for_generate", unified.create_masks_for_vision_model)
        return {n: (its, *sensed_by_oracle(its, inputs, 6)) for (n, its), inputs in pairs}


def assert_sees(source, family, logits, reply, atol=1e-3, engine=None, **sections):
    prompt, audio = asked(*given(family)), {"audio": "gemma4" in family}
    with jaxinfer.load(source, model=audio, engine=ENGINE | (engine or {}), **sections) as llm:
        np.testing.assert_allclose(llm.logits(prompt), logits, rtol=0, atol=atol)
        for _ in range(2):  # beside a reply, which leaves a picture less room
            _, out = llm.generate_batch(["Hello", prompt], cache_salt="cold", **GREEDY)
            assert out.token_ids == reply
        assert out.usage.cached_tokens


@pytest.mark.exhaustive(when=lambda family: family not in IN_CI)
@pytest.mark.parametrize("family", SAVERS)
def test_a_model_sees_with_no_setting(subjects, family):
    assert_sees(subjects[family][0], family, *subjects[family][1:])


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", SAVERS)
def test_the_reference_on_two_ranks(subjects, family):
    how = {"engine": {"kernels": "reference"}, "distributed": {"parallel": {"tp": 2}}}
    assert_sees(subjects[family][0], family, *subjects[family][1:], **how)


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", SAVERS)
def test_a_gguf_finds_its_projector(subjects, tmp_path, llama_convert, family):
    """The converter rounds Gemma 3's projection to float16."""
    folder, *expected = subjects[family]
    fill_vocabulary(folder)
    llama_convert(folder, tmp_path / "mmproj-F32.gguf", mmproj=True)
    path = llama_convert(folder, tmp_path / "model-F32.gguf")
    assert_sees(path, family, *expected, atol=1e-2 if family == "gemma3" else 1e-3)


@pytest.mark.parametrize(
    ("file", "change", "engine", "reason"),
    [
        ("preprocessor_config.json", {"do_pan_and_scan": True}, {}, "do_pan_and_scan"),
        ("config.json", {}, {"prefill_chunk": 128}, "reads a picture in one step"),
    ],
)
def test_text_runs_without_a_tower_that_cannot(
    subjects, tmp_path, caplog, file, change, engine, reason
):
    folder = shutil.copytree(subjects["gemma3"][0], tmp_path / "model")
    edit_json(folder / file, **change)
    with jaxinfer.load(folder, engine=ENGINE | engine) as llm:
        assert len(llm.generate("Hello", **GREEDY).token_ids) == 6
        with pytest.raises(jaxinfer.Error, match="is not text"):
            llm.generate(asked(PICTURES, []))
    assert reason in caplog.text
    with pytest.raises(jaxinfer.Error, match=reason):
        jaxinfer.load(folder, model={"vision": True}, engine=ENGINE | engine)
