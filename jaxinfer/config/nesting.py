"""A limit on how deeply JSON values nest, as code that walks them recurses."""

from typing import Any

from jaxinfer.errors import RequestError

MAX_NESTING = 64


def check_nesting(value: Any, name: str) -> int:
    """Gives the number of its lists and objects."""
    level, count = [value], 0
    for _ in range(MAX_NESTING + 1):
        containers = {id(item): item for item in level if isinstance(item, dict | list | tuple)}
        if not containers:
            return count
        count += len(containers)
        level = [x for c in containers.values() for x in (c.values() if isinstance(c, dict) else c)]
    raise RequestError(f"{name} is nested more than {MAX_NESTING} deep")
