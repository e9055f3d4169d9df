"""The public interface, against the listing in api/python.txt. Running this file rewrites the listing."""

import dataclasses
import importlib
import inspect
import pkgutil
import tomllib
import typing

import weightpack
from support import ROOT

LISTING = ROOT / "api/python.txt"
HEADING = "# The public Python interface, written by `python python/tests/test_api.py`."
PROTOCOLS = ("__enter__", "__exit__", "__getitem__", "__iter__", "__len__", "__contains__", "__call__")


def modules(package=weightpack):
    yield package
    for found in pkgutil.iter_modules(getattr(package, "__path__", [])):
        if not found.name.startswith("_"):
            yield from modules(importlib.import_module(f"{package.__name__}.{found.name}"))


def is_ours(item):
    return item.__module__.partition(".")[0] == "weightpack"


def signature(function):
    """Annotations print differently in each version of Python, so they are left out."""
    parameters = []
    for parameter in inspect.signature(function).parameters.values():
        if typing.get_origin(parameter.annotation) is typing.Unpack:
            keys = typing.get_args(parameter.annotation)[0].__annotations__
            parameters += [inspect.Parameter(key, parameter.KEYWORD_ONLY, default=...) for key in keys]
        else:
            parameters.append(parameter.replace(annotation=parameter.empty))
    return str(inspect.Signature(parameters)).replace("=Ellipsis", "=...")


def members(kind):
    """Each name and what follows it, with the docstring that explains it."""
    own = [base for base in kind.__mro__ if is_ours(base)]
    for name in {name for base in own for name in (*vars(base), *inspect.get_annotations(base))}:
        value = getattr(kind, name, None)
        if name == "__init__" and not dataclasses.is_dataclass(kind):
            # A constructor with private parameters is not for users.
            if not any(key.startswith("_") for key in inspect.signature(value).parameters):
                yield name, signature(value), kind.__doc__
        elif name in PROTOCOLS:
            yield name, signature(value), kind.__doc__
        elif not name.startswith("_"):
            is_field = not (callable(value) or isinstance(value, property))
            docs = (getattr(base, name).__doc__ for base in kind.__mro__ if hasattr(base, name))
            doc = kind.__doc__ if is_field else next(filter(None, docs), None)
            yield name, signature(value) if callable(value) else "", doc


def items():
    """A line of the listing, and a docstring."""
    for module in modules():
        yield f"{module.__name__}: module", module.__doc__
        for name in module.__all__:
            item, path = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.isfunction(item):
                yield path + signature(item), item.__doc__
            elif not inspect.isclass(item):
                yield f"{path}: {type(item).__name__}", module.__doc__
            elif item.__name__ != name:
                yield f"{path} = {item.__name__}", item.__doc__
            else:
                # A line for each, since gaining a base breaks nothing.
                bases = [b for b in item.__mro__[1:] if not is_ours(b) or b.__name__ in weightpack.__all__]
                yield f"{path}: class", item.__doc__
                for base in bases:
                    if base.__name__ not in ("object", "ABC", "BaseException"):
                        yield f"{path}: subclass of {base.__name__}", item.__doc__
                yield from ((f"{path}.{member}{rest}", doc) for member, rest, doc in members(item))


def interface():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    groups = {"console_scripts": project["scripts"], **project["entry-points"]}
    return {
        *(line for line, _ in items()),
        *(f"entry point {group}: {name}" for group, names in groups.items() for name in names),
        *(f"extra: {name}" for name in project["optional-dependencies"]),
    }


def test_the_interface_is_the_listed_one():
    listed, found = set(LISTING.read_text().splitlines()) - {HEADING}, interface()
    lost, added = ("".join(f"\n  {line}" for line in sorted(s)) for s in (listed - found, found - listed))
    assert not lost, f"Programs may rely on these:{lost}\nThese are new:{added}"
    assert not added, f"If these are meant to be public for good, run `python {__file__}`:{added}"


def test_every_public_item_has_a_docstring():
    assert [line for line, doc in items() if not doc] == []


if __name__ == "__main__":
    LISTING.write_text("".join(f"{line}\n" for line in [HEADING, *sorted(interface())]))
