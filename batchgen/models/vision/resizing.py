"""Resize an image to Pillow's very bytes, several times faster, and without holding the GIL.

Pillow resizes one axis and then the other, each as a weighted sum in fixed point. Integer sums
are the same in any order, so the CPU kernels can use vectors. Where they are not compiled, and for
unusual filters and shapes, Pillow does the work.

Pixels are uint8 [height, width, 4], as Pillow holds them. The fourth byte means nothing.
"""

import functools
from collections.abc import Callable

import numpy as np
import torch
from PIL import Image

from batchgen.platforms.cpu import cpu_kernels
from batchgen_kernels.cpu.library import Library, checked

_WEIGHT_BITS = 22  # as in resample.h
_MAX_TALLNESS = 64  # Releases of Pillow differ in how they treat a much taller image.


def _triangle(x: np.ndarray) -> np.ndarray:
    return np.asarray(1 - x)


def _cubic(x: np.ndarray) -> np.ndarray:
    """Keys's, with a = -0.5."""
    near, far = (1.5 * x - 2.5) * x * x + 1, (((x - 5) * x + 8) * x - 4) * -0.5
    return np.asarray(np.where(x < 1, near, far))


def _lanczos(x: np.ndarray) -> np.ndarray:
    return np.asarray(np.sinc(x) * np.sinc(x / 3))


# Each filter's reach, and its weight at a distance within that.
_FILTERS: dict[int, tuple[int, Callable[[np.ndarray], np.ndarray]]] = {
    Image.Resampling.BILINEAR: (1, _triangle),
    Image.Resampling.BICUBIC: (2, _cubic),
    Image.Resampling.LANCZOS: (3, _lanczos),
}


def pixels_of(image: Image.Image) -> np.ndarray:
    """Of an RGB image. `np.asarray` would hold the GIL while it copies."""
    pixels = np.empty((image.height, image.width, 4), np.uint8)
    image.load()
    _as_image(pixels).im.paste(image.im, (0, 0, *image.size))  # `Image.paste` would make copies.
    return pixels


def _as_image(pixels: np.ndarray) -> Image.Image:
    return Image.frombuffer("RGBX", pixels.shape[1::-1], pixels, "raw", "RGBX", 0, 1)


def resized(pixels: np.ndarray, height: int, width: int, resample: int) -> np.ndarray:
    """Thread-safe. The result may be `pixels` itself."""
    if pixels.shape[2:] != (4,) or min(height, width, pixels.size) < 1:
        raise ValueError(f"cannot resize pixels of shape {pixels.shape} to {width} x {height}")
    pixels, kernels = np.ascontiguousarray(pixels, np.uint8), _kernels()
    is_usual = resample in _FILTERS and len(pixels) <= _MAX_TALLNESS * pixels.shape[1]
    if not (kernels and is_usual):
        return pixels_of(_as_image(pixels).resize((width, height), resample))
    passes = [(1, width, "resize_width"), (0, height, "resize_height")]
    if len(pixels) - height > 2 * max(0, pixels.shape[1] - width) and _may_take_height_first():
        passes.reverse()
    for axis, size, kernel in passes:
        old_height, old_width, _ = pixels.shape
        if size != pixels.shape[axis]:
            firsts, weights = _weights(pixels.shape[axis], size, resample)
            out = np.empty((old_height, size, 4) if axis else (size, old_width, 4), np.uint8)
            tensors = torch.from_numpy(out), torch.from_numpy(pixels)
            sizes = old_height, old_width, size
            kernels.call(kernel, *tensors, *sizes, firsts, weights, weights.shape[1])
            pixels = out
    return pixels


def cut_tiles(pixels: np.ndarray, out: np.ndarray) -> None:
    """Fill `out`, [tiles, 3, side, side], with the image's squares, row after row."""
    side = out.shape[-1]
    rows, columns = len(pixels) // side, pixels.shape[1] // side
    if kernels := _kernels():
        into = checked(torch.from_numpy(out), torch.uint8, rows * columns, 3, side, side)
        image = checked(torch.from_numpy(pixels), torch.uint8, rows * side, columns * side, 4)
        kernels.call("cut_tiles", into, image, rows, columns, side)
    else:
        squares = pixels.reshape(rows, side, columns, side, 4).transpose(0, 2, 4, 1, 3)
        out[...] = squares[:, :, :3].reshape(out.shape)


@functools.cache
def _may_take_height_first() -> bool:
    """Newer releases of Pillow do so if an image loses over twice as many rows as columns.

    Each pass rounds to bytes, so the order shows in the result.
    """
    noise = Image.frombytes("RGB", (16, 32), np.random.default_rng(0).bytes(16 * 32 * 3))
    return noise.resize((15, 8)) != noise.resize((15, 32)).resize((15, 8))


def _kernels() -> Library | None:
    try:
        return cpu_kernels()
    except OSError:
        return None


@functools.lru_cache(maxsize=32)
def _weights(old: int, new: int, resample: int) -> tuple[torch.Tensor, torch.Tensor]:
    """For each new line: the first old line that it reads, and the weights from there on."""
    reach, weight_at = _FILTERS[resample]
    stretch = max(old / new, 1)  # To shrink an image, the filter is widened.
    centres = (np.arange(new)[:, None] + 0.5) * (old / new)
    starts = (centres - reach * stretch + 0.5).astype(np.int32).clip(min=0)
    ends = (centres + reach * stretch + 0.5).astype(np.int32).clip(max=old)

    taps = int((ends - starts).max())
    firsts = starts.clip(max=old - taps)
    lines = firsts + np.arange(taps)
    distances = np.abs((lines - centres + 0.5) * (1 / stretch))
    is_read = (starts <= lines) & (lines < ends) & (distances < reach)
    weights = np.where(is_read, weight_at(distances), 0)
    weights /= weights.cumsum(1)[:, -1:]  # summed from left to right
    rounded = (weights * 2**_WEIGHT_BITS + np.copysign(0.5, weights)).astype(np.int32)
    return torch.from_numpy(firsts), torch.from_numpy(rounded)
