"""Token ids for images, so that two images behind equal placeholders never share a page.

The prefix cache compares only tokens. In a sequence, each placeholder is therefore replaced by an
id above the vocabulary that stands for its image's content. Ids are counted out, not hashed, so two
images can never have the same one.
"""

import functools
import itertools
from array import array

import numpy as np

from batchgen.protocol.core import CoreRequest, PromptImage

FIRST_IMAGE_ID = 2**24
_REMEMBERED = 2**12  # images. One that is forgotten gets a new id, and is only computed again.


class ImageIds:
    def __init__(self) -> None:
        ids = itertools.count(FIRST_IMAGE_ID)
        self._id_of = functools.lru_cache(_REMEMBERED)(lambda digest: next(ids))

    def mark(self, tokens: "array[int]", images: tuple[PromptImage, ...]) -> None:
        """Change `tokens` in place. A prompt that is only scored may lack its last placeholder."""
        view = np.frombuffer(tokens, np.int32)
        for image in images:
            view[image.places[image.places < len(view)]] = self._id_of(image.digest)


def outside_images(request: CoreRequest, end: int) -> int:
    """Where a chunk must end instead of at `end`, if an image's tokens have to run together."""
    for image in request.images:
        if image.places[0] < end <= image.places[-1]:
            return int(image.places[0])
    return end
