"""A checkpoint's tensors are named by attribute paths, and its keys by the fields of structs.

`released/names.json` has those that 4fb9084 wrote, with N for any number. A rename that fails
here needs a migration.
"""

import json
import re
from pathlib import Path

import msgspec
import pytest
from msgspec import inspect

from jaxinfer.checkpoint.layout import TABLES
from jaxinfer.checkpoint.manifest import Manifest
from jaxinfer.layers.weights import declared_weights
from jaxinfer.models import silero, tower
from jaxinfer.models.registry import TOWERS, find_family
from jaxinfer.spec_decode.drafters.drafter import ProposalHead

STORED = json.loads((Path(__file__).parent / "released" / "names.json").read_text())


def keys_in(kind, at=""):
    """Every key at any depth, with the tags and the literal values that it may have."""
    if isinstance(kind, inspect.LiteralType):
        yield from (f"{at[:-1]}={value}" for value in kind.values)
    at += f"<{kind.tag}>." if getattr(kind, "tag", None) else ""
    for field in getattr(kind, "fields", ()):
        yield at + field.encode_name
        yield from keys_in(field.type, f"{at}{field.encode_name}.")
    for inner in [*getattr(kind, "types", ()), *getattr(kind, "item_types", ())]:
        yield from keys_in(inner, at)
    for name in ("type", "item_type", "value_type"):
        if hasattr(kind, name):
            yield from keys_in(getattr(kind, name), at)


def lost_keys(stored, struct):
    return set(stored) - set(keys_in(inspect.type_info(struct)))


@pytest.mark.parametrize(
    "stored", STORED["networks"], ids=lambda stored: stored.get("family") or stored["tower"]
)
def test_a_network_takes_its_stored_config_and_tensors(stored):
    if "tower" in stored:
        kind = TOWERS[stored["tower"]]
        names = declared_weights(
            kind.model_type(msgspec.convert(stored["config"], kind.config_type))
        )
    else:
        kind = find_family(stored["family"])
        names = kind.network(stored["config"]).possible_weights()
    assert not lost_keys(stored["keys"], kind.config_type)
    assert sorted({re.sub(r"\b\d+\b", "N", name) for name in names}) == stored["tensors"]


def test_all_else_that_is_stored():
    assert not lost_keys(STORED["manifest"], Manifest)
    assert sorted(declared_weights(silero.Silero(), silero.PREFIX)) == STORED["silero"]
    assert sorted(declared_weights(ProposalHead(("hidden", 64), 8))) == STORED["proposal head"]
    assert [TABLES, tower.ADAPTERS, *tower.PREFIXES] == STORED["prefixes"]
