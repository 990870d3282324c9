"""Builds commands from declared fields, and adds sections to Typer's help."""

import inspect
import os
from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from batchgen.protocol.options import flag_name
from batchgen.protocol.schema import GENERAL, OPTIONS, POOLING, SECTIONS, Field, Flag, fields_of

Parameters = dict[str, inspect.Parameter]

_MAX_FLAGS_WITHOUT_SECTIONS = 15


def flag(meaning: str, *names: str, metavar: str = "N", section: str = OPTIONS, **rest: Any) -> Any:
    """A Typer option. `metavar` stands for the value in `--help`.

    A FILE may not be given twice, and in `--config` a JSON value may be written as YAML.
    """
    return typer.Option(*names, help=meaning, metavar=metavar, rich_help_panel=section, **rest)


def flags_of(source: Any, *wanted: str) -> Parameters:
    """The flags that a dataclass declares, or a function's named parameters.

    `wanted` selects among a dataclass's flags, by field name or by section.
    Those for embeddings and classifiers come only if they are selected.
    """
    if not isinstance(source, type):
        parameters = inspect.signature(source).parameters.values()
        return {one.name: one for one in parameters if one.kind != one.VAR_KEYWORD}
    return {
        name: _parameter(field, field.flag)
        for name, field in fields_of(source).items()
        if field.flag
        and ({name, field.flag.section} & {*wanted} if wanted else field.flag.section != POOLING)
    }


def _parameter(field: Field, declared: Flag) -> inspect.Parameter:
    """Typer reads numbers and switches. The field's own check reads all other values from text."""
    kind = field.value_type if field.value_type in (bool, int, float) else str
    names = declared.names or (flag_name(field.name),)
    meaning = declared.help
    if declared.negatable:
        names = (f"{names[0]}/--no-{names[0].removeprefix('--')}",)
    if declared.reads_file:
        meaning += " @FILE reads it from a file."
    if declared.repeatable:
        kind = list[str]
        meaning += " Repeatable."
    option = flag(meaning, *names, metavar=declared.metavar, section=declared.section)
    return field.keyword(Annotated[kind | None if field.default is None else kind, option])


def with_flags(*groups: Parameters) -> Callable[[Callable[..., None]], Any]:
    """Adds flags to a command, in its `**values`. Its own parameters override them by name."""

    def extend(command: Callable[..., None]) -> Callable[..., None]:
        merged: Parameters = {}
        for group in (*groups, flags_of(command)):
            merged |= {name: one.replace(kind=one.KEYWORD_ONLY) for name, one in group.items()}
        command.__signature__ = inspect.Signature(list(merged.values()))  # type: ignore[attr-defined]
        command.__annotations__ = {name: one.annotation for name, one in merged.items()}
        return command

    return extend


class Command(TyperCommand):
    """The last of a repeated flag wins, unless the flag names a file."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        single = [
            one
            for one in self.params
            if one.param_type_name == "option" and not (one.multiple or getattr(one, "is_flag"))  # noqa: B009
        ]
        try:
            for one in single:
                one.multiple = True
            given, others, _ = self.make_parser(ctx).parse_args(list(args))
        finally:
            for one in single:
                one.multiple = False
        if given.get("input_file") and others and all(map(os.path.isfile, others)):
            ctx.fail(
                f"{others[0]!r} needs its own -i. Or put quotes around a glob: -i 'data/*.csv'"
            )
        for one in single:
            values = dict.fromkeys(given.get(one.name) or ())
            if len(values) < 2 or not (one.metavar == "FILE" or any(v[:1] == "@" for v in values)):
                continue
            ctx.fail(
                f"{one.opts[0]} takes one file, and was given {' and '.join(map(repr, values))}"
            )
        return super().parse_args(ctx, args)

    def format_options(self, ctx: Any, formatter: Any) -> None:
        has_sections = len(self.params) > _MAX_FLAGS_WITHOUT_SECTIONS
        sections: dict[str, list[tuple[str, str]]] = {name: [] for name in ("Arguments", *SECTIONS)}
        for one in self.get_params(ctx):
            if one.param_type_name == "argument":
                entry = one.metavar or str(one.name).upper(), getattr(one, "help", "")
                sections["Arguments"].append(entry)
            elif not getattr(one, "hidden", False):
                title = getattr(one, "rich_help_panel", None) or GENERAL
                sections[title if has_sections else OPTIONS].append(_help_entry(one))
        for title, entries in sections.items():
            if entries:
                with formatter.section(title):
                    formatter.write_dl(entries)

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        """The epilog holds examples, whose lines must stay as they are."""
        if self.epilog:
            with formatter.section("Examples"):
                for line in inspect.cleandoc(self.epilog).splitlines():
                    formatter.write(f"  {line}".rstrip() + "\n")


def _help_entry(option: Any) -> tuple[str, str]:
    names = ", ".join(sorted(option.opts, key=len))
    if option.secondary_opts:
        names += " / " + ", ".join(option.secondary_opts)
    meaning = option.help
    if option.required:
        meaning += " Required."
    elif option.default not in (None, "", ()) and (option.secondary_opts or not option.is_flag):
        default = option.default
        meaning += f" Default: {('on' if default else 'off') if option.is_flag else default}."
    return names if option.is_flag else f"{names} {option.metavar}", meaning
