"""The model families, and the opening of a checkpoint as one of them. No TensorFlow is needed for it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from attn_export.sources.hub.architecture import Architecture, Encoder, TokenEmbeddings
from attn_export.sources.hub.checkpoint import Checkpoint, Family, unsupported
from attn_export.sources.hub.families import (
    bert,
    dinov2,
    distilbert,
    gemma3,
    gpt2,
    llama,
    mistral,
    modernbert,
    mpnet,
    qwen2,
    qwen3,
    roberta,
    vit,
    whisper,
)
from attn_export.sources.hub.files import Files
from attn_export.sources.hub.settings.config import require_known_options
from attn_export.sources.hub.settings.sentence import pooling_of
from attn_runtime.errors import AttnError

# By the model_type in config.json.
FAMILIES: dict[str, Family] = {
    "bert": bert.FAMILY,
    "dinov2": dinov2.FAMILY,
    "distilbert": distilbert.FAMILY,
    "gemma3_text": gemma3.FAMILY,
    "gpt2": gpt2.FAMILY,
    "llama": llama.FAMILY,
    "mistral": mistral.FAMILY,
    "modernbert": modernbert.FAMILY,
    "mpnet": mpnet.FAMILY,
    "qwen2": qwen2.FAMILY,
    "qwen3": qwen3.FAMILY,
    "roberta": roberta.FAMILY,
    "vit": vit.FAMILY,
    "whisper": whisper.FAMILY,
    "xlm-roberta": roberta.XLM_FAMILY,
}


@contextmanager
def opened(name: str) -> Iterator[Checkpoint]:
    files = Files.of(name)
    if (files.folder / "adapter_config.json").is_file():
        raise AttnError(
            f"{name} has an adapter_config.json; expected a whole model. Merge the adapter with peft's "
            "merge_and_unload, and save the result in a new folder."
        )
    config = files.json("config.json")
    if not isinstance(config, dict):
        raise AttnError(
            f"{name} has no config.json; expected a Hugging Face checkpoint as save_pretrained writes it."
        )
    kind = config.get("model_type")
    if not isinstance(kind, str) or kind not in FAMILIES:
        raise unsupported(name, f"the model type {kind!r}", f"{', '.join(FAMILIES)} are")
    with ExitStack() as open_files:
        yield Checkpoint(files, config, FAMILIES[kind], open_files)


def describe(checkpoint: Checkpoint, is_whole: bool = True) -> Architecture:
    """Its architecture, or a refusal. No weights are read, or downloaded."""
    require_known_options(checkpoint)
    model, classes = checkpoint.family.describe(checkpoint), checkpoint.family.classes
    # A class of another name has a `forward` of its own, but sentence-transformers runs the bare encoder.
    is_text = isinstance(model, Encoder) and isinstance(model.embeddings, TokenEmbeddings)
    if (
        is_whole
        and not (is_text and pooling_of(checkpoint))
        and checkpoint.architecture not in ("", *classes)
    ):
        raise checkpoint.unsupported(
            f"the class {checkpoint.architecture}", f"those known are {', '.join(classes)}"
        )
    return model
