"""The `batchgen` program."""

import gc
from typing import Annotated

import typer

from batchgen import __version__
from batchgen.cli.backends import backends
from batchgen.cli.bench import bench
from batchgen.cli.check import check
from batchgen.cli.command import Command
from batchgen.cli.compare import compare
from batchgen.cli.display import prepare_streams
from batchgen.cli.merge import merge
from batchgen.cli.pooling import classify, embed
from batchgen.cli.run import EXAMPLES, run
from batchgen.cli.status import status
from batchgen.platforms.garbage import rare_collections

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for command in (run, embed, classify, check, status, compare, merge, backends, bench):
    app.command(cls=Command, epilog=EXAMPLES if command is run else None)(command)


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
    prepare_streams()
    gc.freeze()  # This restarts the collector's counts, or a full collection would soon be due.
    try:
        with rare_collections():  # Importing torch and transformers makes a million objects.
            app(prog_name="batchgen")
    finally:
        gc.freeze()  # Python would otherwise spend a second on collecting them as it exits.
