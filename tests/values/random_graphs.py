"""A script that edits random graphs of shared objects between calls. Usage: random_graphs.py FIRST_SEED COUNT

Each call describes the graph behind some of the globals, and then counts a visit in each of its nodes. The description
must be the caller's own, so no object is split, merged or stale. And a node must keep its count of visits for as long
as the caller edits nothing that is connected to it.
"""

import random
import sys
from itertools import count

import gpupool

NAMES = ["g0", "g1", "g2", "g3", "g4", "g5"]


class Node:
    def __init__(self, number):
        self.number, self.value, self.visits, self.links = number, 0, 0, []


class Opaque(Node):
    """As a global, it counts as a whole and not by its attributes."""

    def __setstate__(self, state):
        vars(self).update(state)


def children(value):
    if isinstance(value, Node):
        return [value.links]
    if isinstance(value, set):
        return sorted(value, key=lambda node: node.number)
    return list(value.values() if isinstance(value, dict) else value)


def walk(roots):
    """The objects behind the roots, but for tuples, which have no identity to keep; and a description of them."""
    found, numbers, description, unseen = [], {}, [], roots[::-1]
    while unseen:
        value = unseen.pop()
        if id(value) in numbers:
            description.append(numbers[id(value)])
            continue
        if not isinstance(value, tuple):
            numbers[id(value)] = len(found)
            found.append(value)
        details = (value.number, value.value) if isinstance(value, Node) else len(value)
        description.append((type(value).__name__, details))
        unseen += children(value)[::-1]
    return found, description


def visit(roots):
    found, description = walk(roots)
    nodes = [each for each in found if isinstance(each, Node)]
    for node in nodes:
        node.visits += 1
    return description, {node.number: node.visits - 1 for node in nodes}


class Trial:
    def __init__(self, seed, pool):
        self.seed, self.pool, self.rng = seed, pool, random.Random(seed)
        self.numbers = count()
        self.visits = {}  # by number, for the nodes whose counts are known
        self.kept = 0  # how often a count has been checked
        self.script = vars(sys.modules["__main__"])
        shared, private = [], []
        for name in NAMES:
            self.script[name] = self.make(shared)
        # The entries of this one share objects only with each other.
        self.script["table"] = {key: self.make(private) for key in range(5)}

    def make(self, known, depth=2):
        rng = self.rng
        if known and rng.random() < 0.2:
            return rng.choice(known)
        kind = rng.choice([Node, Node, Opaque, *[list, dict, tuple, set] * bool(depth)])
        if kind is set:
            return {each for each in (self.make(known, 0) for _ in range(2)) if isinstance(each, Node)}
        if kind is tuple:
            return self.make(known, depth - 1), self.make(known, depth - 1)
        value = kind(next(self.numbers)) if issubclass(kind, Node) else kind()
        known.append(value)
        for _ in range(rng.randint(0, depth)):
            self.add(value, self.make(known, depth - 1))
        return value

    def add(self, holder, value):
        if isinstance(holder, dict):
            holder[self.rng.choice("abc")] = value
        else:
            (holder.links if isinstance(holder, Node) else holder).append(value)

    def roots(self):
        return [*map(self.script.get, NAMES), *self.script["table"].values()]

    def connected_to(self, values):
        """The nodes behind every root that shares an object with these values, however indirectly."""
        groups = [{id(each): each for each in walk([root])[0]} for root in self.roots()]
        reached = {id(each): each for each in walk(values)[0]}
        for _ in groups:
            for group in groups:
                reached |= group if group.keys() & reached.keys() else {}
        return [each for each in reached.values() if isinstance(each, Node)]

    def edit(self):
        rng, is_table = self.rng, self.rng.random() < 0.4
        roots = self.roots()[len(NAMES) :] if is_table else self.roots()[: len(NAMES)]
        known = [each for each in walk(roots)[0] if not isinstance(each, set)]
        action = rng.choice(["rebind", "value", "value", "link", "cut"] if known else ["rebind"])
        new = self.make(known[:], 1) if action in ("rebind", "link") else ()
        if action == "rebind":
            holder, key = (self.script["table"], rng.randrange(5)) if is_table else (self.script, rng.choice(NAMES))
            target = holder[key]
        else:
            target = rng.choice(known)
        for node in self.connected_to([target, new]):
            self.visits.pop(node.number, None)
        if action == "rebind":
            holder[key] = new
        elif action == "link":
            self.add(target, new)
        elif isinstance(target, Node):
            target.value += 1
        else:
            target.clear()

    def call(self, names):
        exec(f"def task(): return visit([{', '.join(names)}])", self.script)
        description, visits = self.pool.apply(self.script["task"])
        assert description == walk([self.script[name] for name in names])[1], f"seed {self.seed}: another graph"
        for number in visits.keys() & self.visits.keys():
            assert visits[number] == self.visits[number], f"seed {self.seed}: node {number} has lost its visits"
            self.visits[number] += 1
            self.kept += 1
        return visits

    def call_some(self):
        """Calls with some of the globals. A new one, as in a loop, may name or hold an object that has been sent."""
        known = walk(self.roots()[: len(NAMES)])[0]
        self.script["extra"] = self.rng.choice([self.rng.choice(known), [self.rng.choice(known)]]) if known else []
        self.call(self.rng.sample([*NAMES, "table", "extra"], self.rng.randint(1, 3)))

    def run(self):
        self.call(self.rng.sample(NAMES, 2))
        for _ in range(6):
            self.script["extra"] = []
            visits = self.call(self.rng.sample([*NAMES, "table"], len(NAMES) + 1))  # the worker learns of every edit
            self.visits = {number: visited + 1 for number, visited in visits.items()}
            for _ in range(3):
                self.call_some()
            self.script["extra"] = []
            for _ in range(self.rng.randint(1, 2)):
                self.edit()
                self.call(self.rng.sample([*NAMES, "table"], 2))
        return self.kept


def main(first, number):
    with gpupool.Pool(1, devices="cpu") as pool:
        print(sum(Trial(seed, pool).run() for seed in range(first, first + number)))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
