"""Five small sets of functions, whose results are made up but always the same."""

import zlib
from collections.abc import Callable
from typing import Any

from pydantic import TypeAdapter

Function = Callable[..., Any]


def _number(*given: object, least: int = 100, most: int = 999) -> int:
    return least + zlib.crc32(repr(given).lower().encode()) % (most - least + 1)


def get_temperature(city: str) -> dict[str, int]:
    """Gives the current temperature in a city, in degrees Celsius."""
    return {"celsius": _number(city, least=11, most=34)}


def get_rainfall(city: str) -> dict[str, int]:
    """Gives this month's rainfall in a city, in millimetres."""
    return {"millimetres": _number(city, "rain")}


def locate_airport(code: str) -> dict[str, str]:
    """Gives the city of the airport with this code."""
    return {"city": ["Porto", "Lyon", "Graz", "Turku"][_number(code) % 4]}


def get_price(sku: str) -> dict[str, int]:
    """Gives a product's price in euros."""
    return {"euros": _number(sku)}


def count_stock(sku: str) -> dict[str, int]:
    """Gives how many of a product are in stock."""
    return {"in_stock": _number(sku, "stock")}


def find_order(order_id: int) -> dict[str, str]:
    """Gives the SKU of the product in an order."""
    return {"sku": f"K{_number(order_id)}"}


def count_lines(path: str) -> dict[str, int]:
    """Counts the lines of a file."""
    return {"lines": _number(path)}


def get_file_size(path: str) -> dict[str, int]:
    """Gives the size of a file in kilobytes."""
    return {"kilobytes": _number(path, "size")}


def find_definition(symbol: str) -> dict[str, str]:
    """Gives the path of the file that defines a function or a class."""
    return {"path": f"src/{['core', 'util', 'main', 'net'][_number(symbol) % 4]}.py"}


def get_fare(origin: str, destination: str) -> dict[str, int]:
    """Gives the train fare between two cities, in euros."""
    return {"euros": _number(origin, destination, least=21, most=99)}


def count_free_seats(train: int) -> dict[str, int]:
    """Gives the number of free seats on the train with this number."""
    return {"free_seats": _number(train, least=21, most=99)}


def find_next_train(origin: str, destination: str) -> dict[str, int]:
    """Gives the number of the next train between two cities."""
    return {"train": _number(origin, destination, "train")}


def get_load(host: str) -> dict[str, int]:
    """Gives a server's CPU load, in percent."""
    return {"percent": _number(host, least=11, most=99)}


def count_errors(host: str, hours: int) -> dict[str, int]:
    """Counts the errors that a server has logged in so many last hours."""
    return {"errors": _number(host, hours)}


def find_host(service: str) -> dict[str, str]:
    """Gives the name of the server on which a service runs."""
    return {"host": f"node{_number(service, least=11, most=49)}"}


SETS: list[Any] = [
    [get_temperature, get_rainfall, locate_airport],
    [get_price, count_stock, find_order],
    [count_lines, get_file_size, find_definition],
    [get_fare, count_free_seats, find_next_train],
    [get_load, count_errors, find_host],
]


def definition(function: Any) -> dict[str, Any]:
    schema = TypeAdapter(function).json_schema()
    properties = {name: {"type": its["type"]} for name, its in schema["properties"].items()}
    parameters = {"type": "object", "properties": properties, "required": schema["required"]}
    return {"name": function.__name__, "description": function.__doc__, "parameters": parameters}
