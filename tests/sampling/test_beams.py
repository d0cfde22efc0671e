import json
from itertools import pairwise

import numpy as np
import pytest

import jaxinfer
from jaxinfer.converters.onnx.genai import read_genai_config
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
def built(tiny, llm, tmp_path_factory):
    """With a common token as its end, so that beams finish at different lengths."""
    folder = build_onnx(tiny, tmp_path_factory.mktemp("beams") / "onnx", "fp32")
    end = int(np.bincount(llm.logits(random_ids(200)).argmax(axis=1)).argmax())
    config = json.loads((path := folder / "genai_config.json").read_text())
    edit_json(path, model=config["model"] | {"eos_token_id": end, "pad_token_id": end})
    return folder, end


@pytest.fixture(scope="module")
def twins(built):
    import onnxruntime_genai as genai

    folder, end = built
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


def test_the_files_search_applies_when_only_the_request_asks_for_it(twins, built):
    ours, _, _ = twins
    overlay = {"search": {"length_penalty": 3.0, "early_stopping": False, "top_k": 2}}
    prompts, usual = [random_ids(9, seed=seed) for seed in range(4)], {"max_tokens": 24, "seed": 1}

    def ask(llm, **options):
        return [out.token_ids for out in llm.generate_batch(prompts, **usual, **options)]

    with jaxinfer.load(built[0], model={"overlay": overlay}, engine=EXACT) as tuned:
        stated = ask(ours, num_beams=3, length_penalty=3, early_stopping=False)
        assert ask(tuned, num_beams=3) == stated != ask(ours, num_beams=3)
        assert ask(tuned, temperature=2) == ask(ours, temperature=2, top_k=2)
        assert ask(tuned, temperature=2) != ask(ours, temperature=2, top_k=0)


def test_every_key_of_search_acts_or_is_harmless(twins, built):
    import onnxruntime_genai as genai

    search = genai.GeneratorParams(twins[1]).get_search_options()
    search = {
        key: int(x) if type(x) is float and x.is_integer() else x for key, x in search.items()
    }
    read = read_genai_config(built[0] / "genai_config.json", json.dumps({"search": search}))
    idle = {key.removeprefix("search.") for key in read.without_effect if key.startswith("search.")}
    # onnxruntime-genai itself does nothing with the last, and the first is for transducers.
    assert idle <= {"blank_penalty", "batch_size", "past_present_share_buffer", "diversity_penalty"}
    assert len(search) > 12


@pytest.mark.parametrize("batching", ["continuous", "static"])
def test_beams_share_pages_and_survive_a_pool_that_holds_one(tiny, llm, batching):
    prompt, options = (
        random_ids(250),
        {"num_beams": 6, "n": 6, "max_tokens": 12, "ignore_eos": True},
    )
    before = llm._processor.engine.counters.prefill_tokens
    expected = replies(llm, prompt, **options, no_repeat_ngram_size=2, cache_salt=batching)
    assert llm._processor.engine.counters.prefill_tokens - before == len(prompt)
    assert all(len(set(pairwise(row))) == len(row) - 1 for row in expected)
    tight = {"context_capacity": 8 * BLOCK_BYTES, "max_concurrency": 2, "batching": batching}
    with jaxinfer.load(tiny, engine=EXACT | tight) as crowded:
        for out in crowded.generate_batch([prompt] * 2, **options, no_repeat_ngram_size=2):
            assert [reply.token_ids for reply in (out, *out.others)] == expected
        assert crowded._processor.engine.usage.preemptions > 0
        wait_until_idle(crowded)
