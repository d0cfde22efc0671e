"""Restating a conversation in the turns that a chat template can take.

A turn's form depends on no later turn but the next, so a conversation that grows keeps its prefix.
"""

import hashlib
from collections.abc import Iterator, Sequence
from itertools import count, groupby, takewhile, zip_longest
from typing import Any

from jaxinfer.text.template_capabilities import TemplateCapabilities
from jaxinfer.text.tools.instructions import about_results
from jaxinfer.text.tools.styles.base import Style

Turn = dict[str, Any]


def fitted(turns: Sequence[Turn], template: TemplateCapabilities, style: Style) -> list[Turn]:
    """`style` writes the calls that the template cannot."""
    turns = _with_systems(turns, template)
    roles = [turn["role"] for turn in turns]
    if any(len(turn.get("tool_calls", ())) > 1 for turn in turns):
        turns = turns if template.takes_parallel_calls else list(_call_by_call(turns))
    if any(map(_has_all_three, turns)) and template.refuses_text_beside_reasoning:
        turns = [_text_as_reasoning(turn) if _has_all_three(turn) else turn for turn in turns]
    if any("tool_calls" in turn for turn in turns) and template.names_calls_by_id:
        turns = list(_with_naming_ids(turns))
    if "tool" in roles:
        turns = _with_results(turns, template)
    if not _alternates(turns) and template.needs_alternation:
        turns = _alternating(turns)
    return [_with_calls(turn, template, style) for turn in turns]


def _has_all_three(turn: Turn) -> bool:
    return all(turn.get(key) for key in ("content", "thinking", "tool_calls"))


def _text_as_reasoning(turn: Turn) -> Turn:
    return turn | {"content": "", "thinking": f"{turn['thinking']}\n\n{turn['content']}"}


def joined(role: str, turns: Sequence[Turn]) -> Turn:
    content = "\n\n".join(turn["content"] for turn in turns if turn["content"])
    calls = [call for turn in turns for call in turn.get("tool_calls", ())]
    whole = {key: value for turn in turns for key, value in turn.items()}
    return whole | {"role": role, "content": content} | ({"tool_calls": calls} if calls else {})


def _with_systems(turns: Sequence[Turn], template: TemplateCapabilities) -> list[Turn]:
    first = list(takewhile(lambda turn: turn["role"] == "system", turns))
    rest = list(turns[len(first) :])
    if any(turn["role"] == "system" for turn in turns[1:]) and not template.shows_later_system:
        first, rest = [joined("system", first)] * bool(first), _without_systems(rest)
    if not first:
        return rest
    asks = [at for at, turn in enumerate(rest) if turn["role"] == "user"]
    if not template.shows_system:
        if asks[:1] != [0]:
            return [joined("user", first), *rest]
        at = 0
    elif asks and rest[-1]["role"] == "tool" and template.loses_system_after_result:
        at = asks[-1]  # where the template had it
    else:
        return first + rest
    return [*rest[:at], joined("user", [*first, rest[at]]), *rest[at + 1 :]]


def _without_systems(turns: Sequence[Turn]) -> list[Turn]:
    """Each joins a neighbour. As a turn of its own, it would make a template drop reasoning."""
    runs: list[list[Turn]] = []
    for turn in turns:
        role, before = turn["role"], runs[-1] if runs else [{"role": "assistant"}]
        if role == "system":
            turn = turn | {"content": f"<system>\n{turn['content']}\n</system>"}
        if (role == "system" and before[0]["role"] != "assistant") or (
            role == "user" and before[0]["role"] == before[-1]["role"] == "system"
        ):
            before.append(turn)
        else:
            runs.append([turn])
    return [joined(run[0]["role"].replace("system", "user"), run) for run in runs]


def _call_by_call(turns: Sequence[Turn]) -> Iterator[Turn]:
    """Each in a turn of its own, before its result."""
    waiting: dict[object, Turn] = {}
    for turn in turns:
        if turn["role"] == "tool" and waiting:
            id = repr(turn.get("tool_call_id"))
            yield waiting.pop(id if id in waiting else next(iter(waiting)))
        else:
            yield from waiting.values()
            waiting = {}
        if len(calls := turn.get("tool_calls", ())) < 2:
            yield turn
            continue
        for index, call in enumerate(calls):
            own = {"role": "assistant", "content": ""} if index else turn
            id = repr(call.get("id"))
            waiting[index if id in waiting else id] = own | {"tool_calls": [call]}
    yield from waiting.values()


def _with_naming_ids(turns: Sequence[Turn]) -> Iterator[Turn]:
    """As Kimi K2 writes them, with calls numbered throughout the conversation."""
    numbers, waiting = count(), list[tuple[object, str]]()
    for turn in turns:
        if calls := turn.get("tool_calls"):
            named = [
                c | {"id": f"functions.{c['function']['name']}:{next(numbers)}"} for c in calls
            ]
            waiting = [(old.get("id"), new["id"]) for old, new in zip(calls, named, strict=True)]
            turn = turn | {"tool_calls": named}
        elif turn["role"] == "tool" and waiting:
            own = (at for at, (id, _) in enumerate(waiting) if id == turn.get("tool_call_id"))
            turn = turn | {"tool_call_id": waiting.pop(next(own, 0))[1]}
        yield turn


def _with_results(turns: Sequence[Turn], template: TemplateCapabilities) -> list[Turn]:
    shown: list[Turn] = []
    for role, run in _runs(turns):
        if role == "tool" and not template.shows_results:
            calls = shown[-1].get("tool_calls", []) if shown else []
            shown.append({"role": "user", "content": about_results(_named(run, calls))})
            continue
        if role == "user" and shown and shown[-1]["role"] == "tool":
            shown += [{"role": "assistant", "content": " "}] * template.needs_reply_after_result
        shown += run
    return shown


def _named(results: list[Turn], calls: list[Turn]) -> Iterator[tuple[str, str]]:
    """By their ids, or else in order."""
    by_id = {repr(call["id"]): call for call in calls if "id" in call}
    for result, in_order in zip_longest(results, calls[: len(results)]):
        call = by_id.get(repr(result.get("tool_call_id")), in_order)
        yield call["function"]["name"] if call else "that you called", result["content"]


def _alternates(turns: Sequence[Turn]) -> bool:
    roles = [turn["role"] for turn in turns if turn["role"] != "system"]
    pairs = zip(["assistant", *roles], roles, strict=False)
    return not any(before == role != "tool" for before, role in pairs)


def _alternating(turns: Sequence[Turn]) -> list[Turn]:
    merged: list[Turn] = []
    for role, run in _runs(turns):
        if role == "assistant" and all(turn["role"] == "system" for turn in merged):
            merged.append({"role": "user", "content": ""})
        merged += run if role in ("tool", "system") else [joined(role, run)]
    return merged


def _runs(turns: Sequence[Turn]) -> Iterator[tuple[str, list[Turn]]]:
    return ((role, list(run)) for role, run in groupby(turns, lambda turn: turn["role"]))


def _with_calls(turn: Turn, template: TemplateCapabilities, style: Style) -> Turn:
    if "tool_call_id" in turn and template.needs_short_ids:
        turn = turn | {"tool_call_id": _short(turn["tool_call_id"])}
    if "tool_calls" not in turn:
        return turn
    if template.call_form is None:
        texts = [turn["content"], style.write([call["function"] for call in turn["tool_calls"]])]
        return {"role": "assistant", "content": "\n".join(filter(None, texts))}
    if template.needs_short_ids:
        turn = turn | {"tool_calls": [c | {"id": _short(c.get("id"))} for c in turn["tool_calls"]]}
    return template.call_form.apply(turn)


def _short(id: object) -> str:
    """Mistral's templates insist on nine characters."""
    is_short = isinstance(id, str) and len(id) == 9
    return str(id) if is_short else hashlib.sha256(ascii(id).encode()).hexdigest()[:9]
