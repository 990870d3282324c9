"""`batchgen compare`."""

import contextlib
import json
import traceback
from collections.abc import Iterator
from typing import Annotated

import typer

from batchgen.cli.command import flag
from batchgen.cli.display import reported
from batchgen.protocol.errors import BatchgenError, UsageError, brief

_DIFFERENT, _ERROR = 1, 2


def compare(
    a: Annotated[str, typer.Argument(metavar="A", help="A file of results, or - for stdin.")],
    b: Annotated[str, typer.Argument(metavar="B", help="The file to compare it with.")],
    tolerance: Annotated[
        float, flag("Treat logprobs as equal if they differ by at most this.", metavar="GAP")
    ] = 0,
    allow_near_ties: Annotated[
        bool,
        flag(
            "Accept outputs that diverge where both runs put the two tokens within the tolerance.",
            "--allow-near-ties",
        ),
    ] = False,
    id_field: Annotated[
        str | None, flag("The column with the id, in a flat file with no manifest.", metavar="NAME")
    ] = None,
    show: Annotated[int, flag("How many differing results to list.", metavar="N", min=0)] = 10,
    as_json: Annotated[bool, flag("Print the report as one JSON object.", "--json")] = False,
) -> None:
    """Show where two outputs differ, joining their results by id.

    The exit status is 0 for no difference, 1 for a difference and 2 for an error.
    """
    with reported(), _errors_as_status_2():
        from batchgen.compare.comparison import compare_files
        from batchgen.compare.report import report_lines

        comparison = compare_files(a, b, tolerance, allow_near_ties, show, id_field)
        lines = [json.dumps(comparison.as_json())] if as_json else report_lines(comparison)
        print(*lines, sep="\n", flush=True)
    raise typer.Exit(_DIFFERENT if comparison.different else 0)


@contextlib.contextmanager
def _errors_as_status_2() -> Iterator[None]:
    """Other commands fail with status 1, which a script would here take for a difference."""
    try:
        yield
    except BrokenPipeError:
        raise
    except BatchgenError as error:
        raise UsageError(str(error)) from None
    except OSError as error:
        raise UsageError(f"cannot write the report: {error.strerror or brief(error)}") from None
    except Exception:
        traceback.print_exc()
        raise typer.Exit(_ERROR) from None
