"""What a script's globals cost: the time of a call or a map whose function uses one, for each common kind.

Each version of gpupool has one worker. Every result is checked against the same function in the caller.
"""

import itertools
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

from benchmarks import common

PREAMBLE = """
import argparse, dataclasses, pathlib
import numpy as np

@dataclasses.dataclass
class Settings:
    scale: int = 2
    name: str = "base"
    layers: list = dataclasses.field(default_factory=lambda: [64, 32])

class Document:
    def __init__(self, number, corpus):
        self.number, self.corpus = number, corpus

def linked(size):
    corpus = []
    corpus += [Document(number, corpus) for number in range(size)]
    return {document.number: document for document in corpus}
"""


class Case(NamedTuple):
    """Python source for the global `data`, for what a task returns, and for what the script does before each call."""

    data: str
    reading: str
    before: str = ""
    is_map: bool = False


NESTED = "{'model': {'scale': 2, 'layers': [64, 32]}, 'data': {'path': 'a', 'splits': {'train': 0.9}}, 'seed': 1}"
LISTS = "{f'key {n}': list(range(n % 9 + 1)) for n in range(SIZE)}"
CASES = {
    "Call: constants": Case("2", "data"),
    "Call: a small dict of settings": Case("{'scale': 2, 'name': 'base', 'rate': 0.1}", "data['scale']"),
    "Call: the same, changed each time": Case("{'scale': 2, 'name': 'base'}", "data['scale']", "data['scale'] += 1"),
    "Call: a nested dict": Case(NESTED, "data['model']['scale']"),
    "Call: the same, edited each time": Case(NESTED, "data['model']['scale']", "data['model']['scale'] += 1"),
    "Call: a dataclass": Case("Settings()", "data.scale"),
    "Call: the same, set each time": Case("Settings()", "data.scale", "data.scale += 1"),
    "Call: parsed arguments with a path": Case("argparse.Namespace(out=pathlib.Path('a'), epochs=3)", "data.epochs"),
    "Call: a dict of 200 lists": Case("{n: [n, str(n)] for n in range(200)}", "data[7]"),
    "Call: a 4 MB array": Case("np.ones(500_000)", "float(data[0])"),
    "Repeated map: a dict of numbers": Case("{f'key {n}': n for n in range(SIZE)}", "data['key 7']", "", True),
    "Repeated map: a dict of lists": Case(LISTS, "data['key 7']", "", True),
    "Repeated map: the same, one key changed": Case(LISTS, "data['key 7']", "data['key 7'][0] += 1", True),
    "First map: a dict of lists": Case("None", "data['key 7']", f"data = {LISTS}", True),
    "Repeated map: a dict of dataclasses": Case("{n: Settings(n) for n in range(SIZE)}", "data[7].scale", "", True),
    "Repeated map: a dict of records": Case(
        "{f'id {n}': {'name': str(n), 'size': (n, n), 'score': n / 3} for n in range(SIZE)}", "data['id 7']", "", True
    ),
    "Repeated map: a list of strings": Case("[f'line {n}' * 5 for n in range(SIZE)]", "data[7]", "", True),
    "Repeated map: a dict of arrays": Case("{n: np.full(64, n) for n in range(SIZE)}", "int(data[7][0])", "", True),
    "Repeated map: a list of records": Case(
        "[{'id': n, 'text': f'line {n}', 'tags': ['a', 'b']} for n in range(SIZE)]", "data[7]", "", True
    ),
    "First map: a dict of 500 linked objects": Case("None", "data[7].number", "data = linked(500)", True),
}


@contextmanager
def script(size: int, duration: float) -> Iterator[Callable[[Case], float]]:
    """Makes this process's `__main__` the script, and gives a function that times one case in it."""
    import gpupool

    namespace = vars(sys.modules["__main__"])
    exec(f"SIZE = {size}\n{PREAMBLE}", namespace)

    def median_seconds(case: Case) -> float:
        exec(f"data = {case.data}\ndef task(_): return {case.reading}", namespace)
        task, before, times = namespace["task"], compile(case.before, "", "exec"), []
        stop_at = time.perf_counter() + duration
        for number in itertools.count():
            exec(before, namespace)
            started = time.perf_counter()
            results = pool.map(task, range(10)) if case.is_map else [pool.apply(task, (0,))]
            times.append(time.perf_counter() - started)
            if results[-1] != task(0):
                raise AssertionError("a call returned the wrong result")
            if number >= 2 and time.perf_counter() > stop_at:
                break
        return statistics.median(times[1:])

    with gpupool.Pool(1, devices="cpu") as pool:
        yield median_seconds


def main() -> None:
    parser = common.make_parser(__doc__)
    parser.add_argument("--size", type=int, default=30_000, help="the entries of each large global")
    parser.add_argument("--rounds", type=int, default=3, help="the turns that each version has at each case")
    parser.add_argument("--seconds", type=float, default=0.3, help="the least length of a turn")
    parser.add_argument("--only", default="", help="run only the cases whose names contain this")
    common.add_baseline_option(parser)
    arguments = parser.parse_args()
    common.print_hardware()
    rows = []
    with common.versions(arguments.baseline) as versions, ExitStack() as stack:
        turns = [
            stack.enter_context(common.contender(script, arguments.size, arguments.seconds, version=version))
            for version in versions
        ]
        for name, case in CASES.items():
            if arguments.only in name:
                trials = {number: partial(turn, case) for number, turn in enumerate(turns)}
                times = list(map(statistics.median, common.alternate(trials, arguments.rounds).values()))
                rows.append(
                    [name, *map(common.format_seconds, times), *(f"{times[0] / each:.2f}" for each in times[1:])]
                )
    ratio = ["Ratio"] if arguments.baseline else []
    common.print_table(["Global", *(version.name for version in versions), *ratio], rows)


if __name__ == "__main__":
    main()
