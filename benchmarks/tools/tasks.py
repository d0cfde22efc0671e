"""A hundred tasks, written and labelled by a model. Every other one is for tuning."""

from collections.abc import Iterator
from inspect import signature
from typing import Any, NamedTuple

from benchmarks.tools import functions as f
from benchmarks.tools.functions import SETS, Function

KINDS = ["One call", "Parallel calls", "A chain", "No call", "From a result"]


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


class Task(NamedTuple):
    kind: str
    functions: list[Function]
    question: str
    calls: list[Call]  # for "From a result", the conversation has them already
    facts: list[str]  # that the answer must have

    def result(self, call: Call) -> Any:
        try:
            return {its.__name__: its for its in self.functions}[call.name](**call.arguments)
        except (KeyError, TypeError):
            return {"error": "There is no function with that name and those arguments."}


# Each is a question, and then each function with its arguments.
_ONE: list[tuple[Any, ...]] = [
    ("How warm is it in Lisbon right now?", (f.get_temperature, "Lisbon")),
    ("Tell me the temperature in Osaka.", (f.get_temperature, "Osaka")),
    ("How much rain has Bergen had this month?", (f.get_rainfall, "Bergen")),
    ("Which city has the airport QZX?", (f.locate_airport, "QZX")),
    ("What does product A17 cost?", (f.get_price, "A17")),
    ("How many of B52 do we have left?", (f.count_stock, "B52")),
    ("Which product is in order 4410?", (f.find_order, 4410)),
    ("I need the price of SKU C08.", (f.get_price, "C08")),
    ("How many lines does setup.py have?", (f.count_lines, "setup.py")),
    ("How big is data/train.csv?", (f.get_file_size, "data/train.csv")),
    ("Where is parse_args defined?", (f.find_definition, "parse_args")),
    ("Count the lines in docs/index.md, please.", (f.count_lines, "docs/index.md")),
    ("What is the fare from Milan to Zurich?", (f.get_fare, "Milan", "Zurich")),
    ("Are there free seats on train 512? How many?", (f.count_free_seats, 512)),
    ("Which is the next train from Ghent to Lille?", (f.find_next_train, "Ghent", "Lille")),
    ("How much is a ticket to Vienna if I leave from Prague?", (f.get_fare, "Prague", "Vienna")),
    ("What is the load on web1?", (f.get_load, "web1")),
    ("How many errors did db2 log in the last 6 hours?", (f.count_errors, "db2", 6)),
    ("On which server does the service billing run?", (f.find_host, "billing")),
    ("Check how busy the CPU of cache3 is.", (f.get_load, "cache3")),
]
# Each is a question, and then a function and the arguments of two calls.
_PARALLEL: list[tuple[Any, ...]] = [
    ("What is the temperature in Oslo and in Cairo?", f.get_temperature, "Oslo", "Cairo"),
    ("Give me the rainfall for Dublin and Lima.", f.get_rainfall, "Dublin", "Lima"),
    ("Compare this month's rain in Hanoi with Perth's.", f.get_rainfall, "Hanoi", "Perth"),
    ("How warm are Quito and Seoul at the moment?", f.get_temperature, "Quito", "Seoul"),
    ("What do D11 and D12 cost?", f.get_price, "D11", "D12"),
    ("Check the stock of both E40 and F73.", f.count_stock, "E40", "F73"),
    ("Which products are in the orders 101 and 202?", f.find_order, 101, 202),
    ("Tell me the prices of G05 and H66.", f.get_price, "G05", "H66"),
    ("Count the lines of a.py and of b.py.", f.count_lines, "a.py", "b.py"),
    ("What are the sizes of logo.png and intro.mp4?", f.get_file_size, "logo.png", "intro.mp4"),
    ("How large are old.zip and new.zip?", f.get_file_size, "old.zip", "new.zip"),
    ("How many lines do api.ts and app.ts each have?", f.count_lines, "api.ts", "app.ts"),
    ("How many seats are free on the trains 140 and 388?", f.count_free_seats, 140, 388),
    ("Check the free seats on train 75 and on train 920.", f.count_free_seats, 75, 920),
    ("What are the fares from Rome to Bari and to Pisa?", f.get_fare, "Rome Bari", "Rome Pisa"),
    ("Get the fare from Bonn to Ulm and from Ulm to Kiel.", f.get_fare, "Bonn Ulm", "Ulm Kiel"),
    ("What is the load on web1 and on web2?", f.get_load, "web1", "web2"),
    ("Which servers run the services search and login?", f.find_host, "search", "login"),
    ("Find the hosts of the services mail and chat.", f.find_host, "mail", "chat"),
    ("How busy are the CPUs of db1 and gpu7?", f.get_load, "db1", "gpu7"),
]
# Each is a question, a call, and the function that takes its result.
_CHAINS: list[tuple[Any, ...]] = [
    ("How warm is it in the city of airport QPA?", (f.locate_airport, "QPA"), f.get_temperature),
    (
        "Find the city of airport XKE, and then its rainfall.",
        (f.locate_airport, "XKE"),
        f.get_rainfall,
    ),
    (
        "Look up where airport ZRT is, and then get the temperature there.",
        (f.locate_airport, "ZRT"),
        f.get_temperature,
    ),
    (
        "How much rain has fallen in the city of airport JXV?",
        (f.locate_airport, "JXV"),
        f.get_rainfall,
    ),
    ("What does the product in order 7731 cost?", (f.find_order, 7731), f.get_price),
    (
        "Find the product of order 950, and then check its stock.",
        (f.find_order, 950),
        f.count_stock,
    ),
    ("Look up order 2018, and then get that product's price.", (f.find_order, 2018), f.get_price),
    ("How many do we have left of the product in order 66?", (f.find_order, 66), f.count_stock),
    (
        "How many lines has the file that defines Router?",
        (f.find_definition, "Router"),
        f.count_lines,
    ),
    (
        "Find where load_config is defined, and then get that file's size.",
        (f.find_definition, "load_config"),
        f.get_file_size,
    ),
    (
        "Locate the definition of Cache, and then count its file's lines.",
        (f.find_definition, "Cache"),
        f.count_lines,
    ),
    ("How big is the file that defines retry?", (f.find_definition, "retry"), f.get_file_size),
    (
        "How many seats are free on the next train from Bern to Basel?",
        (f.find_next_train, "Bern", "Basel"),
        f.count_free_seats,
    ),
    (
        "Find the next train from Linz to Graz, and then its free seats.",
        (f.find_next_train, "Linz", "Graz"),
        f.count_free_seats,
    ),
    (
        "Get the next train from York to Leeds, and then count its free seats.",
        (f.find_next_train, "York", "Leeds"),
        f.count_free_seats,
    ),
    (
        "Is there room on the next train from Metz to Nancy? How many seats?",
        (f.find_next_train, "Metz", "Nancy"),
        f.count_free_seats,
    ),
    (
        "What is the load on the server that runs the service checkout?",
        (f.find_host, "checkout"),
        f.get_load,
    ),
    (
        "Find the host of the service wiki, and then check its load.",
        (f.find_host, "wiki"),
        f.get_load,
    ),
    (
        "Look up where the service video runs, and then get that server's load.",
        (f.find_host, "video"),
        f.get_load,
    ),
    ("How busy is the machine of the service maps?", (f.find_host, "maps"), f.get_load),
]
_WITHOUT = [
    ("What is the capital of Italy?", "Rome"),
    ("Which season comes after winter?", "spring"),
    ("What do we call frozen water?", "ice"),
    ("How do you say thank you in French?", "merci"),
    ("What is the currency of Japan called?", "yen"),
    ("What is the opposite of cheap?", "expensive"),
    ("Which colour do blue and yellow make?", "green"),
    ("Which month comes after March?", "April"),
    ("Which keyword defines a function in Python?", "def"),
    ("What does the C in CSV stand for?", "comma"),
    ("Which planet is known as the red planet?", "Mars"),
    ("What is the plural of mouse?", "mice"),
    ("In which country is Madrid?", "Spain"),
    ("Which river flows through London?", "Thames"),
    ("Which day comes before Friday?", "Thursday"),
    ("Which language is spoken in Brazil?", "Portuguese"),
    ("What does CPU stand for?", "processing"),
    ("Which animal is the mascot of Linux?", "penguin"),
    ("What is the largest ocean?", "Pacific"),
    ("What does RAM stand for?", "memory"),
]
_RESULTS: list[tuple[Any, ...]] = [
    ("Is it warm in Nairobi? Give me the number.", (f.get_temperature, "Nairobi")),
    ("What is the rainfall in Tbilisi?", (f.get_rainfall, "Tbilisi")),
    ("Where is the airport KQV?", (f.locate_airport, "KQV")),
    ("How many degrees is it in Riga?", (f.get_temperature, "Riga")),
    ("How expensive is M31?", (f.get_price, "M31")),
    ("What is our stock of N90?", (f.count_stock, "N90")),
    ("How many P14 can I order today?", (f.count_stock, "P14")),
    ("What was bought in order 3377?", (f.find_order, 3377)),
    ("How long is README.md?", (f.count_lines, "README.md")),
    ("What is the size of backup.tar?", (f.get_file_size, "backup.tar")),
    ("How much space does model.bin take?", (f.get_file_size, "model.bin")),
    ("Which file has the class Queue?", (f.find_definition, "Queue")),
    ("What would I pay from Nice to Turin?", (f.get_fare, "Nice", "Turin")),
    ("How many seats has train 631 left?", (f.count_free_seats, 631)),
    ("Can a group of ten get on train 207? How many seats are free?", (f.count_free_seats, 207)),
    ("Which train should I take next from Cork to Dublin?", (f.find_next_train, "Cork", "Dublin")),
    ("Is build4 overloaded? What is its load?", (f.get_load, "build4")),
    ("Count the errors on api2 over the past 24 hours.", (f.count_errors, "api2", 24)),
    ("How many errors has proxy1 had in the last 2 hours?", (f.count_errors, "proxy1", 2)),
    ("Where does the service reports run?", (f.find_host, "reports")),
]


def _call(function: Function, *values: Any) -> tuple[Call, Any]:
    """With the one value of its result."""
    arguments = dict(signature(function).bind(*values).arguments)
    (value,) = function(*values).values()
    return Call(function.__name__, arguments), value


def _tasks() -> Iterator[list[Task]]:
    rows = zip(_ONE, _PARALLEL, _CHAINS, _WITHOUT, _RESULTS, strict=True)
    for index, (one, parallel, chain, without, result) in enumerate(rows):
        each = (its.split() if isinstance(its, str) else [its] for its in parallel[2:])
        both, first = [_call(parallel[1], *values) for values in each], _call(*chain[1])
        chained = [(first[0], ""), _call(chain[2], first[1])]
        steps: Any = [[_call(*one[1])], both, chained, [(None, without[1])], [_call(*result[1])]]
        questions = (row[0] for row in (one, parallel, chain, without, result))
        yield [
            Task(
                kind, SETS[index // 4], question, [c for c, _ in its if c], [str(x) for _, x in its]
            )
            for kind, question, its in zip(KINDS, questions, steps, strict=True)
        ]


HALVES = {
    name: [task for tasks in list(_tasks())[start::2] for task in tasks]
    for start, name in enumerate(["tuning", "reported"])
}
