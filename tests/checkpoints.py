"""Tiny checkpoints with seeded weights. recorded/record.py ran the same ones through PyTorch."""

import json
import zlib
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

RECORDED = Path(__file__).parent / "recorded"
WORDS = [
    "the",
    "a",
    "cat",
    "dog",
    "sat",
    "ran",
    "on",
    "in",
    "mat",
    "park",
    "cafe",
    "good",
    "bad",
    "film",
    "is",
    "was",
    "very",
    "not",
    "and",
    "it",
    ".",
    ",",
    "##s",
    "##ing",
]
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
SENTENCES = ["A man is playing a guitar.", "The café was, frankly, a dull and over-priced mess!"]


def seeded(name, shape):
    # RandomState's stream is frozen, so these never change.
    values = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
    if len(shape) > 1:
        return (values * (0.5 if "embeddings.weight" in name else np.prod(shape[1:]) ** -0.5)).astype(
            np.float32
        )
    return (0.2 * values + ("bias" not in name)).astype(np.float32)


def write_checkpoint(folder, description):
    folder.mkdir(parents=True, exist_ok=True)
    for file, content in description["files"].items():
        (folder / file).parent.mkdir(exist_ok=True)
        (folder / file).write_text(json.dumps(content))
    if description["files"]["config.json"]["model_type"] in ("bert", "distilbert"):
        (folder / "vocab.txt").write_text("\n".join(VOCABULARY) + "\n")
    tensors = {name: seeded(name, shape) for name, shape in description["tensors"].items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def descriptions():
    return json.loads((RECORDED / "checkpoints.json").read_text())


def checkpoint(folder, name, **config):
    description = descriptions()[name]
    description["files"]["config.json"] |= config
    return write_checkpoint(folder / name, description)


def change_tensors(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors")


def write_json(folder, file, content):
    (folder / file).write_text(json.dumps(content))


def recorded(file, name):
    with np.load(RECORDED / file) as archive:
        return {key.removeprefix(f"{name}/"): archive[key] for key in archive if key.startswith(f"{name}/")}


def sentences(count, seed=0, longest=24):
    random = np.random.default_rng(seed)
    return [" ".join(random.choice(WORDS[:-2], random.integers(2, longest))) for _ in range(count)]
