"""Putting frames into a prompt: first as text with one token for each, and then in full."""

from collections.abc import Sequence
from typing import NamedTuple

from jaxinfer.engine.scene import Placed, Scene
from jaxinfer.errors import ModelError, RequestError
from jaxinfer.media.preparing import Prepared, Preparer
from jaxinfer.runtime.work import Frame
from jaxinfer.text.messages import ATTACHED, Attachment
from jaxinfer.text.tokenizer import Tokenizer, token_id

_START, _END, _IMAGE, _VIDEO = (
    f"<|{name}|>" for name in ("vision_start", "vision_end", "image_pad", "video_pad")
)

Run = list[tuple[Frame, int]]  # frames that follow one another directly, and the time of each


class Spelt(NamedTuple):
    text: str
    runs: list[Run]


class Placer:
    def __init__(self, preparer: Preparer, tokenizer: Tokenizer) -> None:
        self._preparer, self._config = preparer, preparer.config
        ids = {token: token_id(tokenizer, token) for token in (_START, _END, _IMAGE, _VIDEO)}
        if lacking := [token for token, number in ids.items() if number is None]:
            raise ModelError(f"model.vision is set, but the tokenizer lacks {lacking[0]}")
        self._pads = ids[_IMAGE], ids[_VIDEO]

    def spell(self, text: str, attachments: Sequence[Attachment], *, numbered: bool) -> Spelt:
        """In a rendered conversation, whose template may have moved or dropped some."""
        pieces = ATTACHED.split(text)
        shown = [attachments[int(number)] for number in pieces[1::2]]
        runs, counts = list[Run](), {"Picture": 0, "Video": 0}
        for index, prepared in enumerate(self._preparer.prepare(shown)):
            counts[name := "Video" if prepared.seconds else "Picture"] += 1
            spelt = self._spelt(prepared)
            pieces[2 * index + 1] = f"{name} {counts[name]}: " * numbered + spelt.text
            runs += spelt.runs
        return Spelt("".join(pieces), runs)

    def _spelt(self, prepared: Prepared) -> Spelt:
        frames, seconds, spacing = prepared
        if not seconds:
            return Spelt(_START + _IMAGE + _END, [[(frames[0], 0)]])
        if self._config.kind == "qwen3":
            text = "".join(f"<{at:.1f} seconds>{_START}{_VIDEO}{_END}" for at in seconds)
            return Spelt(text, [[(frame, 0)] for frame in frames])
        step = self._config.tokens_per_second * spacing
        timed = [(frame, int(n * step + 1e-6)) for n, frame in enumerate(frames)]
        return Spelt(_START + _VIDEO + _END, [timed])

    def expand(self, ids: Sequence[int], runs: Sequence[Run]) -> tuple[list[int], Scene]:
        """The text after a run goes on from the highest position in it."""
        if sum(token in self._pads for token in ids) != len(runs):
            raise RequestError("the prompt has a token for a picture, but no picture there")
        prompt, placed, shift, remaining = list[int](), list[Placed](), 0, iter(runs)
        for token in ids:
            if token not in self._pads:
                prompt.append(token)
                continue
            origin = len(prompt) + shift
            for frame, time in next(remaining):
                start = len(prompt)
                prompt += [token] * frame.tokens
                shift = origin + max(time + 1, frame.rows, frame.columns) - len(prompt)
                placed.append(Placed(frame, start, origin, time, shift))
        return prompt, Scene(placed)
