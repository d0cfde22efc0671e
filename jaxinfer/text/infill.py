"""Fill-in-the-middle prompts, for the models that have tokens for them."""

from collections.abc import Sequence
from dataclasses import dataclass

from jaxinfer.errors import RequestError
from jaxinfer.text.controls import Defuser, is_markup
from jaxinfer.text.tokenizer import Tokenizer, added_tokens, encode_marked

# Before the prefix, the suffix and the middle.
_SPELLINGS = [
    *(
        [form.format(part) for part in ("prefix", "suffix", "middle")]
        for form in ("<|fim_{}|>", "<fim_{}>", "<fim-{}>", "<|code_{}|>", "<|{}|>")
    ),
    ["<|fim_pre|>", "<|fim_suf|>", "<|fim_mid|>"],
    [f"<\uff5cfim\u2581{part}\uff5c>" for part in ("begin", "hole", "end")],
    *([f"{space}<{part}>" for part in ("PRE", "SUF", "MID")] for space in ("\u2581", "")),
]
_REPOSITORY, _FILE = ["<|repo_name|>", "<|fim_repo|>", "<reponame>"], ["<|file_sep|>"]
_ENDS = ["<|endoftext|>", "<|fim_pad|>", "<fim_pad>", "<fim-pad>", "<EOT>", "\u2581<EOT>"]


@dataclass(frozen=True)
class Gap:
    """In a file, to be filled."""

    prefix: str
    suffix: str
    others: Sequence[tuple[str, str]] = ()  # the name and text of other files, the nearest last

    @property
    def text(self) -> str:
        return "".join([self.prefix, self.suffix, *(name + text for name, text in self.others)])


class InfillFormat:
    """The layout is llama.cpp's, which for several files is Qwen2.5-Coder's."""

    def __init__(self, tokenizer: Tokenizer, model: str) -> None:
        added = {token.content: id for id, token in added_tokens(tokenizer).items()}

        def known(spellings: list[str]) -> list[int]:
            return [added[spelling] for spelling in spellings if spelling in added]

        self._marks = next((ids for ids in map(known, _SPELLINGS) if len(ids) == 3), [])
        if not self._marks:
            raise RequestError(f"suffix: {model} has no tokens for filling in the middle")
        self._repository, self._file = known(_REPOSITORY)[:1], known(_FILE)
        self.ends = frozenset([*self._marks, *self._repository, *self._file, *known(_ENDS)])
        self._tokenizer = tokenizer
        self._defuse = Defuser(
            [its for its, id in added.items() if is_markup(its) or id in self.ends]
        )

    def encode(self, gap: Gap, room: int) -> list[int]:
        """With as many of the last other files as fit within `room` tokens."""
        prefix, suffix, middle = self._marks
        ids = [prefix, *self._text(gap.prefix), suffix, *self._text(gap.suffix), middle]
        if not gap.others:
            return ids
        head = [*self._repository, *self._text("myproject\n")] if self._repository else []
        ids = [*self._file, *self._text("filename\n"), *ids] if self._file else ids
        files, room = [], room - len(head) - len(ids)
        for name, text in reversed(gap.others):
            title = f"{name}\n" if self._file else "\n\n--- snippet ---\n\n"
            files.append([*self._file, *self._text(title), *self._text(text)])
            if (room := room - len(files[-1])) < 0:
                files.pop()
                break
        return [*head, *(token for file in reversed(files) for token in file), *ids]

    def _text(self, text: str) -> list[int]:
        return encode_marked(self._tokenizer, self._defuse(text))
