"""The responses that are kept for later requests, within a count and a size."""

from collections import OrderedDict
from typing import Any, NamedTuple

import msgspec

from jaxinfer.config.schema import Responses
from jaxinfer.serve.errors import Refused
from jaxinfer.serve.json_limits import Fields
from jaxinfer.serve.wire import encoded


class Record(NamedTuple):
    """In parts that are encoded, so that reading one costs nothing for the others."""

    response: msgspec.Raw
    inputs: msgspec.Raw  # all that led to it, so that it outlives the responses before it
    outputs: dict[str, msgspec.Raw]  # by id, and without their logprobs
    preserve_thinking: Any

    @staticmethod
    def of(response: Fields, inputs: list[Fields], preserve_thinking: Any) -> "Record":
        outputs = {item["id"]: encoded(_without_logprobs(item)) for item in response["output"]}
        return Record(encoded(response), encoded(inputs), outputs, preserve_thinking)

    @property
    def size(self) -> int:
        return sum(map(len, [self.response, self.inputs, *self.outputs.values()]))

    def conversation(self) -> list[Fields]:
        return [*msgspec.json.decode(self.inputs), *map(msgspec.json.decode, self.outputs.values())]


def _without_logprobs(item: Fields) -> Fields:
    if item["type"] != "message":
        return item
    return item | {"content": [part | {"logprobs": []} for part in item["content"]]}


class ResponseStore:
    """Drops the least recently used first."""

    def __init__(self, limits: Responses) -> None:
        self._limits, self._bytes = limits, 0
        self._records: OrderedDict[str, Record] = OrderedDict()

    @property
    def is_on(self) -> bool:
        return bool(self._limits.max_records and self._limits.max_size)

    def check(self, record: Record) -> None:
        if not self.is_on or record.size > self._limits.max_size:
            message = "the response does not fit server.responses: send store = false"
            raise Refused(400, "response_store_capacity_exceeded", message)

    def put(self, id: str, record: Record) -> None:
        self.check(record)
        self._records[id] = record
        self._bytes += record.size
        while len(self._records) > self._limits.max_records or self._bytes > self._limits.max_size:
            self.delete(next(iter(self._records)))

    def get(self, id: str) -> Record:
        self._require(id)
        self._records.move_to_end(id)
        return self._records[id]

    def find_output(self, item_id: str) -> msgspec.Raw:
        """An output item's id ends in its response's, and a number."""
        response = "resp_" + item_id.partition("_")[2].rpartition("_")[0]
        if response in self._records and (item := self.get(response).outputs.get(item_id)):
            return item
        raise Refused(404, "item_not_found", f"no item {item_id!r:.200} is stored")

    def delete(self, id: str) -> None:
        self._require(id)
        self._bytes -= self._records.pop(id).size

    def _require(self, id: str) -> None:
        if id not in self._records:
            raise Refused(404, "response_not_found", f"no response {id!r:.200} is stored")
