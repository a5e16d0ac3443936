"""The exceptions that reach users as a message instead of a traceback."""

import sysconfig
import traceback
from pathlib import Path

from qfleet_core.credentials import redact_credentials


class _RedactedError(Exception):
    """An error whose message may quote an environment's, and so has its credentials removed."""

    def __init__(self, message: str) -> None:
        super().__init__(redact_credentials(message))


class UsageError(_RedactedError):
    """The command, config or environment is invalid. The command line exits with status 2."""


class RunError(_RedactedError):
    """Training failed after it started. The command line exits with status 1."""


class Interrupted(BaseException):
    """Aborts work that would delay a requested stop.

    It is not an `Exception`, so an `except Exception` in an environment does not catch it.
    """


def format_error(error: BaseException) -> str:
    """Return the type and message of `error`, without a traceback."""
    return f"{type(error).__name__}: {error}"


def format_user_error(error: BaseException) -> str:
    """Return `format_error(error)`, with the file and line at which the user's code raised it.

    That is the innermost frame outside qfleet and the installed libraries or, for an environment
    that is itself installed, the innermost frame outside qfleet and the standard library.
    """
    paths = sysconfig.get_paths()
    candidates: list[tuple[bool, int, str]] = []
    for frame, line_number in traceback.walk_tb(error.__traceback__):
        path = Path(frame.f_code.co_filename)
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        is_installed = "site-packages" in path.parts
        is_standard = not is_installed and path.is_relative_to(paths["stdlib"])
        is_qfleet = package.partition("_")[0] == "qfleet"
        if not (is_standard or is_qfleet or package in ("gymnasium", "importlib")):
            candidates.append((not is_installed, len(candidates), f"{path}, line {line_number}"))
    return format_error(error) + (f" ({max(candidates)[2]})" if candidates else "")
