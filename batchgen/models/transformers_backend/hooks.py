"""Where we reach into transformers: its attention interface, and its output on stderr."""

import contextlib
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from transformers import AttentionInterface
from transformers.utils import logging

# transformers makes no mask for an implementation that has no mask function, such as this one.
PLUGGED = "batchgen"

# (queries, keys, values, mask, **options), each tensor [1, heads, tokens, size], to the result
# [1, tokens, heads, size].
Attend = Callable[..., torch.Tensor]


def plug(model: Any, attend: Attend) -> None:
    """Answer this model's attention calls with `attend`.

    It rides on the modules, since many models do not hand keyword arguments down their layers.
    """
    for module in model.modules():
        module.batchgen_attend = attend
    # Some models search their input for padding, which ours never has, and warn of it.
    model.warn_if_padding_and_no_attention_mask = lambda *_: None


def call_plugged(
    module: Any, query: Any, key: Any, value: Any, attention_mask: Any, **options: Any
) -> tuple[torch.Tensor, None]:
    return module.batchgen_attend(query, key, value, attention_mask, **options), None


AttentionInterface.register(PLUGGED, call_plugged)


@contextlib.contextmanager
def contained(progress: Callable[[int, int], None] = lambda done, total: None) -> Iterator[None]:
    """Keep transformers off stderr, and away from the caller's random numbers."""

    def bar(factory: Any, arguments: tuple[Iterable[Any], ...], options: Any) -> Iterator[Any]:
        items = list(arguments[0])
        for done, item in enumerate(items, 1):
            yield item
            progress(done, len(items))

    verbosity, hook = logging.get_verbosity(), logging.set_tqdm_hook(bar)
    logging.set_verbosity(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            yield
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(hook)
