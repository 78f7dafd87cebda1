"""Tiny language models, tokenizers and chat templates. recorded/record.py ran them through transformers."""

import json
import string
from types import SimpleNamespace

from tests.checkpoints import RECORDED, write_checkpoint
from tests.preprocessors import TEXTS

END = "<|endoftext|>"
WRITTEN_TEXTS = [
    *TEXTS,
    " the  cat   12 345",
    f"<s>the cat</s> the cat{END}the{END} \ncat",
    "the</s>  the<s> ",
    " ",
    "Steps:\n\n1. the cat",
]
PROMPTS = ["the cat sat", "Un café, \u732b"]
QUESTION = "What is the capital of France?"
REAL_CHATS = [
    [{"role": "user", "content": QUESTION}],
    [
        {"role": "system", "content": "Answer in one short sentence."},
        {"role": "user", "content": QUESTION},
        {"role": "assistant", "content": "The capital of France is Paris."},
        {"role": "user", "content": "And of Italy?"},
    ],
]
CHATS = [
    [{"role": "user", "content": " the <cat> é "}],
    [
        {"role": "system", "content": "Be"},
        {"role": "user", "content": "a"},
        {"role": "assistant", "content": "b"},
        {"role": "user", "content": "c"},
    ],
]
TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:{{ m.content }}\n{% endfor %}a:"
# It uses what transformers adds to Jinja, and leans on its handling of white space.
RICH_TEMPLATE = """\
{% set seen = namespace(count=0) %}
{% for message in messages %}
    {% if message.role == 'system' %}{% continue %}{% endif %}
    {% if message.role not in ('user', 'assistant') %}{{ raise_exception('No such role') }}{% endif %}
    {% set seen.count = seen.count + 1 %}
    {% generation %}{{ message | tojson }} {{ message['content'] | trim }}{{ eos_token }}{% endgeneration %}

{% endfor %}
{{ seen.count }} {{ tools is none }} {{ strftime_now('%%') }} {{ pad_token }}{{ unk_token }}
{% if add_generation_prompt %}>{% endif %}
"""


def _numbered(words, start=0):
    return {word: index for index, word in enumerate(words, start)}


def _file(model, **parts):
    steps = ("truncation", "padding", "normalizer", "pre_tokenizer", "post_processor", "decoder")
    model = {"type": "BPE", **model}
    return {
        "tokenizer.json": {"version": "1.0", "added_tokens": [], **dict.fromkeys(steps), "model": model}
        | parts
    }


def _merges(space):
    pairs = ("t h", "th e", "_ the", "a t", "c at", "_ cat", "_ _")
    return [pair.replace("_", space).split() for pair in pairs]


def _added(contents, vocabulary):
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return [{"id": vocabulary[one], "content": one, **flags, "special": True} for one in contents]


_BYTES = [chr(one) for one in (*range(33, 127), *range(161, 173), *range(174, 324))]
_BYTE_MERGES = [*_merges("Ġ"), ["1", "2"]]
_BYTE_WORDS = _numbered([*_BYTES, *map("".join, _BYTE_MERGES), END])
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
_GPT2 = _file(
    {"vocab": _BYTE_WORDS, "merges": _BYTE_MERGES},
    added_tokens=_added([END], _BYTE_WORDS),
    pre_tokenizer=_BYTE_LEVEL,
    decoder=_BYTE_LEVEL,
)
_DIGITS = {"type": "Sequence", "pretokenizers": [{"type": "Digits", "individual_digits": True}, _BYTE_LEVEL]}
_SMOLLM = {"tokenizer.json": _GPT2["tokenizer.json"] | {"pre_tokenizer": _DIGITS}}
_PLAIN_GPT2 = {"vocab.json": _BYTE_WORDS, "merges.txt": "\n".join(map(" ".join, _BYTE_MERGES))}

_SPECIAL = ["<unk>", "<s>", "</s>"]
_FALLBACK = [f"<0x{one:02X}>" for one in range(256)]
_PIECES = _numbered([*_SPECIAL, *_FALLBACK, "▁", *string.ascii_letters, *map("".join, _merges("▁"))])
_TO_MARK, _TO_SPACE = ({"type": "Replace", "pattern": {"String": a}, "content": b} for a, b in (" ▁", "▁ "))
_STRIP = {"type": "Strip", "content": " ", "start": 1, "stop": 0}


def _framing(*tokens, vocabulary):
    steps = [{"Sequence" if one == "A" else "SpecialToken": {"id": one, "type_id": 0}} for one in tokens]
    return {
        "type": "TemplateProcessing",
        "single": steps,
        "pair": [*steps, {"Sequence": {"id": "B", "type_id": 1}}],
        "special_tokens": {
            one: {"id": one, "ids": [vocabulary[one]], "tokens": [one]} for one in tokens if one != "A"
        },
    }


_LLAMA = _file(  # in the form of Llama 2's
    {"vocab": _PIECES, "merges": _merges("▁"), "unk_token": "<unk>", "fuse_unk": True, "byte_fallback": True},
    added_tokens=_added(_SPECIAL, _PIECES),
    normalizer={"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, _TO_MARK]},
    post_processor=_framing("<s>", "A", vocabulary=_PIECES),
    decoder={"type": "Sequence", "decoders": [_TO_SPACE, {"type": "ByteFallback"}, {"type": "Fuse"}, _STRIP]},
)
_TASKS = _numbered(["<|startoftranscript|>", "<|notimestamps|>"], len(_BYTE_WORDS))
_WHISPER = {
    "tokenizer.json": _SMOLLM["tokenizer.json"]
    | {
        "added_tokens": _added([END, *_TASKS], _BYTE_WORDS | _TASKS),
        "post_processor": _framing(*_TASKS, "A", END, vocabulary=_BYTE_WORDS | _TASKS),
    }
}
_NAMED = {"tokenizer_class": "LlamaTokenizer"}
_ENDS = {"bos_token": "<s>", "eos_token": "</s>"}
_GEMMA = {
    "tokenizer_class": "GemmaTokenizer",
    **dict.fromkeys(("unk_token", "pad_token", "mask_token"), "<unk>"),
}
_NEW = {str(len(_PIECES)): {"content": "newcat", "normalized": False, "special": False}}

# Name -> the model's type, its files, and its tokenizer_config.json.
WRITING_TOKENIZERS = {
    "gpt2": ("gpt2", _GPT2, {}),
    "gpt2 in plain files": ("gpt2", _PLAIN_GPT2, {"add_bos_token": True, "add_prefix_space": True}),
    "whisper": ("whisper", _WHISPER, {}),
    "smollm": ("llama", _SMOLLM, {"tokenizer_class": "GPT2Tokenizer", "add_bos_token": True}),
    "byte-level llama": ("llama", _SMOLLM, _NAMED | {"eos_token": END}),
    "llama": ("llama", _LLAMA, _NAMED | {"chat_template": TEMPLATE}),
    "legacy llama": ("llama", _LLAMA, _NAMED | {"legacy": True}),
    "llama with no space": ("llama", _LLAMA, _NAMED | {"add_prefix_space": False}),
    "llama with a new word": ("llama", _LLAMA, _NAMED | {"added_tokens_decoder": _NEW}),
    "llama with no class": ("llama", _LLAMA, _ENDS),
    "mistral": ("mistral", _LLAMA, _NAMED | _ENDS),
    "qwen3": ("qwen3", _GPT2, {"tokenizer_class": "Qwen2Tokenizer", "unk_token": None}),
    "gemma3": ("gemma3_text", _LLAMA, _GEMMA | _ENDS | {"chat_template": TEMPLATE}),
}

CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Each does something that published templates do.
CHAT_TEMPLATES = {
    "chatml": CHATML,
    "trimmed": "{% for m in messages %}{{ (bos_token + m.role + ' ' + m.content | trim) | trim }}"
    "{{ eos_token }}{% endfor %}",
    "json": "{% for m in messages %}<|im_start|>{{ m | tojson }}{{ m | tojson(ensure_ascii=true) }}{{ m }}"
    "<|im_end|>{% endfor %}",
    "thinking": "{% for m in messages %}<|im_start|>{{ m.role }} {% if m.role == 'assistant' and '</think>' "
    "in m.content %}<think></think>{{ m.content.split('</think>')[-1].lstrip() }}{% else %}"
    "{{ m.content | replace('/quiet', '') }}{% endif %}<|im_end|>{% endfor %}",
    "built": "{% for m in messages %}{{ '<|' + m.role + '|>' + m.content }}<|end|>{% endfor %}<|assistant|>",
    "joined": "<|im_start|>{{ messages | map(attribute='content') | map('trim') | join }}<|im_end|>",
    "inspected": "{% macro text(m) %}{{ m.content }}{% endmacro %}{% for m in messages %}"
    "{% if '/quiet' in text(m) %}<think></think>{% endif %}{{ m.content.replace(';', '<|end|>') }}<|im_end|>"
    "{% endfor %}",
}
CHAT_TOKENIZERS = ("gpt2", "llama", "legacy llama", "mistral")
CONTROLS = ["<|im_start|>", "<|im_end|>", "<|user|>", "<|assistant|>", "<|end|>", "<think>", "</think>"]
ORDINARY_CHATS = [
    *CHATS,
    [
        {"role": "user", "content": "/quiet is a <b> newcat;  |> 12", "name": "end"},
        {"role": "assistant", "content": "\U00020000 im_end"},
        {"role": "user", "content": ""},
    ],
]


def write_chat_tokenizer(folder, name, template=CHATML):
    """Only the first of its new tokens is special, and the last is a word."""
    size = len(WRITING_TOKENIZERS[name][1]["tokenizer.json"]["model"]["vocab"])
    added = {
        at: {"content": one, "special": at == size, "normalized": False, "rstrip": one == "<|end|>"}
        for at, one in enumerate([*CONTROLS, "newcat"], size)
    }
    config = WRITING_TOKENIZERS[name][2] | {"added_tokens_decoder": added, "chat_template": template}
    (write_tokenizer(folder, name) / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def write_tokenizer(folder, name):
    kind, files, config = WRITING_TOKENIZERS[name]
    folder.mkdir(parents=True, exist_ok=True)
    files = files | {"tokenizer_config.json": config}
    if not (folder / "config.json").exists():
        files["config.json"] = {"model_type": kind}
    for file, content in files.items():
        (folder / file).write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")
    return folder


def recorded_decoders():
    return json.loads((RECORDED / "decoders.json").read_text())


def decoder(folder, name, **config):
    """gpt2, llama, qwen3 and gemma3 have tokenizers."""
    description = recorded_decoders()["checkpoints"][name]
    description["files"]["config.json"] |= config
    return with_tokenizer(write_checkpoint(folder / name, description), name)


def with_tokenizer(folder, name):
    return write_tokenizer(folder, name) if name in ("gpt2", "llama", "qwen3", "gemma3") else folder


def writes(ids):
    """Stands in for the decoding of a model that writes these tokens, and then finds its context full."""
    return SimpleNamespace(tokens_after=lambda prompt: (one for one in ids), is_complete=False)
