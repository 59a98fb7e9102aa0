"""Random programs that assign and change a global on both sides, and what the rule says that each call sees.

A global is a set of places: its keys or attributes, or one place for an object that has neither. The model below
knows nothing of pickles, digests or versions.
"""

import copy
import random
from dataclasses import dataclass, field
from itertools import count

PRELUDE = """
import logging, types, numpy as np, gpupool
logging.getLogger("gpupool").setLevel(logging.ERROR)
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


def _change(rng, name, kind, target):
    """A statement, whose effect is applied to `target`. For an assignment to the name, the new object too."""
    number = next(_numbers)
    if kind == "int":
        return f"{name} = {number}", Object(places={"whole": (0, number)})
    if rng.random() < 0.12:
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
    def __init__(self):
        self.sent = self.own = None  # the caller's object as last seen, and that with the worker's changes
        self.assigned = None

    def receive(self, caller):
        """False if both sides have changed the same place."""
        merged = copy.deepcopy(caller)
        if self.sent is not None and self.sent.identity == caller.identity:
            for key in {*self.sent.places, *self.own.places}:
                sent, mine, theirs = (each.places.get(key, ABSENT) for each in (self.sent, self.own, caller))
                is_replaced = mine[0] == sent[0] and theirs[0] not in (None, sent[0])
                if theirs == sent:
                    merged.places[key] = mine
                elif mine != sent and not is_replaced and mine[1] != theirs[1]:
                    return False
            merged.places = {key: each for key, each in merged.places.items() if each != ABSENT}
        self.sent, self.own = copy.deepcopy(caller), merged
        return True


def program(seed, steps=25):
    """The lines of a program, and the outcome of each call that it makes."""
    rng, name = random.Random(seed), f"global_{seed}"
    kind = list(KINDS)[seed % len(KINDS)]
    caller, worker = _new(kind), Worker()
    lines, outcomes = [f"{name} = {KINDS[kind][0]}"], []
    for _ in range(steps):
        side = rng.choice(["caller", "caller", "worker", "reader"])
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
    return lines, outcomes
