"""The original's score and the file's, as data and as text."""

from dataclasses import dataclass
from typing import Any

ACCURACY, ABSOLUTE_ERROR = "accuracy", "mean absolute error"
MAX_DROP = "--max-drop"
CHANCE = 0.05  # a change that is likelier than this between two equally good models is within chance


@dataclass(frozen=True)
class ClassScore:
    """How many answers have this class as their label, and how many of those each model got right."""

    label: str
    count: int
    original: int
    exported: int


@dataclass(frozen=True)
class Change:
    """A sample's first answer that changed. For a regression, the value that changed most."""

    sample: int  # counted from 1, in the data's order
    file: str | None  # a photograph's
    label: str
    original: str
    exported: str


@dataclass(frozen=True)
class Score:
    metric: str
    original: float
    exported: float
    count: int  # of samples
    changed: int  # of answers; for a regression, 0
    p_value: float
    within_chance: bool
    refused: int = 0  # further samples, outside the range that the file takes
    classes: tuple[ClassScore, ...] = ()  # those with a changed answer
    changes: tuple[Change, ...] = ()  # the first ones or, for a regression, the largest

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Score:
        parts = {"classes": ClassScore, "changes": Change}
        built: dict[str, Any] = {
            key: tuple(kind(**one) for one in fields[key]) for key, kind in parts.items()
        }
        return cls(**fields | built)

    @property
    def drop(self) -> float:
        """Points of accuracy lost, or by what percentage the error grew. Refused samples count as lost."""
        if self.metric == ACCURACY:
            lost = self.original - self.exported
        else:
            lost = (self.exported - self.original) / max(self.original, 1e-30)
        return round(100 * (lost * self.count + self.refused) / (self.count + self.refused), 9)

    def shortfall(self, max_drop: float) -> str | None:
        if self.drop <= max_drop:
            return None
        how = f"falls by {self.drop:.3g} points" if self.metric == ACCURACY else f"grows by {self.drop:.3g}%"
        return f"{self.metric} {how}, and {MAX_DROP} allows {max_drop:g}"


def _figures(score: Score) -> list[str]:
    """With as many digits as tell the two apart."""
    values = score.original, score.exported
    for spec in (".1%", ".2%", ".3%") if score.metric == ACCURACY else ("#.4g", "#.5g", "#.6g"):
        texts = [format(value, spec).rstrip(".") for value in values]
        if texts[0] != texts[1] or values[0] == values[1]:
            break
    return texts


def score_text(score: Score) -> str:
    text = f"{score.metric} {' -> '.join(_figures(score))} on {score.count:,} samples"
    if score.metric == ACCURACY:
        text += f"; {score.changed:,} answer{'' if score.changed == 1 else 's'} changed"
    if score.changed or score.original != score.exported:
        text += f"; {'within' if score.within_chance else 'more than'} chance (p = {score.p_value:.2g})"
    if score.refused:
        text += f"; the file refuses {score.refused:,} more, as outside its range"
    return text
