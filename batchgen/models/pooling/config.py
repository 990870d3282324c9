"""Decide whether a model embeds or classifies, and read all that is known before its weights."""

import functools
from dataclasses import replace
from typing import Any

from transformers import CONFIG_MAPPING

from batchgen.models.base import ModelConfig
from batchgen.models.families import multimodal
from batchgen.models.families.common import Config, stored_dtype
from batchgen.models.families.encoders import ENCODERS, EncoderFamily
from batchgen.models.loader.encoder_loader import load_encoder
from batchgen.models.loader.files import ModelFiles, read_json
from batchgen.models.pooling.sentence_transformers import SentenceTransformersFiles
from batchgen.models.registry import FAMILIES, read_model_config
from batchgen.models.spec import Spec
from batchgen.protocol.errors import BatchgenError, UsageError, brief
from batchgen.protocol.options import Options, flag_name
from batchgen.protocol.pooling import DenseSpec, PoolingSpec

_EMBEDDING_OPTIONS = ("pooling", "normalize", "dimensions", "prompt_name")
_DECODER_OPTIONS = ("lora", "kv_cache_tokens")
_CLASSIFIER = "ForSequenceClassification"


def read_any_config(files: ModelFiles, options: Options) -> ModelConfig:
    """For a model that generates, embeds or classifies."""
    stored = read_json(files.require("config.json"))
    is_encoder = stored.get("model_type") in ENCODERS and not stored.get("is_decoder")
    # A model that generates must run offline, with no record that it lacks these files.
    if SentenceTransformersFiles(files, is_strict=False).has_pooling:
        natural = "embed"
    elif _CLASSIFIER in str(stored.get("architectures")):
        natural = "classify"
    else:
        natural = "embed" if is_encoder else "none"
    task = natural if options.convert == "auto" else options.convert

    if task != "embed":
        _refuse(options, _EMBEDDING_OPTIONS, "is only for `batchgen embed`")
    if natural == "classify" != task:
        raise UsageError(f"{files.name} is a reward model or classifier: use `batchgen classify`")
    if natural != "classify" == task:
        raise UsageError(
            f"{files.name} has no classification head: use `batchgen embed` for vectors, or "
            "`batchgen run --choice` to label texts with a model that generates"
        )
    if task == "none":
        return read_model_config(files, options.max_model_len)
    if is_encoder:
        _refuse(options, _DECODER_OPTIONS, f"is not for encoders, such as {files.name}")
    return _pooling_config(files, options, stored, is_encoder, task == "classify")


def _pooling_config(
    files: ModelFiles,
    options: Options,
    stored: dict[str, Any],
    is_encoder: bool,
    classifies: bool,
) -> ModelConfig:
    _require_supported(files, stored, is_encoder)
    try:
        config = CONFIG_MAPPING[stored["model_type"]].from_json_file(files.require("config.json"))
        family = ENCODERS[stored["model_type"]](config) if is_encoder else None
    except Exception as error:  # transformers checks configs with many kinds of error.
        raise BatchgenError(f"cannot use the config of {files.name}: {brief(error)}") from error
    if family:
        model = _encoder_config(files, config, family)
    else:
        model = read_model_config(files, options.max_model_len, generates=False)

    modules = SentenceTransformersFiles(files, is_strict=True)
    pooling = modules.spec("mean" if is_encoder else "last", options.prompt_name)
    if classifies:
        pooling = _as_classifier(pooling, config, family, model.hidden_size)
    else:
        pooling = replace(
            pooling,
            mode=options.pooling or pooling.mode,
            normalize=pooling.normalize if options.normalize is None else options.normalize,
            dimensions=options.dimensions or pooling.dimensions,
        )
    width = pooling.width(model.hidden_size)
    if (pooling.dimensions or 0) > width:
        raise UsageError(f"--dimensions is {pooling.dimensions:,}, but the model has {width:,}")
    return replace(
        model,
        pooling=pooling,
        image_problem="only text can be embedded or classified",
        context=min(model.context, modules.longest_text() or model.context),
        longest_context=max(model.context, model.longest_context),
    )


def _require_supported(files: ModelFiles, stored: dict[str, Any], is_encoder: bool) -> None:
    family, own_code = stored.get("model_type"), stored.get("auto_map") or ()
    if not (is_encoder or family in FAMILIES or family in multimodal.WRAPPERS):
        fault = f"its model_type is {family}, which is not among the families in docs/embeddings.md"
    elif "AutoModel" in own_code or "AutoModel" + _CLASSIFIER in own_code:
        fault = "it has code of its own, which may differ from its family's"
    elif is_encoder and stored.get("quantization_config"):
        fault = "it is a quantised encoder"
    elif not is_encoder and (
        stored.get("is_causal") is False or stored.get("use_bidirectional_attention") is True
    ):
        fault = "it is a decoder with bidirectional attention"
    else:
        return
    raise BatchgenError(f"cannot embed or classify with {files.name}: {fault}. Use another model")


def _encoder_config(files: ModelFiles, config: Config, family: EncoderFamily) -> ModelConfig:
    common: dict[str, Any] = dict(
        stored_dtype=stored_dtype(config.dtype),
        vocab_size=config.vocab_size,
        context=config.max_position_embeddings,
        hidden_size=config.hidden_size,
        embedding_size=config.hidden_size,
        tied=False,
        layer_norm=True,
    )
    spec = Spec(**common | family.description)
    return ModelConfig(
        stored_dtype=spec.stored_dtype,
        vocab_size=spec.vocab_size,
        context=spec.context,
        eos_token_id=None,
        hidden_size=spec.hidden_size,
        token_bytes=spec.token_bytes,
        caches=spec.caches,
        windows=spec.windows,
        features=frozenset(),
        load=functools.partial(load_encoder, spec, family, files),  # type: ignore[arg-type]
        is_encoder=True,
    )


def _as_classifier(
    pooling: PoolingSpec, config: Config, family: EncoderFamily | None, hidden_size: int
) -> PoolingSpec:
    labels = tuple(str(config.id2label[index]) for index in range(config.num_labels))
    if len(set(labels)) < len(labels):
        raise BatchgenError("id2label in config.json repeats a label: give each its own name")
    if config.problem_type == "regression" and len(labels) > 1:
        raise BatchgenError("a regression model with several outputs is not supported")
    is_multi_label = config.problem_type == "multi_label_classification"
    pooling = replace(pooling, labels=labels, is_multi_label=is_multi_label, dimensions=None)
    if family:
        return replace(pooling, mode=family.head_pooling, dense=family.head)
    head = DenseSpec("score", hidden_size, len(labels), has_bias=False)
    return replace(pooling, dense=(head,), padding_token=config.get_text_config().pad_token_id)


def _refuse(options: Options, names: tuple[str, ...], why: str) -> None:
    for name in names:
        if (value := getattr(options, name)) or value is False:
            raise UsageError(f"{flag_name(name)} {why}")
