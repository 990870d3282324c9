"""What decides a job's results: its settings, its model's files, the device and the libraries."""

import contextlib
import dataclasses
import hashlib
import importlib.metadata
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

from batchgen import __version__
from batchgen.formats.disk import digest_of, stamp
from batchgen.formats.readers.source import Source
from batchgen.frontend.prompts.chat import read_chat_template
from batchgen.job.config import Job
from batchgen.job.rows import Rows
from batchgen.job.url_secrets import hide_in_messages
from batchgen.platforms import entry_points
from batchgen.platforms.machine import cpu_name
from batchgen.protocol.options import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    Options,
    flag_name,
    non_defaults,
)
from batchgen.protocol.sampling_params import SamplingParams, given

if TYPE_CHECKING:
    from batchgen.engine.config import EngineConfig

_LIBRARIES = ("torch", "triton", "flash-attn", "transformers", "tokenizers")
_IMAGE_LIBRARIES = ("pillow", "pypdfium2")  # They decode, draw and resize.
_TOKENIZER = ("tokenizer*", "vocab.json", "merges.txt", "*_tokens*.json", "chat_template.*")
# These options are stored by their effect: the files in `model_identity`, or the environment.
_KNOWN_BY_EFFECT = (
    "model",
    "revision",
    "tokenizer",
    "trust_remote_code",
    "lora",
    "device",
    "attention_backend",
)


def settings_of(config: "EngineConfig", flags: SamplingParams, rows: Rows) -> dict[str, Any]:
    """Every option that can change a result, under its flag's name."""
    from batchgen.platforms.base import dtype_name

    options, dtype = config.options, dtype_name(config.ops.dtype)
    resolved = {  # These are stored even at their default, or in another form than was given.
        "dtype": f"auto ({dtype} with FP8 activations)" if config.ops.fp8_activations else dtype,
        "kv_cache_dtype": "fp8" if config.fp8_cache else None,
        "load_format": options.load_format,
        "deterministic": (options.deterministic and dtype != "float32") or None,
        "max_model_len": config.context,
        "seed": options.seed,
        "generation_config": options.generation_config,
        "chat_template": options.chat_template and read_chat_template(options.chat_template),
    }
    others = non_defaults(options, but=(*_KNOWN_BY_EFFECT, *resolved))
    values = resolved | others | given(flags) | non_defaults(rows)
    values["messages"] = rows.messages and hide_in_messages(rows.messages)
    named = {flag_name(name): value for name, value in values.items() if value is not None}
    settings: dict[str, Any] = json.loads(json.dumps(named))
    return settings


def adapters_of(options: Options) -> dict[str, str]:
    """Each adapter's folder or hub name, under the flag that names it."""
    return {f"--lora {name}" if name else "--lora": path for name, path in options.lora.items()}


def environment_of(config: "EngineConfig") -> dict[str, Any]:
    takes_images = config.model_config.image_problem is None
    return config.environment() | _versions(_LIBRARIES + _IMAGE_LIBRARIES * takes_images)


def model_identity(
    config: "EngineConfig", digests: dict[str, str]
) -> tuple[dict[str, Any], list[str]]:
    """Settings for the model, tokenizer and adapters, and the hub's files that change with them.

    A model on the hub is identified by its commit, and a folder by its files' contents, so that it
    can move. `digests` caches each file's digest by name and `stamp`, and is updated in place.
    """
    own = {"--model": config.files, "--tokenizer": config.tokenizer_files}

    def digest(path: Path) -> tuple[str, str]:
        known = f"{path.name} {stamp(path)}"
        return known, digests.get(known) or digest_of(path)

    settings: dict[str, Any] = {}
    references: list[str] = []
    found: dict[str, str] = {}
    for flag, (name, files) in _sources(config.options).items():
        if files is None:
            hub = own.get(flag) or config.adapter_files[name]
            settings |= {flag: name, f"{flag}'s revision": hub.commit()}
            references.append(str(hub.reference))
        else:
            with ThreadPoolExecutor(8) as pool:
                pairs = list(pool.map(digest, files))
            found.update(pairs)
            if config.model_is_adapter:  # `quick_signature` cannot tell these from the options.
                references += map(str, files)
            settings[flag] = {path.name: pair[1] for path, pair in zip(files, pairs, strict=True)}
    if (pooling := config.model_config.pooling) and config.files.is_folder:
        folder = config.files.name
        paths = [*pooling.files, *Path(folder).glob("vocab.txt")]
        settings["pooling files"] = {str(p.relative_to(folder)): digest_of(p) for p in paths}
        references += (str(path.resolve()) for path in paths)
    digests.clear()
    digests.update(found)
    return settings, references


def quick_signature(job: Job, source: Source, watched: list[str]) -> str | None:
    """A hash that changes whenever the job does. It needs no torch and reads no large file.

    It is None if the input is a pipe or a URL, or the workers are on other machines.
    """
    options, stamps = job.options, source.stamps()
    if stamps is None or (job.workers and job.workers.address):
        return None
    paths = [
        *map(Path, watched),
        *(p for _, files in _sources(options).values() for p in files or ()),
    ]
    if options.chat_template:
        paths.append(Path(options.chat_template))
    facts: list[object] = [non_defaults(job.input, but=["files"]), stamps, str(job.shard)]
    facts += non_defaults(options), non_defaults(job.rows), given(job.flags)
    facts += [(str(path), stamp(path)) for path in paths], _machine()
    facts.append(_versions(_LIBRARIES + _IMAGE_LIBRARIES))
    facts += map(dataclasses.astuple, entry_points.installed())
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()


def _sources(options: Options) -> dict[str, tuple[str, list[Path] | None]]:
    """For the model, another tokenizer and each adapter: its name, and a folder's files in use."""
    patterns, tokenizer = ["config.json", "generation_config.json"], [*_TOKENIZER]
    if options.defaults.hashes_processor_files:
        patterns += ["preprocessor_config.json", "processor_config.json", "hf_quant_config.json"]
        tokenizer += ["tekken.json", "additional_chat_templates/*"]
    if options.trust_remote_code and options.defaults.hashes_tokenizer_code:
        tokenizer.append("*.py")
    if not options.tokenizer:
        patterns += tokenizer
    if options.load_format != "dummy":
        has_safetensors = any(Path(options.model).glob("model*.safetensors*"))
        patterns.append("*.safetensors*" if has_safetensors else "pytorch_model*.bin*")
    sources = {"--model": (options.model, _files(options.model, patterns))}
    if options.tokenizer:
        sources["--tokenizer"] = (options.tokenizer, _files(options.tokenizer, tokenizer))
    for flag, path in adapters_of(options).items():
        weights = [name for name in ADAPTER_WEIGHTS if Path(path, name).is_file()]
        sources[flag] = (path, _files(path, [ADAPTER_CONFIG, *weights[:1]]))
    return sources


def _files(name: str, patterns: list[str]) -> list[Path] | None:
    if not os.path.isdir(name):
        return None
    folder = Path(name).resolve()
    return sorted({path for pattern in patterns for path in folder.glob(pattern) if path.is_file()})


def _versions(libraries: tuple[str, ...]) -> dict[str, str]:
    versions = {"batchgen": __version__}
    for name in libraries:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


def _machine() -> list[object]:
    """Changes whenever the device might have."""
    cards = sorted(Path("/proc/driver/nvidia/gpus").glob("*/information"))
    visible = [os.environ.get(f"{vendor}_VISIBLE_DEVICES") for vendor in ("CUDA", "HIP", "NVIDIA")]
    nodes = sorted(path.name for path in Path("/dev").glob("nvidia[0-9]*"))
    return [cpu_name(), [card.read_text() for card in cards], visible, nodes]
