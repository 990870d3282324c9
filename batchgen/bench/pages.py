"""Real questions for the workloads, and pages of them as images, each drawn from its seed."""

import base64
import functools
import gzip
import io
import json
import random
import textwrap
from pathlib import Path
from typing import Any

# The 1,319 questions of the GSM8K test set, by Cobbe et al. at OpenAI. Their licence is beside it.
GSM8K = Path(__file__).with_name("gsm8k.jsonl.gz")
_LETTER = (1224, 1584)  # US Letter at 144 dpi
_FONT_PIXELS, _LINE_PIXELS, _MARGIN_PIXELS = 22, 32, 40


@functools.cache
def questions() -> list[str]:
    return [json.loads(line)["prompt"] for line in gzip.decompress(GSM8K.read_bytes()).splitlines()]


def page(seed: int, width: int = _LETTER[0], height: int = _LETTER[1]) -> Any:
    """A Pillow image: a heading, and paragraphs down to the margin."""
    from PIL import Image, ImageDraw, ImageFont  # Every command imports this module.

    generator, lines = random.Random(seed), [f"Exercise sheet {seed + 1}"]
    count = (height - 2 * _MARGIN_PIXELS) // _LINE_PIXELS
    characters = 2 * (width - 2 * _MARGIN_PIXELS) // _FONT_PIXELS
    while len(lines) < count:
        lines += ["", *textwrap.wrap(generator.choice(questions()), characters)]
    image, font = Image.new("L", (width, height), "white"), ImageFont.load_default(_FONT_PIXELS)
    draw = ImageDraw.Draw(image)
    for row, line in enumerate(lines[:count]):
        draw.text((_MARGIN_PIXELS, _MARGIN_PIXELS + row * _LINE_PIXELS), line, "black", font)
    return image.convert("RGB")


def page_url(seed: int) -> str:
    """As a JPEG in a data URL, so that decoding it is part of the timed work."""
    page(seed).save(file := io.BytesIO(), "JPEG")
    return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
