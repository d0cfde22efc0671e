"""Which adp group takes a request: one that has seen its beginning, unless that one is too busy."""

from collections import OrderedDict
from collections.abc import Sequence
from itertools import accumulate, takewhile

from jaxinfer.engine.request import Request
from jaxinfer.quant.kv import PAGE_TOKENS

_PAGES_A_REQUEST = 4  # one more request in an adp group weighs as much as computing so many


class Router:
    """It goes by the prompts that it has sent each way, which also covers those still queued."""

    def __init__(self, adp_groups: int, rows: int, pages: int) -> None:
        """Each adp group runs `rows` requests at once, and keeps about so many pages for reuse."""
        self._rows, self._pages = rows, pages
        self._seen = [OrderedDict[int, None]() for _ in range(adp_groups)]

    def choose(self, request: Request, loads: Sequence[int]) -> int:
        if len(loads) == 1:
            return 0
        prefixes = _prefixes(request)

        def cost(adp_group: int) -> tuple[int, ...]:
            known = len(list(takewhile(self._seen[adp_group].__contains__, prefixes)))
            load = loads[adp_group]
            return load // self._rows, _PAGES_A_REQUEST * load - known, len(self._seen[adp_group])

        seen = self._seen[adp_group := min(range(len(loads)), key=cost)]
        for prefix in reversed(prefixes):  # as in the cache, a context goes from its end
            seen[prefix] = None
            seen.move_to_end(prefix)
        while len(seen) > self._pages:
            seen.popitem(last=False)
        return adp_group


def _prefixes(request: Request) -> list[int]:
    """A hash for each whole page, after one for the first few tokens."""
    tokens = [*request.encoder_inputs.lead, *request.prompt]
    prompt = request.encoder_inputs.marked(tokens, 0, len(tokens))
    starts = range(0, len(prompt) - PAGE_TOKENS + 1, PAGE_TOKENS)
    pages = [prompt[: PAGE_TOKENS // 4], *(prompt[at : at + PAGE_TOKENS] for at in starts)]
    hashes = accumulate(
        pages, lambda so_far, page: hash((so_far, *page)), initial=hash(request.scope)
    )
    return list(hashes)[1:]
