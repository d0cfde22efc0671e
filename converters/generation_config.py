"""transformers' generation_config.json, in our terms.

A key acts, or is named in `unsupported`. The others cannot change a reply, and the tests list them.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from jaxinfer.checkpoint.bundle import GenerationDefaults
from jaxinfer.config.schema import MAX_BEAMS
from jaxinfer.converters.files import read_json
from jaxinfer.errors import ModelError
from jaxinfer.models.registry import FAMILIES
from jaxinfer.models.tower import Fields, table

_SAME_NAME = (
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "no_repeat_ngram_size",
    "encoder_repetition_penalty",
    "encoder_no_repeat_ngram_size",
    "sequence_bias",
    "min_length",
    "min_new_tokens",
    "forced_bos_token_id",
    "num_beams",
    "length_penalty",
    "early_stopping",
    "renormalize_logits",
)
_DEFAULT_MAX_LENGTH = 20  # which older releases saved for any model

# For each key that cannot be honoured, whether a value of it changes replies, given the other keys.
_UNSUPPORTED: dict[str, Callable[[Any, Fields], Any]] = {
    "typical_p": lambda value, others: others.get("do_sample") and value < 1,
    "top_h": lambda value, others: others.get("do_sample"),
    "epsilon_cutoff": lambda value, others: others.get("do_sample") and 0 < value < 1,
    "eta_cutoff": lambda value, others: others.get("do_sample") and 0 < value < 1,
    "penalty_alpha": lambda value, others: not others.get("do_sample") and value > 0,
    "num_beam_groups": lambda value, others: others.get("num_beams", 1) > 1 and value > 1,
    "num_beams": lambda value, others: not others.get("do_sample") and value > MAX_BEAMS,
    "guidance_scale": lambda value, others: value != 1,
    "exponential_decay_length_penalty": lambda value, others: value,
    "watermarking_config": lambda value, others: value,
    "token_healing": lambda value, others: value,
    "dola_layers": lambda value, others: value,
    "constraints": lambda value, others: value,
    "force_words_ids": lambda value, others: value,
}


def read_generation(folder: Path, config_json: Fields, ends: list[int]) -> GenerationDefaults:
    """A reply ends at any token that one of the files names, and at the tokenizer's `ends`."""
    text_config = table(config_json, "text_config")
    saved = without_nulls(read_json(folder / "generation_config.json", optional=True))
    stated = [n for keys in (config_json, text_config, saved) for n in _list(keys, "eos_token_id")]
    saved = saved or without_nulls(text_config) | without_nulls(
        config_json
    )  # where older models kept it all
    if saved.get("force_bos_token_to_be_generated"):  # BART's oldest configs
        saved |= without_nulls({"forced_bos_token_id": saved.get("bos_token_id")})
    try:
        ends = list(dict.fromkeys(stated + ends))
        fields = {key: saved[key] for key in _SAME_NAME if key in saved}
        fields |= _sampling(saved) | _bans(saved, ends) | _lengths(saved)
        if _is_encoder_decoder(config_json, saved):
            fields |= _of_encoder_decoder(without_nulls(config_json) | saved, saved)
        fields |= {
            "eos_token_ids": ends,
            "stop_strings": _list(saved, "stop_strings"),
            "unsupported": [
                key
                for key, acts in _UNSUPPORTED.items()
                if key in saved and acts(saved[key], saved)
            ],
        }
        return msgspec.convert(fields, GenerationDefaults, strict=False)
    except (msgspec.ValidationError, TypeError) as error:
        raise ModelError(f"{folder} has generation settings that are not valid: {error}") from None


def _is_encoder_decoder(config_json: Fields, saved: Fields) -> bool:
    """A decoder may have saved a `decoder_start_token_id` too, which is idle there."""
    if family := FAMILIES.get(str(config_json.get("model_type"))):
        return family.task.is_seq2seq
    return bool(config_json.get("is_encoder_decoder", "decoder_start_token_id" in saved))


def _sampling(saved: Fields) -> Fields:
    if not saved.get("do_sample"):
        return {"sampling_temperature": saved.get("temperature")}
    return {"temperature": saved.get("temperature", 1.0), "top_k": saved.get("top_k", 50)}


def _bans(saved: Fields, ends: list[int]) -> Fields:
    """An end token alone is no bad word."""
    words = [word for word in _list(saved, "bad_words_ids") if word not in ([n] for n in ends)]
    return {
        "banned_token_ids": _list(saved, "suppress_tokens"),
        "banned_first_token_ids": _list(saved, "begin_suppress_tokens"),
        "banned_sequences": words,
    }


def _lengths(saved: Fields) -> Fields:
    """They leave room for a token that is forced at the end."""
    is_cut = "forced_eos_token_id" in saved
    whole, new = saved.get("max_length", _DEFAULT_MAX_LENGTH), saved.get("max_new_tokens")
    return {
        "usual_length": None if whole == _DEFAULT_MAX_LENGTH else whole - is_cut,
        "max_new_tokens": new and new - is_cut,
        "forced_eos_token_id": min(_list(saved, "forced_eos_token_id"), default=None),
    }


def _of_encoder_decoder(stated: Fields, saved: Fields) -> Fields:
    """A forced first token joins the decoder's opening, so lengths are counted from its start."""
    start = _list(stated, "decoder_start_token_id") or _list(stated, "bos_token_id")
    least, most = (
        saved[new] + 1 if (new := f"{end}_new_tokens") in saved else saved.get(f"{end}_length")
        for end in ("min", "max")
    )
    return dict.fromkeys(["forced_bos_token_id", "min_new_tokens", "max_new_tokens"]) | {
        "opening_token_ids": start + _list(saved, "forced_bos_token_id"),
        "min_length": least,
        "max_length": most and most - ("forced_eos_token_id" in saved),
    }


def without_nulls(keys: Fields) -> Fields:
    return {key: value for key, value in keys.items() if value is not None}


def _list(keys: Fields, name: str) -> list[Any]:
    value = keys.get(name)
    return [] if value is None else value if isinstance(value, list) else [value]
