"""Whether a language model fits the format and this computer, from its config alone."""

import shutil
from tempfile import gettempdir

from attn_export.options import Options
from attn_export.quantize.spill import LARGE_MODEL
from attn_export.sources.hub.architecture import MLP, Attention, Decoder
from attn_export.sources.hub.checkpoint import Checkpoint
from attn_runtime.device import system
from attn_runtime.errors import AttnError

MAX_FILE_BYTES = 2 << 30
# All measured, in bytes. While it is written, a file is in memory several times.
IN_FILE = {"float32": 4.0, "fp16": 2.0, "int8": 1.02, "int4": 0.63}  # for each weight
FILE_COPIES = {"tflite": 2, "onnx": 4}
FIXED_MEMORY, ORIGINAL, ON_DISK = 2.5e9, 4, 8


def _branch_weights(branch: Attention | MLP, width: int) -> int:
    if isinstance(branch, Attention):
        return 2 * width * branch.depth * (branch.heads + (branch.key_heads or branch.heads))
    return len(branch.projections) * width * (branch.inner or 4 * width)


def weight_count(decoder: Decoder, vocabulary: int) -> int:
    """Norms and biases are left out."""
    rows = vocabulary * (1 if decoder.is_tied else 2) + (decoder.context if decoder.positions else 0)
    branches = (residual.branch for block in decoder.blocks for residual in block.residuals)
    return rows * decoder.width + sum(_branch_weights(one, decoder.width) for one in branches)


def _shortage(weights: float, precision: str, format: str) -> tuple[str, float] | None:
    """What there is too little of, and how many weights would fit everything."""
    each, memory, disk = IN_FILE[precision], system.available_memory(), shutil.disk_usage(gettempdir()).free
    limits = [  # int4 is planned in int8's room
        (0, each, MAX_FILE_BYTES, "a file of {} GB, and the format's limit is {} GB"),
        (
            FIXED_MEMORY,
            ORIGINAL + FILE_COPIES[format] * max(each, IN_FILE["int8"]),
            memory,
            "{} GB of memory, and {} GB are free",
        ),
        (0, ON_DISK, disk, "{} GB in the temporary folder (TMPDIR), and {} GB are free"),
    ]
    for fixed, rate, room, said in limits:
        if fixed + rate * weights > room:
            most = min((room - fixed) / rate for fixed, rate, room, _ in limits)
            return said.format(f"{(fixed + rate * weights) / 1e9:.1f}", f"{room / 1e9:.1f}"), max(most, 0)
    return None


def require_room(checkpoint: Checkpoint, decoder: Decoder, options: Options) -> None:
    weights = weight_count(decoder, checkpoint.size("vocab_size"))
    if weights < LARGE_MODEL or not (shortage := _shortage(weights, options.precision, options.format)):
        return
    need, most = shortage
    fitting = [f"--{one}" for one in IN_FILE if not _shortage(weights, one, options.format)]
    remedies = [f"Use {' or '.join(fitting)}, or" if fitting else "Use"]
    remedies.append(
        f"a model of up to {most / 1e6:,.0f}M parameters." if most > 1e6 else "a larger computer."
    )
    raise AttnError(
        f"{checkpoint.name} has {weights / 1e6:,.0f}M parameters. In {options.precision} it needs {need}. "
        + " ".join(remedies)
    )
