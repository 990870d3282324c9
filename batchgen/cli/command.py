"""What batchgen's commands add to Typer's: help by subject, and the care of repeated flags."""

import inspect
import os
from collections.abc import Callable
from typing import Any

from typer.core import TyperCommand

# In a command with many flags, each of these opens a section of `--help`. A flag is listed in the
# section where its parameter stands.
_SECTIONS = {
    "reasoning_parser": "Reasoning and tool calls",
    "input_file": "Input",
    "prompt_field": "From columns to prompts",
    "output_file": "Output",
    "model": "Model",
    "max_tokens": "Sampling",
    "return_token_ids": "Logprobs and structured output",
    "attention_backend": "Engine",
    "shard": "Scaling",
    "config": "General",
}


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
        is_long = any(one.name == "config" for one in self.params)
        sections: dict[str, list[tuple[str, str]]] = {}
        title = "Options"
        for one in self.get_params(ctx):
            if one.param_type_name == "argument":
                entry = one.metavar or str(one.name).upper(), getattr(one, "help", "")
                sections.setdefault("Arguments", []).append(entry)
            elif not getattr(one, "hidden", False):
                title = _SECTIONS.get(one.name or "", title) if is_long else title
                sections.setdefault(title, []).append(_help_entry(one))
        for title, entries in sections.items():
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
    elif option.default not in (None, "") and (option.secondary_opts or not option.is_flag):
        default = option.default
        meaning += f" Default: {('on' if default else 'off') if option.is_flag else default}."
    return names if option.is_flag else f"{names} {option.metavar}", meaning


def with_flags_of(other: Callable[..., None]) -> Callable[[Callable[..., None]], Any]:
    """Gives a command all the flags of `other`, in its `**` parameter. Its own take their place."""

    def extend(command: Callable[..., None]) -> Callable[..., None]:
        theirs, own = (inspect.signature(function).parameters for function in (other, command))
        merged = [
            one.replace(kind=one.KEYWORD_ONLY)
            for one in {**theirs, **own}.values()
            if one.kind != one.VAR_KEYWORD
        ]
        command.__signature__ = inspect.Signature(merged)  # type: ignore[attr-defined]
        command.__annotations__ = {one.name: one.annotation for one in merged}
        return command

    return extend
