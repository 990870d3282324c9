"""Everything that a program or a script may rely on, as one fact to a line.

`tests/data/released-surface.txt` holds the facts of all releases so far. At a release, run this
file: it adds the new facts to that list, and never takes one out.
"""

import dataclasses
import inspect
import re
import typing
from pathlib import Path

import typer

import batchgen
import batchgen.lm_eval
import batchgen.plugins
from batchgen.cli.app import app

ROOT = Path(__file__).parents[2]
STORED = ROOT / "tests" / "data" / "released-surface.txt"
PLUGIN_PAGE = ROOT / "docs" / "plugins.md"
REQUIRES = " requires "  # Facts of this kind may go away. It is a new one that breaks a caller.


def stored_facts():
    return set(STORED.read_text().splitlines())


def facts():
    found = set(command_facts("batchgen", typer.main.get_command(app)))
    for module in (batchgen, batchgen.plugins, batchgen.lm_eval):
        for name in module.__all__:
            found.update(object_facts(f"{module.__name__}.{name}", getattr(module, name)))
    found.update(result_facts("batchgen.Result", batchgen.Result))
    return found


def breaks(released, now):
    """The facts that are lost, and what a released command or function has come to require."""
    lost = {fact for fact in released - now if REQUIRES not in fact}
    demands = {fact for fact in now - released if REQUIRES in fact}
    return sorted(lost | {f for f in demands if f"{f.split(REQUIRES)[0]} exists" in released})


def command_facts(name, command):
    yield f"{name} exists"
    arguments = [one for one in command.params if one.param_type_name == "argument"]
    for one in command.params:
        is_argument = one in arguments
        names = [f"argument {arguments.index(one)}"] if is_argument else one.opts
        if one.required:
            yield f"{name}{REQUIRES}{names[0]}"
        for spelling in names:
            is_switch = getattr(one, "is_flag", False)
            yield f"{name} {spelling} takes {'no value' if is_switch else 'a value'}"
            if one.multiple or one.nargs == -1:
                yield f"{name} {spelling} repeats"
            if not one.required:
                yield f"{name} {spelling} defaults to {one.default!r}"
            if spelling != names[0]:
                yield f"{name} {spelling} means {names[0]}"
        for spelling in one.secondary_opts:
            yield f"{name} {spelling} turns off {names[0]}"
    for word, inner in getattr(command, "commands", {}).items():
        yield from command_facts(f"{name} {word}", inner)


def object_facts(name, value):
    yield f"{name} exists"
    if not inspect.isclass(value):
        yield from signature_facts(name, value)
        return
    ours = [base for base in value.__mro__ if base.__module__.startswith("batchgen")]
    for base in set(value.__mro__) - {*ours, object}:
        if base.__module__ == "builtins":
            yield f"{name} is a {base.__name__}"
    if not issubclass(value, BaseException):
        yield from signature_facts(name, value)
    for member in getattr(value, "__abstractmethods__", ()):
        yield f"{name}{REQUIRES}a subclass to define {member}"
    members = {member for base in ours for member in (*vars(base), *inspect.get_annotations(base))}
    if name.startswith("batchgen.plugins."):  # A plugin may rely on what its page names.
        members &= set(re.findall(r"\w+", PLUGIN_PAGE.read_text()))
    for member in members:
        if not member.startswith("_"):
            yield f"{name}.{member} exists"
            if inspect.isroutine(method := getattr(value, member, None)):
                yield from signature_facts(f"{name}.{member}", method)


def signature_facts(name, function):
    for position, one in enumerate(inspect.signature(function).parameters.values()):
        if one.kind in (one.VAR_POSITIONAL, one.VAR_KEYWORD):
            yield f"{name} takes {'*args' if one.kind == one.VAR_POSITIONAL else '**kwargs'}"
            continue
        if one.kind != one.KEYWORD_ONLY:
            yield f"{name} takes {one.name} at position {position}"
        if one.kind != one.POSITIONAL_ONLY:
            yield f"{name} takes {one.name} by keyword"
        if one.default is one.empty:
            yield f"{name}{REQUIRES}{one.name}"
        else:
            default = "a function" if callable(one.default) else repr(one.default)
            yield f"{name} defaults {one.name} to {default}"


def result_facts(name, kind, outer=()):
    """The types inside a result are reached through its fields, and have no public name."""
    for inner in typing.get_args(kind):
        yield from result_facts(name, inner, outer)
    if dataclasses.is_dataclass(kind) and kind not in outer:
        for member, hint in typing.get_type_hints(kind).items():
            if not member.startswith("_"):
                yield f"{name}.{member} exists"
                yield from result_facts(f"{name}.{member}", hint, (*outer, kind))


if __name__ == "__main__":
    before = stored_facts()
    after = before | facts()
    STORED.write_text("".join(f"{fact}\n" for fact in sorted(after)))
    print(f"Added {len(after - before)} facts of batchgen {batchgen.__version__} to {STORED}")
