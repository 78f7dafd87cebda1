"""What is measured: a source, data to calibrate on, and other data to judge on."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from attn_export.data.dataset import open_data
from attn_export.data.samples import samples_of
from attn_export.data.synthetic import synthetic_samples
from attn_export.model.original import Original
from attn_export.options import Options
from attn_export.sites.survey import take_survey
from attn_export.sources.loader import open_source
from attn_runtime import inputs
from attn_runtime.arrays import Arrays
from attn_runtime.bundle import vectors
from benchmarks.corpus import sentences
from benchmarks.keras_models import MODELS

BUILD = Path("build/bench")
MINILM, BERT = "sentence-transformers/all-MiniLM-L6-v2", "google-bert/bert-base-uncased"
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
_WINDOW = 128


@dataclass(frozen=True)
class Workload:
    name: str
    source: Any
    options: dict[str, Any] = field(default_factory=dict)
    calibrate: int = 32
    judge: int = 16

    @property
    def folder(self) -> Path:
        folder = BUILD / self.name.replace(" ", "-")
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    @cached_property
    def exported(self) -> Any:
        return self.source

    @cached_property
    def original(self) -> Original:
        return take_survey(open_source(self.exported, Options(**self.options), None)).original

    @property
    def is_layer(self) -> bool:
        return self.original.signature.outputs[0].name == "output"

    def _samples(self) -> Iterator[Arrays]:
        if not isinstance(self.source, str):
            return synthetic_samples(self.original, seed=1)
        if not self.is_layer:
            assert self.original.read_text
            return self.original.read_text(sentences(longest=40), [])
        # Longer inputs are windows end to end, as the checkpoints have only 512 positions.
        length = self.original.signature.lengths[-1]
        text = open_data(sentences())
        options: dict[str, Any] = self.options | {"seq_len": min(length, _WINDOW), "padding_mask": False}
        windows = samples_of(text, open_source(self.source, Options(**options), text), [])
        count = max(length // _WINDOW, 1)
        return ({"x": np.concatenate([one["x"] for one in islice(windows, count)], 1)} for _ in iter(int, 1))

    @cached_property
    def vectors_file(self) -> Path:
        """Calibration samples, and test feeds of one batch each with the original's first output."""
        path = self.folder / "vectors.npz"
        if not path.exists():
            signature, samples = self.original.signature, self._samples()
            calibration = list(islice(samples, self.calibrate))
            batches = (inputs.concatenate(list(islice(samples, signature.batch))) for _ in range(self.judge))
            feeds = [inputs.validate(signature, batch)[0] for batch in batches]
            name = signature.outputs[0].name
            answers = [{name: self.original.expected(feed)[name]} for feed in feeds]
            path.write_bytes(
                vectors.pack({"calibration": calibration, vectors.INPUT: feeds, vectors.ORIGINAL: answers})
            )
        return path

    @cached_property
    def calibration(self) -> list[Arrays]:
        return vectors.unpack(self.vectors_file.read_bytes())["calibration"]


def layer(name: str, source: str, index: int, length: int = 128, **options: Any) -> Workload:
    chosen = {"layer": index, "batch": 1, "seq_len": length, "attention_weights": False} | options
    workload = Workload(name, source, chosen)
    return workload if length <= 512 else replace(workload, calibrate=4096 // length + 2, judge=2)


DEFAULT = Workload("default shape", None)
SIX = [layer(f"MiniLM {index}", MINILM, index) for index in (0, 3, 5)]
SIX += [layer(f"BERT {index}", BERT, index) for index in (0, 5, 10)]
# The recipe was developed on MiniLM's layers 1, 2 and 4 and BERT's 1, 6 and 9, which are in no table.
OTHERS = [
    layer("RoBERTa 6", "FacebookAI/roberta-base", 6),
    layer("E5 7", "intfloat/e5-small-v2", 7),
    layer("DistilBERT 2", SST2, 2),
    layer("MiniLM 3 with maps", MINILM, 3, attention_weights=True),
]
LENGTHS = [layer(f"MiniLM 3 at {length}", MINILM, 3, length) for length in (16, 64, 512, 1024, 2048)]
ENCODER = Workload("all-MiniLM-L6-v2", MINILM, calibrate=256, judge=200)


@dataclass(frozen=True)
class Trained(Workload):
    """One of `keras_models.MODELS`, trained when it is first needed."""

    @cached_property
    def exported(self) -> Any:
        return MODELS[self.name].trained()

    def _samples(self) -> Iterator[Arrays]:
        task = MODELS[self.name].task
        return ({"x": one[None]} for one in (*task(self.calibrate, 1)[0], *task(self.judge, 2)[0]))


KERAS = [Trained(name, name, calibrate=64, judge=64) for name in MODELS]
