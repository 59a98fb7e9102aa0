"""The package lists its public names twice: for static tools, and for loading each on first use."""

import ast
import inspect
import pickle
from importlib import import_module
from types import ModuleType

import pytest

import gpupool


def static_exports():
    """The names that a type checker takes as exported, each with the module that it is imported from, if any."""
    tree = ast.parse(inspect.getsource(gpupool))
    (block,) = [node for node in tree.body if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"]
    found = {}
    for node in block.body:
        if isinstance(node, ast.ImportFrom):
            found |= {alias.name: node.module for alias in node.names if alias.asname == alias.name}
        else:
            found |= {target.id: None for target in node.targets}
    return found


def test_static_tools_see_the_same_objects():
    homes = static_exports()
    assert sorted(homes) == gpupool.__all__
    for name, home in homes.items():
        if home is not None:
            assert getattr(import_module(home), name) is getattr(gpupool, name)


@pytest.mark.parametrize("name", gpupool.__all__)
def test_each_name_loads_and_has_its_own_docstring(name):
    exported = getattr(gpupool, name)
    assert exported.__name__ == name
    assert exported.__doc__ and not exported.__doc__.startswith(f"{name}(")  # which a dataclass makes up


def test_nothing_else_is_public():
    starred = {}
    exec("from gpupool import *", starred)
    assert sorted(starred.keys() - {"__builtins__"}) == dir(gpupool) == gpupool.__all__
    others = {name for name, value in vars(gpupool).items() if name[0] != "_" and not isinstance(value, ModuleType)}
    assert others - set(gpupool.__all__) == {"TYPE_CHECKING"}
    with pytest.raises(AttributeError, match="module 'gpupool' has no attribute 'absent'"):
        _ = gpupool.absent


def test_public_classes_are_named_as_users_import_them():
    classes = [each for name in gpupool.__all__ if isinstance(each := getattr(gpupool, name), type)]
    assert {each.__module__ for each in classes} == {"gpupool"}
    assert pickle.loads(pickle.dumps(classes)) == classes
