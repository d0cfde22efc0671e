"""What a Whisper has saved for its generation and its features, against transformers."""

import inspect
import json
import os
import re
import shutil

import pytest
import torch
import transformers
from transformers.models.whisper import generation_whisper
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

import jaxinfer
from jaxinfer.models.registry import find_family
from jaxinfer.speech.whisper_tokens import language_code
from tests.support.speech import RATE, real_whisper
from tests.support.tiny import edit_json

HARMLESS = {
    "generation": {
        "the tokenizer says it": "lang_to_id task_to_id no_timestamps_token_id prev_sot_token_id",
        "only with a request for retries": "compression_ratio_threshold",
        "no window is prompted with earlier text": "condition_on_prev_tokens prompt_condition_type",
        "what is returned": "return_token_timestamps force_unique_generate_call num_frames",
    },
    "processor": {
        "the weights show it": "feature_size chunk_length n_samples nb_max_frames",
        "it follows from the others": "mel_filters",
        "noise too faint to matter": "dither",
        "what is returned": "return_attention_mask",
    },
}


def acts(section, key):
    family = find_family("whisper")
    config = json.loads((real_whisper("tiny") / "config.json").read_text())

    def read(value):
        try:
            return family.configure(config | {section: {key: value}})
        except jaxinfer.Error as error:
            return "refused" if section == "processor" and key in str(error) else read(None)

    values = [False, True, 3, "translate", [3], [[1, 1]]]
    return any(read(value) != read(None) for value in values)


def test_every_key_acts_or_is_refused_or_is_harmless():
    """Whisper's own are in no class, so they are found in the code that reads them."""
    source = inspect.getsource(generation_whisper)
    read = set(re.findall(r'generation_config(?:\.|, ")(?!json|_)(\w+)', source))
    own = read - vars(transformers.GenerationConfig()).keys()
    features = vars(transformers.WhisperFeatureExtractor())
    for section, keys in [("generation", own), ("processor", features)]:
        listed = set(" ".join(HARMLESS[section].values()).split())
        assert {key for key in keys if not acts(section, key)} == listed


def test_languages_go_by_the_names_that_transformers_knows():
    for name, code in TO_LANGUAGE_CODE.items():
        assert {*map(language_code, [name, name.title(), code, f"<|{code}|>"])} == {code}


def fine_tune(folder, **saved):
    for file in real_whisper("tiny").iterdir():
        (shutil.copyfile if file.name.endswith("config.json") else os.symlink)(
            file, folder / file.name
        )
    edit_json(folder / "generation_config.json", **saved)
    edit_json(folder / "config.json", forced_decoder_ids=[[1, 50261], [2, 50359], [3, 50363]])
    return folder


@torch.no_grad()
def transcribed_by_oracle(folder, sound):
    model = transformers.WhisperForConditionalGeneration.from_pretrained(folder)
    processor = transformers.WhisperProcessor.from_pretrained(folder)
    ids = model.generate(**processor(sound, sampling_rate=RATE, return_tensors="pt"))
    return processor.decode(ids[0], skip_special_tokens=True).strip()


SAVED = {
    "language": ({"language": "german", "task": "transcribe"}, "de"),
    "translation": ({"language": "<|fr|>", "task": "translate"}, "fr"),
    "forced": ({"forced_decoder_ids": [[1, 50262], [2, 50359], [3, 50363]]}, "es"),
    "forced in config.json": ({"forced_decoder_ids": None}, "de"),
    "timestamps": ({"return_timestamps": True}, "en"),
    "penalties": ({"no_repeat_ngram_size": 2, "do_sample": True, "bad_words_ids": [[7177]]}, "en"),
    "beams": ({"num_beams": 3, "repetition_penalty": 1.5}, "en"),
}


@pytest.mark.exhaustive(when=lambda case: case != "language")
@pytest.mark.parametrize("case", SAVED)
def test_a_fine_tune_says_what_it_does_in_transformers(jfk, tmp_path, case):
    saved, language = SAVED[case]
    sound = jfk if language == "de" else jfk[3 * RATE :]  # on which neither goes in circles
    with jaxinfer.load(fine_tune(tmp_path, **saved), engine={"precision": "exact"}) as llm:
        out = llm.transcribe(sound)
        assert (out.text, out.language) == (transcribed_by_oracle(tmp_path, sound), language)
        if language != "en":
            assert llm.transcribe(sound, language="auto").language == "en"
