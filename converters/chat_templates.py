"""A model's chat template, of which it may have a second for requests with tools."""

from pathlib import Path
from typing import Any

from jaxinfer.converters.files import read_json, read_text
from jaxinfer.converters.watching import is_there

_HAS_TOOLS = "tools or messages | selectattr('tool_calls') | list"


def read_chat_template(folder: Path, settings: dict[str, Any]) -> str | None:
    files = folder / "chat_template.jinja", folder / "additional_chat_templates" / "tool_use.jinja"
    if any(map(is_there, files)):
        return one_template(*(read_text(path) if is_there(path) else None for path in files))
    processors = read_json(folder / "chat_template.json", optional=True)
    given = processors.get("chat_template") or settings.get("chat_template")
    if isinstance(given, list):
        given = {t.get("name"): t.get("template") for t in given if isinstance(t, dict)}
    named = given if isinstance(given, dict) else {"default": given}
    both = named.get("default"), named.get("tool_use")
    return one_template(*(template if isinstance(template, str) else None for template in both))


def one_template(default: str | None, tool_use: str | None) -> str | None:
    """One that renders as `tool_use` where there are tools or calls, and otherwise as `default`."""
    if default is None or tool_use is None:
        return default or tool_use
    # Jinja drops a template's last line break, and the one that follows a block's tag.
    tool_use, default = (source.removesuffix("\n") for source in (tool_use, default))
    opening = f"{{% if {_HAS_TOOLS} %}}{{% set tools = tools or [] %}}"
    return f"{opening}\n{tool_use}{{%+ else %}}\n{default}{{%+ endif %}}"
