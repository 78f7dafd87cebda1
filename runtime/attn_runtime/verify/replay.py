"""Child process of the exporter: `MODE BUNDLE VARIANT VECTORS [RUNTIME]` prints the parity on those vectors.

`gate` applies the export's rules. `record` applies `check`'s, and adds this host's answers to the file.
"""

from __future__ import annotations

import json
import sys
from dataclasses import asdict
from pathlib import Path

from attn_runtime.bundle import vectors
from attn_runtime.console import errors_as_exit_status
from attn_runtime.model import load
from attn_runtime.verify.answers import answers
from attn_runtime.verify.device_check import compare_model, compare_stored
from attn_runtime.verify.measures import counterpart, thin
from attn_runtime.verify.parity import Case


def _main(mode: str, bundle: str, variant: str, file: str, runtime: str | None = None) -> None:
    model = load(bundle, variant=variant, runtime=runtime)
    recorded = vectors.unpack(Path(file).read_bytes())
    cases = list(map(Case, recorded[vectors.INPUT], recorded[vectors.ORIGINAL]))
    actual = (answers(model, case.inputs, case.expected) for case in cases)
    if mode == "gate":
        parity = compare_model(model, zip(cases, actual))
    else:
        found = list(actual)
        parity = compare_stored(model, recorded, vectors.ORIGINAL, found)
        recorded[variant] = [
            {name: thin(array, counterpart(case.expected, name).shape[1]) for name, array in outputs.items()}
            for outputs, case in zip(found, cases)
        ]
        Path(file).write_bytes(vectors.pack(recorded))
    print(json.dumps(asdict(parity)))


if __name__ == "__main__":
    with errors_as_exit_status():
        _main(*sys.argv[1:])
