"""An asyncio loop that runs between two steps of the engine, until all its tasks are waiting."""

import asyncio
import contextlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

_MAX_THREADS = 1024  # for `asyncio.to_thread`. With asyncio's few, slow tools would queue.
_MAX_PASSES = 64  # A task that spins on `asyncio.sleep(0)` must not stop the engine.
_CLOSING_SECONDS = 1


class SteppedLoop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        super().__init__()
        self._has_callbacks = False
        self._is_idling = False
        self.set_default_executor(ThreadPoolExecutor(_MAX_THREADS))
        # A thread can run only one loop, and a notebook's already does.
        self._thread = ThreadPoolExecutor(1) if asyncio._get_running_loop() else None

    def call_soon(self, callback: Callable[..., object], *args: Any, context: Any = None) -> Any:  # type: ignore[override]
        """Every step of a task comes through here."""
        self._has_callbacks = True
        if self._is_idling:
            self.stop()
        return super().call_soon(callback, *args, context=context)

    def run_forever(self) -> None:
        # asyncio lets a task's `sys.exit` end the loop. Whoever awaits that task gets it anyway.
        with contextlib.suppress(SystemExit):
            super().run_forever()

    def settle(self) -> None:
        """Run until no task can go on. This does not wait for timers, threads or sockets."""
        self._in_own_thread(self._settle)

    def idle(self, seconds: float) -> None:
        """Wait until a task can go on, or for at most this long."""
        self._in_own_thread(lambda: self._idle(seconds))

    def shut_down(self) -> None:
        """Cancel all tasks, and give their `finally` blocks a moment."""
        self._in_own_thread(self._shut_down)
        if self._thread:
            self._thread.shutdown()

    def _in_own_thread(self, work: Callable[[], None]) -> None:
        if self._thread:
            self._thread.submit(work).result()
        else:
            work()

    def _settle(self) -> None:
        for _ in range(_MAX_PASSES):
            self._has_callbacks = False
            self.stop()  # `run_forever` then makes one pass.
            self.run_forever()
            if not self._has_callbacks:
                return

    def _idle(self, seconds: float) -> None:
        if self._has_callbacks:
            return
        timer, self._is_idling = self.call_later(seconds, self.stop), True
        try:
            self.run_forever()
        finally:
            self._is_idling = False
            timer.cancel()

    def _shut_down(self) -> None:
        self.set_exception_handler(lambda loop, context: None)  # Ctrl-C may have ended a task.
        tasks = asyncio.all_tasks(self)
        for task in tasks:
            task.cancel()
        if tasks:
            self.run_until_complete(asyncio.wait(tasks, timeout=_CLOSING_SECONDS))
        self.close()
