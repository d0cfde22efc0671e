"""tokenizer_config.json, with special_tokens_map.json and added_tokens.json, which it replaced."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
from tokenizers import AddedToken

from jaxinfer.converters.files import read_json
from jaxinfer.errors import ModelError

# In the order in which transformers gives ids to those that a vocabulary lacks.
_ROLES = [f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


class TokenizerSettings:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        own = read_json(folder / "tokenizer_config.json", optional=True)
        older = read_json(folder / "special_tokens_map.json", optional=True)
        if "added_tokens_decoder" in own:
            self.values = {key: older[key] for key in _ROLES if key in older} | own
        else:
            self.values = own | older

    def get(self, key: str, kind: Any, default: Any = None) -> Any:
        if (value := self.values.get(key)) is None:
            return default
        try:
            return msgspec.convert(value, kind, strict=False)
        except msgspec.ValidationError as error:
            raise self._invalid(key, error) from None

    def refusal(self, key: str) -> ModelError:
        return ModelError(f"the tokenizer of {self.folder} sets {key}, which is not supported")

    def named_tokens(self, usual: Mapping[str, str]) -> dict[str, AddedToken]:
        """`bos_token` and the like. Those that no file mentions are as `usual`."""
        given = {**usual, **self.values}
        named = {key: given.get(key) for key in [*_ROLES, *given] if key.endswith("_token")}
        if isinstance(more := given.get("extra_special_tokens"), dict):
            named |= more
        return {
            key: self._token(key, value, special=True)
            for key, value in named.items()
            if value and isinstance(value, str | dict)
        }

    def extra_tokens(self) -> list[AddedToken]:
        """The special tokens that have no name."""
        for key in ("extra_special_tokens", "additional_special_tokens"):
            if (given := self.values.get(key)) and isinstance(given, list):
                return [self._token(key, value, special=True) for value in given]
        return []

    def listed_tokens(self) -> dict[int, AddedToken]:
        """In the order of their ids."""
        key = "added_tokens_decoder"
        if key not in self.values:
            named = [token for name, token in self.named_tokens({}).items() if name in _ROLES]
            special = {token.content for token in [*named, *self.extra_tokens()]}
            older = read_json(self.folder / (key := "added_tokens.json"), optional=True)
            listed = [
                (number, {"content": t, "special": t in special, "normalized": t not in special})
                for t, number in older.items()
            ]
        else:
            listed = list(self.get(key, dict[str, Any], {}).items())
        try:
            listed.sort(key=lambda pair: int(pair[0]))
        except (TypeError, ValueError) as error:
            raise self._invalid(key, error) from None
        return {int(number): self._token(key, entry) for number, entry in listed}

    def _token(self, key: str, given: Any, **flags: bool) -> AddedToken:
        entry = {"content": given} if isinstance(given, str) else given
        try:
            own = {flag: bool(entry[flag]) for flag in _FLAGS if flag in entry}
            return AddedToken(entry["content"], **own | flags)
        except (KeyError, TypeError):
            raise self._invalid(key, f"{given!r} is no token") from None

    def _invalid(self, key: str, reason: object) -> ModelError:
        return ModelError(f"the tokenizer of {self.folder} has a {key} that is not valid: {reason}")
