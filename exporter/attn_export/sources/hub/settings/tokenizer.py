"""The tokenizer that transformers would build.

For a named class, such as BertTokenizer, it takes only the vocabulary from tokenizer.json. The steps come
from the class and from tokenizer_config.json. `_has_own_splitting` is the one exception that we make.
"""

import json
from collections.abc import Callable
from typing import Any

from attn_export.sources.hub.checkpoint import Checkpoint
from attn_export.sources.hub.settings.sentence import lowers_case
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
_GPT2 = dict.fromkeys(("bos", "eos", "unk"), "<|endoftext|>")
_LLAMA = {role: _ROBERTA[role] for role in ("bos", "eos", "unk")}
_QWEN = dict.fromkeys(("eos", "unk", "pad"), "<|endoftext|>")
_GEMMA = {role: f"<{role}>" for role in ("bos", "eos", "unk", "pad", "mask")}
_GENERIC = ("PreTrainedTokenizer", "TokenizersBackend")
_LOWERCASE = {"type": "Lowercase"}
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_QWEN_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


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


def _qwen(stored: Fields, config: Fields, special: dict[str, str]) -> Fields:
    steps = _byte_pairs(stored, config, special)
    split = {"type": "Split", "pattern": {"Regex": _QWEN_SPLIT}, "behavior": "Isolated", "invert": False}
    both = [split, steps["pre_tokenizer"] | {"use_regex": False}]
    return steps | {
        "normalizer": {"type": "NFC"},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": both},
    }


def _gemma(stored: Fields, config: Fields, special: dict[str, str]) -> Fields:
    spaces = {"type": "Replace", "pattern": {"String": " "}, "content": "\u2581"}
    model = _sentence_pieces(stored, config, special)["model"] | {"unk_token": special["unk"]}
    return {"normalizer": spaces, "pre_tokenizer": None, "model": model}


def _sentence_pieces(stored: Fields, config: Fields, special: dict[str, str]) -> Fields:
    scheme = (
        "never" if config.get("add_prefix_space") is False else "always" if config.get("legacy") else "first"
    )
    model = _byte_pairs(stored, config, special)["model"]
    return {
        "normalizer": None,
        "pre_tokenizer": {
            "type": "Metaspace",
            "replacement": "\u2581",
            "prepend_scheme": scheme,
            "split": False,
        },
        "model": model | {"fuse_unk": True, "byte_fallback": True},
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
# With no framing of its own, it takes that of tokenizer.json.
_CLASSES: dict[str, tuple[str, Callable[[Fields, Fields, dict[str, str]], Fields], dict[str, str], str]] = {
    "BertTokenizer": ("WordPiece", _word_piece, _BERT, "BertProcessing"),
    "DistilBertTokenizer": ("WordPiece", _word_piece, _BERT, "BertProcessing"),
    "MPNetTokenizer": ("WordPiece", _word_piece, _ROBERTA | {"unk": "[UNK]"}, "RobertaProcessing"),
    "RobertaTokenizer": ("BPE", _byte_pairs, _ROBERTA, "RobertaProcessing"),
    "XLMRobertaTokenizer": ("Unigram", _unigram, _ROBERTA, "RobertaProcessing"),
    "GPT2Tokenizer": ("BPE", _byte_pairs, _GPT2, ""),
    "LlamaTokenizer": ("BPE", _sentence_pieces, _LLAMA, ""),
    "Qwen2Tokenizer": ("BPE", _qwen, _QWEN, ""),
    "GemmaTokenizer": ("BPE", _gemma, _GEMMA, ""),
    "WhisperTokenizer": ("BPE", _byte_pairs, _GPT2, ""),
}


def _class_of(checkpoint: Checkpoint) -> str:
    if checkpoint.family.has_own_tokenizer:
        return _GENERIC[0]
    named = checkpoint.settings(_CONFIG).get("tokenizer_class") or checkpoint.config.get("tokenizer_class")
    name = str(named or checkpoint.family.tokenizer).removesuffix("Fast")
    if name not in (*_CLASSES, *_GENERIC):
        raise checkpoint.unsupported(
            f"the tokenizer {name}", f"{', '.join(_CLASSES)} and a plain tokenizer.json are"
        )
    if name == "LlamaTokenizer":  # some checkpoints name it for a vocabulary of another kind
        steps = json.dumps(checkpoint.settings("tokenizer.json").get("pre_tokenizer"))
        return _GENERIC[0] if '"ByteLevel"' in steps else name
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


def _config(checkpoint: Checkpoint) -> Fields:
    config = checkpoint.settings(_CONFIG)
    return (
        config
        if "added_tokens_decoder" in config
        else config | checkpoint.settings("special_tokens_map.json")
    )


def _named_tokens(config: Fields, name: str) -> Fields:
    """Role -> a string, or the fields of an added token."""
    defaults = _CLASSES[name][2] if name in _CLASSES else {}
    return {role: one for role in _ROBERTA if (one := config.get(f"{role}_token") or defaults.get(role))}


def special_tokens(checkpoint: Checkpoint) -> dict[str, str]:
    """By the names that a chat template knows them by, such as eos_token."""
    named = _named_tokens(_config(checkpoint), _class_of(checkpoint))
    return {f"{role}_token": _token(one)["content"] for role, one in named.items()}


def _has_own_splitting(name: str, stored: Fields) -> bool:
    """Many models borrow GPT-2's class for a tokenizer with more steps, as SmolLM2 does to split digits.

    transformers 5 drops those steps, but the model was trained with them.
    """
    return name == "GPT2Tokenizer" and (stored.get("pre_tokenizer") or {}).get("type") == "Sequence"


def _built(checkpoint: Checkpoint, name: str, stored: Fields) -> Fields:
    config = _config(checkpoint)
    vocabulary = stored["model"]["vocab"]
    ids = vocabulary if isinstance(vocabulary, dict) else {one[0]: at for at, one in enumerate(vocabulary)}
    kind, steps, _, framing = _CLASSES.get(name, (None, None, {}, None))
    given = _named_tokens(config, name)
    special = {role: _token(one)["content"] for role, one in given.items()}
    added = _added_tokens(checkpoint, stored, config, list(given.values()), ids)
    places = {token["content"]: token["id"] for token in added}
    parts = {key: stored.get(key) for key in ("normalizer", "pre_tokenizer", "post_processor", "model")}
    if steps and not _has_own_splitting(name, stored):
        found = "BPE" if "merges" in stored["model"] else "WordPiece" if ids is vocabulary else "Unigram"
        if found != kind:
            raise checkpoint.unsupported(f"a {name} with a {found} vocabulary", f"one with {kind} is")
        parts |= steps(stored, config, special)
    if lowers_case(checkpoint):
        normalizer = parts["normalizer"]
        others = normalizer.get("normalizers", [normalizer]) if normalizer else []
        if _LOWERCASE not in others:
            parts["normalizer"] = {"type": "Sequence", "normalizers": [_LOWERCASE, *others]}
    if framing:
        ends = {role: [special[role], places[special[role]]] for role in ("cls", "sep")}
        offsets = {"trim_offsets": True, "add_prefix_space": False} if framing == "RobertaProcessing" else {}
        parts["post_processor"] = {"type": framing, **ends, **offsets}
    elif "post_processor" not in stored:  # transformers heeds these two only where there is no tokenizer.json
        before, after = (
            [special[role]] if config.get(f"add_{role}_token") else [] for role in ("bos", "eos")
        )
        parts["post_processor"] = _template(before, after, places)
    return {"version": "1.0", "added_tokens": added, **parts}


def _template(before: list[str], after: list[str], places: dict[str, int]) -> Fields:
    def framed(text: str, segment: int) -> list[Fields]:
        steps = [("SpecialToken", one) for one in before] + [("Sequence", text)]
        steps += [("SpecialToken", one) for one in after]
        return [{kind: {"id": name, "type_id": segment}} for kind, name in steps]

    return {
        "type": "TemplateProcessing",
        "single": framed("A", 0),
        "pair": framed("A", 0) + framed("B", 1),
        "special_tokens": {one: {"id": one, "ids": [places[one]], "tokens": [one]} for one in before + after},
    }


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
