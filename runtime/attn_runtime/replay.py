"""Child process of the exporter: `BUNDLE VARIANT HELD_OUT ANSWERS`.

Prints the parity on the held-out vectors, and writes this host's answers to the bundle's own.
"""

import json
import sys
from dataclasses import asdict, replace
from pathlib import Path

from attn_runtime import vectors
from attn_runtime.arrays import Arrays
from attn_runtime.checking import compare_with
from attn_runtime.errors import errors_as_exit_status
from attn_runtime.model import Model, load
from attn_runtime.parity import Parity, thin


def _replay(model: Model, recorded: dict[str, list[Arrays]]) -> tuple[Parity, list[Arrays]]:
    actual = [model.run(feed) for feed in recorded[vectors.INPUT]]
    thinned = [
        {name: thin(array, expected[name].shape[1]) for name, array in outputs.items()}
        for outputs, expected in zip(actual, recorded[vectors.ORIGINAL])
    ]
    return compare_with(model, recorded, vectors.ORIGINAL, actual), thinned


def _main(bundle: str, variant: str, held_out: str, answers: str) -> None:
    model = load(bundle, variant=variant, threads=1)
    parity, _ = _replay(model, vectors.unpack(Path(held_out).read_bytes()))
    stored, outputs = _replay(model, vectors.read(model.bundle))
    if parity.passed:  # a bundle that would fail its own check must not be published
        parity = replace(parity, failures=tuple(f"on the bundle's samples, {one}" for one in stored.failures))
    Path(answers).write_bytes(vectors.pack({variant: outputs}))
    print(json.dumps(asdict(parity)))


if __name__ == "__main__":
    with errors_as_exit_status():
        _main(*sys.argv[1:])
