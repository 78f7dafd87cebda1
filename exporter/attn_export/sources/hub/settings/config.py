"""The classes and the options of config.json that are known."""

from __future__ import annotations

import re
from collections.abc import Sequence

from attn_export.sources.hub.checkpoint import Checkpoint
from attn_runtime.errors import AttnError

_IMPLEMENTED = """
    activation activation_function architectures d_model dim encoder_attention_heads encoder_layers
    hidden_act hidden_size id2label image_size layer_norm_eps max_source_positions model_type n_heads
    n_layers num_attention_heads num_hidden_layers num_mel_bins patch_size problem_type
    sbert_ce_default_activation_function sentence_transformers
"""
_SHOWN_BY_TENSORS = """
    encoder_ffn_dim hidden_dim intermediate_size max_position_embeddings mlp_ratio num_channels num_labels
    qkv_bias sinusoidal_pos_embds type_vocab_size vocab_size
"""
_FOR_TRAINING = """
    apply_spec_augment drop_path_rate finetuning_task gradient_checkpointing init_std initializer_range
    layerscale_value tie_weights_ tie_word_embeddings torch_dtype dtype use_mask_token
"""
_FOR_OTHER_HEADS = """
    apply_layernorm classifier_proj_size encoder_stride is_encoder_decoder max_target_positions
    median_filter_width out_features out_indices reshape_hidden_states scale_embedding stage_names
    tie_encoder_decoder use_weighted_layer_sum
"""
_FOR_GENERATION = """
    begin_suppress_tokens diversity_penalty do_sample early_stopping encoder_no_repeat_ngram_size
    length_penalty max_length min_length no_repeat_ngram_size num_beam_groups num_beams num_return_sequences
    remove_invalid_values repetition_penalty return_dict_in_generate suppress_tokens temperature top_k top_p
    typical_p use_cache
"""
_FOR_THE_LIBRARY = """
    attn_implementation chunk_size_feed_forward directionality label2id name_or_path return_dict
    task_specific_params tf_legacy_loss tokenizer_class torchscript transformers_version use_bfloat16
"""
_KNOWN = {
    *(_IMPLEMENTED + _SHOWN_BY_TENSORS + _FOR_TRAINING).split(),
    *(_FOR_OTHER_HEADS + _FOR_GENERATION + _FOR_THE_LIBRARY).split(),
}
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
    "relative_attention_num_buckets": 32,
    "use_swiglu_ffn": False,
}


def require_known_options(checkpoint: Checkpoint, own: Sequence[str] = (), **one_value: object) -> None:
    """A family may know options of its `own`, and others at only one value."""
    fixed = {key: value for key, value in _ONE_VALUE.items() if key not in own} | one_value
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


def require_class(checkpoint: Checkpoint, prefix: str, heads: Sequence[str]) -> None:
    """A class of another name has a `forward` of its own, whatever its tensors are called."""
    known = [f"{prefix}Model", *(f"{prefix}For{head}" for head in heads)]
    if checkpoint.architecture not in ("", *known):
        raise checkpoint.unsupported(f"the class {checkpoint.architecture}", f"{', '.join(known)} are")
