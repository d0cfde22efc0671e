"""Any `llama-bench`, of llama.cpp or a fork. It loads the model anew for each measurement."""

import json
import subprocess
import sys
from functools import cache, partial

from benchmarks.cpu.worker import Figures, Work, serve


@cache
def has_flag(program: str, flag: str) -> bool:
    usage = subprocess.run([program, "--help"], capture_output=True, text=True).stdout
    return flag in usage.replace(",", " ").split()


def measure(command: list[str], *given: int) -> Figures:
    def rate(*flags: object) -> float:
        printed = subprocess.check_output([*command, "-p", "0", "-n", "0", *map(str, flags)])
        (result,) = json.loads(printed[printed.index(b"[\n") :])
        return result["avg_ts"]

    work, figures = Work(*given), {}
    if work.prompt > 1:
        figures["prefill"] = rate("-p", work.prompt)
    if work.tokens > 1 and has_flag(command[0], "-gp"):
        figures["decode"] = rate("-gp", f"{work.prompt},{work.tokens}")
    elif work.tokens > 1:
        figures["decode"] = rate("-d", work.prompt, "-n", work.tokens)
    return figures


def main(path: str, threads: str, program: str, *mode: str) -> None:
    command = [program, "-m", path, "-t", threads, "-r", "1", "-o", "json", *mode]
    serve(program, partial(measure, command))


if __name__ == "__main__":
    main(*sys.argv[1:])
