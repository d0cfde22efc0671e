"""`json_schema` as a type, and `parsed`. A random model writes whatever the grammar allows."""

import dataclasses
import enum
import json
import pickle
from datetime import date, datetime, time
from decimal import Decimal
from typing import Annotated, Literal
from uuid import UUID

import msgspec
import pydantic
import pytest

import jaxinfer
from tests.support.scripted import TOOLS

BRIEFLY = {"temperature": 1, "logit_bias": dict.fromkeys([1, 60, 92], 4)}  # for ", ] and }


class Colour(enum.Enum):
    RED, BLUE = "red", "blue"


class Model(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=4, alias="Name")
    colour: Colour = Colour.RED


@dataclasses.dataclass
class Data:
    flag: bool
    size: Literal["s", "m"] = "s"


class Struct(msgspec.Struct, rename="camel", tag=True):
    small_number: Annotated[int, msgspec.Meta(ge=0, le=9)]
    data: Data | None


class Other(msgspec.Struct, tag=True):
    day: datetime


@dataclasses.dataclass
class Mixed:
    model: Model


@dataclasses.dataclass
class Texts:
    at: datetime | None
    pair: tuple[date, time]
    price: Decimal
    id: UUID
    by_number: dict[int, datetime]


@pytest.mark.parametrize("kind", [Model, Data, Struct, Mixed, Texts, Struct | Other, Colour])
def test_parsed_is_an_instance(llm, kind):
    seeds = [{"seed": seed} for seed in range(4)]
    for out in llm.generate_batch(["hi"] * 4, seeds, json_schema=kind, **BRIEFLY):
        assert isinstance(out.parsed, kind) and out.parsed is out.parsed


@pytest.mark.parametrize("kind", [Model, Data, Struct])
def test_a_list_of_them_in_each_reply(llm, kind):
    out = llm.generate(
        "hi", json_schema=list[kind], n=6, seed=0, **BRIEFLY | {"logit_bias": {92: 4}}
    )
    whole = [reply for reply in (out, *out.others) if reply.finish_reason == "stop"]
    items = [item for reply in whole for item in reply.parsed]
    assert items and all(isinstance(item, kind) for item in items)


def test_the_object_is_the_text_with_all_its_fields(llm):
    out = llm.generate("hi", json_schema=Data)
    assert dataclasses.asdict(out.parsed) == json.loads(out.text)
    assert pickle.loads(pickle.dumps(dataclasses.replace(out))).parsed == out.parsed
    assert json.loads(json.dumps(dataclasses.asdict(out)))["text"] == out.text
    assert llm.generate("hi", json_schema={"const": [1, None]}).parsed == [1, None]


def test_it_says_why_there_is_no_object(llm, reciter):
    class Picky(pydantic.BaseModel):
        flag: bool

        @pydantic.field_validator("flag")
        @classmethod
        def refuse(cls, _):
            raise ValueError("never")

    forced = {"tools": TOOLS, "tool_choice": "clock", "thinking": False}
    for out, reason in [
        (llm.generate("hi", json_schema=Data, max_tokens=3), "cut short by max_tokens after 3 tok"),
        (llm.generate([1] * 508, json_schema=Data), "by engine.max_context after 4 tokens"),
        (reciter.generate("hi", json_schema=Data, max_tokens=3), "3 of them reasoning"),
        (reciter.generate("hi", json_schema=Data, **forced), "has tool_calls"),
        (llm.generate("hi", json_schema=Picky), "(?s)does not fit its type.*never"),
        (llm.generate("hi", max_tokens=1), "needs a request with json_schema"),
    ]:
        with pytest.raises(jaxinfer.Error, match=reason):
            _ = out.parsed


@pytest.mark.parametrize("given", [jaxinfer.LLM, list[jaxinfer.LLM], Data(True)], ids=repr)
def test_what_has_no_schema_is_refused(llm, given):
    with pytest.raises(jaxinfer.Error, match=r"^json_schema = "):
        llm.generate("hi", json_schema=given)


def test_run_says_when_a_reply_was_cut(command, scripted):
    assert command("run", scripted, "hi")[2].count("cut short") == 0
    status, _, err = command("run", scripted, "forever", "--max-tokens=3")
    assert status == 0 and "warning: the reply was cut short by max_tokens after 3 tokens" in err
