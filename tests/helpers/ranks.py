"""Followers for tests: in threads, which start at once, or in processes with Triton's interpreter.

`python ranks.py` is such a process.
"""

import contextlib
import os
import socket
import subprocess
import threading
from multiprocessing.connection import Connection
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch

from batchgen import BatchgenError
from batchgen.engine import follower, leader


class ThreadAsProcess:
    """The follower's own code, and real gloo. Only the process is missing."""

    pid = returncode = None

    def __init__(self, command, **_):
        rank, descriptor, rendezvous = command[-3:]
        link = Connection(os.dup(int(descriptor)))
        self._socket = socket.socket(fileno=os.dup(int(descriptor)))

        def receive():
            try:
                return link.recv()
            except (EOFError, OSError):
                raise BatchgenError("the leader has gone") from None

        arguments = int(rank), link, receive, rendezvous
        self._thread = threading.Thread(target=follower.follow, args=arguments, daemon=True)
        self._thread.start()

    def kill(self):
        with contextlib.suppress(OSError), self._socket:
            self._socket.shutdown(socket.SHUT_RDWR)

    def wait(self):
        self._thread.join(1)
        return 0


@contextlib.contextmanager
def in_threads():
    """The ranks share the environment and PyTorch's number of threads, so both are restored."""
    stand_in = SimpleNamespace(Popen=ThreadAsProcess, DEVNULL=subprocess.DEVNULL)
    threads, loopback = torch.get_num_threads(), {"GLOO_SOCKET_IFNAME": "lo"}
    try:
        with (
            mock.patch.object(leader, "subprocess", stand_in),
            mock.patch.dict(os.environ, loopback),
        ):
            yield
    finally:
        torch.set_num_threads(threads)


@contextlib.contextmanager
def interpreted():
    """The interpreter multiplies with BLAS, whose bits for an output follow its place in the tile.

    A tensor core's do not, and a share moves outputs to other places. So here sums run in order.
    """
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def dot(builder, a, b, start, *_):
        terms = a.data.astype(np.float32)[..., None] * b.data.astype(np.float32)[..., None, :, :]
        return TensorHandle(terms.cumsum(-2)[..., -1, :] + start.data, start.dtype.scalar)

    with (
        mock.patch.object(InterpreterBuilder, "create_dot", dot),
        mock.patch.object(leader, "_FOLLOWER", [__file__]),
    ):
        yield


if __name__ == "__main__":
    import fast_interpreter
    from harness import InterpretedGpu

    fast_interpreter.install()
    with interpreted(), mock.patch("batchgen.engine.config.platform_for", InterpretedGpu):
        follower.main()
