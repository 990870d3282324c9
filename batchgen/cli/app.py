"""The `batchgen` program."""

import io
import sys
from typing import Annotated

import typer

from batchgen import __version__
from batchgen.cli.backends import backends
from batchgen.cli.bench import bench
from batchgen.cli.check import check
from batchgen.cli.compare import compare
from batchgen.cli.merge import merge
from batchgen.cli.run import run

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for command in (run, check, compare, merge, backends, bench):
    app.command()(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"batchgen {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Offline batch inference for language models."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # Reports quote users' text, in any locale.
        sys.stdout.reconfigure(errors="backslashreplace")
    app(prog_name="batchgen")
