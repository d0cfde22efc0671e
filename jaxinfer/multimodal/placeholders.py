"""Putting frames into a prompt: first as text with a pad for each run of them, and then in full."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxinfer.errors import ModelError, RequestError
from jaxinfer.multimodal.inputs import Frame, MultiModalInputs
from jaxinfer.text.messages import ATTACHED, Attachment
from jaxinfer.text.tokenizer import Tokenizer, added_tokens, token_id

if TYPE_CHECKING:
    from jaxinfer.multimodal.media_loader import MediaLoader
    from jaxinfer.multimodal.processor import PlaceholderRun

_LABELS = {"image": "Picture", "video": "Video", "audio": "Audio"}


class PlaceholderText(NamedTuple):
    text: str
    frames: list[Frame]
    runs: list[PlaceholderRun]


class Placeholders:
    def __init__(self, media_loader: MediaLoader, tokenizer: Tokenizer) -> None:
        self._media_loader, self.kinds = media_loader, media_loader.processors.keys()
        self._spellings = {
            kind: {
                name: _spelling(tokenizer, token) for name, token in media_processor.tokens.items()
            }
            for kind, media_processor in media_loader.processors.items()
        }
        self._pads = [token_id(tokenizer, its[kind]) for kind, its in self._spellings.items()]

    def insert(
        self, text: str, attachments: Sequence[Attachment], salt: str, *, numbered: bool
    ) -> PlaceholderText:
        """In a rendered conversation, whose template may have moved or dropped some."""
        pieces, frames = ATTACHED.split(text), list[Frame]()
        runs: list[PlaceholderRun] = []
        shown = [attachments[int(number)] for number in pieces[1::2]]
        kinds = [attachment.kind for attachment in shown]
        for index, prepared in enumerate(self._media_loader.prepare(shown, salt)):
            kind, media_processor = kinds[index], self._media_loader.processors[kinds[index]]
            label = f"{_LABELS[kind]} {kinds[: index + 1].count(kind)}: " * numbered
            pieces[2 * index + 1] = label + prepared.text.format_map(self._spellings[kind])
            runs += [run._replace(frames=run.frames + len(frames)) for run in prepared.runs]
            frames += [media_processor.among(frame, kinds) for frame in prepared.frames]
        return PlaceholderText("".join(pieces), frames, runs)

    def expand(
        self, ids: Sequence[int], marked: PlaceholderText
    ) -> tuple[list[int], MultiModalInputs | None]:
        """The text after a run goes on from the highest position in it."""
        pads, runs = [at for at, token in enumerate(ids) if token in self._pads], marked.runs
        if len(pads) != len(runs):
            raise RequestError("the prompt has a token for a picture or sound, but none is there")
        if not runs:
            return list(ids), None
        counts, spans = np.ones((2, len(ids)), np.int32)
        counts[pads] = [len(run.parts) for run in runs]
        spans[pads] = [run.positions.max() + 1 for run in runs]
        origins = (np.cumsum(spans, dtype=np.int32) - spans).repeat(counts)
        positions = np.tile(origins, (len(runs[0].positions), 1))
        owners, parts = np.full((2, len(origins)), -1, np.int32)
        for run, end in zip(runs, np.cumsum(counts)[pads], strict=True):
            span = slice(end - len(run.parts), end)
            owners[span], parts[span] = run.frames, run.parts
            positions[:, span] += run.positions
        return np.repeat(ids, counts).tolist(), MultiModalInputs(
            marked.frames, owners, parts, positions
        )


def _spelling(tokenizer: Tokenizer, token: str | int) -> str:
    if isinstance(token, int) and (added := added_tokens(tokenizer).get(token)):
        return added.content
    if isinstance(token, str) and token_id(tokenizer, token) is not None:
        return token
    raise ModelError(f"the tokenizer lacks the token {token}, which pictures or sounds need")
