"""Resolve `--model` to a full model or a LoRA adapter's base, and refuse unknown scoring heads."""

import dataclasses
import logging
import re
from typing import NamedTuple

from batchgen.models.loader.checkpoint import not_a_generator
from batchgen.models.loader.files import ModelFiles, read_json
from batchgen.models.loader.weight_files import preferred_form
from batchgen.protocol.errors import BatchgenError, UsageError
from batchgen.protocol.options import ADAPTER_CONFIG, UNNAMED, Options

log = logging.getLogger("batchgen")

_SCORES = re.compile(r"ForTokenClassification|Reward(?!.*ForSequenceClassification)")


class ModelSource(NamedTuple):
    options: Options  # with an adapter's base as `model`, and the adapter in `lora`
    files: ModelFiles
    adapter: ModelFiles | None = None  # set if `--model` named one


def resolve_model(options: Options) -> ModelSource:
    files = ModelFiles(options.model, options.revision)
    dummy = options.load_format == "dummy"
    has_config = files.glance("config.json")
    if not has_config and files.glance("params.json"):
        raise BatchgenError(
            f"{files.name} has Mistral's params.json and no config.json: use a checkpoint in "
            "transformers' format"
        )
    if files.glance(ADAPTER_CONFIG):
        if not (has_config and (dummy or preferred_form(files))):
            return _with_base(options, files)
        if not dummy and options.model not in options.lora.values():
            raise BatchgenError(
                f"{files.name} has both full weights ({preferred_form(files)}) and a LoRA adapter "
                f"({ADAPTER_CONFIG}). To apply the adapter to those weights, add --lora "
                f"{files.name}. If it is already merged into them, run a copy without the "
                "adapter_* files"
            )
    if not dummy:
        _require_generator(files)
    return ModelSource(options, files)


def _with_base(options: Options, adapter: ModelFiles) -> ModelSource:
    """As `--model BASE --lora ADAPTER`, with the adapter's tokenizer if it has one."""
    subject = f"{adapter.name} is a LoRA adapter"
    remedy = f"give its base model as --model, and --lora {adapter.name}"
    if options.lora:
        raise UsageError(f"{subject}, and others cannot be added on top of it: {remedy}")
    config = read_json(adapter.require(ADAPTER_CONFIG))
    base = config.get("base_model_name_or_path")
    if not (base and isinstance(base, str)):
        raise BatchgenError(f"{subject} that does not name its base model: {remedy}")
    try:
        files = ModelFiles(base)
        files.revision = None if files.is_folder else config.get("revision")
        _require_generator(files)
    except BatchgenError as error:
        raise BatchgenError(f"{subject} of {base}, but {error}. Or {remedy}") from None

    own_tokenizer = adapter.name if adapter.glance("tokenizer_config.json") else None
    options = dataclasses.replace(
        options,
        model=base,
        revision=files.revision,
        tokenizer=options.tokenizer or own_tokenizer,
        lora={UNNAMED: adapter.name},
    )
    log.info("%s of %s. Using the tokenizer of %s.", subject, base, options.tokenizer or base)
    return ModelSource(options, files, adapter)


def _require_generator(files: ModelFiles) -> None:
    architectures = read_json(files.require("config.json")).get("architectures")
    for name in architectures if isinstance(architectures, list) else ():
        if _SCORES.search(str(name)):
            raise not_a_generator(files.name, str(name))
