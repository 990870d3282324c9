"""A private Ray cluster for one job, owned by a separate keeper process.

If the driver started Ray itself, some of Ray's processes would outlive a SIGKILL of the driver.
The keeper's stdin closes however the driver ends, and the keeper then kills all of Ray's processes.
"""

import contextlib
import importlib.metadata
import json
import logging
import os
import secrets
import signal
import subprocess
import sys
import time
from collections.abc import Iterator

import psutil

from batchgen.protocol.errors import BatchgenError, brief

_OBJECT_STORE_BYTES = 2**28  # Only batches pass through it. Ray would take 30% of the memory.
_MAX_EXIT_SECONDS = 30
_MIN_RAY_VERSION = (2, 52)  # the first with token authentication


@contextlib.contextmanager
def local_ray() -> Iterator[str]:
    """Start Ray and yield its address. Call this before `ray` is imported.

    Whoever can connect to Ray can run code as this user, so it gets a token of its own. Only this
    process and its children have that token, in their environment.
    """
    version = importlib.metadata.version("ray")
    if tuple(map(int, version.split(".")[:2])) < _MIN_RAY_VERSION:
        raise BatchgenError(
            f"Ray {version} has no authentication, so any user of this machine could run code "
            "through it: pip install --upgrade 'batchgen[ray]'"
        )
    os.environ["RAY_AUTH_MODE"] = "token"
    os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
    # Despite its name, this keeps Ray to the loopback address on any system.
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    with subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],  # -P: a user's files must not shadow modules.
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,  # Ctrl-C is for the driver alone.
    ) as keeper:
        line = keeper.stdout and keeper.stdout.readline()
        reply = json.loads(line) if line else {"error": "its process ended"}
        if "error" in reply:
            raise BatchgenError(f"cannot start Ray: {reply['error']}")
        yield reply["address"]


def _cores() -> int | None:
    """The CPU count to give Ray, which sees a container's quota but not the affinity mask."""
    allowed = len(os.sched_getaffinity(0)) if sys.platform == "linux" else None
    return None if allowed == os.cpu_count() else allowed


def _start() -> dict[str, str]:
    try:
        import ray

        context = ray.init(
            "local",
            num_cpus=_cores(),
            include_dashboard=False,
            object_store_memory=_OBJECT_STORE_BYTES,
            log_to_driver=False,
            logging_level=logging.ERROR,
        )
    except Exception as error:  # Ray raises many types here.
        return {"error": brief(error)}
    return {"address": context.address_info["gcs_address"]}


def _keep() -> None:
    reply = os.dup(sys.stdout.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Ray may print.
    try:
        os.write(reply, json.dumps(_start()).encode() + b"\n")
        sys.stdin.read()
    finally:
        started = psutil.Process().children(recursive=True)
        for process in started:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        _await_deaths(started)
        os.killpg(0, signal.SIGKILL)  # for processes that started after the list was made


def _await_deaths(processes: list[psutil.Process]) -> None:
    """Wait until the processes have freed their GPUs. A zombie counts as ended."""
    deadline = time.monotonic() + _MAX_EXIT_SECONDS
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.01)


if __name__ == "__main__":
    _keep()
