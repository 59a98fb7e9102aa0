"""What later versions of Python have added to a script's functions and classes arrives too."""

import sys

import pytest

from tests.support.processes import in_pool


def needs(*version):
    return pytest.mark.skipif(sys.version_info < version, reason=f"needs Python {version[0]}.{version[1]}")


def assert_same_in_a_worker(scripts, definitions):
    """Runs each of the script's `CHECKS` on both sides, and in the worker both before and after the caller."""
    body = """
        for check in CHECKS:
            results = pool.apply(lambda: repr(check())), repr(check()), pool.apply(lambda: repr(check()))
            print(len(set(results)) == 1 or results)
        """
    assert set(in_pool(scripts, definitions, body)) == {"True"}


def test_constant_slices(scripts):
    definitions = """
        import numpy as np
        class Model:
            def rest(self, x): return [row[1:] for row in x[::2]]
        CHECKS = [lambda: "abc"[:2], lambda: np.eye(2)[:, 0], lambda: Model().rest(["ab", "cd"])]
        """
    assert_same_in_a_worker(scripts, definitions)


def test_type_variables_and_new_types(scripts):
    definitions = """
        import typing
        P, Ts, T = typing.ParamSpec("P"), typing.TypeVarTuple("Ts"), typing.TypeVar("T", bound="Later")
        UserId = typing.NewType("UserId", int)
        def call(function: typing.Callable[P, T], user: UserId, *rest: *Ts, **more: P.kwargs) -> typing.List["Later"]:
            pass
        CHECKS = [lambda: (call.__annotations__, UserId(3), call.__annotations__["user"] is UserId)]
        """
    assert_same_in_a_worker(scripts, definitions)


@needs(3, 12)
def test_type_aliases_and_type_parameters(scripts):
    definitions = """
        import dataclasses, typing
        type Vector = list[float]
        type Tree[T] = T | list[Tree[T]]
        type Swapped[A, B] = dict[B, A]
        type Itself[T] = T
        type Call[**P, *Ts] = typing.Callable[P, tuple[*Ts]]
        type Unknown = list[Missing]
        def total[T: float, U: Missing](values: Vector, tree: Tree[T], other: Unknown) -> U: return sum(values)
        @dataclasses.dataclass
        class Box[T]:
            item: T
            place: Vector
        def meaning(alias):
            try: return alias, alias.__type_params__, alias.__value__
            except NameError: return "undefined"
        CHECKS = [
            lambda: [meaning(each) for each in (Vector, Tree, Swapped, Itself, Call, Unknown)],
            lambda: (total([1.0], 0, 0), total.__annotations__, total.__type_params__[0].__bound__),
            lambda: (Box[int](1, []), typing.get_type_hints(Box)["place"] is Vector, Box.__type_params__),
            lambda: Swapped.__value__.__args__[0] is Swapped.__type_params__[1],
        ]
        """
    assert_same_in_a_worker(scripts, definitions)


@needs(3, 14)
def test_lazy_annotations_and_forward_references(scripts):
    definitions = """
        import annotationlib, dataclasses, functools, threading, typing, gpupool
        if typing.TYPE_CHECKING:
            from decimal import Decimal
        unsendable = threading.Lock()  # a ForwardRef holds every global
        def add(x: Decimal, y: list[Decimal] | None = None) -> Later: return x + 1
        class Row(typing.TypedDict):
            number: int
            later: typing.NotRequired[Later]
        class Pair(typing.NamedTuple):
            left: Decimal
        @dataclasses.dataclass
        class Link:
            price: Decimal
            next: Link | None = None
            @gpupool.batched
            def add(self, items: list[Decimal]): return items
            @functools.cached_property
            def double(self) -> Decimal: return 2 * self.price
        class Later:
            size: int
        def texts(owner): return annotationlib.get_annotations(owner, format=annotationlib.Format.STRING)
        def extend():
            class More(Row):
                name: str
            return typing.get_type_hints(More)
        CHECKS = [
            lambda: (add(1), texts(add)["x"], texts(Link)["price"], texts(Later)),
            lambda: (typing.get_type_hints(Row), Later.__annotations__, extend()),
            lambda: (Link(1, Link(2)), Link(1).double, Link(1).add(3), Pair(1)),
            lambda: [field.name for field in dataclasses.fields(Link)],
        ]
        """
    assert_same_in_a_worker(scripts, definitions)


@needs(3, 14)
def test_hints_that_raise_when_they_are_evaluated(scripts):
    definitions = """
        type Link = "Node" | None
        class Node:
            parent: "Node" | None
            def depth[T: "Node" | None](self, start: "Node" | None, link: Link): return 1
        CHECKS = [lambda: (Node().depth(0, 0), Link, Node.depth.__type_params__)]
        """
    assert_same_in_a_worker(scripts, definitions)


@needs(3, 14)
def test_reading_annotations_changes_nothing_that_a_worker_keeps(scripts):
    definitions = """
        import annotationlib
        class Model:
            calls: list[Missing] = []
            def count(self, unused: Missing = [], *, also: int = 0):
                self.calls.append(None), unused.append(None)
                return len(self.calls), len(unused)
        """
    body = """
        for _ in range(3):
            print(pool.apply(lambda: Model().count()))
            annotationlib.get_annotations(Model, format=annotationlib.Format.FORWARDREF)
        """
    assert in_pool(scripts, definitions, body) == ["(1, 1)", "(2, 2)", "(3, 3)"]


def test_a_task_of_the_servers_pool_can_start_processes_as_python_3_14_does(scripts, servers):
    source = """
        import multiprocessing, gpupool
        def task():
            with multiprocessing.get_context("forkserver").Pool(1) as inner:
                return inner.map(abs, [-1])
        print(gpupool.shared(processes=1, devices="cpu").apply(task))
        """
    assert scripts.run(source) == ["[1]"]
    servers.wait_until_nothing_is_left()


def test_a_class_has_one_digest_in_every_process_whether_or_not_its_annotations_have_been_read(scripts):
    source = """
        import enum, os
        from gpupool.values.digest import Hasher
        class Model:
            size: int
            kind = enum.Enum("Kind", {"A": int(os.environ["VALUE"])})
        if os.environ["PYTHONHASHSEED"] == "2": Model.__annotations__
        print(Hasher().hexdigest(Model))
        """
    one, same, other = (scripts.run(source, env={"PYTHONHASHSEED": seed, "VALUE": n}) for seed, n in ("11", "21", "12"))
    assert one == same != other


@pytest.mark.skipif("t" not in sys.abiflags, reason="needs a free-threaded build")
def test_a_free_threaded_python_needs_the_gil(scripts, servers):
    source = """
        import sys, gpupool
        for start in (gpupool.Pool, gpupool.shared):
            try: print(start(processes=1, devices="cpu").apply(sys._is_gil_enabled))
            except gpupool.StartupError as error: print(str(error).rpartition(". ")[2])
        """
    assert scripts.run(source, env={"PYTHON_GIL": "0"}) == ["Set PYTHON_GIL=1."] * 2
    assert scripts.run(source, env={"PYTHON_GIL": "1"}) == ["True"] * 2
    servers.wait_until_nothing_is_left()
