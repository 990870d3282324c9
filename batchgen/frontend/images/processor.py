"""The image processor: from a request's images to pixels, and from placeholders to their tokens.

The input processor leaves one placeholder for each image in the prompt. `cut` does the slow work on
any thread, and `attach` then widens each placeholder to the tokens that its image needs.
"""

import functools
import hashlib
from array import array
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from msgspec import structs

from batchgen.frontend.images.loading import load_image
from batchgen.frontend.input_processor import PreparedRequest
from batchgen.frontend.request_size import expected_logprobs, require_bounded
from batchgen.frontend.tokenizer import Tokenizer
from batchgen.models.vision.families import Grid, Spell, VisionFamily
from batchgen.protocol.core import CoreRequest, PromptImage, Task
from batchgen.protocol.errors import RequestError, brief
from batchgen.protocol.images import ImageInput, invalid_image


class CutImage(NamedTuple):
    """See `PromptImage`."""

    digest: bytes
    pixels: np.ndarray
    grid: Grid


class ImageProcessor:
    def __init__(self, family: VisionFamily, tokenizer: Tokenizer, context: int) -> None:
        self.family, self._tokenizer, self._context = family, tokenizer, context
        self._spell: Spell = tokenizer.inner.convert_ids_to_tokens
        self._encode = functools.lru_cache(maxsize=64)(tokenizer.encode_bare)

    def check(self, prepared: PreparedRequest) -> None:
        """Refuse a request whose prompt does not suit its images, before any is decoded."""
        encoded, wanted = prepared.prompts[0].encoded, len(prepared.request.images)
        if encoded.cut:
            message = "--truncate cannot cut a prompt that has images: shorten its text"
            raise RequestError(message, "prompt_too_long")
        own = encoded.tokens[: len(encoded.tokens) - encoded.continuation]
        if (found := own.count(self.family.placeholder)) != wanted or len(prepared.prompts) > 1:
            placeholder = self._spell(self.family.placeholder)
            raise RequestError(
                f"the prompt needs one {placeholder} for each of its {wanted} images, and "
                f"has {found}: use messages or --chat, and a chat template that renders images"
            )

    def cut(self, image: ImageInput) -> CutImage:
        """Thread-safe."""
        picture = load_image(image)
        try:
            pixels, grid = self.family.cut(picture)
        except ValueError as error:  # as for an image that is far wider than it is high
            raise invalid_image(image.name, brief(error)) from None
        pixels = np.ascontiguousarray(pixels, np.uint8)
        digest = hashlib.sha256(repr((pixels.shape, grid)).encode())
        digest.update(pixels.data)
        return CutImage(digest.digest(), pixels, grid)

    def fitting(self, cuts: Iterable[CutImage]) -> list[CutImage]:
        """The cuts as a list. It raises as soon as they alone have outgrown the context."""
        taken, tokens = [], 0
        for cut in cuts:
            taken.append(cut)
            tokens += len(self._encode(self.family.markup(cut.grid, self._spell)))
            if tokens > self._context:
                raise self._too_long(f"the images up to number {len(taken)} have {tokens:,} tokens")
        return taken

    def _too_long(self, fault: str) -> RequestError:
        return RequestError(
            f"{fault}, too many for a context of {self._context:,}: use fewer images, or smaller "
            "ones with --mm-processor-kwargs",
            "prompt_too_long",
        )

    def attach(self, prepared: PreparedRequest, cuts: list[CutImage]) -> PreparedRequest:
        """`prepared` must have passed `check`."""
        [prompt], family = prepared.prompts, self.family
        old, head, images, done = prompt.encoded.tokens, array("i"), [], 0
        end = len(old) - prompt.encoded.continuation
        for cut in cuts:
            place = old.index(family.placeholder, done)
            head += old[done:place]
            markup, done = family.markup(cut.grid, self._spell), place + 1
            # Markup is framed by special tokens, but for Gemma 3's newlines, which join others.
            while markup[0] == "\n" and head and (newlines := self._newlines(head[-1])):
                markup = newlines + markup
                head.pop()
            while markup[-1] == "\n" and done < end and (newlines := self._newlines(old[done])):
                markup, done = markup + newlines, done + 1
            tokens = self._encode(markup)
            places = len(head) + np.flatnonzero(np.array(tokens) == family.image_token)
            images.append(PromptImage(*cut, places))
            head.extend(tokens)

        requests = [self._widened(one, head, done, tuple(images)) for one in prompt.core_requests]
        tokens_in_all = sum(len(request.prompt) for request in requests)
        logprobs = expected_logprobs(requests)
        require_bounded(logprobs, tokens_in_all)
        encoded = structs.replace(prompt.encoded, tokens=head + old[done:])
        prompts = [structs.replace(prompt, encoded=encoded, core_requests=requests)]
        return structs.replace(
            prepared,
            prompts=prompts,
            core_requests=requests,
            tokens=tokens_in_all,
            expected_logprobs=logprobs,
        )

    def _widened(
        self, request: CoreRequest, head: "array[int]", done: int, images: tuple[PromptImage, ...]
    ) -> CoreRequest:
        """With `head` in place of its first `done` tokens."""
        tokens, scoring = head + request.prompt[done:], request.scoring
        if len(tokens) > self._context + (-1 if request.task is Task.GENERATE else 1):
            raise self._too_long(f"with its images the prompt has {len(tokens):,} tokens")
        if scoring and scoring.start > 1:  # Otherwise the whole prompt is scored.
            scoring = scoring._replace(start=scoring.start + len(head) - done)
        max_tokens = max(0, min(request.max_tokens, self._context - len(tokens)))
        return structs.replace(
            request, prompt=tokens, scoring=scoring, max_tokens=max_tokens, images=images
        )

    def _newlines(self, token: int) -> str:
        """The token's text, if that is only newlines."""
        text = self._tokenizer.spell(token)
        return "" if text.strip("\n") else text
