"""Read the files in which sentence-transformers says what follows a model's last layer.

`modules.json` lists the modules in order, each with a folder. A module or a setting that is not
known here is refused, since leaving it out would give other vectors.
"""

import re
from pathlib import Path
from typing import Any

import msgspec

from batchgen.models.loader.files import ModelFiles, read_json
from batchgen.protocol.errors import BatchgenError, UsageError, shown
from batchgen.protocol.pooling import DenseSpec, PoolingMode, PoolingSpec

DENSE_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_KNOWN_ORDER = re.compile(r"Transformer( Pooling( Dense)*( Normalize)?)?")
# Each mode has two names: a value of `pooling_mode`, and in older files a switch of its own.
_MODES: dict[PoolingMode, tuple[str, str]] = {
    "cls": ("cls", "pooling_mode_cls_token"),
    "mean": ("mean", "pooling_mode_mean_tokens"),
    "max": ("max", "pooling_mode_max_tokens"),
    "last": ("lasttoken", "pooling_mode_lasttoken"),
    "mean_sqrt_len": ("mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens"),
    "weighted_mean": ("weightedmean", "pooling_mode_weightedmean_tokens"),
}
_ACTIVATIONS = {"Identity": "identity", "Tanh": "tanh", "ReLU": "relu", "GELU": "gelu"}
_KNOWN_SETTINGS = {
    *("max_seq_length", "do_lower_case", "transformer_task", "modality_config"),
    *("module_output_name", "unpad_inputs"),
}


class _Module(msgspec.Struct):
    type: str
    path: str = ""

    @property
    def kind(self) -> str:
        is_theirs = self.type.startswith("sentence_transformers.")
        return self.type.rpartition(".")[2] if is_theirs else self.type


class SentenceTransformersFiles:
    def __init__(self, files: ModelFiles, is_strict: bool) -> None:
        """Unless `is_strict`, a file that cannot be fetched counts as absent."""
        self._files, self._paths = files, list[Path]()
        self._fetch = files.find if is_strict else files.glance
        self._modules: list[_Module] = []
        if path := self._find("modules.json"):
            try:
                self._modules = msgspec.json.decode(path.read_bytes(), type=list[_Module])
            except (OSError, ValueError) as error:
                raise BatchgenError(f"cannot read {path}: {error}") from None

    @property
    def has_pooling(self) -> bool:
        return bool(self._of_kind("Pooling"))

    def longest_text(self) -> int | None:
        """In tokens. Newer files leave this to the tokenizer's config."""
        found = self._read("sentence_bert_config.json").get("max_seq_length")
        found = found or self._read("tokenizer_config.json").get("model_max_length")
        return found if type(found) is int else None

    def spec(self, usual_mode: PoolingMode, prompt_name: str | None) -> PoolingSpec:
        """`usual_mode` is for a model that has no Pooling module."""
        kinds = [module.kind for module in self._modules] or ["Transformer"]
        if not _KNOWN_ORDER.fullmatch(" ".join(kinds)) or any(m.path for m in self._modules[:1]):
            raise self._unsupported(
                f"its modules are {', '.join(kinds)}, and batchgen runs only a Transformer in the "
                "model's own folder, followed by Pooling, any Dense, and Normalize"
            )
        settings = self._read("sentence_bert_config.json")
        if unknown := [key for key in settings.keys() - _KNOWN_SETTINGS if settings[key]]:
            raise self._unsupported(f"sentence_bert_config.json sets {min(unknown)}")
        if "message" in (settings.get("modality_config") or ()):
            raise self._unsupported("sentence_bert_config.json sends texts as chat messages")
        pooling = [self._config_of(module) for module in self._of_kind("Pooling")]
        return PoolingSpec(
            mode=self._mode(pooling[0]) if pooling else usual_mode,
            pools_prompt=all(config.get("include_prompt", True) for config in pooling),
            dense=tuple(map(self._dense, self._of_kind("Dense"))),
            normalize="Normalize" in kinds,
            prompt=self._prompt(prompt_name),
            dimensions=self._read("config_sentence_transformers.json").get("truncate_dim"),
            lowercase=bool(settings.get("do_lower_case")),
            files=tuple(dict.fromkeys(self._paths)),
        )

    def _mode(self, config: dict[str, Any]) -> PoolingMode:
        switched = [name for name, switch in _MODES.values() if config.get(switch)]
        chosen = config.get("pooling_mode") or switched or "mean"
        for mode, (name, _) in _MODES.items():
            if chosen in (name, [name]):
                return mode
        raise self._unsupported(f"its pooling mode is {shown(chosen)}")

    def _dense(self, module: _Module) -> DenseSpec:
        config = self._config_of(module)
        function = str(config.get("activation_function", "Tanh")).rpartition(".")[2]
        if function not in _ACTIVATIONS:
            raise self._unsupported(f"{module.path} has the activation {function}")
        reads, writes = config.get("module_input_name"), config.get("module_output_name")
        if config.get("use_residual") or {reads, writes} - {None, "sentence_embedding"}:
            raise self._unsupported(f"{module.path} is not a plain layer on the pooled vector")
        any(self._find(f"{module.path}/{name}") for name in DENSE_WEIGHTS)  # They identify a job.
        sizes = config.get("in_features", 0), config.get("out_features", 0)
        has_bias = config.get("bias", True)
        return DenseSpec("linear", *sizes, _ACTIVATIONS[function], has_bias, module.path)

    def _prompt(self, name: str | None) -> str:
        config = self._read("config_sentence_transformers.json")
        prompts, name = config.get("prompts") or {}, name or config.get("default_prompt_name")
        if name and name not in prompts:
            known = f"its prompts are {', '.join(prompts)}" if prompts else "use --template"
            raise UsageError(f"{self._files.name} has no prompt named {shown(name)}: {known}")
        return str(prompts.get(name) or "")

    def _of_kind(self, kind: str) -> list[_Module]:
        return [module for module in self._modules if module.kind == kind]

    def _config_of(self, module: _Module) -> dict[str, Any]:
        self._paths.append(path := self._files.require(f"{module.path}/config.json"))
        return read_json(path)

    def _read(self, name: str) -> dict[str, Any]:
        path = self._find(name)
        return read_json(path) if path else {}

    def _find(self, name: str) -> Path | None:
        if path := self._fetch(name):
            self._paths.append(path)
        return path

    def _unsupported(self, reason: str) -> BatchgenError:
        return BatchgenError(f"cannot run {self._files.name}: {reason}. Use another model")
