"""Build the `ModelConfig` of a model that transformers' code runs, and load its weights."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import transformers
from transformers.utils import logging

from batchgen.models.base import LoadContext, Model, ModelConfig
from batchgen.models.families.common import Config, stored_dtype
from batchgen.models.loader.checkpoint import (
    RandomCheckpoint,
    absent,
    by_plain_name,
    left_over,
    misshapen,
    require_floats,
)
from batchgen.models.loader.files import ModelFiles
from batchgen.models.loader.tensor_files import reading
from batchgen.models.loader.weight_files import weight_files
from batchgen.models.transformers_backend.model import (
    PLUGGED,
    TransformersModel,
    check_paged_logits,
)
from batchgen.models.transformers_backend.probe import (
    Probe,
    context_of,
    model_class,
    probe,
    read_config,
)
from batchgen.models.transformers_private import call_private, private
from batchgen.platforms.host_memory import exhausted
from batchgen.protocol.errors import BatchgenError, brief

# Masks that old versions of transformers saved.
_DERIVED = (".attn.bias", ".attn.masked_bias", ".attn.causal_mask")


def transformers_model_config(
    files: ModelFiles, family: str, max_model_len: int | None
) -> ModelConfig:
    subject = f"{files.name} (model_type {family})"
    with _refusing(subject), _isolated():
        config = read_config(files.require("config.json"))
        context = context_of(config, max_model_len)
        found = probe(config, context)
    caches = [call.heads for call in found.calls]
    dtype = stored_dtype(config.dtype)

    def load(loading: LoadContext) -> Model:
        with _refusing(subject), _isolated(loading.on_layer):
            inner = _load_weights(files, config, found.skeleton, dtype, loading)
            model = TransformersModel(inner, found.calls, found.output_type, loading.ops)
            check_paged_logits(inner, model, caches, loading)
        return model

    code = f"{type(found.skeleton).__name__} from transformers {transformers.__version__}"
    return ModelConfig(
        stored_dtype=dtype,
        vocab_size=config.vocab_size,
        context=context,
        eos_token_id=getattr(config, "eos_token_id", None),
        hidden_size=found.hidden_size,
        token_bytes=_token_bytes(found),
        caches=tuple(caches),
        windows=tuple(call.rule.window for call in found.calls),
        features=frozenset().union(*(call.rule.features for call in found.calls)),
        load=load,
        uses_transformers=True,
        implementation=f"{code}, with batchgen's paged attention",
    )


def _token_bytes(found: Probe) -> int:
    """Room for six float32 copies of a token's widest activations, since nothing is fused."""
    body = found.skeleton.base_model
    experts = max(k if isinstance(k := getattr(m, "top_k", 1), int) else 1 for m in body.modules())
    layers = [m for m in body.modules() if not isinstance(m, torch.nn.Embedding)]
    shapes = [p.shape for layer in layers for p in layer.parameters(recurse=False)]
    widest: int = max(experts * sum(s[1:]) if len(s) == 3 else sum(s) for s in shapes)
    heads = max((queries + 2 * keys) * size for (queries, keys, size), _ in found.calls)
    return 24 * (found.hidden_size + heads + widest)


@contextlib.contextmanager
def _refusing(subject: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A BatchgenError, or any of transformers' many error types.
        if exhausted(error, torch.device("cpu")):
            raise
        reason = str(error) if isinstance(error, BatchgenError) else brief(error)
        raise BatchgenError(f"cannot run {subject}: {reason}") from None


def _load_weights(
    files: ModelFiles, config: Config, skeleton: Any, stored: torch.dtype, loading: LoadContext
) -> Any:
    """transformers renames and fuses the tensors. Without `accelerate`, it does so on the CPU."""
    # transformers loads on threads outside inference mode, and inference tensors would clash.
    with torch.inference_mode(False), torch.no_grad(), torch.device("cpu"):
        tensors = _random_tensors(skeleton, stored) if loading.dummy else _read(files)
        # Left to choose, transformers may copy an expert's weights for each token.
        experts = "grouped_mm" if call_private(skeleton, "can_set_experts") else "eager"
        try:
            model, report = model_class(config).from_pretrained(
                None,
                config=config,
                state_dict=tensors,
                dtype=loading.ops.dtype,
                attn_implementation=PLUGGED,
                experts_implementation=experts,
                use_kernels=False,  # They would be fetched from the hub.
                ignore_mismatched_sizes=True,  # They are reported below, by name.
                output_loading_info=True,
            )
        except RuntimeError as error:
            if "CONVERSION" not in str(error):  # That message points to a log that we silence.
                raise
            raise BatchgenError(
                "a tensor that transformers must fuse, as for experts, is absent or misshapen"
            ) from None
        _check_loading_report(report)
        return model.to(loading.device)


def _read(files: ModelFiles) -> dict[str, torch.Tensor]:
    tensors: dict[str, torch.Tensor] = {}
    load_state_dict = private("load_state_dict")
    for path in weight_files(files):
        stored = reading(path, functools.partial(load_state_dict, path, weights_only=True))
        tensors |= by_plain_name(stored, "it")
    for name, tensor in tensors.items():
        if name.endswith(".weight"):
            require_floats(name, tensor)
    return tensors


def _random_tensors(skeleton: Any, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    """Saved buffers are scales and offsets. Some models would leave them uninitialised."""
    take, saved = RandomCheckpoint(dtype, torch.device("cpu")).take, skeleton.state_dict()
    buffers = {
        n: torch.ones_like(b, device="cpu") for n, b in skeleton.named_buffers() if n in saved
    }
    return buffers | {name: take(name, *p.shape) for name, p in skeleton.named_parameters()}


def _check_loading_report(report: dict[str, Any]) -> None:
    if missing := report["missing_keys"]:
        raise absent("its checkpoint", min(missing))
    if extra := [name for name in report["unexpected_keys"] if not name.endswith(_DERIVED)]:
        raise left_over("its checkpoint", extra)
    if misfits := report["mismatched_keys"]:
        raise misshapen(*min(misfits))


@contextlib.contextmanager
def _isolated(progress: Callable[[int, int], None] = lambda done, total: None) -> Iterator[None]:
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
