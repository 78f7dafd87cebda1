"""A firmware engineer's questions about a file, answered as data and as text."""

from collections import Counter
from dataclasses import dataclass, field, replace
from importlib.util import find_spec

from attn_export.firmware import micro, vela
from attn_export.formats.model_file import ModelFile
from attn_runtime.errors import AttnError
from attn_runtime.interpreters import runtimes


@dataclass(frozen=True)
class Firmware:
    flash_bytes: int
    operators: dict[str, int]  # how many there are of each
    obstacles: list[str] = field(default_factory=list)  # why TFLite Micro does not run it; empty if it does
    arena_bytes: int | None = None
    is_measured: bool = False  # TFLite Micro loaded it here, in that arena
    npu_left: dict[str, int] | None = None  # the operators that Vela leaves to the CPU, if Vela was asked
    npu_cycles: int | None = None
    npu_error: str | None = None


def micro_needs(model: ModelFile, content: bytes) -> Firmware:
    counts = dict(Counter(sorted(one.kind for one in model.operators())))
    found = Firmware(model.bytes, counts, micro.obstacles(model))
    if not found.obstacles:
        found = replace(found, arena_bytes=micro.estimated_arena(model))
    if found.arena_bytes and runtimes.is_installed(runtimes.TFLITE_MICRO):
        try:
            found = replace(
                found, arena_bytes=micro.measured_arena(content, found.arena_bytes), is_measured=True
            )
        except AttnError as error:
            found = replace(found, arena_bytes=None, obstacles=[f"it refuses the file: {error}"])
    return found


def firmware_of(model: ModelFile, content: bytes) -> Firmware:
    found = micro_needs(model, content)
    has_integers = any(value.scales for operator in model.operators() for value in operator.outputs)
    if has_integers and not found.obstacles and find_spec("ethosu"):
        try:
            npu = vela.compiled(content)
            found = replace(found, npu_left=npu.left, npu_cycles=npu.cycles)
        except AttnError as error:
            found = replace(found, npu_error=str(error))
    return found


def firmware_rows(found: Firmware) -> list[tuple[str, str]]:
    if found.arena_bytes is None:
        rows = [("TFLite Micro", f"does not suit it: {'; '.join(found.obstacles)}")]
    else:
        how = "measured on this computer" if found.is_measured else "at most; the `micro` extra measures it"
        sizes = f"flash {found.flash_bytes / 1e3:.1f} kB, arena {found.arena_bytes / 1e3:.1f} kB ({how})"
        rows = [("TFLite Micro", f"suits it: {sizes}"), ("operators", " ".join(found.operators))]
    if found.npu_error:
        rows.append(("Ethos-U55-128", f"Vela failed: {found.npu_error}"))
    elif found.npu_left is not None:
        total, left = sum(found.operators.values()), found.npu_left
        taken = total - sum(left.values())
        text = f"{taken} of {total} operators ({taken * 100 // total}%) on the NPU"
        text += f", in {found.npu_cycles:,} cycles by Vela's estimate"
        others = ", ".join(f"{count} {kind}" for kind, count in left.items())
        rows.append(("Ethos-U55-128", f"{text}; {others} on the CPU" if left else text))
    return rows
