"""Read a PEFT adapter from a folder or the hub. All that its own files can show is refused here."""

import logging
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file

from batchgen.data.errors import BatchgenError
from batchgen.data.options import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from batchgen.models.loader.checkpoint import absent, by_plain_name, reading, require_floats
from batchgen.models.loader.files import ModelFiles, read_json
from batchgen.models.lora.config import MERGE, LoraConfig

log = logging.getLogger("batchgen")

_FACTOR = re.compile(r"(?P<module>.+)\.lora_(?P<side>[AB])\.weight")
_UNSUPPORTED = {
    "an embedding": re.compile(r"(^|\.)(embed_(tokens\w*|in|positions)|wte|wpe)\."),
    "the output head": re.compile(r"(^|\.)(lm_head|embed_out)\."),
    "a mixture of experts": re.compile(r"\.(experts|router|gate)\."),
}
_OTHER_SENSES = re.compile(
    r"(^|\.)((vision|audio)_tower|embed_(vision|audio)|multi_modal_projector)\."
)


class Factors(NamedTuple):
    """A module's output gains `scale * x @ a^T @ b^T`."""

    a: torch.Tensor  # [rank, inputs]
    b: torch.Tensor  # [outputs, rank]
    scale: float


@dataclass(frozen=True)
class Adapter:
    source: str
    config: LoraConfig
    factors: dict[str, Factors]  # by module


def adapter_files(source: str) -> ModelFiles:
    if Path(source).is_file():
        raise BatchgenError(f"{source} is a file: give --lora the folder with {ADAPTER_CONFIG}")
    return ModelFiles(source)


def read_adapter(files: ModelFiles) -> Adapter:
    source = files.name
    config = LoraConfig(read_json(files.require(ADAPTER_CONFIG)), source)
    path = next(filter(None, map(files.find, ADAPTER_WEIGHTS)), None)
    if path is None:
        raise BatchgenError(f"cannot find {' or '.join(ADAPTER_WEIGHTS)} of {source}")

    stored = by_plain_name(reading(path, lambda: _tensors(path)), source)
    tensors = {name.removeprefix("base_model.model."): x for name, x in stored.items()}
    sides = _by_module(tensors, source)
    if not sides:
        raise BatchgenError(f"the adapter {source} has no tensors for a text model")
    factors = {module: _factors(module, pair, config, source) for module, pair in sides.items()}
    return Adapter(source, config, factors)


def warn_of_own_template(adapter: ModelFiles, tokenizer: ModelFiles) -> None:
    """An adapter that was trained under another template runs, but answers worse."""
    own = _chat_template(adapter)
    if own and own != _chat_template(tokenizer):
        log.warning(
            "The adapter %s has its own chat template, but that of %s is used. To use the "
            "adapter's, add --tokenizer %s",
            *(adapter.name, tokenizer.name, adapter.name),
        )


def _chat_template(files: ModelFiles) -> object:
    if path := files.glance("chat_template.jinja"):
        return path.read_text("utf-8", errors="replace")
    path = files.glance("tokenizer_config.json")
    return path and read_json(path).get("chat_template")


def _tensors(path: Path) -> dict[str, torch.Tensor]:
    with torch.device("cpu"):
        is_safetensors = path.suffix == ".safetensors"
        found = load_file(path) if is_safetensors else torch.load(path, "cpu", weights_only=True)
    return {name: x.detach() for name, x in found.items()}


def _by_module(tensors: dict[str, torch.Tensor], source: str) -> dict[str, dict[str, torch.Tensor]]:
    """Each module's A and B."""
    text = sorted(name for name in tensors if not _OTHER_SENSES.search(name))
    if skipped := len(tensors) - len(text):
        log.info("Leaving out %s tensors of %s that are for images or sound.", skipped, source)
    sides: dict[str, dict[str, torch.Tensor]] = {}
    for name in text:
        for what, pattern in _UNSUPPORTED.items():
            if pattern.search(name):
                raise BatchgenError(
                    f"the adapter {source} changes {what} ({name}), which is not supported. {MERGE}"
                )
        found = _FACTOR.fullmatch(name)
        if found is None:
            raise BatchgenError(f"the adapter {source} has {name}, which is no LoRA A or B matrix")
        sides.setdefault(found["module"], {})[found["side"]] = tensors[name]
    return sides


def _factors(
    module: str, pair: dict[str, torch.Tensor], config: LoraConfig, source: str
) -> Factors:
    if not config.targets(module):
        raise BatchgenError(
            f"the adapter {source} has tensors for {module}, which its config does not target"
        )
    rank = config.rank(module)
    for side, axis in (("A", 0), ("B", 1)):
        name, tensor = f"{module}.lora_{side}.weight", pair.get(side)
        if tensor is None:
            raise absent(f"the adapter {source}", name)
        if tensor.ndim != 2 or tensor.shape[axis] != rank:
            raise BatchgenError(
                f"{name} of the adapter {source} has shape {list(tensor.shape)}, but its config "
                f"gives a rank of {rank}"
            )
        require_floats(f"{name} of the adapter {source}", tensor)
    return Factors(pair["A"], pair["B"], config.scale(module))
