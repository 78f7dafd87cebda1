"""The boards and operating systems that can be emulated."""

from dataclasses import dataclass

from attn_runtime.interpreters.runtimes import LITERT, ONNXRUNTIME, TFLITE_RUNTIME

_FEATURES = "fp asimd evtstrm crc32 cpuid"


@dataclass(frozen=True)
class Board:
    title: str
    cpu: str  # qemu's name
    part: str
    features: str


@dataclass(frozen=True)
class System:
    title: str
    suite: str
    architecture: str
    python: str
    wheels: str  # uv's name for the platform
    runtimes: tuple[str, ...]  # those that have a wheel

    @property
    def is_32_bit(self) -> bool:
        return self.architecture == "armhf"


BOARDS = {
    "pi3": Board("Raspberry Pi 3", "cortex-a53", "0xd03", _FEATURES),
    "pi4": Board("Raspberry Pi 4", "cortex-a72", "0xd08", _FEATURES),
    "pi5": Board(
        "Raspberry Pi 5", "cortex-a76", "0xd0b", f"{_FEATURES} atomics fphp asimdhp asimdrdm asimddp"
    ),
}
SYSTEMS = {
    "bookworm": System(
        "Bookworm 64-bit",
        "bookworm",
        "arm64",
        "3.11",
        "manylinux_2_36_aarch64",
        (LITERT, TFLITE_RUNTIME, ONNXRUNTIME),
    ),
    "trixie": System(
        "Trixie 64-bit", "trixie", "arm64", "3.13", "manylinux_2_40_aarch64", (LITERT, ONNXRUNTIME)
    ),
    "bookworm-32": System(
        "Bookworm 32-bit", "bookworm", "armhf", "3.11", "manylinux_2_34_armv7l", (TFLITE_RUNTIME,)
    ),
}
