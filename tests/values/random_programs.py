"""Random programs that change a global in the caller, the initializer and tasks, and what each call must see.

A global is a set of places: its keys or attributes, or one place for an object that has neither. The model below
knows nothing of pickles, digests or versions.
"""

import copy
import random
from dataclasses import dataclass, field
from itertools import count

PRELUDE = """
import types, numpy as np, gpupool
class Thing: pass
def view(value):
    if isinstance(value, int | list | np.ndarray):
        return {"whole": value.tolist() if isinstance(value, np.ndarray) else value}
    return {key: each for key, each in (value if isinstance(value, dict) else vars(value)).items() if len(key) == 1}
def outcome(future):
    error = future.exception()
    return future.result() if error is None else (type(error).__name__, str(error).split("'")[2])
futures = []
"""

# How to make an empty one, and how to write a place in it.
KINDS = {
    "int": ("0", None),
    "list": ("[]", None),
    "array": ("np.zeros(1, int)", None),
    "dict": ("{}", "{}[{!r}]"),
    "object": ("Thing()", "{}.{}"),
    "namespace": ("types.SimpleNamespace()", "{}.{}"),
    "class": ("type('Made', (), {})", "{}.{}"),
}
ABSENT = (None, None)

_numbers = count(1)


@dataclass
class Object:
    identity: int = field(default_factory=_numbers.__next__)
    places: dict = field(default_factory=dict)  # each with the identity of what it holds, and its value


def _new(kind):
    whole = {"int": 0, "list": [], "array": [0]}
    return Object(places={"whole": (0, whole[kind])} if kind in whole else {})


def _change(rng, name, kind, target, may_rebind=True):
    """A statement, whose effect is applied to `target`. For an assignment to the name, the new object too."""
    number = next(_numbers)
    if kind == "int":
        return f"{name} = {number}", Object(places={"whole": (0, number)})
    if may_rebind and rng.random() < 0.12:
        return f"{name} = {KINDS[kind][0]}", _new(kind)
    if kind in ("list", "array"):
        before = target.places["whole"][1]
        target.places["whole"] = 0, ([*before, number] if kind == "list" else [number])
        return (f"{name}.append({number})" if kind == "list" else f"{name}[0] = {number}"), None
    key = rng.choice("abc")
    place, (identity, value) = KINDS[kind][1].format(name, key), target.places.get(key, ABSENT)
    action = rng.choice(["number", "list"] + ["delete"] * (value is not None) + ["append"] * 3 * (type(value) is list))
    if action == "delete":
        del target.places[key]
        return f"del {place}", None
    if action == "append":
        target.places[key] = identity, [*value, number]
        return f"{place}.append({number})", None
    target.places[key] = number, (number if action == "number" else [])
    return f"{place} = {target.places[key][1]}", None


class Worker:
    def __init__(self, caller):
        self.sent = self.latest = copy.deepcopy(caller)  # the caller's object as last received, and as last sent
        self.own = copy.deepcopy(caller)  # that with the worker's changes
        self.assigned = None  # what the worker has bound the name to
        self.set_up = {}  # the places that the initializer has changed, and whether it has assigned them
        self.has_missed_a_change = False

    def receive(self, caller):
        """False if the call must fail."""
        self.has_missed_a_change |= caller != self.latest
        self.latest = copy.deepcopy(caller)
        if "name" in self.set_up and self.has_missed_a_change:
            return False
        merged, set_up = copy.deepcopy(caller), {key: True for key in self.set_up if key == "name"}
        is_same_object = self.sent.identity == caller.identity
        for key in {*self.sent.places, *self.own.places, *caller.places, *self.set_up} if is_same_object else ():
            sent, mine, theirs = (each.places.get(key, ABSENT) for each in (self.sent, self.own, caller))
            if theirs == sent:
                merged.places[key] = mine
                set_up |= {key: self.set_up[key]} if key in self.set_up else {}
            elif key in self.set_up and (self.set_up[key] or theirs[0] == sent[0]) and mine[1] != theirs[1]:
                return False
        merged.places = {key: each for key, each in merged.places.items() if each != ABSENT}
        self.assigned = None if self.has_missed_a_change else self.assigned
        self.sent, self.own, self.set_up, self.has_missed_a_change = self.latest, merged, set_up, False
        return True


@dataclass
class Program:
    name: str  # of its global
    start: list  # the lines before the pool starts
    initializer: str  # a line of it
    lines: list
    outcomes: list  # of each call that the lines make


def program(seed, steps=25):
    rng, name = random.Random(seed), f"global_{seed}"
    kind = list(KINDS)[seed % len(KINDS)]
    caller, start = _new(kind), [f"{name} = {KINDS[kind][0]}"]
    for _ in range(4):
        statement, new = _change(rng, name, kind, caller)
        caller = new or caller
        start.append(statement)
    worker, initializer = Worker(caller), "pass"
    if seed % 2:
        initializer, worker.assigned = _change(rng, name, kind, worker.own, may_rebind=False)
        for key in {*caller.places, *worker.own.places}:
            sent, mine = (each.places.get(key, ABSENT) for each in (caller, worker.own))
            worker.set_up |= {key: sent[0] != mine[0]} if sent != mine else {}
        worker.set_up |= {"name": True} if worker.assigned else {}
    lines, outcomes = [], []
    for _ in range(steps):
        side = rng.choice(["caller", "caller", "worker", "worker", "reader"])
        if side == "caller":
            statement, new = _change(rng, name, kind, caller)
            caller = new or caller
            lines.append(statement)
            continue
        statement = "pass"
        if not worker.receive(caller):
            outcomes.append(("GpuPoolError", name))
        else:
            if side == "worker":
                statement, new = _change(rng, name, kind, worker.assigned or worker.own)
                worker.assigned = new or worker.assigned
            outcomes.append({key: value for key, (_, value) in (worker.assigned or worker.own).places.items()})
        lines.append(f"def task():\n    global {name}\n    {statement}\n    return view({name})")
        # Mostly the caller does not wait, so it changes the global again before the call has run.
        lines.append("futures.append(pool.submit(task))" + "; futures[-1].exception()" * (rng.random() < 0.3))
    return Program(name, start, initializer, lines, outcomes)


def script(programs):
    """The definitions and the body of a script that runs these programs, and prints a line of outcomes for each."""
    names = ", ".join(each.name for each in programs)
    initializer = [f"def start():\n    global {names}", *(f"    {each.initializer}" for each in programs)]
    show = "print(list(map(outcome, futures))); futures.clear()"
    definitions = [PRELUDE, *(line for each in programs for line in each.start), *initializer]
    return "\n".join(definitions), "\n".join(line for each in programs for line in [*each.lines, show])
