"""Which style of tool call a model writes, by what its chat template does."""

from collections.abc import Collection

from jaxinfer.results import ToolCall
from jaxinfer.text.template_capabilities import PROBE_ARGUMENTS, PROBE_TOOL, TemplateCapabilities
from jaxinfer.text.tools.definitions import read_tools
from jaxinfer.text.tools.parser import ToolParser
from jaxinfer.text.tools.styles import by_key, in_json
from jaxinfer.text.tools.styles.base import Style
from jaxinfer.text.tools.values import dumped

TAUGHT = in_json.JsonList("<tool_call>", "</tool_call>")  # to a model whose template has no tools


def style_of(template: TemplateCapabilities, tokens: Collection[str]) -> Style | None:
    """None if it is one that we cannot read. `tokens` are the tokenizer's added ones."""
    if template.call_form:
        sample = template.sample_call
        if " to=functions.probe<|channel|>" in sample:  # which the model writes in another order
            return in_json.Harmony()
        return next((style for style in _styles(sample) if _reads(style, sample)), None)
    if not (listing := template.tool_listing):
        return TAUGHT
    if by_key.Pythonic.opener in tokens or "List of tools: " in listing:
        return by_key.Pythonic()
    named = [in_json.TaggedJson(), in_json.JsonList("<|tool_call|>")]
    return next((style for style in named if style.opener in listing), None)


def _styles(sample: str) -> list[Style]:
    lists = [("<tool_calls>", "</tool_calls>"), ("<TOOLCALL>", "</TOOLCALL>")]
    return [
        in_json.TaggedJson(),
        by_key.QwenXml(),
        by_key.Glm("\n" if "\n<arg_key>" in sample else ""),
        *[in_json.Mistral(has_ids="[CALL_ID]" in sample)] * ("[ARGS]" in sample),
        *(in_json.JsonList(*tags) for tags in [*lists, ("[TOOL_CALLS]",), ("functools",)]),
        in_json.DeepSeek(is_fenced="```json" in sample),
        in_json.Kimi(),
        in_json.FunctionTag(),
        in_json.Recipients(),
        by_key.Gemma(),
        by_key.Pythonic(),
        by_key.Olmo(),
        by_key.MiniCpm(),
        by_key.MiniMax(),
        *[in_json.Llama()] * ('"parameters": {' in sample),
    ]


def _reads(style: Style, sample: str) -> bool:
    parser = ToolParser(style, read_tools([PROBE_TOOL]), only_one=True)
    parts = parser.feed(sample[sample.find(style.opener or "{") :], is_last=True)
    calls = [part for part in parts if isinstance(part, ToolCall) and parser.find(part.name)]
    return "".join(call.arguments for call in calls) == dumped(PROBE_ARGUMENTS)
