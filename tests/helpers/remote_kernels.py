"""The CPU kernels in another process: under AddressSanitizer, or on an emulated ARM processor."""

import contextlib
import platform
import shutil
import struct
import subprocess
from pathlib import Path
from unittest import mock

import pytest
import torch

from batchgen_kernels.cpu import builds, library

SERVER = Path(__file__).with_name("cpu_kernel_server.c")
INTEGER, REAL, ARRAY = range(3)
_NO_LIBRARY = not (builds.FOLDER / "_generic.abi3.so").exists()
needs_kernels = pytest.mark.skipif(_NO_LIBRARY, reason="needs the CPU kernels: run `make kernels`")


def local_isas():
    """The instruction sets that this machine has."""
    return [] if _NO_LIBRARY else list(dict.fromkeys(library.load(c).isa for c in library.ISAS))


class RemoteLibrary:
    """It has the interface of `library.Library`."""

    def __init__(self, isa, process):
        self.isa, self.process = isa, process

    def call(self, name, *arguments):
        send, arrays = self.process.stdin.write, []
        send(struct.pack("32sq", name.encode(), 1 + len(arguments)))
        for value in (torch.get_num_threads(), *arguments):
            if isinstance(value, torch.Tensor):
                arrays.append(value.detach().view(-1).view(torch.uint8).numpy())
                send(struct.pack("qq", ARRAY, value.nbytes))
                send(arrays[-1])
            elif isinstance(value, float):
                send(struct.pack("qd", REAL, value))
            else:
                send(struct.pack("qq", INTEGER, value or 0))
        self.process.stdin.flush()
        assert self.process.stdout.read(8) == bytes(8), f"{name} failed"
        for array in arrays:
            assert self.process.stdout.readinto(array) == len(array)


@contextlib.contextmanager
def _serving(folder, isa, machine, compiler, launcher):
    program = folder / f"server-{isa}"
    flags = [*builds.compiler_flags(isa, machine), f"-I{builds.FOLDER}"]
    subprocess.run([compiler[0], *flags, *compiler[1:], SERVER, "-lm", "-o", program], check=True)
    pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    with subprocess.Popen([*launcher, program], **pipes) as process:
        with mock.patch.object(library, "load", return_value=RemoteLibrary(isa, process)):
            yield
        process.stdin.close()
        assert process.wait() == 0


def sanitised(folder, isa):
    compiler = ["cc", "-O1", "-g1", "-fsanitize=address"]
    return _serving(folder, isa, platform.machine(), compiler, [])


def on_arm(folder, isa="neon"):
    compiler, emulator = "aarch64-linux-gnu-gcc", "qemu-aarch64"
    if not (shutil.which(compiler) and shutil.which(emulator)):
        pytest.skip("needs Debian's gcc-aarch64-linux-gnu, libc6-dev-arm64-cross and qemu-user")
    return _serving(folder, isa, "aarch64", [compiler], [emulator, "-L", "/usr/aarch64-linux-gnu"])
