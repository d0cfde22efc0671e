"""Dropping the beginning of a conversation that is too long, for Responses' `truncation`."""

from bisect import bisect_left

from jaxinfer.errors import ContextLengthError
from jaxinfer.frontend.processor import Processor
from jaxinfer.serve.bodies import Fields


def truncated(processor: Processor, messages: list[Fields], options: Fields) -> list[Fields]:
    """Whole turns go, a call with its results. System messages and the last user's stay."""
    roles = [message["role"] for message in messages]
    asked = max((i for i, role in enumerate(roles) if role == "user"), default=0)
    cuts = [i for i, role in enumerate(roles) if role == ("user" if i <= asked else "assistant")]

    def rest(cut: int) -> list[Fields]:
        kept = ("system", "developer")
        return [m for i, m in enumerate(messages) if i >= cut or i == asked or roles[i] in kept]

    def fits(cut: int, room: int) -> bool:
        try:
            processor.prompts.longest_request(processor.encode(rest(cut), options), room)
        except ContextLengthError:
            return False
        return True

    if not cuts or fits(0, 1):
        return messages
    context, wanted = processor.plan.max_context, options.get("max_tokens")
    room = max(1, min(wanted, context // 2) if isinstance(wanted, int) else context // 4)
    return rest(cuts[bisect_left(cuts, True, hi=len(cuts) - 1, key=lambda cut: fits(cut, room))])
