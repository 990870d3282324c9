"""Expected failures. Each message names the cause, and the remedy where there is one."""


class BatchgenError(Exception):
    """The job cannot run or finish."""


class UsageError(BatchgenError, ValueError):
    """An option is wrong in itself, whatever the model or the machine."""


class RequestError(BatchgenError, ValueError):
    """One request cannot run. The others can."""

    def __init__(self, message: str, code: str = "invalid_request") -> None:
        super().__init__(message)
        self.code = code


def brief(error: BaseException) -> str:
    """The first line of another library's error, to quote in one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__


def shown(value: object) -> str:
    """A user's value, short enough for a message."""
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."
