"""Lists, a line each, all that a user can reach without an underscore."""

import inspect
import pkgutil
import re
from pathlib import Path

import torch
import typer

import xla_data as xd
from xla_data._cli.main import app

_PROTOCOLS = {"__call__", "__enter__", "__getitem__", "__iter__", "__len__", "__next__"}


def of_module(module):
    """Submodules are found on disk, since importing one makes it an attribute of its package."""
    inner = {found.name for found in pkgutil.iter_modules(getattr(module, "__path__", []))}
    names = sorted(name for name in {*vars(module), *inner} if not name.startswith("_"))
    assert set(names) - inner == set(getattr(module, "__all__", ())) - inner
    for name in names:
        value = getattr(module, name, None)
        if name in inner:
            yield f"{name}: module"
        elif inspect.isclass(value) and issubclass(value, Exception):
            base = UserWarning if issubclass(value, UserWarning) else Exception
            yield f"{name}: subclass of {base.__name__}"
        else:
            yield name + (_signature(value) if callable(value) else "")


def of_object(label, thing):
    """Leaves out what a base class from another library gives, which varies with its version."""
    ours = [kind for kind in type(thing).__mro__ if kind.__module__.startswith("xla_data.")]
    names = {name for kind in ours for name in vars(kind)} | set(getattr(thing, "__dict__", ()))
    if isinstance(thing, torch.utils.data.DataLoader):
        names -= set(vars(torch.utils.data.DataLoader([])))
    for name in sorted(name for name in names if name[0] != "_" or name in _PROTOCOLS):
        method = inspect.getattr_static(thing, name)
        shown = _signature(method).replace("(self, ", "(").replace("(self)", "()")
        yield f"{label}.{name}{shown if inspect.isfunction(method) else ''}"


def of_json(label, value):
    if isinstance(value, list) and value:
        yield from of_json(f"{label}[]", value[0])
    elif isinstance(value, dict) and value:
        nested = {key for key, item in value.items() if _holds_keys(item)}
        if plain := sorted(value.keys() - nested):
            yield f"{label}: {' '.join(plain)}"
        for key in sorted(nested):
            yield from of_json(f"{label}.{key}", value[key])


def of_command(label="xla-data", command=None):
    command = command or typer.main.get_command(app)
    if inner := getattr(command, "commands", None):
        for name in sorted(inner):
            yield from of_command(f"{label} {name}", inner[name])
    else:
        yield " ".join([label, *(word for each in command.params for word in each.opts)])


def environment_variables():
    sources = Path(xd.__file__).parent.rglob("*.py")
    return sorted(
        {n for path in sources for n in re.findall(r'"(XLA_DATA_\w+)"', path.read_text())}
    )


def _holds_keys(value):
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and bool(first)


def _signature(function):
    if not callable(function):
        return ""
    found = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in found.parameters.values()]
    return str(found.replace(parameters=bare, return_annotation=found.empty))
