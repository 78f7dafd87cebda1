"""Progress on stderr."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeVar

from tqdm import tqdm

from attn_runtime.console import terminal

Item = TypeVar("Item")


@dataclass(frozen=True)
class Progress:
    is_shown: bool = False

    def say(self, message: str) -> None:
        if self.is_shown:
            print(message, file=terminal(), flush=True)

    def over(self, items: Iterable[Item], message: str) -> Iterable[Item]:
        """Announce a step, with a bar on a terminal."""
        self.say(message)
        return tqdm(items, file=terminal(), leave=False, disable=None) if self.is_shown else items
