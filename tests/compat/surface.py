"""Prints the public names, parameters, commands and flags of whichever package Python finds."""

import enum
import inspect
import json
from importlib import import_module

import click

import compass_runner
from compass_runner.cli import program

MODULES = ("", ".testing", ".testing.strategies", ".testing.contract", ".tracing")
OFFERED = {".timeline": ["draw", "draw_svg"], ".engines.process": ["ProcessEngine"]}
OFFERED[".pytest_plugin"] = ["compass_rig", "compass_stack", "compass_connect"]
# Their constructors are not offered: the manual says which function makes each.
MADE_FOR_YOU = {"Client", "Rig", "Reply", "Gate", "RunnerThread", "ScriptedTurn", "Stack", "Trace"}


def parameters(function):
    """Map each parameter to its kind, its position if it has one, and whether it is required."""
    found = {}
    for at, each in enumerate(inspect.signature(function).parameters.values()):
        variadic = each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        found[each.kind.name if variadic else each.name] = {
            "position": at if each.kind <= each.POSITIONAL_OR_KEYWORD else None,
            "required": each.default is each.empty and not variadic,
        }
    return found


def names():
    for suffix in *MODULES, *OFFERED:
        module = import_module(f"compass_runner{suffix}")
        for name in OFFERED.get(suffix) or module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            is_class = inspect.isclass(value)
            made = is_class and name not in MADE_FOR_YOU and not issubclass(value, enum.Enum)
            plain = inspect.isfunction(value) or (made and inspect.isfunction(value.__init__))
            yield path, parameters(value) if plain else {}
            for member, inner in inspect.getmembers(value) if is_class else ():
                if not member.startswith("_"):
                    yield f"{path}.{member}", parameters(inner) if inspect.isfunction(inner) else {}


def flags(command, path="compass-runner"):
    yield path
    for each in command.params:
        if isinstance(each, click.Option):
            yield from (f"{path} {flag}" for flag in (*each.opts, *each.secondary_opts))
            yield from [f"{path} ${each.envvar}"] if each.envvar else []
    context = click.Context(command)
    for name in command.list_commands(context) if isinstance(command, click.Group) else ():
        yield from flags(command.get_command(context, name), f"{path} {name}")


if __name__ == "__main__":
    found = {"file": compass_runner.__file__, "names": dict(names()), "flags": list(flags(program))}
    print(json.dumps(found))
