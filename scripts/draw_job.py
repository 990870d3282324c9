"""Draw docs/images/job.svg: a real job's terminal, captured halfway through.

The job runs in a pseudo-terminal, with SmolLM2-135M-Instruct on the first GSM8K questions.
"""

import gzip
import os
import pty
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from rich.console import Console
from rich.text import Text

ROOT = Path(__file__).parent.parent
COLUMNS = 100
REQUESTS = 100
COMMAND = (
    "batchgen run --model HuggingFaceTB/SmolLM2-135M-Instruct --chat --max-tokens 16 \\\n"
    "    -i questions.jsonl -o answers.parquet"
)
ERASE_LINE = "\x1b[2K"
CURSOR_CODES = re.compile(r"\x1b\[(\?25[hl]|\d*A)")


def screen(output):
    """The lines that a terminal shows. A progress bar redraws itself by erasing its line."""
    lines = (line.rsplit(ERASE_LINE)[-1] for line in output.split("\r\n"))
    return [CURSOR_CODES.sub("", line).strip("\r") for line in lines]


def capture(folder):
    """Run the job until its bar shows half of the requests done, and return the screen."""
    reader, terminal = pty.openpty()
    environment = os.environ | {
        "TERM": "xterm-256color",
        "COLORTERM": "truecolor",
        "COLUMNS": str(COLUMNS),
    }
    environment.pop("NO_COLOR", None)
    command = [sys.executable, "-m", *shlex.split(COMMAND.replace("\\\n", ""))]
    streams = dict(stdin=subprocess.DEVNULL, stdout=terminal, stderr=terminal)
    with subprocess.Popen(command, cwd=folder, env=environment, **streams) as job:
        os.close(terminal)
        output = b""
        try:
            while True:
                output += os.read(reader, 65536)
                lines = screen(output.decode(errors="replace"))
                done = re.search(rf"(\d+)/{REQUESTS}.* left", lines[-1])
                if done and int(done[1]) >= REQUESTS // 2:
                    return lines
        except OSError:
            sys.exit(f"The job ended before it was captured:\n{output.decode()}")
        finally:
            job.kill()


def main():
    with tempfile.TemporaryDirectory() as folder:
        with gzip.open(ROOT / "batchgen/bench/gsm8k.jsonl.gz") as questions:
            Path(folder, "questions.jsonl").write_bytes(b"".join(questions.readlines()[:REQUESTS]))
        lines = capture(folder)
    console = Console(record=True, width=COLUMNS)
    console.print(Text(f"$ {COMMAND}", style="bold"))
    for line in lines:
        console.print(Text.from_ansi(line))
    picture = console.export_svg(title="batchgen", unique_id="job")
    # rich links to a web font. Without those rules, the picture needs no network.
    picture = re.sub(r"@font-face \{.*?\}", "", picture, flags=re.DOTALL)
    (ROOT / "docs/images/job.svg").write_text(re.sub(r"\s+\n", "\n", picture))


if __name__ == "__main__":
    main()
