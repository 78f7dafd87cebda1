"""What Vela, Arm's compiler for the Ethos-U, makes of a file."""

import csv
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from attn_export.formats.reader import read_model
from attn_runtime.device import child
from attn_runtime.errors import AttnError

NPU = "ethos-u55-128"


@dataclass(frozen=True)
class Compiled:
    left: dict[str, int]  # the operators that stay on the CPU
    cycles: int  # Vela's estimate, of the NPU's part alone


def compiled(content: bytes) -> Compiled:
    with tempfile.TemporaryDirectory(prefix="attn-export-") as folder:
        Path(folder, "model.tflite").write_bytes(content)
        words = ("-m", "ethosu.vela", "model.tflite", "--accelerator-config", NPU, "--output-dir", ".")
        process = child.run([sys.executable, *words], cwd=folder)
        summary = next(Path(folder).glob("model_summary_*.csv"), None)
        if process.returncode or not summary:
            raise AttnError(child.cause_of_death(process))
        (row,) = csv.DictReader(summary.read_text().splitlines())
        result = read_model(Path(folder, "model_vela.tflite").read_bytes(), "Vela's file")
    left = Counter(one.kind for one in result.operators() if one.kind != "custom:ethos-u")
    return Compiled(dict(left), int(float(row["cycles_total"])))
