"""Say what a borrowed model needs before its weights are fetched, and then load it."""

import contextlib
from collections.abc import Iterator

import torch
import transformers

from batchgen.data.errors import BatchgenError, brief
from batchgen.models.borrowed.config import context_of, read_config
from batchgen.models.borrowed.library import contained
from batchgen.models.borrowed.model import BorrowedModel
from batchgen.models.borrowed.probe import Probe, probe
from batchgen.models.borrowed.selfcheck import check_route
from batchgen.models.borrowed.weights import load_weights
from batchgen.models.contract import Loading, Model, Outline
from batchgen.models.families.settings import stored_dtype
from batchgen.models.files import ModelFiles
from batchgen.platforms.host_memory import exhausted


def borrowed_outline(files: ModelFiles, family: str, max_model_len: int | None) -> Outline:
    subject = f"{files.name} (model_type {family})"
    with _refusing(subject), contained():
        config = read_config(files.require("config.json"))
        context = context_of(config, max_model_len)
        found = probe(config, context)
    caches = [call.heads for call in found.calls]
    dtype = stored_dtype(config.dtype)

    def load(loading: Loading) -> Model:
        with _refusing(subject), contained(loading.on_layer):
            if loading.tuning:
                raise BatchgenError("--lora is only for the families that our own decoder runs")
            inner = load_weights(files, config, found.skeleton, dtype, loading)
            model = BorrowedModel(inner, found.calls, found.output_type, loading.ops)
            check_route(inner, model, caches, loading)
        return model

    code = f"{type(found.skeleton).__name__} from transformers {transformers.__version__}"
    return Outline(
        stored_dtype=dtype,
        vocabulary=config.vocab_size,
        context=context,
        end_tokens=getattr(config, "eos_token_id", None),
        width=found.width,
        token_bytes=_token_bytes(found),
        caches=tuple(caches),
        features=frozenset().union(*(call.rule.features for call in found.calls)),
        load=load,
        route=f"{code}, with batchgen's paged attention",
        varies="transformers' layers round differently in batches of different sizes",
        replayable=False,  # Its code may wait for the device, or count on the host.
    )


def _token_bytes(found: Probe) -> int:
    """Room for six float32 copies of a token's widest activations, since nothing is fused."""
    body = found.skeleton.base_model
    experts = max(k if isinstance(k := getattr(m, "top_k", 1), int) else 1 for m in body.modules())
    layers = [m for m in body.modules() if not isinstance(m, torch.nn.Embedding)]
    shapes = [p.shape for layer in layers for p in layer.parameters(recurse=False)]
    widest: int = max(experts * sum(s[1:]) if len(s) == 3 else sum(s) for s in shapes)
    heads = max((queries + 2 * keys) * size for (queries, keys, size), _ in found.calls)
    return 24 * (found.width + heads + widest)


@contextlib.contextmanager
def _refusing(subject: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Our own reasons, and the many ways in which transformers fails.
        if exhausted(error, torch.device("cpu")):
            raise
        reason = str(error) if isinstance(error, BatchgenError) else brief(error)
        raise BatchgenError(f"cannot run {subject}: {reason}") from None
