"""Resizing gives the installed Pillow's bytes."""

import random

import numpy as np
import pytest
from PIL import Image

from batchgen.models.vision import resizing
from remote_kernels import local_isas, on_arm, sanitised


def assert_like_pillow(old, new, resample, seed=0):
    noise = np.random.default_rng(seed).integers(-200, 456, (*old, 3))  # Many sums overshoot.
    image = Image.fromarray(noise.clip(0, 255).astype(np.uint8))
    found = resizing.resized(resizing.pixels_of(image), *new, resample)
    assert np.array_equal(found[..., :3], image.resize(new[::-1], resample)), (old, new)


@pytest.mark.parametrize("resample", Image.Resampling)
def test_any_sizes(resample):
    generator = random.Random(resample)
    for seed in range(150):
        sides = [round(2 ** generator.uniform(0, 8)) for _ in range(4)]
        assert_like_pillow(sides[:2], sides[2:], resample, seed)


@pytest.mark.parametrize(
    ("old", "new"),
    [((1584, 1224), (2048, 1582)), ((2048, 1582), (2048, 2048)), ((2048, 2048), (512, 512))],
)
def test_the_sizes_of_a_page(old, new):
    assert_like_pillow(old, new, Image.Resampling.LANCZOS)


def test_tiles():
    image = Image.frombytes("RGB", (3 * 70, 2 * 70), random.Random(0).randbytes(3 * 6 * 70**2))
    resizing.cut_tiles(resizing.pixels_of(image), tiles := np.empty((6, 3, 70, 70), np.uint8))
    expected = [image.crop((x, y, x + 70, y + 70)) for y in (0, 70) for x in (0, 70, 140)]
    assert np.array_equal(tiles.transpose(0, 2, 3, 1), expected)


@pytest.mark.slow
@pytest.mark.parametrize("where", ["sanitised", "arm"])
def test_under_address_sanitizer_and_on_arm(where, tmp_path):
    with sanitised(tmp_path, local_isas()[-1]) if where == "sanitised" else on_arm(tmp_path):
        test_any_sizes(Image.Resampling.LANCZOS)
        test_tiles()


def test_without_the_kernels(monkeypatch):
    monkeypatch.setattr(resizing, "_kernels", lambda: None)
    assert_like_pillow((40, 30), (17, 55), Image.Resampling.BICUBIC)
    test_tiles()
