"""The chat page, and the Markdown of its replies."""

import asyncio
import base64
import hashlib
import re
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Annotated

from markdown_it import MarkdownIt
from markdown_it.rules_core import StateCore
from msgspec import Meta, Struct
from starlette.responses import HTMLResponse, Response

from jaxinfer.serve.call import Call
from jaxinfer.serve.wire import json_response

_PARTS = {"style": ["style.css"], "script": ["client.js", "turns.js", "chat.js"]}
_POLICY = [
    *(f"{rule} 'none'" for rule in ("default-src", "base-uri", "form-action", "frame-ancestors")),
    "connect-src 'self'",
    "img-src data:",
]

_renderer = ThreadPoolExecutor(1, "jaxinfer-markdown")


@cache
def _page() -> tuple[str, dict[str, str]]:
    """One document, whose policy lets it run its own script and style, and nothing else."""
    folder, rules = Path(__file__).parent, list(_POLICY)
    html = (folder / "index.html").read_text("utf-8")
    for tag, names in _PARTS.items():
        text = "".join((folder / name).read_text("utf-8") for name in names)
        html = html.replace(f"<{tag}></{tag}>", f"<{tag}>{text}</{tag}>")
        digest = base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
        rules.append(f"{tag}-src 'sha256-{digest}'")
    return html, {"content-security-policy": "; ".join(rules), "x-dns-prefetch-control": "off"}


async def show(call: Call) -> Response:
    html, headers = _page()
    return HTMLResponse(html, headers=headers)


class _Markdown(MarkdownIt):
    """HTML stays text, and a picture becomes a link, so that a reply can fetch nothing."""

    def __init__(self) -> None:
        super().__init__("commonmark", {"html": False, "breaks": True})
        self.enable(["table", "strikethrough"]).disable("image")
        self.core.ruler.push("attributes", _set_attributes)

    def validateLink(self, url: str) -> bool:
        return bool(re.match("(?i)https?://|mailto:", url))


def _set_attributes(state: StateCore) -> None:
    for block in state.tokens:
        if style := block.attrs.pop("style", None):  # of a table's cell, which the policy forbids
            block.attrs["align"] = str(style).removeprefix("text-align:")
        for span in block.children or ():
            if span.type == "link_open":
                span.attrs |= {"target": "_blank", "rel": "noopener noreferrer"}


class MarkdownRequest(Struct):
    text: Annotated[str, Meta(max_length=2**16)]


async def markdown(call: Call) -> Response:
    text = (await call.read(MarkdownRequest, unsupported={})).text
    rendering = asyncio.get_running_loop().run_in_executor(_renderer, _Markdown().render, text)
    return json_response({"html": await call.unless_left(rendering)})
