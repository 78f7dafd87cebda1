"""The error that users see, and the exit statuses of both command lines."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager

PASSED, FAILED, BAD_INPUT = 0, 1, 2


class AttnError(ValueError):
    """Bad input or environment. The message says what was found, what was expected and what to do."""

    exit_status = BAD_INPUT


@contextmanager
def errors_as_exit_status() -> Iterator[None]:
    """Turn every error that is the user's to mend into one line on stderr and an exit status."""
    try:
        yield
    except AttnError as error:
        print(f"error: {error}", file=sys.stderr)
        raise SystemExit(error.exit_status) from None
    except OSError as error:
        print(f"error: {error}", file=sys.stderr)
        raise SystemExit(BAD_INPUT) from None
    except MemoryError:
        print("error: out of memory. Close other programs, or use a smaller shape.", file=sys.stderr)
        raise SystemExit(BAD_INPUT) from None


def first_line(error: BaseException) -> str:
    """A library's message, cut to fit inside one of ours."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:300].rstrip(".")
