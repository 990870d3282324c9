"""Read `quantization_config`, and refuse what cannot be run before any weight is fetched."""

import fnmatch
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from batchgen.models.loader.files import ModelFiles, read_json
from batchgen.models.quantization import known_keys
from batchgen.models.quantization.activations import declares_fp8_activations
from batchgen.models.quantization.known_keys import require_known
from batchgen.protocol.errors import BatchgenError, brief, shown

MODELOPT_CONFIG = "hf_quant_config.json"
EVERY_LAYER = "Linear"  # as a target: all but the head and the routers
ACTIVATIONS, CACHE = "activations", "the cache"  # in `Quantization.ignored`
_EMBEDDINGS = ("Embedding", "embed_tokens", "embeddings")
_GROUP_UNIT = 32  # The kernel multiplies at least this many codes before it applies a scale.
_COMPRESSED_FORMATS = (
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mixed-precision",
)

Settings = dict[str, Any]


class Scheme(NamedTuple):
    kind: str  # see `Quantized`
    group_size: int | None = None  # None is a whole row
    block_rows: int | None = None  # FP8 by block: how many rows share a group's scale
    symmetric: bool = True

    def __str__(self) -> str:
        if self.block_rows:
            return f"fp8 in blocks of {self.block_rows} by {self.group_size}"
        by_group = self.group_size and self.kind.startswith("int")
        return f"{self.kind} in groups of {self.group_size}" if by_group else self.kind


MXFP4, NVFP4 = Scheme("mxfp4", 32), Scheme("nvfp4", 16)
# AutoRound's `packing_format`s, and the layout that each one is.
_AUTO_ROUND_LAYOUTS = {
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptq": "gptq",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round": "gptq_v2",
    "auto_round:auto_awq": "awq",
    "auto_round:awq": "awq",
}
_MODELOPT_ALGORITHMS = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "NVFP4", "W4A16_NVFP4")


class Quantization(NamedTuple):
    """A parsed `quantization_config`.

    A stored layer's tensors show which of `schemes` it has. Module names are matched only for
    dummy weights.
    """

    method: str
    schemes: dict[Scheme, list[str]]  # each with the modules that it is for
    left_out: Sequence[str] = ()
    ignored: Sequence[str] = ()  # what only the config quantises, such as the KV cache
    zeros_less_one: bool = False  # as GPTQ's first format stores them
    awq_layout: bool = False  # whether `qweight` is packed as AWQ's, rather than as GPTQ's
    inverse_scales: bool = False  # whether FP8 codes are divided by their scales
    fp8_cache: bool = False  # whether it declares one, with fixed scales
    fp8_activations: bool = False  # whether it declares them for its FP8 layers

    def describe(self, honoured: Collection[str] = ()) -> str:
        """`honoured` are those of `ignored` that this run does quantise."""
        text = f"{', '.join(map(str, self.schemes)) or 'no weights'} ({self.method})"
        if ignored := [name for name in self.ignored if name not in honoured]:
            text += (
                f". The checkpoint asks to quantise {' and '.join(ignored)} too: batchgen "
                "does not, and so computes more exactly"
            )
        return text

    def scheme_for(self, names: Sequence[str], by_default: bool) -> Scheme | None:
        """The scheme of the module with any of these names, or None if it is not quantised."""
        if _matches(self.left_out, names):
            return None
        named = [scheme for scheme, targets in self.schemes.items() if _matches(targets, names)]
        usual = [scheme for scheme, targets in self.schemes.items() if EVERY_LAYER in targets]
        return next(iter(named + usual if by_default else named), None)


def _matches(patterns: Sequence[str], names: Sequence[str]) -> bool:
    """A pattern is `re:` and a regex, or a glob for some of a name's dotted parts."""

    def holds(pattern: str, name: str) -> bool:
        if pattern.startswith("re:"):
            return bool(re.match(pattern[3:], name))
        if "*" in pattern:
            return fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*")
        return f".{pattern}." in f".{name}."

    return any(holds(pattern, name) for pattern in patterns for name in names)


def read_quantization(files: ModelFiles, config: Settings) -> Quantization | None:
    source, settings = find_settings(files, config)
    if not settings:
        return None
    try:
        method = settings.get("quant_method") or settings.get("producer", {}).get("name")
        if not method:
            raise BatchgenError("it has no quant_method. MLX checkpoints are not supported")
        _require("the method", method, list(_METHODS))
        if method == "mxfp4":
            _require("mxfp4 for the family", config.get("model_type"), ["gpt_oss"])
        quantization = _METHODS[method](settings)
        require_known(settings, known_keys.BY_METHOD[method])
        _check_modules(quantization)
        fp8_groups = [scheme.group_size for scheme in quantization.schemes if scheme.kind == "fp8"]
        return quantization._replace(
            fp8_cache=_declares_fp8_cache(settings),
            fp8_activations=declares_fp8_activations(method, settings, fp8_groups),
        )
    except BatchgenError as error:
        problem = str(error)
    except KeyError as error:
        problem = f"it lacks {error}"
    except (AttributeError, TypeError, ValueError, re.error) as error:
        problem = f"it is malformed: {brief(error)}"
    raise BatchgenError(f"cannot use the {source} of {files.name}: {problem}")


def find_settings(files: ModelFiles, config: Settings) -> tuple[str, Any]:
    """The settings' source and content. `compression_config` is compressed-tensors' old key."""
    for part in (config, config.get("text_config")):
        for key in ("quantization_config", "compression_config"):
            if isinstance(part, dict) and part.get(key):
                return key, part[key]
    path = files.glance(MODELOPT_CONFIG)
    return MODELOPT_CONFIG, path and read_json(path) | {"quant_method": "modelopt"}


def _check_modules(quantization: Quantization) -> None:
    targets = [target for own in quantization.schemes.values() for target in own]
    for pattern in (*targets, *quantization.left_out):
        if pattern.startswith("re:"):
            re.compile(pattern[3:])
    for target in targets:
        if target.removesuffix("$").endswith(_EMBEDDINGS):
            raise BatchgenError(f"a quantised embedding ({shown(target)}) is not supported")


def _require(what: str, found: object, supported: Sequence[object]) -> None:
    if found not in supported or isinstance(found, float):  # To Python, 4.0 is 4.
        raise BatchgenError(
            f"{what} {shown(found)} is not supported, only {', '.join(map(str, supported))}"
        )


def _group_size(size: object) -> int | None:
    if size in (None, -1):
        return None
    if not isinstance(size, int) or size <= 0 or size % _GROUP_UNIT:
        raise BatchgenError(
            f"the group size {shown(size)} is not an integer multiple of {_GROUP_UNIT}"
        )
    return size


def _integers(bits: object, group_size: object, symmetric: bool) -> Scheme:
    _require("the bit width", bits, [4, 8])
    return Scheme(f"int{bits}", _group_size(group_size), symmetric=symmetric)


def _fp8_blocks(block: Sequence[int]) -> Scheme:
    rows, columns = block
    if not isinstance(rows, int) or rows <= 0 or not _group_size(columns):
        raise BatchgenError(f"{shown(block)} is not a valid FP8 block size")
    return Scheme("fp8", columns, rows)


def _not_converted(settings: Settings) -> list[str]:
    return list(settings.get("modules_to_not_convert") or settings.get("ignored_layers") or ())


def _with_overrides(
    settings: Settings,
    scheme_of: Callable[[Settings], Scheme],
    overrides: Mapping[str, Settings | None],
) -> tuple[dict[Scheme, list[str]], list[str]]:
    """The schemes with their targets, and the modules that are left out.

    `overrides` maps a regex to changed settings for its modules, or to None to leave them out.
    """
    targets = [EVERY_LAYER, *(settings.get("modules_to_convert") or ())]
    schemes = {scheme_of(settings): targets + ["lm_head"] * bool(settings.get("lm_head"))}
    left_out = _not_converted(settings)
    for regex, changes in overrides.items():
        if changes is None:
            left_out.append("re:" + regex)
            continue
        changed = {key: value for key, value in changes.items() if value != settings.get(key)}
        require_known(changed, known_keys.MODULE_OVERRIDES)
        schemes.setdefault(scheme_of(settings | changes), []).append("re:" + regex)
    return schemes, left_out


def _gptqmodel_overrides(settings: Settings) -> dict[str, Settings | None]:
    """`dynamic` leaves out the modules of a `-:regex`, and changes settings for the others."""
    return {
        re.sub("^[+-]:", "", pattern): None if pattern.startswith("-:") else changes
        for pattern, changes in (settings.get("dynamic") or {}).items()
    }


def _check_gptqmodel_options(settings: Settings) -> None:
    """Rotated weights look like any others, but need rotated inputs."""
    _require("the pack_dtype", settings.get("pack_dtype", "int32"), ["int32"])
    if rotation := settings.get("rotation"):
        raise BatchgenError(f"rotated weights (rotation {shown(rotation)}) are not supported")


def _fp8(settings: Settings) -> Quantization:
    for key in ("fmt", "format"):
        _require("the FP8 type", settings.get(key, "e4m3"), ["e4m3", "float8_e4m3fn"])
    _require("the expert_dtype", settings.get("expert_dtype", "fp8"), ["fp8"])
    _check_gptqmodel_options(settings)
    semantics = "multiplier"
    if settings.keys() & {"weight_scale_method", "weight_scale_semantics"}:  # GPTQModel's keys
        semantics = settings["weight_scale_semantics"]
    _require("the weight_scale_semantics", semantics, ["multiplier", "inverse"])

    def scheme_of(own: Settings) -> Scheme:
        block = own.get("weight_block_size")
        return _fp8_blocks(block) if block else Scheme("fp8")

    schemes, left_out = _with_overrides(settings, scheme_of, _gptqmodel_overrides(settings))
    ignored = _ignored(activations=True, cache=settings.get("kv_cache_scheme"))
    return Quantization("fp8", schemes, left_out, ignored, inverse_scales=semantics == "inverse")


def _mxfp4(settings: Settings) -> Quantization:
    return Quantization("mxfp4", {MXFP4: ["experts"]})


def _packed_integers(
    method: str, layout: str, settings: Settings, overrides: Mapping[str, Settings | None]
) -> Quantization:
    """GPTQ, AWQ and AutoRound, which differ in how they name `layout`: gptq, gptq_v2 or awq."""
    _check_gptqmodel_options(settings)

    def scheme_of(own: Settings) -> Scheme:
        _require("the data_type", own.get("data_type", "int"), ["int"])
        if layout == "awq":
            _require("AWQ's bit width", own["bits"], [4])
        return _integers(own["bits"], own.get("group_size", 128), own.get("sym", True))

    schemes, left_out = _with_overrides(settings, scheme_of, overrides)
    activations = settings.get("activation") or (settings.get("act_bits") or 16) < 16
    return Quantization(
        method,
        schemes,
        left_out,
        _ignored(activations, settings.get("static_kv_dtype")),
        zeros_less_one=layout == "gptq",
        awq_layout=layout == "awq",
    )


def _awq(settings: Settings) -> Quantization:
    for key in ("version", "format", "checkpoint_format"):
        _require("AWQ's layout", (settings.get(key) or "gemm").lower(), ["gemm"])
    if settings.get("backend") == "llm-awq":
        raise BatchgenError("the layout of the backend llm-awq is not supported")
    settings = {"bits": 4} | settings | {"sym": not settings.get("zero_point", True)}
    return _packed_integers("awq", "awq", settings, _gptqmodel_overrides(settings))


def _gptq(settings: Settings) -> Quantization:
    layout = settings.get("checkpoint_format") or settings.get("format") or "gptq"
    layout = "marlin" if settings.get("is_marlin_format") else layout
    _require("GPTQ's layout", layout, ["gptq", "gptq_v2"])
    return _packed_integers("gptq", layout, settings, _gptqmodel_overrides(settings))


def _auto_round(settings: Settings) -> Quantization:
    """`extra_config` has settings for single modules. One with 16 bits is left out."""
    packing = settings["packing_format"]
    _require("the packing_format", packing, list(_AUTO_ROUND_LAYOUTS))
    overrides = {
        name + "$": changes if changes.get("bits", 0) < 16 else None
        for name, changes in (settings.get("extra_config") or {}).items()
    }
    return _packed_integers("auto-round", _AUTO_ROUND_LAYOUTS[packing], settings, overrides)


def _compressed_tensors(settings: Settings) -> Quantization:
    _require("sparsity", (settings.get("sparsity_config") or {}).get("format", "dense"), ["dense"])
    if settings.get("transform_config"):
        raise BatchgenError("rotated weights (transform_config) are not supported")
    schemes: dict[Scheme, list[str]] = {}
    groups = (settings.get("config_groups") or {}).values()
    for group in groups:
        require_known(group, known_keys.COMPRESSED_GROUP)
        if group.get("weights"):
            require_known(group["weights"], known_keys.COMPRESSED_WEIGHTS)
            _require("the format", group.get("format") or settings["format"], _COMPRESSED_FORMATS)
            schemes.setdefault(_compressed_scheme(group["weights"]), []).extend(group["targets"])
    activations = any(g.get("input_activations") or g.get("output_activations") for g in groups)
    ignored = _ignored(activations, settings.get("kv_cache_scheme"))
    return Quantization("compressed-tensors", schemes, settings.get("ignore") or (), ignored)


def _compressed_scheme(weights: Settings) -> Scheme:
    bits, size = weights.get("num_bits", 8), weights.get("group_size")
    strategy = weights.get("strategy") or ("group" if size and size > 0 else "channel")
    _require("the type", weights.get("type", "int"), ["int", "float"])
    if weights.get("type", "int") == "int":
        _require("for integers, the strategy", strategy, ["group", "channel", "tensor"])
        return _integers(bits, size, weights.get("symmetric", True))
    _require("the float bit width", bits, [4, 8])
    if not weights.get("symmetric", True):
        raise BatchgenError("floats with zero points are not supported")
    if bits == 4:
        _require("for FP4, the group size", size, [16, 32])
        return NVFP4 if size == 16 else MXFP4
    _require("for FP8, the strategy", strategy, ["block", "channel", "tensor"])
    return _fp8_blocks(weights["block_structure"]) if strategy == "block" else Scheme("fp8")


def _modelopt(settings: Settings) -> Quantization:
    """hf_quant_config.json and config.json have different names for some settings."""
    settings = settings | settings.get("quantization", {})
    cache = settings.get("kv_cache_quant_algo") or settings.get("kv_cache_scheme")
    if cache and not settings.get("quant_algo"):
        layers = {}
    elif settings["quant_algo"] == "MIXED_PRECISION":
        layers = settings["quantized_layers"]
    else:
        layers = {EVERY_LAYER: settings}
    schemes: dict[Scheme, list[str]] = {}
    activations = False
    for name, layer in layers.items():
        algorithm = str(layer["quant_algo"]).upper()  # Older versions wrote fp8_pb_wo.
        schemes.setdefault(_modelopt_scheme(algorithm, layer.get("group_size")), []).append(name)
        require_known(layer, known_keys.BY_METHOD["modelopt"])
        activations |= algorithm not in ("W4A16_NVFP4", "FP8_PB_WO")
    left_out = settings.get("exclude_modules") or settings.get("ignore") or ()
    return Quantization("modelopt", schemes, left_out, _ignored(activations, cache))


def _modelopt_scheme(algorithm: str, group_size: int | None) -> Scheme:
    _require("ModelOpt's algorithm", algorithm, _MODELOPT_ALGORITHMS)
    if algorithm.endswith("NVFP4"):
        _require("for NVFP4, the group size", group_size or 16, [16])
        return NVFP4
    return _fp8_blocks([group_size or 128] * 2) if algorithm == "FP8_PB_WO" else Scheme("fp8")


def _declares_fp8_cache(settings: Settings) -> bool:
    settings = settings | settings.get("quantization", {})  # hf_quant_config.json nests them.
    keys = ("kv_cache_quant_algo", "kv_cache_scheme", "static_kv_dtype")
    scheme = next(filter(None, map(settings.get, keys)), None)
    if not isinstance(scheme, dict):
        return str(scheme).lower() in ("fp8", "float8_e4m3fn", "static")
    return (
        (scheme.get("type"), scheme.get("num_bits", 8)) == ("float", 8)
        and (scheme.get("strategy") or "tensor") in ("tensor", "attn_head")
        and scheme.get("symmetric", True)
        and not scheme.get("dynamic")
    )


def _ignored(activations: object, cache: object) -> list[str]:
    return [name for name, asked in ((ACTIVATIONS, activations), (CACHE, cache)) if asked]


_METHODS: dict[str, Callable[[Settings], Quantization]] = {
    "auto-round": _auto_round,
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "gptq": _gptq,
    "modelopt": _modelopt,
    "mxfp4": _mxfp4,
}
