"""A class of the script arrives whole: it behaves in a worker as it does in the caller."""

from tests.support.processes import in_pool

DEFINITIONS = """
import abc, ctypes, dataclasses, datetime, enum, typing
from dataclasses import dataclass, field

class Box:
    __slots__ = ("score", "__hidden")
    def __init__(self, score): self.score = self.__hidden = score
    def __repr__(self): return f"Box({self.score}, {self.__hidden})"
class Crate(Box):
    __slots__ = "label"
@dataclass(slots=True, frozen=True)
class Detection:
    score: float
    tags: list = field(default_factory=list)
    kind: typing.ClassVar[str] = "box"
class Planet(enum.Enum):
    EARTH = (5.9, 6.3)
    HOME = (5.9, 6.3)
    def __init__(self, mass, radius): self.mass = mass
    def heavy(self): return self.mass > 1
class Code(bytes, enum.Enum):
    def __new__(cls, number, label):
        member = bytes.__new__(cls, [number])
        member._value_, member.label = number, label
        return member
    STOP = (65, "stop")
class Access(enum.IntFlag):
    READ, WRITE, BOTH = 1, 2, 3
class Mode(enum.StrEnum):
    FAST = enum.auto()
    @classmethod
    def _missing_(cls, value): return cls.FAST
class Day(datetime.date, enum.Enum):
    FIRST = 2020, 1, 2
class Plugin:
    names = []
    def __init_subclass__(cls, name): cls.names.append(name)
class Reader(Plugin, name="reader"): pass
class Counting(type):
    def __new__(metaclass, name, bases, body):
        return super().__new__(metaclass, name, bases, body | {"size": len(body["parts"])})
class Counted(metaclass=Counting):
    parts = 1, 2
T = typing.TypeVar("T")
class Shelf(typing.Generic[T], abc.ABC):
    @abc.abstractmethod
    def take(self): ...
Shelf.register(list)
class Row(typing.TypedDict, total=False):
    text: str
class Sized(typing.Protocol):
    def size(self): ...
class Point(ctypes.Structure):
    _layout_ = "ms"
    _pack_, _fields_ = 1, [("tag", ctypes.c_char), ("place", ctypes.c_int * 2)]
    def __repr__(self): return f"Point({bytes(self)})"
class Either(ctypes.Union):
    _fields_ = [("point", Point), ("first", ctypes.c_char)]

def attempt(action):
    try: return action()
    except Exception as error: return type(error).__name__

CHECKS = [
    lambda: (Box(1), Crate(2), attempt(lambda: setattr(Crate(1), "other", 1)), Crate.label.__objclass__ is Crate),
    lambda: (dataclasses.replace(Detection(1), score=2), dataclasses.asdict(Detection(1))),
    lambda: hasattr(Detection(1), "__dict__"),
    lambda: [each.default is dataclasses.MISSING for each in dataclasses.fields(Detection)],
    lambda: dataclasses.make_dataclass("More", [("x", int, 0)], bases=(Detection,), frozen=True)(1).x,
    lambda: (list(Planet), Planet.HOME is Planet.EARTH, Planet((5.9, 6.3)).mass, Planet.EARTH.heavy()),
    lambda: (Code.STOP == b"A", Code(65).name, Code.STOP.label, Day.FIRST.day, Day.FIRST),
    lambda: (list(Access), ~Access.READ, Access.READ | Access.WRITE, Access(9), Mode("other"), Mode.FAST + "!"),
    lambda: (Reader.names, Counted.size, type(Counted).__name__),
    lambda: (attempt(Shelf), isinstance([], Shelf), Shelf[int], Shelf.__parameters__),
    lambda: (Row(text="a"), Row.__optional_keys__, attempt(Sized)),
    lambda: (ctypes.sizeof(Point), Either(Point(b"a", (ctypes.c_int * 2)(1, 2))).first),
]
VALUES = [Box(1), Crate(2), Detection(0.5, [1]), Planet.HOME, Access.READ | Access(8), Mode.FAST, Point(b"b")]
"""


def test_classes_behave_as_in_the_caller(scripts):
    body = """
        for check in CHECKS:
            there = pool.apply(lambda: repr(check()))
            print(there == repr(check()) or f"{there} for {check()}")
        for value, back in zip(VALUES, pool.map(lambda each: each, VALUES)):
            print((type(back), repr(back)) == (type(value), repr(value)) or back)
        """
    assert in_pool(scripts, DEFINITIONS, body) == ["True"] * 19


def test_an_unchanged_class_that_a_resident_and_an_argument_both_bring_sets_no_profile_hook(scripts):
    source = """
        import sys, typing, gpupool

        class Request(typing.NamedTuple):
            make: typing.Callable[[int], typing.Any]

        class Model:
            def is_profiled(self, request: Request):
                return sys.getprofile() is not None

        with gpupool.Pool(1, devices="cpu") as pool:
            print(pool.load(Model).is_profiled(Request(abs)))
        """
    assert scripts.run(source) == ["False"]
