"""The tokenizer that transformers would build.

For a named class, such as BertTokenizer, it takes only the vocabulary from tokenizer.json. The steps come
from the class and from tokenizer_config.json.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

from attn_export.sources.hub.checkpoint import Checkpoint
from attn_runtime.errors import AttnError, first_line

Fields = dict[str, Any]

_CONFIG = "tokenizer_config.json"
_BERT = {"unk": "[UNK]", "sep": "[SEP]", "pad": "[PAD]", "cls": "[CLS]", "mask": "[MASK]"}
_ROBERTA = {
    "bos": "<s>",
    "eos": "</s>",
    "unk": "<unk>",
    "sep": "</s>",
    "pad": "<pad>",
    "cls": "<s>",
    "mask": "<mask>",
}
_GENERIC = ("PreTrainedTokenizer", "TokenizersBackend")
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_CLASS_OF_TYPE = {
    "bert": "BertTokenizer",
    "distilbert": "BertTokenizer",
    "mpnet": "MPNetTokenizer",
    "roberta": "RobertaTokenizer",
    "xlm-roberta": "XLMRobertaTokenizer",
}


def _word_piece(stored: Fields, config: Fields, special: dict[str, str]) -> Fields:
    return {
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": config.get("tokenize_chinese_chars", True),
            "strip_accents": config.get("strip_accents"),
            "lowercase": config.get("do_lower_case", True),
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "model": {
            "type": "WordPiece",
            "unk_token": special["unk"],
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": stored["model"]["vocab"],
        },
    }


def _byte_pairs(stored: Fields, config: Fields, special: dict[str, str]) -> Fields:
    space = bool(config.get("add_prefix_space"))
    return {
        "normalizer": None,
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": space, "trim_offsets": True},
        "model": {"type": "BPE", **{key: stored["model"][key] for key in ("vocab", "merges")}},
    }


def _unigram(stored: Fields, config: Fields, special: dict[str, str]) -> Fields:
    normalizer = stored.get("normalizer") or {}
    maps = (one for one in normalizer.get("normalizers", [normalizer]) if one.get("type") == "Precompiled")
    spaces = {"type": "Metaspace", "replacement": "\u2581", "prepend_scheme": "always"}
    return {
        "normalizer": next(maps, None),
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, spaces]},
        "model": {"type": "Unigram", "unk_id": 3, "vocab": stored["model"]["vocab"]},
    }


# Class -> its kind of vocabulary, its steps, its special tokens, and how it frames texts.
_CLASSES: dict[str, tuple[str, Callable[[Fields, Fields, dict[str, str]], Fields], dict[str, str], str]] = {
    "BertTokenizer": ("WordPiece", _word_piece, _BERT, "BertProcessing"),
    "DistilBertTokenizer": ("WordPiece", _word_piece, _BERT, "BertProcessing"),
    "MPNetTokenizer": ("WordPiece", _word_piece, _ROBERTA | {"unk": "[UNK]"}, "RobertaProcessing"),
    "RobertaTokenizer": ("BPE", _byte_pairs, _ROBERTA, "RobertaProcessing"),
    "XLMRobertaTokenizer": ("Unigram", _unigram, _ROBERTA, "RobertaProcessing"),
}


def _class_of(checkpoint: Checkpoint) -> str:
    named = checkpoint.settings(_CONFIG).get("tokenizer_class") or checkpoint.config.get("tokenizer_class")
    name = str(named or _CLASS_OF_TYPE[checkpoint.config["model_type"]]).removesuffix("Fast")
    if name not in (*_CLASSES, *_GENERIC):
        raise checkpoint.unsupported(
            f"the tokenizer {name}", f"{', '.join(_CLASSES)} and a plain tokenizer.json are"
        )
    return name


def gives_segments(checkpoint: Checkpoint) -> bool:
    """Whether the model is told which text of a pair each token is from."""
    names = checkpoint.settings(_CONFIG).get("model_input_names")
    return "token_type_ids" in names if names else _class_of(checkpoint) == "BertTokenizer"


def definition_of(checkpoint: Checkpoint) -> str | None:
    """The contents of the bundle's tokenizer.json, or None if the checkpoint has no vocabulary."""
    name = _class_of(checkpoint)
    checkpoint.require(
        _CONFIG,
        auto_map=None,
        do_basic_tokenize=True,
        never_split=[],
        split_special_tokens=False,
        truncation_side="right",
    )
    if name == "XLMRobertaTokenizer":
        checkpoint.require(_CONFIG, add_prefix_space=True)  # tokenizers 1.0 cannot do without it
    try:
        stored = checkpoint.settings("tokenizer.json") or _from_plain_files(checkpoint, name)
        return json.dumps(_built(checkpoint, name, stored), separators=(",", ":")) if stored else None
    except AttnError:
        raise
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise AttnError(
            f"{checkpoint.name}: the tokenizer's files are damaged ({type(error).__name__}: "
            f"{first_line(error)}). Save the tokenizer again with save_pretrained."
        ) from None


def _from_plain_files(checkpoint: Checkpoint, name: str) -> Fields:
    """Checkpoints that predate tokenizer.json."""

    def lines(file: str) -> list[str]:
        path = checkpoint.files.find(file)
        return path.read_text("utf-8-sig").removesuffix("\n").split("\n") if path else []

    kind = _CLASSES[name][0] if name in _CLASSES else None
    if kind == "WordPiece" and (words := lines("vocab.txt")):
        return {"model": {"vocab": {word.rstrip(): index for index, word in enumerate(words)}}}
    if kind == "BPE" and (merges := lines("merges.txt")):
        merges = [merge for merge in merges if merge and not merge.startswith("#version")]
        return {"model": {"vocab": checkpoint.settings("vocab.json"), "merges": merges}}
    return {}


def _built(checkpoint: Checkpoint, name: str, stored: Fields) -> Fields:
    config = checkpoint.settings(_CONFIG)
    if "added_tokens_decoder" not in config:
        config = config | checkpoint.settings("special_tokens_map.json")
    vocabulary = stored["model"]["vocab"]
    ids = vocabulary if isinstance(vocabulary, dict) else {one[0]: at for at, one in enumerate(vocabulary)}
    kind, steps, defaults, framing = _CLASSES.get(name, (None, None, {}, None))
    given = {role: config.get(f"{role}_token") or defaults.get(role) for role in _ROBERTA}
    special = {role: _token(one)["content"] for role, one in given.items() if one}
    added = _added_tokens(checkpoint, stored, config, [one for one in given.values() if one], ids)
    parts = {key: stored.get(key) for key in ("normalizer", "pre_tokenizer", "post_processor", "model")}
    if steps:
        found = "BPE" if "merges" in stored["model"] else "WordPiece" if ids is vocabulary else "Unigram"
        if found != kind:
            raise checkpoint.unsupported(f"a {name} with a {found} vocabulary", f"one with {kind} is")
        places = {token["content"]: token["id"] for token in added}
        ends = {role: [special[role], places[special[role]]] for role in ("cls", "sep")}
        offsets = {"trim_offsets": True, "add_prefix_space": False} if framing == "RobertaProcessing" else {}
        parts = steps(stored, config, special) | {"post_processor": {"type": framing, **ends, **offsets}}
    return {"version": "1.0", "added_tokens": added, **parts}


def _token(given: str | Fields, **defaults: bool) -> Fields:
    fields = defaults | ({"content": given} if isinstance(given, str) else given)
    return {"content": fields["content"], **{flag: bool(fields.get(flag)) for flag in _FLAGS}}


def _added_tokens(
    checkpoint: Checkpoint, stored: Fields, config: Fields, named: list[Any], ids: dict[str, int]
) -> list[Fields]:
    """The tokens that are found in a text before it is split. Those that are new extend the vocabulary."""
    extra = config.get("extra_special_tokens") or config.get("additional_special_tokens") or []
    special = [
        _token(one, special=True) for one in (*named, *(extra.values() if isinstance(extra, dict) else extra))
    ]
    listed = {token["id"]: _token(token) for token in stored.get("added_tokens", ())}
    if "added_tokens_decoder" in config:
        listed |= {int(at): _token(token) for at, token in config["added_tokens_decoder"].items()}
    else:
        for content, at in checkpoint.settings("added_tokens.json").items():
            is_special = any(content == token["content"] for token in special)
            listed.setdefault(at, _token(content, special=is_special, normalized=not is_special))
    tokens: dict[str, Fields] = {}
    size = len(ids)
    for token in (*(listed[at] for at in sorted(listed)), *special):
        if token["content"] not in tokens:
            tokens[token["content"]] = {"id": ids.get(token["content"], size), **token}
            size += token["content"] not in ids
    return sorted(tokens.values(), key=lambda token: token["id"])
