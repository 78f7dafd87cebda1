"""The error that users see, and the exit statuses of both command lines."""

from __future__ import annotations

PASSED, FAILED, BAD_INPUT, INTERNAL_ERROR, INTERRUPTED = 0, 1, 2, 3, 130  # FAILED is for parity alone


class AttnError(ValueError):
    """Bad input or environment. The message says what was found, what was expected and what to do."""

    exit_status = BAD_INPUT


class ContextOverflowError(AttnError):
    """A prompt has more `tokens` than the model's context, its `limit`."""

    def __init__(self, tokens: int, limit: int, what: str) -> None:
        super().__init__(tokens, limit, what)
        self.tokens, self.limit = tokens, limit

    def __str__(self) -> str:
        return (
            f"the prompt has {self.tokens} tokens; this model's context is {self.limit}. Shorten the "
            f"{self.args[2]}, or export with a larger --seq-len."
        )


def first_line(error: BaseException) -> str:
    """A library's message, cut to fit inside one of ours."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:300].rstrip(".")
