"""One pass over a finished bundle's new data: for parity and, if it has labels, for the score."""

from collections.abc import Iterator, Sequence

from attn_export.data.cases import expected_of
from attn_export.data.dataset import Data
from attn_export.data.samples import groups_of
from attn_export.data.targets import ClassFolder, Columns
from attn_export.model.original import Original
from attn_export.progress import Progress
from attn_export.validation.examples import Example, LabelError, examples_of, usual_columns
from attn_export.validation.score import Score
from attn_export.validation.scorer import Scorer
from attn_export.validation.spool import blaming
from attn_runtime import inputs
from attn_runtime.arrays import Arrays
from attn_runtime.model import Model
from attn_runtime.verify.answers import answers
from attn_runtime.verify.parity import Case


class Comparison:
    """Subfolders, a table's other columns and targets need not be this model's labels, so a misfit is only
    noted. It is an error where they can be nothing else: in an .npz, or in a column that was named.
    """

    def __init__(
        self, model: Model, original: Original, data: Data, column: str | None, notes: list[str]
    ) -> None:
        self._model, self._original, self._data = model, original, data
        self._column, self._notes = column, notes
        self._scorer: Scorer | None = None

    def pairs(self, progress: Progress) -> Iterator[tuple[Case, Arrays]]:
        examples = progress.over(examples_of(self._data, self._original, self._notes), "Comparing")
        for number, group in enumerate(groups_of(examples, self._original)):
            batch = inputs.concatenate(list(group))
            case = Case(batch, expected_of(self._original, batch))
            actual = answers(self._model, case.inputs, case.expected)
            try:
                self._add(group, case, actual, is_first=not number)
            except LabelError as error:
                is_among_arrays = self._data.last[1].targets is None and isinstance(self._data.first, dict)
                if self._column or is_among_arrays:
                    with blaming(self._data):
                        raise
                self._scorer = None
                self._notes.append(f"not scored: {error}")
            yield case, actual

    def _add(self, group: Sequence[Example], case: Case, actual: Arrays, is_first: bool) -> None:
        if is_first and (self._column or self._is_labelled(group[0])):
            self._scorer = Scorer(self._original, group[0], self._column, self._notes)
        if scorer := self._scorer:
            scorer.add(scorer.labelled(group, case.inputs, case.expected), list(actual[scorer.spec.name]))

    def _is_labelled(self, example: Example) -> bool:
        targets = example.targets
        if isinstance(targets, Columns):
            return bool(usual_columns(targets))
        if isinstance(targets, ClassFolder):
            return bool(targets.all_names[1:]) and self._original.task.kind in ("classification", "features")
        return targets is not None

    def score(self) -> Score | None:
        with blaming(self._data):
            return self._scorer.score() if self._scorer else None
