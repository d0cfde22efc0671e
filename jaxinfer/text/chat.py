"""From a conversation to a prompt, making up for what the model's template cannot express."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from jaxinfer.config import Options
from jaxinfer.config.nesting import check_nesting
from jaxinfer.errors import RequestError
from jaxinfer.text import harmony
from jaxinfer.text.controls import MARK, MARK_IN_JSON, Defuser, is_markup
from jaxinfer.text.fitting import Turn, fitted
from jaxinfer.text.messages import (
    REASONING_FIELDS,
    attachment_first,
    trim_parts,
    without_space_before,
)
from jaxinfer.text.reasoning import Tags
from jaxinfer.text.template import ChatTemplate
from jaxinfer.text.template_capabilities import TemplateCapabilities
from jaxinfer.text.tokenizer import Tokenizer, added_tokens
from jaxinfer.text.tools.definitions import Tool
from jaxinfer.text.tools.detection import TAUGHT, style_of
from jaxinfer.text.tools.instructions import NO_CALLS, about_tools
from jaxinfer.text.tools.styles.base import Style

# The variables by which templates keep earlier reasoning, and the value that does so.
_PRESERVING = {"preserve_thinking": True, "keep_past_thinking": True, "clear_thinking": False}
_OURS = {"messages", "tools", "add_generation_prompt"}
_END = "\ufdd2"  # of a message that is to be continued


class ChatFormat:
    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer, tags: Tags | None) -> None:
        self.tags = tags
        self._template, self._capabilities = template, TemplateCapabilities(template)
        self._added = {token.content for token in added_tokens(tokenizer).values()}
        self._controls = [
            token.content
            for token in added_tokens(tokenizer).values()
            if token.special or (is_markup(token.content) and token.content in template.source)
        ]

    @cached_property
    def style(self) -> Style | None:
        """How the model writes tool calls, if that is a way that we can read."""
        return style_of(self._capabilities, self._added)

    @property
    def can_keep_reasoning(self) -> bool:
        return any(name in self._template.source for name in _PRESERVING)

    def require_style(self) -> Style:
        if self.style is None:
            raise RequestError(
                "tools: this model's chat template has calls in a style that is not supported"
            )
        return self.style

    def render(self, turns: Sequence[Turn], tools: Sequence[Tool], options: Options) -> str:
        """Control tokens that the turns spell out are marked, as controls.py explains."""
        variables = self._variables(options)
        turns = [
            (self._own if t["role"] in ("system", "assistant") else self._any)(t) for t in turns
        ]
        if self._capabilities.trims_parts:
            turns = [turn | {"content": trim_parts(turn["content"])} for turn in turns]
        if self._capabilities.puts_picture_first:
            turns = [turn | {"content": attachment_first(turn["content"])} for turn in turns]
        contents = [turn["content"] for turn in turns]
        if options.preserve_thinking is False:
            turns = self._without_past_reasoning(turns)
        if tools:
            variables["tools"] = self._any(list(map(self._whole, tools)))
            turns = self._with_instructions(turns, variables["tools"])
        turns = fitted(turns, self._capabilities, self.style or TAUGHT)
        if tools and options.tool_choice == "none" and turns[-1]["role"] != "assistant":
            turns[-1] = turns[-1] | {"content": turns[-1]["content"] + NO_CALLS}

        if options.continue_final_message:
            text = self._render_unfinished(turns, variables)
        else:
            text = self._render(turns, **variables)
            if (
                self.tags
                and options.thinking is False
                and self.tags.state_after(text) == "reasoning"
            ):
                text += f"\n{self.tags.closing}\n\n"
        if self._capabilities.drops_space_before_picture:
            text = without_space_before(text, contents)
        return text.replace(MARK_IN_JSON, MARK)

    def _render(self, turns: Sequence[Turn], /, **variables: Any) -> str:
        return self._template.render(self._capabilities.as_taken(turns), **variables)

    @cached_property
    def _any(self) -> Defuser:
        return Defuser(self._controls)

    @cached_property
    def _own(self) -> Defuser:
        """The model's earlier turns, and instructions for it, may hold its reasoning and calls."""
        markers = "".join([*(self.tags or ()), *(self.style.markers if self.style else ())])
        if self.tags == harmony.TAGS:  # which also begin and end turns
            return self._any
        return Defuser([spelling for spelling in self._controls if spelling not in markers])

    def _variables(self, options: Options) -> dict[str, Any]:
        ours: dict[str, Any] = {}
        if options.thinking is not None:
            ours |= dict.fromkeys(["enable_thinking", "thinking"], options.thinking)
        if options.reasoning_effort not in (None, "none"):
            ours["reasoning_effort"] = options.reasoning_effort
        if (keeps := options.preserve_thinking) is not None:
            ours |= {name: keeps == value for name, value in _PRESERVING.items()}
            if keeps and self.tags and not self.can_keep_reasoning:
                raise RequestError(
                    "preserve_thinking: this chat template cannot keep past reasoning"
                )
        check_nesting(options.chat_template_kwargs, "chat_template_kwargs")
        for name, value in options.chat_template_kwargs.items():
            if name in _OURS or ours.get(name, value) != value:
                raise RequestError(f"chat_template_kwargs.{name} conflicts with the request")
        variables = ours | self._any(options.chat_template_kwargs)
        if "reasoning_effort" in ours:
            nearest = self._capabilities.nearest_effort(
                ours["reasoning_effort"], harmony.EFFORTS if self.tags == harmony.TAGS else None
            )
            return variables | {"reasoning_effort": nearest}
        return variables

    def _without_past_reasoning(self, turns: Sequence[Turn]) -> list[Turn]:
        def plain(turn: Turn) -> Turn:
            if turn["role"] == "assistant" and self.tags and self.tags.closing in turn["content"]:
                turn = turn | {"content": turn["content"].partition(self.tags.closing)[2].lstrip()}
            return {key: value for key, value in turn.items() if key not in REASONING_FIELDS}

        last = max((i for i, turn in enumerate(turns) if turn["role"] == "user"), default=0)
        return [*map(plain, turns[:last]), *turns[last:]]

    def _whole(self, tool: Tool) -> dict[str, Any]:
        function, empty = tool.definition["function"], {"type": "object", "properties": {}}
        is_whole = "description" in function and "properties" in function.get("parameters", ())
        if is_whole or not self._capabilities.needs_whole_tools:
            return tool.definition
        parameters = empty | function.get("parameters", {})
        filled = function | {
            "description": function.get("description", ""),
            "parameters": parameters,
        }
        return tool.definition | {"function": filled}

    def _with_instructions(self, turns: Sequence[Turn], tools: list[Any]) -> Sequence[Turn]:
        style = self.require_style()
        if self._capabilities.tool_listing:
            return turns
        system = turns[0]["content"] if turns[0]["role"] == "system" else None
        taught = {"role": "system", "content": about_tools(tools, style, system)}
        return [taught, *turns[system is not None :]]

    def _render_unfinished(self, turns: Sequence[Turn], variables: dict[str, Any]) -> str:
        *earlier, last = turns
        if last["role"] != "assistant" or "tool_calls" in last:
            raise RequestError(
                "continue_final_message needs an assistant's text to end the messages"
            )
        ended = [*earlier, last | {"content": last["content"] + _END}]
        text = self._render(ended, add_generation_prompt=False, **variables)
        if _END not in text:
            raise RequestError("continue_final_message: the chat template drops the last message")
        return text.rpartition(_END)[0]
