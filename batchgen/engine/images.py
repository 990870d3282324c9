"""Prepares requests' images on threads, ahead of the device and in bounded memory.

Nothing here is read or started before a job's first image, so text costs no more on a model that
can see. A request keeps its pixels until it ends, since a pre-emption may need them again.
"""

import functools
import os
import threading
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from itertools import takewhile

from batchgen.engine.config import EngineConfig
from batchgen.frontend.images.loading import with_data
from batchgen.frontend.images.processor import CutImage, ImageProcessor
from batchgen.frontend.input_processor import PreparedRequest
from batchgen.frontend.prompts.encoder import needs_tokenizer
from batchgen.frontend.tokenizer import Tokenizer
from batchgen.models.lora.adapter import Adapter
from batchgen.models.vision.families import read_vision_family
from batchgen.platforms import host_memory
from batchgen.platforms.machine import cpu_quota
from batchgen.protocol.errors import RequestError, UsageError
from batchgen.protocol.images import ImageInput

_MAX_THREADS = 16
_MAX_FETCHES = 16
_IMAGES_PER_THREAD = 3  # that are queued, so that no thread idles through a long step
_MAX_PIXEL_BYTES = 2**32  # of all unfinished requests. A page of 13 tiles has 10 MB.
_HOST_DIVISOR = 4  # Pixels take at most 1/4 of the host's free memory.
_IDLE_SECONDS = 0.05  # how long a poll waits for an image, if the device has nothing to do


class ImageQueue:
    """The unfinished requests that have images, by their numbers."""

    def __init__(
        self, config: EngineConfig, tokenizer: Tokenizer | None, adapters: list[Adapter]
    ) -> None:
        self._config, self._tokenizer, self._adapters = config, tokenizer, adapters
        cores = cpu_quota() or os.cpu_count() or 1
        self._threads = min(_MAX_THREADS, max(1, cores - 1))  # One core launches the steps.
        self._pool = ThreadPoolExecutor(self._threads, "batchgen-images")
        self._fetches = threading.Semaphore(_MAX_FETCHES)
        self._max_bytes = min(_MAX_PIXEL_BYTES, host_memory.room() // _HOST_DIVISOR)
        self.waiting: dict[int, PreparedRequest] = {}  # those that the core does not have yet
        self._digests: dict[int, list[str]] = {}
        self._cuts: dict[str, Future[CutImage]] = {}  # by the image's digest
        self._users = Counter[str]()
        self._sizes: dict[str, int] = {}  # of the cuts that have gone to the core
        self._bytes = 0
        if config.options.mm_processor_kwargs:  # A wrong one is refused before the job starts.
            if why := config.model_config.image_problem:
                raise UsageError(f"--mm-processor-kwargs needs a model that takes images: {why}")
            _ = self.processor

    @functools.cached_property
    def processor(self) -> ImageProcessor:
        if not self._tokenizer:
            raise needs_tokenizer("an image")
        settings = dict(self._config.options.mm_processor_kwargs or {})
        family = read_vision_family(self._config.files, settings)
        return ImageProcessor(family, self._tokenizer, self._config.context)

    def add(self, number: int, prepared: PreparedRequest) -> None:
        """Start on a request's images, or raise `RequestError`."""
        self.processor.check(prepared)
        if index := prepared.params.adapter:
            _require_text_only(self._adapters[index - 1])
        for image in prepared.request.images:
            if image.digest not in self._cuts:
                self._cuts[image.digest] = self._start_cut(image)
        self._digests[number] = digests = [image.digest for image in prepared.request.images]
        self._users.update(digests)
        self.waiting[number] = prepared

    def _start_cut(self, image: ImageInput) -> Future[CutImage]:
        """A fetch has a thread of its own, since the process waits for the pool's as it exits."""
        if not image.url:
            return self._pool.submit(self.processor.cut, image)
        cut: Future[CutImage] = Future()

        def fetch_and_cut() -> None:
            with self._fetches:
                if not cut.set_running_or_notify_cancel():
                    return
                try:
                    cut.set_result(self._pool.submit(self.processor.cut, with_data(image)).result())
                except Exception as error:
                    cut.set_exception(error)

        threading.Thread(target=fetch_and_cut, name="batchgen-fetch", daemon=True).start()
        return cut

    def __len__(self) -> int:
        return len(self._digests)

    def is_full(self, batch: int) -> bool:
        """`batch` is how many sequences can run at once."""
        ahead = _IMAGES_PER_THREAD * self._threads
        is_queued = len(self._cuts) - len(self._sizes) >= ahead
        return is_queued or len(self._digests) >= batch + ahead or self._bytes >= self._max_bytes

    def take_ready(self, waits: bool) -> Iterator[tuple[int, PreparedRequest | RequestError]]:
        """The requests whose images are all done, so a slow URL holds up only its own."""
        if waits and not any(map(self._is_ready, self.waiting)):
            unfinished = [cut for cut in self._cuts.values() if not cut.done()]
            wait(unfinished, _IDLE_SECONDS, FIRST_COMPLETED)
        for number in [*filter(self._is_ready, self.waiting)]:
            try:
                yield number, self._attached(number)
            except RequestError as error:
                yield number, error.detached()

    def _is_ready(self, number: int) -> bool:
        """Also if its first images already fail it, so that a huge request is not decoded whole."""
        cuts = (self._cuts[digest] for digest in self._digests[number])
        try:
            done = self.processor.fitting(cut.result() for cut in takewhile(Future.done, cuts))
        except RequestError:
            return True
        return len(done) == len(self._digests[number])

    def _attached(self, number: int) -> PreparedRequest:
        prepared, digests = self.waiting.pop(number), self._digests[number]
        cuts = self.processor.fitting(self._cuts[digest].result() for digest in digests)
        for digest, cut in zip(digests, cuts, strict=True):
            self._bytes += cut.pixels.nbytes - self._sizes.get(digest, 0)
            self._sizes[digest] = cut.pixels.nbytes
        return self.processor.attach(prepared, cuts)

    def forget(self, number: int) -> None:
        self.waiting.pop(number, None)
        for digest in self._digests.pop(number, ()):
            self._users[digest] -= 1
            if not self._users[digest]:
                del self._users[digest]
                self._cuts.pop(digest).cancel()
                self._bytes -= self._sizes.pop(digest, 0)

    def clear(self) -> None:
        for cut in self._cuts.values():
            cut.cancel()
        self.waiting, self._digests, self._cuts, self._sizes = {}, {}, {}, {}
        self._users, self._bytes = Counter(), 0

    def prepare_now(self, prepared: PreparedRequest) -> PreparedRequest | RequestError:
        """For `batchgen check`, which runs nothing."""
        try:
            self.add(0, prepared)
            return self._attached(0)
        except RequestError as error:
            return error.detached()
        finally:
            self.forget(0)


def _require_text_only(adapter: Adapter) -> None:
    """Text never reaches a tower, so such an adapter is right for it. An image would not be."""
    if adapter.vision_tensor:
        raise RequestError(
            f"the adapter {adapter.source} has {adapter.vision_tensor}, and a vision tower cannot "
            "take adapters: merge it into the model with peft's merge_and_unload",
            "unsupported",
        )
