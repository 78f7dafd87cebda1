"""The `run` command: files or texts in, files and printable records out."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from attn_runtime import arrays, inputs
from attn_runtime.errors import AttnError
from attn_runtime.model import Model

Record = dict[str, Any]


def texts_in(path: Path) -> list[str]:
    """Every line up to the last that holds text. Blank ones count, so that row n answers line n."""
    texts = list(arrays.read_lines(path))
    while texts and not texts[-1]:
        texts.pop()
    if not texts:
        raise AttnError(f"{path} holds no text; expected one text a line.")
    return texts


def run_file(model: Model, source: Path, destination: Path | None) -> list[Record]:
    named, single = inputs.with_batch_axis(model.signature, arrays.read_arrays(source))
    outputs = model.run(named)
    if destination:
        arrays.write_arrays(destination, inputs.take_rows(outputs, 0) if single else outputs)
    records: list[Record] = [
        {"output": name, "shape": list(array.shape[single:])} for name, array in outputs.items()
    ]
    if model.task.labels and model.task.output and outputs[model.task.output].ndim == 2:
        records += [{"label": model.task.labels[best]} for best in outputs[model.task.output].argmax(-1)]
    return records


def run_texts(model: Model, texts: Sequence[str], truncate: bool, destination: Path | None) -> list[Record]:
    if model.task.kind == "classification":
        answers = model.classify(texts, truncate=truncate)
        if destination:
            labels, scores = zip(*answers)
            arrays.write_arrays(destination, {"label": np.array(labels), "score": np.array(scores)})
        return [
            {"label": label, "score": score, "text": text} for (label, score), text in zip(answers, texts)
        ]
    embeddings = model.embed(texts, truncate=truncate)
    if destination:
        arrays.write_arrays(destination, {"embedding": embeddings})
        return [{"output": "embedding", "shape": list(embeddings.shape)}]
    return [{"embedding": row.tolist()} for row in embeddings]


def record_text(record: Record) -> str:
    if "embedding" in record:
        return " ".join(f"{value:.6f}" for value in record["embedding"])
    return "\t".join(f"{value:.4f}" if isinstance(value, float) else str(value) for value in record.values())
