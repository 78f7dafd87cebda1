"""What both command lines share: streams that cannot fail, captured logs, and exit statuses.

Only command lines use this. The libraries leave the process's streams alone.
"""

from __future__ import annotations

import io
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any, TextIO

from attn_runtime.device.files import anonymous_file
from attn_runtime.errors import BAD_INPUT, INTERNAL_ERROR, INTERRUPTED, AttnError, first_line

LOG_TAIL_BYTES = 8 << 10
_terminals: list[TextIO] = []


class InternalError(AttnError):
    exit_status = INTERNAL_ERROR

    def __init__(self, cause: BaseException, log: str = "") -> None:
        shown = f"\nThe log up to then:\n{log}" if log else ""
        super().__init__(
            f"an unexpected {type(cause).__name__} stopped the command: {first_line(cause)}. "
            f"This is not a verdict on the model. --verbose shows where it happened.{shown}"
        )


class _PipeSafeFile(io.FileIO):
    """A reader that has gone, as `head` does, must not change the verdict."""

    def write(self, content: Any) -> int:
        try:
            return super().write(content) or 0
        except BrokenPipeError:
            return len(content)


def _stream(descriptor: int, like: TextIO | None) -> TextIO:
    buffer = io.BufferedWriter(_PipeSafeFile(descriptor, "w", closefd=False))
    return io.TextIOWrapper(buffer, like.encoding if like else "utf-8", "backslashreplace", None, True)


def terminal() -> TextIO:
    """Where to tell the user of progress: stderr as it was before any capture."""
    return _terminals[-1] if _terminals else sys.stderr


@contextmanager
def errors_as_exit_status() -> Iterator[None]:
    """Turn every error into a message on stderr and an exit status, which is 1 only for parity."""
    try:
        yield
        return
    except KeyboardInterrupt:
        raise SystemExit(INTERRUPTED) from None
    except MemoryError:
        message, status = "out of memory. Close other programs, or use a smaller shape.", BAD_INPUT
    except OSError as error:
        message, status = str(error), BAD_INPUT
    except Exception as error:
        known = error if isinstance(error, AttnError) else InternalError(error)
        message, status = str(known), known.exit_status
    print(f"error: {message}", file=sys.stderr)
    raise SystemExit(status)


@contextmanager
def command_line() -> Iterator[None]:
    """Around a whole command."""
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass  # a closed stream's number would go to the next file opened, and prints would land in that
    os.close(spare)
    sys.stdout, sys.stderr = _stream(1, sys.stdout), _stream(2, sys.stderr)
    with errors_as_exit_status():
        yield


def _flush() -> None:
    sys.stdout.flush()
    sys.stderr.flush()


def _tail(log: IO[bytes]) -> str:
    _flush()
    log.seek(max(log.seek(0, os.SEEK_END) - LOG_TAIL_BYTES, 0))
    return log.read().decode(errors="replace").strip()


@contextmanager
def captured(*descriptors: int, verbose: bool = False) -> Iterator[None]:
    """Hold back what libraries log, from C++ too, unless something unexpected fails or `verbose`."""
    with anonymous_file("log") as log, ExitStack() as stack:
        _flush()
        saved = {descriptor: os.dup(descriptor) for descriptor in descriptors}
        for descriptor, copy in saved.items():
            stack.callback(os.close, copy)
            stack.callback(os.dup2, copy, descriptor)
            os.dup2(saved[2] if verbose else log.fileno(), descriptor)
        stack.callback(_flush)
        _terminals.append(_stream(saved[2], sys.stderr))
        stack.callback(_terminals.pop)
        try:
            yield
        except (AttnError, OSError, MemoryError):
            raise
        except (Exception, SystemExit) as error:  # a library or the user's code may call exit(1)
            if verbose:
                traceback.print_exc()
            raise InternalError(error, _tail(log)) from error
