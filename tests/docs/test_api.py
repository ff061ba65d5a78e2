"""docs/api-python.md lists the public names, with their true signatures."""

import dataclasses
import enum
import inspect
import re
from datetime import timedelta

import pytest

import costep
from tests.docs.pages import ROOT

# A list item that starts with code; an indented one is a member of the last.
ITEM = re.compile(r"^( *)- `(\w+)(?:\(([^`]*)\))?`:", re.MULTILINE)

MODULES = {"costep": costep} | {
    f"costep.{name}": getattr(costep, name)
    for name in costep.__all__
    if inspect.ismodule(getattr(costep, name))
}


def documented():
    """By module, the arguments of each "name" and "Class.member"."""
    text = (ROOT / "docs/api-python.md").read_text()
    _, *parts = re.split(r"^## `(.+)`$", text, flags=re.MULTILINE)
    modules = {}
    for module, section in zip(parts[::2], parts[1::2], strict=True):
        names = modules[module] = {}
        for indent, name, arguments in (
            m.groups() for m in ITEM.finditer(section)
        ):
            if not indent:
                owner = name
            names[f"{owner}.{name}" if indent else name] = arguments
    return modules


def added_members(owner):
    """What a class or module has beyond its public bases and its fields."""
    if inspect.ismodule(owner):
        own = [
            name
            for name, value in vars(owner).items()
            if getattr(value, "__module__", None) == owner.__name__
        ]
    elif inspect.isclass(owner):
        bases = [b for b in owner.__mro__[1:] if not b.__name__.startswith("_")]
        own = {name for each in owner.__mro__ for name in vars(each)}
        own -= {name for base in bases for name in dir(base)}
        own -= set(getattr(owner, "_fields", ()))
        if issubclass(owner, enum.Enum):  # whose dir() hides what it inherits
            own = set(owner.__members__)
        if dataclasses.is_dataclass(owner):
            own -= {field.name for field in dataclasses.fields(owner)}
    else:
        own = []
    return {name for name in own if not name.startswith("_")}


def parameters(function):
    return [
        (each.name, each.kind, each.default)
        for each in inspect.signature(function).parameters.values()
        if each.name != "self" and not each.name.startswith("_")
    ]


def resolve(module, path):
    for name in path.split("."):
        module = getattr(module, name)
    return module


def test_every_module_has_a_section():
    assert documented().keys() == MODULES.keys()


@pytest.mark.parametrize("name", MODULES)
def test_the_names_are_the_public_ones(name):
    module, listed = MODULES[name], documented()[name]
    public = {
        each for each in module.__all__ if f"{name}.{each}" not in MODULES
    }
    assert {path for path in listed if "." not in path} == public
    members = {
        f"{each}.{member}"
        for each in public
        # Another name for a class does not repeat its members.
        if getattr(getattr(module, each), "__name__", "").endswith(each)
        for member in added_members(getattr(module, each))
    }
    assert members - listed.keys() == set()


@pytest.mark.parametrize("name", MODULES)
def test_the_signatures_are_true(name):
    for path, arguments in documented()[name].items():
        actual = resolve(MODULES[name], path)
        if arguments is None:
            assert not inspect.isfunction(actual), f"{path} needs its arguments"
        elif not inspect.isbuiltin(actual):  # which has no signature
            stated = eval(f"(lambda {arguments}: 0)", {"timedelta": timedelta})
            assert parameters(stated) == parameters(actual), path
