"""What differs between families that see: an image's tiles, its tokens, and its positions.

The towers and the processors are transformers'. Pixels stay bytes until they reach the device,
which makes them four times smaller, and spares the host the arithmetic.
"""

import functools
import importlib
import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import torch
import transformers
from PIL import Image

from batchgen.models.families.common import Config
from batchgen.models.loader.files import ModelFiles, read_json
from batchgen.models.vision.resizing import cut_tiles, pixels_of, resized
from batchgen.protocol.errors import BatchgenError, UsageError, brief

Grid = tuple[int, int]  # rows and columns: of tiles, or of tokens
Spell = Callable[[int], str]  # gives a token's text

_AS_BYTES = {"do_rescale": False, "do_normalize": False, "return_tensors": "np"}
_PROCESSORS = ["CLIP", "Gemma3", "Gemma4", "Idefics3", "Llava", "Pixtral", "Qwen2VL"]
_PROCESSORS += ["Siglip", "SmolVLM"]
# What --mm-processor-kwargs may set. The tower's shape decides the other settings.
_SETTINGS = {"size", "min_pixels", "max_pixels", "do_image_splitting", "max_soft_tokens"}
_SETTINGS |= {"resample", "image_mean", "image_std"}


class VisionFamily(ABC):
    """
    Attributes:
        placeholder: the token that the chat template writes for an image.
        image_token: the token that stands for each of its features, once that is expanded.
        filler: the token that is looked up in its place, for any other use of a token's id.
        bidirectional: the layers in which an image's tokens also see its later ones.
        max_tokens: the most features that one image can have.
        patches_per_token: how many of the tower's patches make one feature.
        levels: the features of a token: its embedding, and one for each DeepStack layer.
        rope_axes: with M-RoPE, the axis that turns each rotary pair: time, height or width.
        can_replay: whether one graph of `encode` serves all images whose pixels have its shape.
    """

    filler = 0
    bidirectional: Literal["all", "windowed"] | None = None
    max_tokens: int
    patches_per_token = 1
    levels = 1
    rope_axes: list[int] | None = None
    can_replay = False

    def __init__(self, files: ModelFiles, config: Config, processor: Any) -> None:
        self.files, self.config, self.processor = files, config, processor
        self.placeholder = self.image_token = int(config.image_token_id)
        self._configure(config.vision_config)

    @abstractmethod
    def _configure(self, tower: Config) -> None:
        """Set the attributes."""

    @abstractmethod
    def cut(self, image: Image.Image) -> tuple[np.ndarray, Grid]:
        """The tower's input before normalising, [tiles, 3, ...]. It is thread-safe."""

    def markup(self, grid: Grid, spell: Spell) -> str:
        """What replaces the template's placeholder."""
        return spell(self.image_token) * math.prod(grid)

    @abstractmethod
    def encode(self, model: Any, pixels: torch.Tensor, grid: Grid) -> list[torch.Tensor]:
        """One image's features at each level, [..., hidden size]."""


class Idefics3(VisionFamily):
    """Square tiles, and then the whole image as one more. A grid of (0, 0) has only that one."""

    can_replay = True

    def _configure(self, tower: Config) -> None:
        self.patches_per_token = self.config.scale_factor**2
        self._tile_tokens = (tower.image_size // tower.patch_size) ** 2 // self.patches_per_token
        self._size = sys.modules[self.processor.__module__].get_resize_output_image_size
        side = self.processor.size["longest_edge"]
        tiles = math.ceil(side / tower.image_size) ** 2 if self.processor.do_image_splitting else 0
        self.max_tokens = (tiles + 1) * self._tile_tokens

    def cut(self, image: Image.Image) -> tuple[np.ndarray, Grid]:
        """The processor's steps, with a faster resize and fewer copies."""
        side, resample = self.config.vision_config.image_size, self.processor.resample
        pixels = pixels_of(image)
        if self.processor.do_resize:
            size = self._size(pixels.transpose(2, 0, 1), self.processor.size["longest_edge"])
            pixels = resized(pixels, size[0], size[1], resample)
        rows, columns = self._grid(pixels, side) if self.processor.do_image_splitting else (1, 1)
        pixels = resized(pixels, rows * side, columns * side, resample)
        if rows == columns == 1:
            rows = columns = 0
        tiles = np.empty((rows * columns + 1, 3, side, side), np.uint8)
        if rows:
            cut_tiles(pixels, tiles[:-1])
        cut_tiles(resized(pixels, side, side, resample), tiles[-1:])
        return tiles, (rows, columns)

    @staticmethod
    def _grid(pixels: np.ndarray, side: int) -> Grid:
        """The long side is stretched to whole tiles, and then the short one."""
        height, width, _ = pixels.shape
        ratio, along = width / height, math.ceil(max(height, width) / side)
        if ratio >= 1:
            return math.ceil(int(along * side / ratio) / side), along
        return along, math.ceil(int(along * side * ratio) / side)

    def markup(self, grid: Grid, spell: Spell) -> str:
        edge, tile = "<fake_token_around_image>", spell(self.image_token) * self._tile_tokens
        rows, columns = (range(1, count + 1) for count in grid)
        lines = ["".join(f"{edge}<row_{r}_col_{c}>{tile}" for c in columns) + "\n" for r in rows]
        return "\n".join(filter(None, ["".join(lines), f"{edge}<global-img>{tile}{edge}"]))

    def encode(self, model: Any, pixels: torch.Tensor, grid: Grid) -> list[torch.Tensor]:
        return [model.connector(model.vision_model(pixels))]  # That is a `TileEncoder`.


class Llava(VisionFamily):
    """One tile of a fixed size."""

    def _configure(self, tower: Config) -> None:
        keeps_all = self.config.vision_feature_select_strategy == "full"
        has_class_token = tower.model_type == "clip_vision_model"
        patches = (tower.image_size // tower.patch_size) ** 2
        self.max_tokens = patches + has_class_token - (not keeps_all)
        if not (has_class_token or tower.model_type == "siglip_vision_model"):
            raise BatchgenError(f"LLaVA with a tower of type {tower.model_type} is not supported")

    def cut(self, image: Image.Image) -> tuple[np.ndarray, Grid]:
        pixels = self.processor(image, **_AS_BYTES)["pixel_values"]
        if pixels.shape[2:] != (side := self.config.vision_config.image_size, side):
            raise ValueError(f"the tower takes only tiles of {side} x {side} pixels")
        return pixels, (1, self.max_tokens)

    def encode(self, model: Any, pixels: torch.Tensor, grid: Grid) -> list[torch.Tensor]:
        return [model.get_image_features(pixels, return_dict=True).pooler_output[0]]


class Gemma3(Llava):
    """One tile of a fixed size, whose patches are averaged in squares."""

    bidirectional = "all"

    def _configure(self, tower: Config) -> None:
        self.placeholder, self.max_tokens = (
            self.config.boi_token_id,
            self.config.mm_tokens_per_image,
        )
        self.patches_per_token = (tower.image_size // tower.patch_size) ** 2 // self.max_tokens
        if self.processor.do_pan_and_scan:
            raise BatchgenError("Gemma 3's do_pan_and_scan is not supported")

    def markup(self, grid: Grid, spell: Spell) -> str:
        start, end = spell(self.config.boi_token_id), spell(self.config.eoi_token_id)
        return f"\n\n{start}{super().markup(grid, spell)}{end}\n\n"

    def encode(self, model: Any, pixels: torch.Tensor, grid: Grid) -> list[torch.Tensor]:
        projector, side = model.multi_modal_projector, math.isqrt(self.max_tokens)
        x = _pooled(model.vision_tower(pixels).last_hidden_state, (side, side))
        return [projector.mm_input_projection_weight(projector.mm_soft_emb_norm(x))]


class Gemma4(VisionFamily):
    """Patches of an image of any shape, averaged in squares."""

    def _configure(self, tower: Config) -> None:
        text, self._merge = self.config.text_config, tower.pooling_kernel_size
        self.max_tokens, self.patches_per_token = self.processor.max_soft_tokens, self._merge**2
        self.filler = text.pad_token_id
        self.bidirectional = "windowed" if text.use_bidirectional_attention else None

    def cut(self, image: Image.Image) -> tuple[np.ndarray, Grid]:
        made = self.processor(image, **_AS_BYTES)
        columns, rows = (made["image_position_ids"][0].max(0) + 1).tolist()
        patches = made["pixel_values"][0, : rows * columns]  # without its padding
        return patches.reshape(len(patches), -1, 3).mT, (
            rows // self._merge,
            columns // self._merge,
        )

    def markup(self, grid: Grid, spell: Spell) -> str:
        start, end = spell(self.config.boi_token_id), spell(self.config.eoi_token_id)
        return start + super().markup(grid, spell) + end

    def encode(self, model: Any, pixels: torch.Tensor, grid: Grid) -> list[torch.Tensor]:
        tower, width = model.vision_tower, grid[1] * self._merge
        index = torch.arange(len(pixels), device=pixels.device)[None]
        places = torch.stack([index % width, index // width], 2)
        x = tower.patch_embedder(pixels.mT.flatten(1)[None], places, index < 0)
        x = tower.encoder(x, attention_mask=None, pixel_position_ids=places).last_hidden_state
        x = _pooled(x, grid).float() * x.shape[-1] ** 0.5
        if tower.config.standardize:
            x = (x - tower.std_bias) * tower.std_scale
        return [model.embed_vision(x.to(pixels.dtype))]


def _pooled(patches: torch.Tensor, grid: Grid) -> torch.Tensor:
    """[tokens, width]: the mean of each square of [1, patches, width], which lie row after row."""
    side = math.isqrt(patches.shape[1] // math.prod(grid))
    image = patches.reshape(grid[0] * side, grid[1] * side, -1).permute(2, 0, 1)
    return torch.nn.functional.avg_pool2d(image, side).flatten(1).T


class Mistral3(VisionFamily):
    """One tile of any shape, whose rows of tokens end in a break."""

    def _configure(self, tower: Config) -> None:
        self.patches_per_token = self.config.spatial_merge_size**2
        self._step = tower.patch_size * self.config.spatial_merge_size  # pixels to a token
        self.max_tokens = math.ceil(self.processor.size["longest_edge"] / self._step) ** 2

    def cut(self, image: Image.Image) -> tuple[np.ndarray, Grid]:
        pixels = self.processor(image, patch_size=self._step, **_AS_BYTES)["pixel_values"]
        return pixels, (pixels.shape[2] // self._step, pixels.shape[3] // self._step)

    def markup(self, grid: Grid, spell: Spell) -> str:
        return "[IMG_BREAK]".join([spell(self.image_token) * grid[1]] * grid[0]) + "[IMG_END]"

    def encode(self, model: Any, pixels: torch.Tensor, grid: Grid) -> list[torch.Tensor]:
        sizes = torch.tensor([pixels.shape[2:]], device="cpu")
        return [model.get_image_features(pixels, sizes, return_dict=True).pooler_output[0]]


class Qwen2Vl(VisionFamily):
    """Patches of an image of any shape. A token's position has three axes (M-RoPE)."""

    def _configure(self, tower: Config) -> None:
        self._merge, self.patches_per_token = tower.spatial_merge_size, tower.spatial_merge_size**2
        token_pixels = self.patches_per_token * tower.patch_size**2
        self.max_tokens = math.ceil(self.processor.size["longest_edge"] / token_pixels)
        self.rope_axes = self._axes(self.config.text_config.rope_parameters["mrope_section"])

    def _axes(self, sections: list[int]) -> list[int]:
        return [axis for axis, pairs in enumerate(sections) for _ in range(pairs)]

    def cut(self, image: Image.Image) -> tuple[np.ndarray, Grid]:
        made = self.processor(image, **_AS_BYTES)
        pixels, (_, rows, columns) = made["pixel_values"], made["image_grid_thw"][0].tolist()
        return pixels.reshape(len(pixels), 3, -1), (rows // self._merge, columns // self._merge)

    def encode(self, model: Any, pixels: torch.Tensor, grid: Grid) -> list[torch.Tensor]:
        shape = torch.tensor([[1, *(side * self._merge for side in grid)]], device=pixels.device)
        made = model.visual(pixels.flatten(1), grid_thw=shape, return_dict=True)
        return [made.pooler_output, *made.get("deepstack_features", ())]


class Qwen3Vl(Qwen2Vl):
    """The axes take turns. With DeepStack, the first layers each get one more feature."""

    def _configure(self, tower: Config) -> None:
        super()._configure(tower)
        if self.config.model_type.startswith("qwen3_vl"):  # Qwen3.5 has no DeepStack.
            self.levels += sum(index < tower.depth for index in tower.deepstack_visual_indexes)
        if self.levels > self.config.text_config.num_hidden_layers:
            raise BatchgenError("DeepStack features after the last layer are not supported")

    def _axes(self, sections: list[int]) -> list[int]:
        return [pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in range(sum(sections))]


class Qwen4(Qwen3Vl):
    """Its n-grams are made of the ids in the prompt, an image's included."""

    def _configure(self, tower: Config) -> None:
        super()._configure(tower)
        self.filler = self.image_token


VISION_FAMILIES: dict[str, type[VisionFamily]] = {
    "idefics3": Idefics3,
    "smolvlm": Idefics3,
    "llava": Llava,
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "mistral3": Mistral3,
    "qwen2_vl": Qwen2Vl,
    "qwen2_5_vl": Qwen2Vl,
    "qwen3_vl": Qwen3Vl,
    "qwen3_vl_moe": Qwen3Vl,
    "qwen3_5": Qwen3Vl,
    "qwen3_5_moe": Qwen3Vl,
    "qwen4": Qwen4,
    "qwen4_moe": Qwen4,
    "qwen4_exp": Qwen4,
}


def image_problem(stored: dict[str, Any]) -> str | None:
    """Why the model that has this config.json cannot take images, if it cannot."""
    kind = stored["model_type"]
    if not stored.get("vision_config"):
        return "it has no vision tower"
    if kind in VISION_FAMILIES:
        return None
    return f"its type is {kind}, and images need one of {', '.join(VISION_FAMILIES)}"


def read_vision_family(files: ModelFiles, settings: dict[str, Any]) -> VisionFamily:
    """`settings` are `--mm-processor-kwargs`. The model's type must be in `VISION_FAMILIES`."""
    path = files.require("config.json")
    kind = read_json(path)["model_type"]
    config = transformers.CONFIG_MAPPING[kind].from_json_file(path)
    make = functools.partial(VISION_FAMILIES[kind], files, config)
    processor = _read_processor(files)
    if not settings:
        return make(processor)

    known = processor.valid_kwargs.__annotations__.keys() & _SETTINGS
    if unknown := settings.keys() - known:
        raise UsageError(
            f"--mm-processor-kwargs cannot set {min(unknown)} for {files.name}: "
            f"it takes {', '.join(sorted(known))}"
        )
    stored = {name: value for name, value in processor.to_dict().items() if "_pixels" not in name}
    try:
        family = make(type(processor)(**stored | settings))
        Image.Resampling(family.processor.resample)  # transformers would replace a wrong one.
        family.cut(trial := Image.new("RGB", (64, 64)))
        family.processor(trial)  # This also normalises.
    except Exception as error:  # transformers raises many kinds.
        raise UsageError(f"cannot use --mm-processor-kwargs: {brief(error)}") from None
    return family


def _read_processor(files: ModelFiles) -> Any:
    """Always Pillow's, so that the pixels do not depend on whether torchvision is installed."""
    whole = files.find("processor_config.json")
    stored = read_json(whole).get("image_processor") if whole else None
    stored = stored or read_json(files.require("preprocessor_config.json"))
    return pillow_processor(str(stored.get("image_processor_type"))).from_dict(stored)


def pillow_processor(kind: str) -> Any:
    """From its own module: transformers 5.17 exports some only if torchvision is installed."""
    name = kind.partition("ImageProcessor")[0].replace("Qwen2_5_VL", "Qwen2VL")
    if name not in _PROCESSORS:
        raise BatchgenError(f"the image processor {kind} is none of {', '.join(_PROCESSORS)}")
    model = name.lower().replace("2vl", "2_vl")
    module = importlib.import_module(f"transformers.models.{model}.image_processing_pil_{model}")
    return getattr(module, f"{name}ImageProcessorPil")
