"""Draw docs/images/speed.svg from the tables in docs/performance.md.

Run it after changing the table under "Speed beside vLLM", or the bold caption above that table.
"""

import re
from html import escape
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"
CHART = DOCS / "images/speed.svg"

COLOURS = {"float32": "#0969da", "bfloat16": "#d4760a"}
INK, FAINT_INK = "#1f2328", "#59636e"
WIDTH, MARGIN = 760, 24
BARS_LEFT, BARS_TOP, LONGEST_BAR = 190, 84, 500
BAR_HEIGHT, GROUP_HEIGHT = 15, 44


def section(page, heading):
    return page.split(f"\n## {heading}\n")[1].split("\n## ")[0]


def workload_rows(text):
    """The cells of each table row that begins with a name in backticks."""
    lines = (line for line in text.splitlines() if line.startswith("| `"))
    return [[cell.strip(" `") for cell in line.split("|")[1:-1]] for line in lines]


def speedups(table):
    """vLLM's time over batchgen's, by workload and then by type."""
    found = {}
    for workload, dtype, ours, theirs, *_ in workload_rows(table):
        ratio = float(theirs.removesuffix(" s")) / float(ours.removesuffix(" s"))
        found.setdefault(workload, {})[dtype] = ratio
    return found


def text(x, y, words, size=13, colour=INK, anchor="start"):
    style = f'font-size="{size}" fill="{colour}" text-anchor="{anchor}"'
    return f'<text x="{x:.0f}" y="{y}" {style}>{escape(words)}</text>'


def bar(x, y, width, colour):
    return f'<rect x="{x}" y="{y}" width="{width:.1f}" height="{BAR_HEIGHT}" fill="{colour}"/>'


def chart(page):
    table = section(page, "Speed beside vLLM")
    caption = re.search(r"^\*\*(.+)\*\*$", table, re.MULTILINE)[1]
    job_names = {row[0]: row[1] for row in workload_rows(section(page, "Method"))}
    ratios = speedups(table)
    scale = LONGEST_BAR / max(max(by_type.values()) for by_type in ratios.values())
    bottom = BARS_TOP + GROUP_HEIGHT * len(ratios)
    height = bottom + 32
    parity = round(BARS_LEFT + scale)

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" '
        f'viewBox="0 0 {WIDTH} {height}" font-family="Helvetica, Arial, sans-serif">',
        # The chart has its own background, so that it is legible on light and dark pages.
        f'<rect width="{WIDTH}" height="{height}" rx="8" fill="#f6f8fa"/>',
        text(MARGIN, 34, "How many times as fast as vLLM", size=18),
        text(MARGIN, 56, f"{caption}. vLLM's time divided by batchgen's.", colour=FAINT_INK),
        f'<path d="M{parity} {BARS_TOP - 8}V{bottom}" stroke="{FAINT_INK}"/>',
        text(parity, bottom + 16, "same speed", colour=FAINT_INK, anchor="middle"),
    ]
    for index, (dtype, colour) in enumerate(COLOURS.items()):
        x = WIDTH - 200 + 90 * index
        parts += [bar(x, 21, BAR_HEIGHT, colour), text(x + 21, 33, dtype)]
    for group, (workload, by_type) in enumerate(ratios.items()):
        top = BARS_TOP + GROUP_HEIGHT * group
        parts.append(text(BARS_LEFT - 12, top + 21, job_names[workload], size=14, anchor="end"))
        for index, (dtype, ratio) in enumerate(by_type.items()):
            y = top + (BAR_HEIGHT + 2) * index
            label = f"{ratio:.1f}" if ratio >= 1 else f"{ratio:.2f}"
            parts.append(bar(BARS_LEFT, y, ratio * scale, COLOURS[dtype]))
            parts.append(text(BARS_LEFT + max(ratio, 1) * scale + 6, y + 12, label))
    return "\n".join([*parts, "</svg>\n"])


if __name__ == "__main__":
    CHART.write_text(chart((DOCS / "performance.md").read_text()))
