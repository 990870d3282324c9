"""The exchanges between the ranks of one model: NCCL between GPUs, and otherwise gloo.

Each exchange moves bytes and does no arithmetic on floats, so it cannot change a result. Every rank
must make the same calls in the same order.

The group is our own object, so a calling program keeps torch.distributed's default group. Ranks
find each other through a file, and listen only on the loopback interface.
"""

import contextlib
import os
import socket
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

_CONNECT_TIMEOUT = timedelta(seconds=30)  # Every rank has started by then.
# A rank may wait long for another's download or step. A dead rank is noticed by its process.
_EXCHANGE_TIMEOUT = timedelta(days=7)
_LOOPBACK_INDEX = 1  # among the system's network interfaces


class RankGroup:
    def __init__(self, rendezvous: str, rank: int, devices: Sequence[torch.device]) -> None:
        """It waits for all ranks. `rendezvous` is the path of a file that they share."""
        self.rank, self.size = rank, len(devices)
        store = dist.FileStore(rendezvous, -1)  # type: ignore[attr-defined]
        self._backend: Any
        with _on_loopback():
            if uses_nccl(devices):
                self._device = devices[rank]
                options = dist.ProcessGroupNCCL.Options()
                self._backend = dist.ProcessGroupNCCL(store, rank, self.size, options)
            else:
                self._device = torch.device("cpu")
                self._backend = dist.ProcessGroupGloo(store, rank, self.size, _CONNECT_TIMEOUT)
            self.barrier()  # NCCL connects at the first exchange.
        self._backend._set_default_timeout(_EXCHANGE_TIMEOUT)

    def gather(self, x: torch.Tensor) -> torch.Tensor:
        """Every rank's `x`, side by side in the last dimension."""
        own = x.contiguous().to(self._device)
        every = own.new_empty((self.size, *own.shape))
        self._backend._allgather_base(_bytes(every), _bytes(own)).wait()
        return every.to(x.device).movedim(0, -2).flatten(-2)

    def merge(self, x: torch.Tensor) -> None:
        """Complete `x` in place. Each of its numbers is held by one rank, and zero on the others.

        They are added as bytes, since adding floats would turn -0 into 0.
        """
        with self._in_place(x) as data:
            self._backend.allreduce([data]).wait()

    def broadcast(self, x: torch.Tensor) -> None:
        """Overwrite `x` with rank 0's."""
        with self._in_place(x) as data:
            self._backend.broadcast([data]).wait()

    def minimum(self, value: int) -> int:
        """The least of the ranks' values. It waits for the device, so it is only for start-up."""
        own = torch.tensor([value], dtype=torch.int64, device=self._device)
        return int(self.gather(own).min())

    def everywhere(self, holds: bool) -> bool:
        return bool(self.minimum(holds))

    def barrier(self) -> None:
        self.minimum(0)

    def abort(self) -> None:
        """Release NCCL's kernels that wait for a dead rank. gloo raises by itself."""
        self._backend.abort()

    @contextlib.contextmanager
    def _in_place(self, x: torch.Tensor) -> Iterator[torch.Tensor]:
        staged = x.to(self._device)
        yield _bytes(staged)
        if staged is not x:
            x.copy_(staged)


def uses_nccl(devices: Sequence[torch.device]) -> bool:
    """NCCL refuses two ranks on one GPU. Those go through the host's memory, with no graphs."""
    return devices[0].type == "cuda" and len(set(devices)) == len(devices)


def _bytes(x: torch.Tensor) -> torch.Tensor:
    return x.view(-1).view(torch.uint8)


@contextlib.contextmanager
def _on_loopback() -> Iterator[None]:
    """Both libraries take their settings from the environment, while they connect."""
    loopback = socket.if_indextoname(_LOOPBACK_INDEX)
    settings = {
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": "=" + loopback,
        "NCCL_NET": "Socket",  # for GPUs that can share no memory: never InfiniBand
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",  # PyTorch would end the calling program.
    }
    before = {name: os.environ[name] for name in settings.keys() & os.environ.keys()}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings.keys() - before.keys():
            os.environ.pop(name, None)
        os.environ.update(before)
