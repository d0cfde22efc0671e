"""A generation_config.json means what it does in transformers."""

import json
import random
import shutil

import pytest
import torch
import transformers

import jaxinfer
from jaxinfer.converters.generation_config import read_generation
from tests.models.test_encoder_decoders import START, saved  # noqa: F401
from tests.support.oracle import load_oracle, random_ids
from tests.support.tiny import EOS, edit_json

EXACT = {"precision": "exact"}

HARMLESS = {
    "speed and memory": """use_cache cache_implementation cache_config max_cache_len max_time
        compile_config disable_compile continuous_batching_config low_memory prefill_chunk_size""",
    "speculation": """use_mtp is_assistant num_assistant_tokens num_assistant_tokens_schedule
        assistant_confidence_threshold prompt_lookup_num_tokens max_matching_ngram_size
        assistant_early_exit assistant_lookbehind target_lookbehind assistant_ensemble_weight
        speculation_type""",
    "what is returned, which a request says": """num_return_sequences output_attentions
        output_hidden_states output_scores output_logits return_dict_in_generate""",
    "padding, and empty prompts": "pad_token_id bos_token_id",
    "only with num_beam_groups, which is refused": "diversity_penalty",
    "logits that are not finite fail the request": "remove_invalid_values",
    "about the file": "_from_model_config transformers_version",
}


def test_every_key_acts_or_is_refused_or_is_harmless(tmp_path):
    def read(**keys):
        (tmp_path / "generation_config.json").write_text(json.dumps(keys))
        try:
            return read_generation(tmp_path, {}, [])
        except jaxinfer.Error:
            return None

    def matters(key):
        return any(
            read(**others | {key: value}) not in (read(**others), None)
            for others in ({"num_beams": 2}, {"do_sample": True})
            for value in (True, 3, 0.5, "x", [3], [[3]], [[[3], 1.0]])
        )

    idle = {key for key in vars(transformers.GenerationConfig()) if not matters(key)}
    assert idle == set(" ".join(HARMLESS.values()).split())


def test_a_config_of_barts_oldest_kind(tmp_path):
    old = {"decoder_start_token_id": 2, "bos_token_id": 0, "force_bos_token_to_be_generated": True}
    forced = transformers.GenerationConfig.from_model_config(dict(old)).forced_bos_token_id
    assert read_generation(tmp_path, old, []).opening_token_ids == (2, forced)


def test_a_decoder_that_has_saved_a_start_token_stays_a_decoder(tmp_path):
    config = {"model_type": "llama", "max_new_tokens": 8, "min_new_tokens": 2}
    with_start = read_generation(tmp_path, config | {"decoder_start_token_id": 1}, [])
    assert with_start == read_generation(tmp_path, config, [])


def random_settings(rng, reply, is_encoder_decoder):
    """They touch the tokens that the model would otherwise give."""

    def phrase():
        start = rng.randrange(8)
        return reply[start : start + rng.randint(1, 3)]

    choices = {
        "eos_token_id": [EOS, *rng.sample(reply[2:], 3)],
        "suppress_tokens": rng.sample(reply, 2),
        "begin_suppress_tokens": reply[:1],
        "bad_words_ids": [phrase(), phrase(), [EOS]],
        "sequence_bias": [[phrase(), rng.uniform(-4, 4)] for _ in range(3)],
        "repetition_penalty": rng.uniform(0.8, 1.6),
        "encoder_repetition_penalty": rng.uniform(0.7, 1.6),
        "no_repeat_ngram_size": rng.randint(1, 3),
        "encoder_no_repeat_ngram_size": rng.randint(1, 2),
        "min_length": 6 + 40 * (not is_encoder_decoder),
        "min_new_tokens": rng.randint(2, 6),
        "max_new_tokens": rng.randint(8, 14),
        "forced_bos_token_id": 7,
        "forced_eos_token_id": EOS,
        "renormalize_logits": True,
    }
    settings = {"eos_token_id": EOS, "max_length": 14 + 40 * (not is_encoder_decoder)}
    settings |= {key: value for key, value in choices.items() if rng.random() < 0.4}
    if rng.random() < 0.7:
        settings |= {"num_beams": rng.randint(2, 4), "eos_token_id": choices["eos_token_id"]}
        settings["length_penalty"] = rng.choice([-1.0, 0.0, 0.6, 1.0, 2.0])
        settings["early_stopping"] = rng.choice([None, True, False, "never"])
    return settings | ({"decoder_start_token_id": START} if is_encoder_decoder else {})


@pytest.mark.exhaustive(when=lambda seeds: len(seeds) > 6)
@pytest.mark.parametrize("seeds", [range(6), range(6, 80)], ids=["few", "many"])
@pytest.mark.parametrize("family", ["llama", "bart"])
def test_random_settings_against_transformers(family, seeds, tiny, saved, tmp_path):  # noqa: F811
    source, oracle = (tiny, load_oracle(tiny)) if family == "llama" else saved(family)
    folder, is_bart = shutil.copytree(source, tmp_path / "model"), family == "bart"
    for seed in seeds:
        prompt = torch.tensor([random_ids(40, seed=seed)])
        start = 1 if is_bart else 40
        plain = oracle.generate(prompt, max_new_tokens=12, min_new_tokens=12)[0, start:].tolist()
        settings = random_settings(random.Random(seed), plain, is_bart)
        (folder / "generation_config.json").write_text(json.dumps(settings))
        count = settings.get("num_beams", 1)
        theirs = transformers.GenerationConfig(
            **settings, num_return_sequences=count, pad_token_id=260
        )
        start += is_bart and "forced_bos_token_id" in settings
        expected = oracle.generate(prompt, generation_config=theirs)[:, start:].tolist()
        with jaxinfer.load(folder, engine=EXACT) as llm:
            out = llm.generate(prompt[0].tolist(), num_return_sequences=count)
        for reply, tokens in zip((out, *out.others), expected, strict=True):
            ours = reply.token_ids
            assert ours + [260] * (len(tokens) - len(ours)) == tokens, (seed, settings)


def test_saved_beams_yield_to_a_request_that_they_cannot_serve(llm, tiny_copy):
    edit_json(tiny_copy / "generation_config.json", num_beams=3)
    prompt, usual = random_ids(20), {"max_tokens": 12, "seed": 1}
    with jaxinfer.load(tiny_copy, engine=EXACT) as beaming:
        searched = beaming.generate(prompt, **usual).token_ids
        assert searched == llm.generate(prompt, **usual, num_beams=3).token_ids
        assert searched != llm.generate(prompt, **usual).token_ids
        for options in (
            {"num_beams": 1},
            {"temperature": 1},
            {"top_k": 5},
            {"n": 4},
            {"logprobs": 1},
            {"regex": "[a-z]+"},
        ):
            ours, plain = (m.generate(prompt, **usual, **options) for m in (beaming, llm))
            assert ours.token_ids == plain.token_ids


def test_saved_filters_apply_when_only_the_request_samples(llm, tiny_copy):
    edit_json(tiny_copy / "generation_config.json", top_k=3, temperature=4.0)
    usual = {"max_tokens": 12, "seed": 1}
    with jaxinfer.load(tiny_copy, engine=EXACT) as other:
        for asked, meant in [
            ({}, {}),
            ({"temperature": 2}, {"temperature": 2, "top_k": 3}),
            ({"top_p": 0.9}, {"temperature": 4, "top_k": 3, "top_p": 0.9}),
        ]:
            expected = llm.generate([5], **usual, **meant).token_ids
            assert other.generate([5], **usual, **asked).token_ids == expected


def test_an_end_token_and_settings_that_only_the_config_has(llm, tiny_copy):
    reply = llm.generate([5], max_tokens=9, repetition_penalty=2).token_ids
    (tiny_copy / "generation_config.json").unlink()
    nested = {"eos_token_id": reply[4], "repetition_penalty": 2.0}
    edit_json(tiny_copy / "config.json", "eos_token_id", text_config=nested, max_length=20)
    with jaxinfer.load(tiny_copy, engine=EXACT) as other:
        out = other.generate([5])
        assert (out.token_ids, out.finish_reason) == (reply[: reply.index(reply[4]) + 1], "stop")
        assert len(other.generate([5], ignore_eos=True).token_ids) > 20


def test_stop_strings_a_forced_first_token_and_a_prompt_past_max_length(llm, tiny_copy):
    own = {"stop_strings": "zz", "forced_bos_token_id": 7, "max_length": 5}
    edit_json(tiny_copy / "generation_config.json", **own)
    (z,) = llm.tokenizer.encode("z")
    with jaxinfer.load(tiny_copy, engine=EXACT) as other:
        assert other.generate([5]).token_ids[0] == 7 != llm.generate([5], max_tokens=1).token_ids[0]
        assert other.generate(random_ids(9), logit_bias={z: 100}).stop_string == "zz"


def test_a_forced_end_closes_only_a_reply_of_the_models_own_length(llm, tiny_copy):
    edit_json(tiny_copy / "generation_config.json", max_new_tokens=4, forced_eos_token_id=EOS)
    plain = llm.generate([5], max_tokens=3)
    with jaxinfer.load(tiny_copy, engine=EXACT) as other:
        out = other.generate([5], logprobs=1)
        assert out.token_ids == [x.token_id for x in out.logprobs] == [*plain.token_ids, EOS]
        assert (out.text, out.finish_reason) == (plain.text, "length")
        assert other.generate([5], max_tokens=3).token_ids == plain.token_ids


def test_a_way_of_decoding_that_we_lack_is_refused_by_name(tiny_copy):
    edit_json(tiny_copy / "generation_config.json", do_sample=True, typical_p=0.5, guidance_scale=1)
    with jaxinfer.load(tiny_copy, engine=EXACT) as other:
        with pytest.raises(jaxinfer.Error, match="have typical_p, which"):
            other.generate([5], max_tokens=2)
        assert len(other.generate([5], max_tokens=2, temperature=0).token_ids) == 2
