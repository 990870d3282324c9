"""What a GPU did during a timed run: how long it was busy, and whether kernels were compiled."""

import logging
import sys
import threading
import time
from pathlib import Path

import torch

from batchgen.platforms.cuda import busy_percent
from batchgen.protocol.errors import brief

log = logging.getLogger("batchgen")

_POLL_SECONDS = 0.025
# How long to wait for the driver's reading to catch up with the GPU.
_MIN_LAG_SECONDS = 0.25
_MAX_LAG_SECONDS = 2.5


class GpuWatch:
    """A context manager around the run. On other devices than NVIDIA's it reports nothing.

    The driver's utilisation is the share of a past period, of 1/6 s to 1 s, in which a kernel ran.
    Readings therefore trail the work. But their integral, from an idle GPU before the run to an
    idle one after it, is the busy time whatever the period.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._ended = device, threading.Event()
        self._thread = threading.Thread(target=self._integrate, daemon=True)
        # Triton keeps each kernel that it compiles in a folder of its own.
        triton = sys.modules.get("triton") if device.type == "cuda" else None
        self._cache = Path(triton.knobs.cache.dir) if triton else None
        self._cached = self._cached_kernels()
        self.busy_seconds: float | None = None
        self.kernels_compiled = 0

    def __enter__(self) -> "GpuWatch":
        if self._device.type == "cuda" and not torch.version.hip:
            try:
                self._wait_until_idle()
                self._thread.start()
            except Exception as error:  # nvidia-ml-py is optional, and has its own exceptions.
                log.warning("Not measuring how busy the GPU is: %s", brief(error))
        return self

    def __exit__(self, *exception: object) -> None:
        self._ended.set()
        if self._thread.is_alive():
            self._thread.join()
        self.kernels_compiled = self._cached_kernels() - self._cached

    def _wait_until_idle(self) -> None:
        deadline = time.monotonic() + _MAX_LAG_SECONDS
        time.sleep(_MIN_LAG_SECONDS)
        while busy_percent(self._device):
            if time.monotonic() > deadline:
                raise RuntimeError("another process is using it")
            time.sleep(_POLL_SECONDS)

    def _integrate(self) -> None:
        busy, percent, waited, before = 0.0, 0, 0.0, time.monotonic()
        while waited < (_MAX_LAG_SECONDS if percent else _MIN_LAG_SECONDS):
            time.sleep(_POLL_SECONDS)
            percent, now = busy_percent(self._device), time.monotonic()
            busy += percent / 100 * (now - before)
            waited += now - before if self._ended.is_set() else 0
            before = now
        self.busy_seconds = busy

    def _cached_kernels(self) -> int:
        return len(list(self._cache.glob("*"))) if self._cache else 0
