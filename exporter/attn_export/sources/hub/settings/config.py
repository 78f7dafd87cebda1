"""The options of config.json that all families know. Any that a family does not know is refused."""

import re

from attn_export.sources.hub.checkpoint import Checkpoint
from attn_runtime.errors import AttnError

FULL, SLIDING = "full_attention", "sliding_attention"

_USUAL = """
    architectures hidden_act hidden_size id2label intermediate_size layer_norm_eps max_position_embeddings
    model_type num_attention_heads num_hidden_layers num_labels problem_type
    sbert_ce_default_activation_function sentence_transformers tie_word_embeddings type_vocab_size vocab_size
"""
_FOR_TRAINING = "dtype finetuning_task gradient_checkpointing initializer_range torch_dtype"
_FOR_GENERATION = """
    begin_suppress_tokens diversity_penalty do_sample early_stopping encoder_no_repeat_ngram_size
    length_penalty max_length min_length no_repeat_ngram_size num_beam_groups num_beams num_return_sequences
    remove_invalid_values repetition_penalty return_dict_in_generate suppress_tokens temperature top_k top_p
    typical_p use_cache
"""
_FOR_THE_LIBRARY = """
    attn_implementation chunk_size_feed_forward directionality is_encoder_decoder label2id name_or_path
    return_dict task_specific_params tf_legacy_loss tie_encoder_decoder tokenizer_class torchscript
    transformers.js_config transformers_version use_bfloat16
"""
_KNOWN = f"{_USUAL} {_FOR_TRAINING} {_FOR_GENERATION} {_FOR_THE_LIBRARY}".split()
_KNOWN_KINDS = re.compile(
    r"^(_|decoder_|pooler_|mask_(time|feature)_|output_(attentions|hidden_states|past|scores)$)"
    r"|dropout|layerdrop|_ids?$"
)
_ONE_VALUE: dict[str, object] = {
    "add_cross_attention": False,
    "auto_map": None,
    "is_decoder": False,
    "position_embedding_type": "absolute",
    "pruned_heads": {},
    "quantization_config": None,
}


def require_known_options(checkpoint: Checkpoint) -> None:
    own = checkpoint.family.options.split()
    fixed = {key: value for key, value in _ONE_VALUE.items() if key not in own} | dict(
        checkpoint.family.fixed
    )
    checkpoint.require(**fixed)
    known = {*_KNOWN, *own, *fixed}
    unknown = [
        f"{key} = {value!r:.40}"
        for key, value in checkpoint.config.items()
        if value is not None and key not in known and not _KNOWN_KINDS.search(key)
    ]
    if unknown:
        raise AttnError(
            f"{checkpoint.name} has options in config.json that are not implemented: {', '.join(unknown)}. "
            "If they do not change what the model computes, delete them in a copy of the folder."
        )


def layer_types(checkpoint: Checkpoint, usual: list[str]) -> list[str]:
    """FULL or SLIDING for each block. Older configs have no such list, and follow the `usual` pattern."""
    kinds = checkpoint.config.get("layer_types") or usual
    if not (
        isinstance(kinds, list) and len(kinds) == len(usual) and all(one in (FULL, SLIDING) for one in kinds)
    ):
        raise checkpoint.unsupported(
            f"layer_types = {kinds!r:.80}",
            f"expected {FULL} or {SLIDING} for each of its {len(usual)} blocks",
        )
    return kinds
