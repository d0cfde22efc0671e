"""The responses that are kept for later requests, within a count and a size."""

from collections import OrderedDict
from typing import Any, NamedTuple

import msgspec

from jaxinfer.config.schema import Responses
from jaxinfer.serve.errors import Refused


class Record(NamedTuple):
    response: dict[str, Any]
    items: list[dict[str, Any]]  # all that led to it, so that it outlives the responses before it
    preserve_thinking: Any = None


class ResponseStore:
    """Drops the least recently used first."""

    def __init__(self, limits: Responses) -> None:
        self._limits, self._bytes = limits, 0
        self._records: OrderedDict[str, bytes] = OrderedDict()

    @property
    def is_on(self) -> bool:
        return bool(self._limits.max_records and self._limits.max_size)

    def check(self, record: Record) -> bytes:
        data = msgspec.json.encode(record)
        if not self.is_on or len(data) > self._limits.max_size:
            message = "the response does not fit server.responses: send store = false"
            raise Refused(400, "response_store_capacity_exceeded", message)
        return data

    def put(self, record: Record) -> None:
        self._records[record.response["id"]] = data = self.check(record)
        self._bytes += len(data)
        while len(self._records) > self._limits.max_records or self._bytes > self._limits.max_size:
            self.delete(next(iter(self._records)))

    def get(self, id: str) -> Record:
        self._require(id)
        self._records.move_to_end(id)
        return msgspec.json.decode(self._records[id], type=Record)

    def find_output(self, item_id: str) -> dict[str, Any]:
        """An output item's id ends in its response's, and a number."""
        response = "resp_" + item_id.partition("_")[2].rpartition("_")[0]
        items = self.get(response).response["output"] if response in self._records else []
        if found := [item for item in items if item["id"] == item_id]:
            return found[0]
        raise Refused(404, "item_not_found", f"no item {item_id!r:.200} is stored")

    def delete(self, id: str) -> None:
        self._require(id)
        self._bytes -= len(self._records.pop(id))

    def _require(self, id: str) -> None:
        if id not in self._records:
            raise Refused(404, "response_not_found", f"no response {id!r:.200} is stored")
