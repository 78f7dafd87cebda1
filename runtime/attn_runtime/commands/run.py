"""The `run` command: files, texts or images in, files and printable records out."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from attn_runtime import arrays, console, folders, inputs
from attn_runtime.bundle.task import Classification, Images, Text
from attn_runtime.commands import display
from attn_runtime.errors import AttnError
from attn_runtime.model import Model
from attn_runtime.tasks import images, labels
from attn_runtime.tasks.items import Progress

Record = dict[str, Any]
REDRAW_SECONDS = 0.1
_NEEDS = {"query": "rerank", "question": "answer", "pair": "classify", "normalize": "embed"}


@dataclass(frozen=True)
class Request:
    """The command's flags."""

    input: Path | None = None
    text: list[str] | None = None
    text_file: Path | None = None
    document: Path | None = None
    image: list[Path] | None = None
    query: str | None = None
    question: str | None = None
    pair: list[str] | None = None
    output: Path | None = None
    truncate: bool = False
    normalize: bool = False

    def __post_init__(self) -> None:
        if self.output and self.output.suffix not in (".npy", ".npz"):
            raise AttnError(f"--output is {self.output}; expected a name that ends in .npy or .npz.")
        if self.pair and len(self.pair) != len(self.text or ()):
            raise AttnError(
                f"got {len(self.pair)} --pair and {len(self.text or ())} --text; give one for each."
            )
        if self.input and self.task_flags:
            raise AttnError(
                f"--{self.task_flags[0]} is not for --input, which gives raw outputs. Leave it out."
            )

    @property
    def task_flags(self) -> list[str]:
        return [flag for flag in _NEEDS if getattr(self, flag) not in (None, False)]


class PartialFailure(AttnError):
    """Some photographs cannot be used. It holds the results of the others."""

    def __init__(self, records: list[Record], faults: Iterable[AttnError]) -> None:
        super().__init__("\nerror: ".join(map(str, faults)))
        self.records = records


def run(model: Model, request: Request) -> list[Record]:
    if request.input:
        return _run_file(model, request.input, request.output)
    _require_fit(model, request)
    items = _items(model, request)
    try:
        return _results(model, request, items)
    except AttnError:
        faults = dict(filter(None, (_fault(model, item) for item in items))) if request.image else {}
        if not 0 < len(faults) < len(set(items)):
            raise
    raise PartialFailure(
        _results(model, request, [one for one in items if one not in faults]), faults.values()
    )


def _fault(model: Model, path: str) -> tuple[str, AttnError] | None:
    settings = model.task.preprocessor
    assert isinstance(settings, Images)
    try:
        images.prepare(settings, model.signature.inputs[0], path, path)
    except AttnError as error:
        return path, error
    return None


def _results(model: Model, request: Request, items: list[Any]) -> list[Record]:
    if "embed" in model.methods:
        return _embeddings(model, request, items)
    with progress_bar(len(items)) as progress:
        records = list(_answers(model, request, items, progress))
    if request.output:
        names = [name for name in (records[0] if records else ("label",)) if name != "text"]
        arrays.write_arrays(
            request.output, {name: np.array([one[name] for one in records]) for name in names}
        )
    return records


def _require_fit(model: Model, request: Request) -> None:
    for command in ("generate", "transcribe"):
        if command in model.methods:
            raise AttnError(
                f"this bundle's task is {model.task.kind}, so `run` takes only --input. Use `{command}`."
            )
    is_for_images = isinstance(model.task.preprocessor, Images)
    if not model.methods or bool(request.image) != is_for_images:
        takes = "--input"
        if model.methods and isinstance(model.task.preprocessor, (Images, Text)):
            takes = "--image or --input" if is_for_images else "--text or --input"
        raise AttnError(
            f"got {'images' if request.image else 'text'}; this bundle's task is {model.task.kind}, and it "
            f"takes {takes}."
        )
    for flag in request.task_flags:
        if _NEEDS[flag] not in model.methods:
            raise AttnError(
                f"--{flag} needs a bundle that can {_NEEDS[flag]}; this one's task is {model.task.kind}. "
                "Leave the flag out."
            )
    if "answer" in model.methods and request.question is None:
        raise AttnError("this bundle finds answers in the text. Add --question.")


def _items(model: Model, request: Request) -> list[Any]:
    if request.image:
        return [str(file) for path in request.image for file in _images_at(path)]
    if request.document:
        # Line ends stay as they are, so that offsets count the file's own characters.
        return [arrays.read_text(request.document, newline="")]
    if request.pair:
        return list(zip(request.text or (), request.pair))
    texts = texts_in(request.text_file) if request.text_file else list(request.text or ())
    settings = model.task.preprocessor
    if isinstance(settings, Text) and settings.pairs == "expected" and not request.task_flags:
        if unpaired := [number for number, text in enumerate(texts, 1) if text.count("\t") != 1]:
            flags = "--query or --pair" if "rerank" in model.methods else "--pair"
            raise AttnError(
                f"text {unpaired[0]} is a single text; this bundle scores pairs. Add {flags}, or put one tab "
                "between the two texts."
            )
        return [tuple(text.split("\t")) for text in texts]
    return texts


def texts_in(path: Path) -> list[str]:
    """Every line up to the last that holds text. Blank ones count, so that row n answers line n."""
    texts = list(arrays.read_lines(path))
    while texts and not texts[-1]:
        texts.pop()
    if not texts:
        raise AttnError(f"{path} holds no text; expected one text a line.")
    return texts


def _images_at(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    kinds = {file: images.is_image(file) for file in folders.files_under(path)}
    if others := [file for file, is_image in kinds.items() if not is_image]:
        print(f"Note: {folders.left_out(others, 'images that Pillow reads')}", file=console.terminal())
    if not any(kinds.values()):
        raise AttnError(f"{path} holds no images. Expected JPEG, PNG or another format that Pillow reads.")
    return [file for file, is_image in kinds.items() if is_image]


def _run_file(model: Model, source: Path, destination: Path | None) -> list[Record]:
    named, single = inputs.with_batch_axis(model.signature, arrays.read_arrays(source))
    outputs = model.run(named)
    if destination:
        arrays.write_arrays(destination, inputs.take_rows(outputs, 0) if single else outputs)
    records: list[Record] = [
        {"output": name, "shape": list(array.shape[1:] if single else array.shape)}
        for name, array in outputs.items()
    ]
    if "classify" in model.methods:
        task = model.task_of(Classification)
        records += [{"label": label} for label, _ in labels.best(task, outputs[str(task.output)])]
    return records


def _embeddings(model: Model, request: Request, items: list[Any]) -> list[Record]:
    places: dict[str, Sequence[Any]] = {"image": items} if request.image else {}
    with progress_bar(None if request.document else len(items)) as progress:
        if request.document:
            chunks = model.embed_chunks(items[0], normalize=request.normalize, progress=progress)
            places = {"start": [one.start for one in chunks], "end": [one.end for one in chunks]}
            rows = np.array([one.embedding for one in chunks])
        else:
            rows = model.embed(
                items, truncate=request.truncate, normalize=request.normalize, progress=progress
            )
    if request.output:
        arrays.write_arrays(
            request.output, {"embedding": rows, **{key: np.array(places[key]) for key in places}}
        )
        return [{"output": "embedding", "shape": list(rows.shape)}]
    return [
        {**{key: places[key][at] for key in places}, "embedding": row.tolist()} for at, row in enumerate(rows)
    ]


def _answers(model: Model, request: Request, items: list[Any], progress: Progress) -> Iterator[Record]:
    if request.query is not None:
        for index, score in model.rerank(request.query, items, truncate=request.truncate, progress=progress):
            yield {"index": index, "score": score, "text": items[index]}
    elif "classify" in model.methods:
        answers = model.classify(items, truncate=request.truncate, progress=progress)
        for (label, score), item in zip(answers, items):
            names = ("text", "pair") if isinstance(item, tuple) else ("image" if request.image else "text",)
            yield {"label": label, "score": score, **dict(zip(names, item if names[1:] else [item]))}
    else:
        question = request.question
        for index, text in enumerate(items):
            if text.strip() or len(items) == 1:  # a blank line between paragraphs has nothing to find
                spans = model.entities(text) if question is None else [model.answer(question, text)]
                yield from ({"index": index, **span._asdict()} for span in spans)
            if progress:
                progress(1)


@contextmanager
def progress_bar(total: int | None) -> Iterator[Progress]:
    """A bar on a terminal, which is cleared at the end."""
    stream, done, drawn = console.terminal(), 0, 0.0
    if not stream.isatty():
        yield None
        return

    def advance(count: int) -> None:
        nonlocal done, drawn
        done += count
        if done == total or time.monotonic() - drawn > REDRAW_SECONDS:
            drawn = time.monotonic()
            print(f"\r{display.progress_text(done, total)}", end="", file=stream, flush=True)

    try:
        yield advance
    finally:
        print("\r\x1b[K", end="", file=stream, flush=True)


def record_text(record: Record) -> str:
    """One line, with tabs between the fields."""
    return "\t".join(_field_text(name, value) for name, value in record.items())


def _field_text(name: str, value: Any) -> str:
    if name == "embedding":
        return " ".join(f"{one:.6f}" for one in value)
    if isinstance(value, float):
        return f"{value:.4f}"
    return " ".join(str(value).splitlines()).replace("\t", " ")
