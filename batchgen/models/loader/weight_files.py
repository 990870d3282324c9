"""Choose among the forms in which a model's weights may be saved: whole, sharded or pickled."""

import logging
from collections.abc import Sequence
from pathlib import Path

import torch

from batchgen.models.loader.files import ModelFiles, read_json
from batchgen.models.loader.tensor_files import DERIVED_BUFFERS, Reader, tensor_readers
from batchgen.protocol.errors import BatchgenError

log = logging.getLogger("batchgen")

_INDEX = ".index.json"
MODEL_WEIGHTS = (  # in transformers' order of preference
    "model.safetensors",
    "model.safetensors" + _INDEX,
    "pytorch_model.bin",
    "pytorch_model.bin" + _INDEX,
)


def preferred_form(files: ModelFiles, forms: Sequence[str] = MODEL_WEIGHTS) -> str | None:
    """The first of `forms` that exists. Offline, that is the first in the cache."""
    return next((form for form in forms if files.is_reachable(form) and files.find(form)), None)


def weight_files(files: ModelFiles, forms: Sequence[str] = MODEL_WEIGHTS) -> list[Path]:
    """The files of the preferred form. Any other form must hold the same weights.

    Saving into a used folder leaves the old weights behind if the form has changed.
    """
    chosen = preferred_form(files, forms)
    if chosen is None:
        wholes = " or ".join(form for form in forms if not form.endswith(_INDEX))
        hint = "" if files.is_reachable(forms[0]) else " in the cache, and HF_HUB_OFFLINE is set"
        raise BatchgenError(f"cannot find {wholes} of {files.name}{hint}")
    paths = [files.require(name) for name in _file_names(files, chosen)]

    for other in forms[forms.index(chosen) + 1 :]:
        # The hub adds a safetensors copy to pickled models, which is not worth fetching twice.
        may_be_stale = files.is_folder or other == chosen + _INDEX
        if not (may_be_stale and files.glance(other)):
            continue
        # An index may have outlived its shards, or list only the chosen file.
        other_paths = list(filter(None, map(files.glance, _file_names(files, other))))
        if not other_paths or other_paths == paths:
            continue
        log.info("Comparing %s with %s. Remove either to start faster.", chosen, other)
        if difference := _difference(paths, other_paths):
            raise BatchgenError(
                f"{files.name} has both {chosen} and {other}, and {difference}: keep only the "
                "weights that you want to run, in a local folder"
            )
    return paths


def _file_names(files: ModelFiles, form: str) -> list[str]:
    if not form.endswith(_INDEX):
        return [form]
    index = files.require(form)
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict):
        raise BatchgenError(f"{index} has no weight_map")
    return sorted(set(map(str, shards.values())))


def _difference(paths: list[Path], other_paths: list[Path]) -> str | None:
    chosen = _readers(paths)
    try:
        other = _readers(other_paths)
    except BatchgenError as error:
        return f"they may differ ({error})"
    for name in sorted(chosen.keys() | other.keys()):
        if name in chosen and name in other:
            is_same = _equal(chosen[name](), other[name]())
        else:  # One form may store a tied tensor twice, where the other leaves it out.
            read, others = (chosen[name], other) if name in chosen else (other[name], chosen)
            tensor = read()
            is_same = any(_equal(tensor, read_other()) for read_other in others.values())
        if not is_same:
            return f"they differ in the tensor {name}"
    return None


def _readers(paths: list[Path]) -> dict[str, Reader]:
    return {
        name: read
        for path in paths
        for name, read in tensor_readers(path).items()
        if not name.endswith(DERIVED_BUFFERS)
    }


def _equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether they are equal, or one is the other rounded to another type."""
    if first.shape != second.shape:
        return False
    return first.equal(second.to(first.dtype)) or second.equal(first.to(second.dtype))
