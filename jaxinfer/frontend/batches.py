"""Many prompts in one call. Each row has its completion, or an error that names it."""

import queue
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sized
from contextlib import closing
from copy import copy
from itertools import repeat, zip_longest
from typing import Any, Literal, Self, get_args

from jaxinfer.errors import EngineError, EngineStopped, Error, RequestError
from jaxinfer.frontend.blocking import gathered
from jaxinfer.frontend.processor import Processor
from jaxinfer.frontend.prompts import Prompt
from jaxinfer.frontend.request_state import RequestState, Update
from jaxinfer.frontend.shared_grammars import shared
from jaxinfer.platform import interrupts
from jaxinfer.platform.console import progress
from jaxinfer.results import Completion

Errors = Literal["raise", "return"]
Outcome = Completion | Error
Build = Callable[[Prompt], RequestState]

_MISSING = object()


class Batch:
    """Its arguments are checked at once, and its prompts are read as it runs."""

    def __init__(
        self,
        processor: Processor,
        prompts: Iterable[Prompt],
        options: Iterable[Mapping[str, Any] | None] | None,
        common: Mapping[str, Any],
        errors: Errors,
    ) -> None:
        if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
            raise RequestError(f"a batch takes a list of prompts, not {type(prompts).__name__}")
        if errors not in get_args(Errors):
            raise RequestError(f'errors is "raise" or "return", not {errors!r:.60}')
        self._processor, self._common, self._raises = processor, common, errors == "raise"
        self._rows = _with_options(prompts, options)
        self._compile = shared(processor.compile_grammar) if processor.compile_grammar else None
        self._usual = processor.building(common, self._compile)

    def in_order(self) -> list[Outcome]:
        """All are checked before any runs, and all run on the same weights."""
        built = dict(self._built())
        states = {n: its for n, its in built.items() if isinstance(its, RequestState)}
        done: dict[int, Outcome] = {n: its for n, its in built.items() if isinstance(its, Error)}
        with progress("Generating", len(states)) as advance, _Running(self._processor) as running:
            together = self._processor.together([*states.values()])
            with self._processor.engine.admitting:
                for index, state in zip(states, together, strict=True):
                    running.start(index, state)
            for index, outcome in running.ended(leaving=0):
                done[index] = self._checked(outcome)
                advance(1)
        return [done[index] for index in built]

    def as_completed(self, ahead: int) -> Generator[tuple[int, Outcome], None, None]:
        """At most `ahead` rows have been read and not given. An error waits for those rows."""
        failure: Exception | None = None
        with _Running(self._processor) as running, closing(self._built()) as built:
            is_reading = True
            while is_reading or running:
                try:
                    if is_reading and (row := next(built, None)):
                        running.start(*row)
                    else:
                        is_reading = False
                except Exception as error:  # a row's, or the iterable's own
                    failure, is_reading = error, False
                for index, outcome in running.ended(leaving=ahead - 1 if is_reading else 0):
                    if self._raises and isinstance(outcome, Error):
                        failure, is_reading = failure or outcome, False
                    else:
                        yield index, outcome
        if failure:
            raise failure

    def _built(self) -> Generator[tuple[int, RequestState | Error], None, None]:
        for index, (prompt, own) in enumerate(self._rows):
            try:
                state = self._building(own)(prompt)
            except Error as error:
                yield index, self._checked(_of_row(index, error))
            else:
                yield index, state

    def _building(self, own: object) -> Build:
        if not isinstance(own, Mapping | None):
            raise RequestError(f"its options must be a dict, not {type(own).__name__}")
        if not own:
            return self._usual
        return self._processor.building({**self._common, **own}, self._compile)

    def _checked(self, outcome: Any) -> Any:
        if self._raises and isinstance(outcome, Error):
            raise outcome from None
        return outcome


class _Running:
    """The rows that have begun and not been given. Leaving cancels them."""

    def __init__(self, processor: Processor) -> None:
        self._engine, self._has_left = processor.engine, False
        self._rows: dict[int, Callable[[], object]] = {}  # with what cancels each
        self._ended = queue.SimpleQueue[tuple[int, Outcome]]()

    def __len__(self) -> int:
        return len(self._rows)

    def start(self, index: int, state: RequestState | Error) -> None:
        if isinstance(state, Error):
            self._rows[index] = lambda: None
            return self._ended.put((index, state))
        replies, wanted = list[Completion](), len(state.replies)

        def sink(update: Update) -> None:
            """Only a row's end wakes the waiting thread, which would take a core from the model."""
            if self._has_left:  # an interrupt came before its cancellation was known
                raise EngineError("nobody waits for this request")
            if isinstance(update, Error):
                self._ended.put((index, update))
            elif isinstance(update, Completion):
                replies.append(update)
                if len(replies) == wanted:
                    self._ended.put((index, gathered(replies)))

        self._rows[index] = state.start(self._engine, sink)

    def ended(self, leaving: int) -> Iterator[tuple[int, Outcome]]:
        """Those that have, and it waits for more until at most so many are left."""
        while len(self._rows) > leaving or (self._rows and not self._ended.empty()):
            index, outcome = self._ended.get()
            if cancel := self._rows.pop(index, None):  # several of its replies may have failed
                if isinstance(outcome, Error):
                    cancel()
                    outcome = outcome if outcome.index is not None else _of_row(index, outcome)
                yield index, outcome

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._has_left = True
        for cancel in self._rows.values():
            cancel()


def _of_row(index: int, error: Error) -> Error:
    """A copy holds no traceback, nor the prompt in that. A model that has stopped is no row's."""
    if isinstance(error, EngineStopped):
        raise error
    named = copy(error)
    named.args, named.index = (f"prompts[{index}]: {error}",), index
    return named


def _with_options(prompts: Iterable[Prompt], options: Any) -> Iterator[tuple[Any, Any]]:
    if options is None:
        return zip(interrupts.exempt(prompts), repeat(None))
    number = f"{len(prompts)} " if isinstance(prompts, Sized) else "the "
    mismatch = RequestError(f"options must be a list with a dict for each of {number}prompts")
    if isinstance(options, str | Mapping) or not isinstance(options, Iterable):
        raise mismatch
    if isinstance(prompts, Sized) and isinstance(options, Sized) and len(prompts) != len(options):
        raise mismatch

    def pairs() -> Iterator[tuple[Any, Any]]:
        each = map(interrupts.exempt, (prompts, options))
        for prompt, own in zip_longest(*each, fillvalue=_MISSING):
            if prompt is _MISSING or own is _MISSING:
                raise mismatch
            yield prompt, own

    return pairs()
