"""Test an operation for batch invariance: a row must get the same bits in any batch."""

from collections.abc import Callable, Sequence

import torch

from batchgen.platforms.cpu import using_threads

# Libraries and our own kernels choose their code by the number of rows. These reach most choices.
_SMALL_BATCHES = (1, 2, 3, 7, 16, 33)
_LARGE_BATCHES = (130, 1024, 8192)


def batch_sizes(weights: int, device: torch.device) -> list[int]:
    """The sizes to try a layer with. A layer with many `weights` leaves out the large ones."""
    max_rows, max_products = (1024, 2**30) if device.type == "cpu" else (8192, 2**35)
    max_rows = min(max_rows, max_products // weights)
    return [*_SMALL_BATCHES, *(rows for rows in _LARGE_BATCHES if rows <= max_rows)]


def noise(*shape: int, device: torch.device, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """Normal noise from a fixed seed. The caller's random state is left alone."""
    generator = torch.Generator().manual_seed(0)
    drawn = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
    return drawn.to(device, dtype)


def same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Bitwise equality, with NaN equal to NaN: a model that overflows does so in any batch."""
    return torch.equal(a, b) or torch.equal(a.nan_to_num(), b.nan_to_num())


def variation(
    run: Callable[..., torch.Tensor], inputs: Sequence[torch.Tensor], sizes: Sequence[int]
) -> str | None:
    """How `run` depends on its batch or on the number of threads, or None if it does not.

    `run` takes `inputs`, each [rows, *], and gives [..., rows, outputs]. Its result for all the
    rows is compared with its result for the last few, for each of `sizes`.
    """
    whole, total = run(*inputs), len(inputs[0])

    def differs(rows: int) -> bool:
        return not same_bits(run(*(x[-rows:].clone() for x in inputs)), whole[..., -rows:, :])

    for rows in sizes:
        if rows < total and differs(rows):
            return f"gives different results in a batch of {rows} than in one of {total}"
    if whole.is_cpu and torch.get_num_threads() > 1:
        with using_threads(1):
            if differs(min(3, total)):
                return "gives different results on one thread than on several"
    return None
