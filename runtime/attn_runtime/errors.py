"""The error that users see, and the exit statuses of both command lines."""

from __future__ import annotations

PASSED, FAILED, BAD_INPUT, INTERNAL_ERROR, INTERRUPTED = 0, 1, 2, 3, 130  # FAILED is for parity alone


class AttnError(ValueError):
    """Bad input or environment. The message says what was found, what was expected and what to do."""

    exit_status = BAD_INPUT


def first_line(error: BaseException) -> str:
    """A library's message, cut to fit inside one of ours."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:300].rstrip(".")
