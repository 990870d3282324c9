"""Expected failures. Each message names the cause, and the remedy where there is one."""

import logging
from typing import Any


class BatchgenError(Exception):
    """The job cannot run or finish."""


class UsageError(BatchgenError, ValueError):
    """An option is wrong in itself, whatever the model or the machine."""


class RequestError(BatchgenError, ValueError):
    """One request cannot run. The others can."""

    def __init__(self, message: str, code: str = "invalid_request") -> None:
        super().__init__(message)
        self.code = code

    def detached(self) -> "RequestError":
        """A copy with no traceback, whose frames would keep the request's data in memory."""
        return RequestError(str(self), self.code)


class WarnOnce:
    """Logs the first warning on each topic, and drops the later ones."""

    def __init__(self) -> None:
        self._topics: set[str] = set()

    def __call__(self, topic: str, message: str) -> None:
        if topic not in self._topics:
            self._topics.add(topic)
            logging.getLogger("batchgen").warning("%s", message)


def brief(error: BaseException) -> str:
    """The first line of another library's error, to quote in one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__


def shown(value: object) -> str:
    """A user's value, short enough for a message."""
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


def differences(
    old: dict[str, Any], new: dict[str, Any], wording: str = "was {} and is now {}"
) -> dict[str, str]:
    """For each name whose value has changed, a phrase that says how. Absent means null."""
    changed = {}
    for name in {**old, **new}:
        before, after = old.get(name), new.get(name)
        if before == after:
            continue
        if isinstance(before, dict) and isinstance(after, dict):
            changed[name] = f"{name} differs in {', '.join(list(differences(before, after))[:5])}"
        else:
            was, now = ("unset" if x is None else shown(x) for x in (before, after))
            changed[name] = f"{name} {wording.format(was, now)}"
    return changed
