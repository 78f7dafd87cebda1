"""Progress on stderr."""

from collections.abc import Iterable
from dataclasses import dataclass

from tqdm import tqdm

from attn_runtime.console import terminal


@dataclass(frozen=True)
class Progress:
    is_shown: bool = False

    def say(self, message: str) -> None:
        if self.is_shown:
            print(message, file=terminal(), flush=True)

    def over[Item](self, items: Iterable[Item], message: str) -> Iterable[Item]:
        """Announce a step, with a bar on a terminal."""
        self.say(message)
        return tqdm(items, file=terminal(), leave=False, disable=None) if self.is_shown else items


QUIET = Progress()
