"""Prints, as JSON, what the `pinfold` on Python's path offers: its names, its command line and its config's schema.

It runs in a process of its own, so that it can describe the release as well as today's code. With `--defined` it
leaves out the names that a module only imports: they are no promise, but they do keep one.
"""

import ast
import importlib
import inspect
import json
import pkgutil
import sys
from enum import Enum, EnumType
from importlib.metadata import entry_points
from typing import TypeVar
from unittest import mock

import typer
from pydantic import BaseModel
from typer.core import TyperGroup

import pinfold
from pinfold.daemon.config import Config

MODULES = ("client", "packages", "repository")
PACKAGES = ("resources", "protocols", "scheduler")
#: Only the daemon and its worker speak this, and it has a version of its own.
PRIVATE = "pinfold.protocols.worker"


def public_modules():
    yield from (importlib.import_module(f"pinfold.{name}") for name in MODULES)
    for package in (importlib.import_module(f"pinfold.{name}") for name in PACKAGES):
        yield package
        for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            if not found.name.startswith(PRIVATE):
                yield importlib.import_module(found.name)


def imported_names(module):
    nodes = ast.walk(ast.parse(inspect.getsource(module)))
    return {(node.asname or node.name).partition(".")[0] for node in nodes if isinstance(node, ast.alias)}


def is_ours(value):
    return str(getattr(value, "__module__", "")).startswith("pinfold")


def parameter_facts(function):
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for index, p in enumerate(parameters):
        if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD):
            yield "takes *" if p.kind is p.VAR_POSITIONAL else "takes **"
        else:
            place = "" if p.kind is p.KEYWORD_ONLY else f" at {index}"
            yield f"{'needs' if p.default is p.empty else 'takes'} {p.name}{place}"


def own_facts(value):
    """Of a class, those of its constructor."""
    if isinstance(value, Enum):
        return [f"equals {json.dumps(value.value)}"]
    if not is_ours(value):
        return []
    if inspect.isclass(value) and issubclass(value, BaseModel):
        return [f"{'needs' if f.is_required() else 'takes'} {name}" for name, f in value.model_fields.items()]
    if inspect.isclass(value) and not issubclass(value, Enum):
        return list(parameter_facts(value)) if is_ours(value.__init__) or hasattr(value, "_fields") else []
    return list(parameter_facts(value)) if inspect.isroutine(value) else []


def members(cls):
    """But for fields, which are its constructor's parameters."""
    bases = [base for base in cls.__mro__ if is_ours(base)]
    names = {name for base in bases for name in (*vars(base), *inspect.get_annotations(base))}
    names |= set(getattr(cls, "__members__", ()))
    fields = {fact.split()[1] for fact in own_facts(cls)}
    return [name for name in names - fields - {"model_config"} if not name.startswith("_")]


def value_facts(name, value):
    yield from (f"python {name} {fact}" for fact in own_facts(value) or ["exists"])
    if inspect.isclass(value) and is_ours(value):
        for member in members(value):
            facts = own_facts(getattr(value, member, None)) or ["exists"]
            yield from (f"python {name}.{member} {fact}" for fact in facts)


def python_facts(defined_only):
    for name in pinfold.__all__:
        yield from value_facts(name, getattr(pinfold, name))
    for module in public_modules():
        skipped = imported_names(module) if defined_only else set()
        for name, value in vars(module).items():
            if not (
                name.startswith("_")
                or name in skipped
                or inspect.ismodule(value)
                or isinstance(value, TypeVar)
            ):
                yield from value_facts(f"{module.__name__.removeprefix('pinfold.')}.{name}", value)


def command_tree(*words):
    """What the installed `pinfold` hands to Typer for these words. `--help` would leave out hidden flags."""
    (script,) = entry_points(group="console_scripts", name="pinfold")
    with (
        mock.patch.object(TyperGroup, "main", autospec=True) as main,
        mock.patch.object(sys, "argv", ["pinfold", *words]),
    ):
        script.load()()
    return main.call_args.args[0]


def subcommands(command):
    return command.list_commands(typer.Context(command)) if isinstance(command, TyperGroup) else []


def flag_facts(name, command):
    yield f"command {name} exists"
    arguments = [p for p in command.params if p.param_type_name == "argument"]
    for p in command.params:
        # An argument's name is only for the help.
        spellings = [f"argument-{arguments.index(p)}"] if p in arguments else [*p.opts, *p.secondary_opts]
        yield f"command {name} {'needs' if p.required else 'takes'} {spellings[0]}"
        yield from (f"command {name} takes {spelling}" for spelling in spellings[1:])
        subject = f"command {name}/{spellings[0]}"
        if isinstance(choices := p.type_descriptor.annotation, EnumType):
            yield from (f"{subject} accepts {choice.value}" for choice in choices)
        if p.envvar:
            yield f"{subject} reads {p.envvar}"
        if p.multiple or p.nargs == -1:
            yield f"{subject} repeats"


def command_facts(name, parent, word):
    command = parent.get_command(typer.Context(parent), word)
    yield from flag_facts(f"{name}/{word}", command)
    for inner in subcommands(command):
        yield from command_facts(f"{name}/{word}", command, inner)


def command_line_facts():
    top = command_tree()
    yield from flag_facts("pinfold", top)
    for word in subcommands(top):
        # Only the command in use is loaded.
        yield from command_facts("pinfold", command_tree(word), word)


if __name__ == "__main__":
    facts = [*python_facts("--defined" in sys.argv), *command_line_facts()]
    json.dump({"facts": facts, "config": Config.model_json_schema()}, sys.stdout)
