"""Running requests from a thread that waits for them. Leaving early cancels what still runs."""

import queue
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from jaxinfer.engine.request import Failed, Finished, Request, Scored
from jaxinfer.errors import EngineError, Error
from jaxinfer.frontend.processor import Processor
from jaxinfer.frontend.request_state import RequestState
from jaxinfer.results import Completion, Delta
from jaxinfer.sampling.metadata import SamplerOutput

Starter = Callable[[Callable[[Any], None]], Callable[[], None]]


def updates(
    processor: Processor,
    states: Sequence[RequestState],
    unwanted: type | tuple[type, ...] = (),
) -> Generator[tuple[int, Delta | Completion], None, None]:
    """Each with the index of its request."""
    remaining = sum(len(state.replies) for state in states)
    starters = (partial(state.start, processor.engine) for state in states)
    with _started(processor, starters, unwanted) as arrivals:
        while remaining:
            index, update = arrivals.get()
            if isinstance(update, Error):
                raise update
            if isinstance(update, Delta | Completion):
                remaining -= isinstance(update, Completion)
                yield index, update


def complete(processor: Processor, states: Sequence[RequestState]) -> list[Completion]:
    done: list[list[Completion]] = [[] for _ in states]
    with closing(updates(processor, states, unwanted=Delta)) as arrivals:
        for index, update in arrivals:
            if isinstance(update, Completion):
                done[index].append(update)
    return list(map(gathered, done))


def gathered(replies: Iterable[Completion]) -> Completion:
    """The first of a prompt's replies, with the others in it."""
    first, *others = sorted(replies, key=lambda reply: reply.index)
    return replace(first, others=others)


def scored(
    processor: Processor, requests: Sequence[Request]
) -> Generator[tuple[int, SamplerOutput], None, None]:
    """What the model makes of each prompt, with the index of its request."""
    remaining = len(requests)
    starters = (partial(processor.engine.submit, request) for request in requests)
    with _started(processor, starters) as arrivals:
        while remaining:
            match arrivals.get():
                case index, Scored(output):
                    yield index, output
                case _, Failed(error):
                    raise error
                case _, Finished():
                    remaining -= 1


@contextmanager
def _started(
    processor: Processor, starters: Iterable[Starter], unwanted: type | tuple[type, ...] = ()
) -> Iterator[queue.SimpleQueue[tuple[int, Any]]]:
    """What is `unwanted` never wakes the waiting thread, which would take a core from the model."""
    arrivals: queue.SimpleQueue[tuple[int, Any]] = queue.SimpleQueue()
    has_left = False

    def put(index: int, item: Any) -> None:
        if has_left:  # an interrupt came after its start, and before its cancellation was known
            raise EngineError("nobody waits for this request")
        if not isinstance(item, unwanted):
            arrivals.put((index, item))

    with ExitStack() as cancellations:
        try:
            with processor.engine.admitting:
                for index, start in enumerate(starters):
                    cancellations.callback(start(partial(put, index)))
            yield arrivals
        finally:
            has_left = True
