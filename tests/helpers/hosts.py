"""Test hosts: network namespaces with no route to anywhere.

Ray asks cloud metadata addresses where it is when it starts, so it is only ever started in one.
"""

import contextlib
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time

import psutil

from batchgen.protocol.errors import brief

_TOKEN = secrets.token_hex(32)  # Ray asks every node of a cluster for the same one.


class NoNamespace(Exception):
    pass


class Host:
    """It has only loopback, until it is joined to another. `close` ends whatever runs on it."""

    def __init__(self, beside=None):
        if absent := [tool for tool in ("unshare", "nsenter", "ip") if not shutil.which(tool)]:
            raise NoNamespace(f"{absent[0]} is not installed")
        is_root = os.geteuid() == 0
        start = [*(beside._enter if beside else []), "unshare", "--net", "--mount", "--uts"]
        start += [] if is_root or beside else ["--map-root-user"]
        pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        self._keeper = subprocess.Popen([*start, "sh", "-c", "echo; exec cat"], text=True, **pipes)
        if not self._keeper.stdout.readline():
            raise NoNamespace(brief(OSError(self._keeper.communicate()[1])))
        self._network = _network_of(self._keeper.pid)
        if self._network in (None, _network_of(os.getpid())):
            self._keeper.communicate()
            raise NoNamespace("unshare left the network as it was")
        self._enter = ["nsenter", f"--target={self._keeper.pid}", "--net", "--mount", "--uts"]
        self._enter += [] if is_root else ["--user", "--preserve-credentials"]
        self._folder = tempfile.mkdtemp(prefix="ray-", dir="/tmp")  # Socket paths must be short.
        self._children, self._credentials = [], {}
        try:
            self.do("ip", "link", "set", "lo", "up")
        except subprocess.CalledProcessError as error:
            self.close()
            raise NoNamespace(brief(OSError(error.stderr))) from None

    def do(self, *command):
        command = [*self._enter, *map(str, command)]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout

    def join(self, other, address, other_address):
        peer = ["peer", "name", "wire", "netns", other._keeper.pid]
        self.do("ip", "link", "add", "wire", "type", "veth", *peer)
        for host, own in ((self, address), (other, other_address)):
            host.do("ip", "address", "add", f"{own}/30", "dev", "wire")
            host.do("ip", "link", "set", "wire", "up")

    def python(self, *arguments, folder="/", **options):
        environment = {k: v for k, v in os.environ.items() if not k.startswith("RAY_")}
        environment |= {
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
            "RAY_TMPDIR": self._folder,
            "RAY_USAGE_STATS_ENABLED": "0",
            **self._credentials,
        }
        command = [*self._enter, "env", f"--chdir={folder}", sys.executable, *map(str, arguments)]
        pipes = dict(stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        child = subprocess.Popen(command, env=environment, text=True, **pipes | options)
        self._children.append(child)
        return child

    def start_ray(self, *flags):
        self._credentials = {"RAY_AUTH_TOKEN": _TOKEN}
        flags += ("--disable-usage-stats", f"--object-store-memory={2**27}")
        flags += ("--include-dashboard=false",) * ("--head" in flags)
        child = self.python("-m", "ray.scripts.scripts", "start", *flags)
        said = child.communicate(timeout=120)
        assert child.returncode == 0, said

    def processes(self):
        return [
            process
            for process in psutil.process_iter()
            if process.pid != self._keeper.pid and _network_of(process.pid) == self._network
        ]

    def workers(self):
        found = []
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                found += [process] * "".join(process.cmdline()).startswith("ray::_Actor")
        return found

    def close(self):
        while processes := self.processes():
            for process in processes:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            time.sleep(0.05)
        for child in (*self._children, self._keeper):
            with child:  # This closes its pipes.
                pass
        shutil.rmtree(self._folder)


def _network_of(pid):
    try:
        return os.readlink(f"/proc/{pid}/ns/net")
    except OSError:  # It has ended, or is another user's.
        return None
