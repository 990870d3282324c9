"""How a model that generates nothing turns a prompt's hidden states into one result.

hidden states  ->  pooling  ->  dense layers  ->  an embedding, or a classifier's logits
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

PoolingMode = Literal["mean", "cls", "last", "max", "mean_sqrt_len", "weighted_mean"]


class DenseSpec(NamedTuple):
    """A linear layer after the pooling, then an activation, and then any layer norm."""

    name: str
    inputs: int
    outputs: int
    activation: str = "identity"
    has_bias: bool = True
    folder: str | None = None  # of a sentence-transformers module. None is the model's checkpoint.
    norm: tuple[str, float, bool] | None = None  # its name, its epsilon, and whether it has a bias


@dataclass(frozen=True, kw_only=True)
class PoolingSpec:
    mode: PoolingMode
    dense: tuple[DenseSpec, ...] = ()
    files: tuple[Path, ...] = ()  # sentence-transformers' files that this was read from

    # For an embedding model:
    normalize: bool = False
    dimensions: int | None = None  # how many to keep
    prompt: str = ""  # goes before every text
    pools_prompt: bool = True
    lowercase: bool = False

    # For a classifier:
    labels: tuple[str, ...] = ()
    is_multi_label: bool = False  # whether each label has its own sigmoid, in place of a softmax
    padding_token: int | None = None  # A decoder's head reads the last token that is not this one.

    @property
    def command(self) -> str:
        return "classify" if self.labels else "embed"

    def width(self, hidden_size: int) -> int:
        return self.dense[-1].outputs if self.dense else hidden_size

    def span(self, length: int, skipped: int) -> tuple[int, int]:
        """The positions to pool, of `length` tokens. The first `skipped` do not count."""
        first = length - 1 if self.mode == "last" else min(skipped, length - 1)
        return first, first + 1 if self.mode == "cls" else length


def activity(pooling: PoolingSpec | None) -> str:
    """What a progress bar calls a model's work."""
    if pooling is None:
        return "Generating"
    return "Classifying" if pooling.labels else "Embedding"
