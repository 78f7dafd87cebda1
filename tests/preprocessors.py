"""Tiny tokenizers and image processors. recorded/record.py ran the same ones through transformers."""

import json
import string

import numpy as np
from PIL import Image

from tests.checkpoints import VOCABULARY, checkpoint, write_json

# NFC would turn the first two into two characters each, and the ohm sign into an omega.
UNCOMPOSED = ["\u09df", "\u095b", "\u2126"]
TEXTS = [
    "The Café, cats!",
    "the  cat\tsat on the mat.\n",
    f"the {' '.join(UNCOMPOSED)} cat \u09af\u09bc \u03a9",
    "a newcat and a Newcat [MASK] <mask> sat",
    "the\u2603the the cafe\u0301 \u732b\u732b \U0001f600 dog",
    "",
]
PAIRS = [
    ("the cat", "a dog ran on the mat " * 3),
    ("the cat sat " * 5, "a dog"),
    ("a cat " * 7, "a dog " * 6),
]

_WORDS = [*VOCABULARY, "The", "Café", "\u732b", "\u09af", "##\u09bc", "\u03a9", *UNCOMPOSED]
_SPECIAL = ["<s>", "<pad>", "</s>", "<unk>"]
_BYTES = [chr(one) for one in (*range(33, 127), *range(161, 173), *range(174, 324))]
_MERGES = [
    ["t", "h"],
    ["th", "e"],
    ["Ġ", "the"],
    ["a", "t"],
    ["c", "at"],
    ["Ġ", "cat"],
    ["T", "h"],
    ["Ġ", "Th"],
]
_PIECES = ["▁", "▁the", "▁cat", "▁a", "▁dog", "at", "\u732b", *string.ascii_letters, *".,!"]


def _numbered(words):
    return {word: index for index, word in enumerate(words)}


def _file(model, **parts):
    empty = dict.fromkeys(
        ("truncation", "padding", "normalizer", "pre_tokenizer", "post_processor", "decoder")
    )
    return {"tokenizer.json": {"version": "1.0", "added_tokens": [], **empty, "model": model, **parts}}


_LOWERING = {"type": "BertNormalizer", "clean_text": True, "handle_chinese_chars": True, "lowercase": True}
_WORD_PIECE = _file(
    {
        "type": "WordPiece",
        "unk_token": "[UNK]",
        "continuing_subword_prefix": "##",
        "max_input_chars_per_word": 100,
        "vocab": _numbered(_WORDS),
    },
    normalizer=_LOWERING | {"strip_accents": None},
    pre_tokenizer={"type": "BertPreTokenizer"},
    post_processor={"type": "BertProcessing", "cls": ["[CLS]", 2], "sep": ["[SEP]", 3]},
)
_BPE_VOCABULARY = _numbered([*_SPECIAL, *_BYTES, *map("".join, _MERGES), "<mask>"])
_BPE_MODEL = {"type": "BPE", "ignore_merges": False, "vocab": _BPE_VOCABULARY, "merges": _MERGES}
_BPE = _file(  # merges as lists, which is how today's releases write them
    _BPE_MODEL,
    pre_tokenizer={"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True},
    post_processor={
        "type": "RobertaProcessing",
        "cls": ["<s>", 0],
        "sep": ["</s>", 2],
        "trim_offsets": True,
        "add_prefix_space": False,
    },
)
_UNIGRAM = _file(
    {
        "type": "Unigram",
        "unk_id": 3,
        "vocab": [[one, -1.0 - at / 99] for at, one in enumerate([*_SPECIAL, *_PIECES])],
    }
)
_PLAIN = {"vocab.txt": "\n".join(_WORDS) + "\n"}
_NEW = {str(len(_WORDS)): {"content": "newcat", "normalized": True, "special": False}}

# Name -> the model's type, its files, and its tokenizer_config.json.
TOKENIZERS = {
    "uncased": ("bert", _WORD_PIECE, {}),
    "cased by its config": ("bert", _WORD_PIECE, {"do_lower_case": False}),
    "accents kept": ("bert", _PLAIN, {"strip_accents": False, "tokenize_chinese_chars": False}),
    "added in the config": ("bert", _WORD_PIECE, {"added_tokens_decoder": _NEW}),
    "added in a file": ("distilbert", _PLAIN | {"added_tokens.json": {"newcat": len(_WORDS)}}, {}),
    "extra special": ("bert", _PLAIN, {"additional_special_tokens": ["Newcat"]}),
    "no class": ("bert", _WORD_PIECE, {"tokenizer_class": "PreTrainedTokenizerFast", "do_lower_case": False}),
    "mpnet": ("mpnet", {"vocab.txt": "\n".join([*_SPECIAL, *_WORDS, "<mask>"])}, {}),
    "roberta": ("roberta", _BPE, {}),
    "prefix space": ("roberta", _BPE, {"add_prefix_space": True}),
    "dropout": (
        "roberta",
        {"tokenizer.json": _BPE["tokenizer.json"] | {"model": _BPE_MODEL | {"dropout": 0.5}}},
        {},
    ),
    "merges.txt": (
        "roberta",
        {"vocab.json": _BPE_VOCABULARY, "merges.txt": "\n".join(["#version: 0.2", *map(" ".join, _MERGES)])},
        {},
    ),
    "xlm-roberta": ("xlm-roberta", _UNIGRAM, {}),
}


def write_tokenizer(folder, name):
    kind, files, config = TOKENIZERS[name]
    folder.mkdir(parents=True, exist_ok=True)
    for file, content in (
        {"config.json": {"model_type": kind}, "tokenizer_config.json": config} | files
    ).items():
        (folder / file).write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")
    return folder


PICTURE_SIZES = [(61, 47), (20, 90), (9, 13)]
_BIT = {"image_processor_type": "BitImageProcessor"}
PROCESSORS = {
    "stretched": ("vit", {"size": 24}),
    "own means": ("vit", {"size": {"height": 24, "width": 24}, "image_mean": [0.1, 0.2, 0.3], "resample": 3}),
    "unscaled": ("vit", {"size": 24, "do_rescale": False, "do_normalize": False}),
    "cropped": ("dinov2", _BIT | {"size": {"shortest_edge": 37}, "crop_size": 32}),
    "wide crop": ("dinov2", _BIT | {"size": 20, "crop_size": {"height": 16, "width": 33}}),
    "no crop": (
        "dinov2",
        _BIT | {"size": {"height": 24, "width": 16}, "crop_size": 32, "do_center_crop": False},
    ),
    "no resize": ("dinov2", _BIT | {"do_resize": False, "crop_size": 16}),
    "processor_config": ("dinov2", _BIT | {"size": 24, "crop_size": 24, "image_std": [1, 2, 3]}),
}


def write_processor(folder, name):
    family, settings = PROCESSORS[name]
    folder = checkpoint(folder, family)
    if name == "processor_config":  # which comes before the family's own preprocessor_config.json
        write_json(folder, "processor_config.json", {"image_processor": settings})
    else:
        write_json(folder, "preprocessor_config.json", settings)
    return folder


def picture(width, height, seed=0):
    coarse = np.random.RandomState(seed).randint(0, 256, (5, 5, 3)).astype(np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BILINEAR)
