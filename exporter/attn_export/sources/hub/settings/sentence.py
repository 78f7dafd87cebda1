"""What sentence-transformers saves beside a model."""

from dataclasses import dataclass
from typing import Any

from attn_export.sources.hub.checkpoint import Checkpoint
from attn_runtime.errors import AttnError

_MODULE, _MODEL = "sentence_bert_config.json", "config_sentence_transformers.json"
_POOLING_FLAGS = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max"}
_CHAINS = (["Transformer"], ["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"])


@dataclass(frozen=True)
class Pooling:
    mode: str  # cls, mean or max
    normalize: bool
    width: int | None  # only this many of the values are kept
    max_tokens: int | None  # where sentence-transformers cuts a text


def pooling_of(checkpoint: Checkpoint) -> Pooling | None:
    """A Pooling module is what marks a sentence encoder. Rerankers have a modules.json too."""
    modules = checkpoint.files.json("modules.json")
    if modules is None:
        return None
    try:
        packages, _, kinds = zip(*(module["type"].rpartition(".") for module in modules), strict=True)
        folders = [str(module["path"]) for module in modules]
    except TypeError, KeyError, AttributeError, ValueError:
        raise AttnError(f"{checkpoint.name}: modules.json is damaged. Save the model again.") from None
    if list(kinds) not in _CHAINS or any(one.split(".")[0] != "sentence_transformers" for one in packages):
        found = [module["type"] for module in modules]
        raise checkpoint.unsupported(
            f"the modules {found}", "the stock Transformer, Pooling and Normalize are"
        )
    checkpoint.require(
        _MODULE,
        processing_kwargs={},
        query_length=None,
        document_length=None,
        query_expansion=None,
        model_args={},
        tokenizer_args={},
        config_args={},
    )
    checkpoint.require(_MODEL, default_prompt_name=None)
    if "Pooling" not in kinds:
        return None
    checkpoint.require(_MODULE, transformer_task="feature-extraction")
    longest = checkpoint.settings(_MODULE).get("max_seq_length")
    longest = longest or checkpoint.settings("tokenizer_config.json").get("model_max_length")
    width = checkpoint.settings(_MODEL).get("truncate_dim")
    if width is not None and not _is_count(width):
        raise AttnError(
            f"{checkpoint.name}: {_MODEL} has truncate_dim = {width!r}; expected a positive number."
        )
    mode = _mode(checkpoint, f"{folders[1]}/config.json")
    return Pooling(mode, "Normalize" in kinds, width, longest if _is_count(longest) else None)


def lowers_case(checkpoint: Checkpoint) -> bool:
    """Whether sentence-transformers lower-cases a text, whatever its tokenizer does."""
    has_modules = checkpoint.files.find("modules.json") is not None
    return has_modules and bool(checkpoint.settings(_MODULE).get("do_lower_case"))


def _is_count(value: Any) -> bool:
    return isinstance(value, int) and value > 0


def _mode(checkpoint: Checkpoint, file: str) -> str:
    config = checkpoint.settings(file)
    if not config:
        raise AttnError(
            f"{checkpoint.name} is missing {file}, which modules.json names. Copy the whole folder."
        )
    flags = (
        key.removeprefix("pooling_mode_")
        for key, on in config.items()
        if key.startswith("pooling_mode_") and on
    )
    named = config.get("pooling_mode") or [_POOLING_FLAGS.get(one, one) for one in flags]
    modes = named if isinstance(named, list) else [named]
    if len(modes) != 1 or modes[0] not in _POOLING_FLAGS.values():
        raise checkpoint.unsupported(f"the pooling {modes}", "one of cls, mean and max is")
    return str(modes[0])


def is_cross_encoder(checkpoint: Checkpoint) -> bool:
    marks = {"sbert_ce_default_activation_function", "sentence_transformers"} & checkpoint.config.keys()
    return bool(marks) or checkpoint.settings(_MODEL).get("model_type") == "CrossEncoder"
