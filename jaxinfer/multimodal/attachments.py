"""Images and audio as the user of this machine gives them, to whom a plain string is a path."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxinfer.errors import RequestError
from jaxinfer.multimodal.sources import is_url
from jaxinfer.text.messages import media_in


def attached(
    prompt: Any,
    images: Any = None,
    videos: Any = None,
    audios: Any = None,
    folder: Path | None = None,
) -> Any:
    """With those before the last user's text, and with paths that start from `folder`."""
    kinds = {"image": images, "video": videos, "audio": audios}
    given = [(kind, source) for kind, its in kinds.items() for source in _listed(its)]
    if given:
        prompt = _with_parts(prompt, [{"type": kind, kind: source} for kind, source in given])
    if not (isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping)):
        return prompt
    return [_with_paths(message, folder or Path()) for message in prompt]


def _listed(sources: Any) -> list[Any]:
    return [] if sources is None else [*sources] if isinstance(sources, list | tuple) else [sources]


def _with_parts(prompt: Any, parts: list[Any]) -> list[Any]:
    match [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt:
        case [*earlier, {"role": "user", "content": str() | list() as content} as last]:
            own = [{"type": "text", "text": content}] if isinstance(content, str) else content
            return [*earlier, {**last, "content": [*parts, *own]}]
    raise RequestError(
        "images, videos and audios need a prompt that is text, or ends with a user's turn"
    )


def _with_paths(message: Any, folder: Path) -> Any:
    def resolved(part: Any) -> Any:
        match media_in(part):
            case kind, str(name) if not is_url(name):
                path = Path(name.removeprefix("file://"))
                return {
                    "type": kind,
                    kind: folder / (path.expanduser() if name[:2] == "~/" else path),
                }
        return part

    if not (isinstance(message, Mapping) and isinstance(message.get("content"), list)):
        return message
    return {**message, "content": list(map(resolved, message["content"]))}
