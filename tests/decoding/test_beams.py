import json
from itertools import pairwise

import numpy as np
import pytest

import jaxinfer
from tests.engine.test_loop import BLOCK_BYTES, wait_until_idle
from tests.support.onnx_files import build_onnx
from tests.support.oracle import random_ids
from tests.support.tiny import edit_json

EXACT = {"precision": "exact"}


def replies(llm, prompt, **options):
    out = llm.generate(prompt, **options)
    return [reply.token_ids for reply in (out, *out.others)]


def test_the_sequences_that_onnxruntime_genai_publishes(data):
    case = json.loads((data / "onnx" / "expected.json").read_text())["tiny-random-gpt2-fp32"][
        "beam"
    ]
    search = {"num_beams": case["num_beams"], "length_penalty": case["length_penalty"]}
    with jaxinfer.load(data / "onnx" / "tiny-random-gpt2-fp32", engine=EXACT) as llm:
        outs = llm.generate_batch(case["input_ids"], max_tokens=case["max_length"] - 12, **search)
    assert [p + out.token_ids for p, out in zip(case["input_ids"], outs, strict=True)] == case[
        "expected"
    ]


@pytest.fixture(scope="module")
def twins(tiny, llm, tmp_path_factory):
    """With a common token as its end, so that beams finish at different lengths."""
    genai = pytest.importorskip("onnxruntime_genai")
    folder = build_onnx(tiny, tmp_path_factory.mktemp("beams") / "onnx", "fp32")
    end = int(np.bincount(llm.logits(random_ids(200)).argmax(axis=1)).argmax())
    config = json.loads((path := folder / "genai_config.json").read_text())
    edit_json(path, model=config["model"] | {"eos_token_id": end, "pad_token_id": end})
    with jaxinfer.load(folder, engine=EXACT) as ours:
        yield ours, genai.Model(str(folder)), end


@pytest.mark.parametrize(
    "search",
    [
        {"num_beams": 4, "num_return_sequences": 4},
        {"num_beams": 3, "num_return_sequences": 2, "early_stopping": False},
        {"num_beams": 5, "num_return_sequences": 3, "length_penalty": 2.0, "early_stopping": False},
        {"num_beams": 2, "length_penalty": -1.0},
    ],
    ids=str,
)
def test_against_onnxruntime_genai(twins, search):
    import onnxruntime_genai as genai

    ours, theirs, end = twins
    lengths = set()
    for seed in range(6):
        prompt = [token for token in random_ids(58, seed=seed) if token != end]
        params = genai.GeneratorParams(theirs)
        params.set_search_options(
            max_length=len(prompt) + 24, past_present_share_buffer=False, **search
        )
        generator = genai.Generator(theirs, params)
        generator.append_tokens(prompt)
        while not generator.is_done():
            generator.generate_next_token()
        count = search.get("num_return_sequences", 1)
        expected = [generator.get_sequence(i)[len(prompt) :].tolist() for i in range(count)]
        actual = replies(ours, prompt, max_tokens=24, **search)
        assert [[t for t in row if t != end] for row in actual] == [
            [t for t in row if t != end] for row in expected
        ]
        lengths |= set(map(len, actual))
    assert len(lengths) > 1


@pytest.mark.parametrize("batching", ["continuous", "static"])
def test_beams_share_pages_and_survive_a_pool_that_holds_one(tiny, llm, batching):
    prompt, options = (
        random_ids(250),
        {"num_beams": 6, "n": 6, "max_tokens": 12, "ignore_eos": True},
    )
    before = llm._pipeline.engine.counters.prefill_tokens
    expected = replies(llm, prompt, **options, no_repeat_ngram_size=2, cache_salt=batching)
    assert llm._pipeline.engine.counters.prefill_tokens - before == len(prompt)
    assert all(len(set(pairwise(row))) == len(row) - 1 for row in expected)
    tight = {"context_capacity": 8 * BLOCK_BYTES, "max_concurrency": 2, "batching": batching}
    with jaxinfer.load(tiny, engine=EXACT | tight) as crowded:
        for out in crowded.generate_batch([prompt] * 2, **options, no_repeat_ngram_size=2):
            assert [reply.token_ids for reply in (out, *out.others)] == expected
        assert crowded._pipeline.engine.usage.preemptions > 0
        wait_until_idle(crowded)
