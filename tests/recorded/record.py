"""Record the outputs that the tests pin. Needs torch, transformers and sentence-transformers.

Run from the project's root: python -m tests.recorded.record
"""

import json
import tempfile
from itertools import product
from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers as hf
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from sentence_transformers import SentenceTransformer

from tests import decoders
from tests.checkpoints import RECORDED, SENTENCES, checkpoint, seeded, write_checkpoint
from tests.lowering import LOWERED, write_lowering_encoder
from tests.preprocessors import (
    PAIRS,
    PICTURE_SIZES,
    PROCESSORS,
    TEXTS,
    TOKENIZERS,
    picture,
    write_processor,
    write_tokenizer,
)

SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT = SIZES | {"vocab_size": 160, "intermediate_size": 128, "max_position_embeddings": 34}
DISTIL = {
    "dim": 64,
    "n_layers": 2,
    "n_heads": 4,
    "hidden_dim": 128,
    "vocab_size": 160,
    "max_position_embeddings": 32,
}
IMAGE = SIZES | {"image_size": 24, "patch_size": 8}
AUDIO = {
    "d_model": 64,
    "encoder_layers": 2,
    "encoder_attention_heads": 4,
    "encoder_ffn_dim": 128,
    "num_mel_bins": 8,
}
AUDIO |= {"max_source_positions": 12, "decoder_layers": 0, "max_target_positions": 4, "vocab_size": 8}
AUDIO |= dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 0)
LABELS = {"id2label": {0: "bad", 1: "fair", 2: "good"}}
CROP = {"preprocessor_config.json": {"crop_size": {"height": 32, "width": 32}, "image_mean": [0.5] * 3}}


def pooling(mode, *more):
    kinds = [("Transformer", ""), ("Pooling", "1_Pooling"), *((kind, f"2_{kind}") for kind in more)]
    modules = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for kind, path in kinds]
    return {"modules.json": modules, "1_Pooling/config.json": {f"pooling_mode_{mode}": True}}


# The keys of answerdotai/ModernBERT-base, as transformers 4 wrote them.
MODERN = TEXT | {"num_hidden_layers": 3, "local_attention": 6, "global_attn_every_n_layers": 2}
MODERN |= {"pad_token_id": 0, "bos_token_id": 2, "cls_token_id": 2, "eos_token_id": 3, "sep_token_id": 3}
PUBLISHED_MODERN = MODERN | {
    "model_type": "modernbert", "architectures": ["ModernBertForMaskedLM"], "attention_bias": False,
    "attention_dropout": 0.0, "classifier_activation": "gelu", "classifier_bias": False,
    "classifier_dropout": 0.0, "classifier_pooling": "mean", "decoder_bias": True,
    "deterministic_flash_attn": False, "embedding_dropout": 0.0, "global_rope_theta": 1600.0,
    "gradient_checkpointing": False, "hidden_activation": "gelu", "initializer_cutoff_factor": 2.0,
    "initializer_range": 0.02, "layer_norm_eps": 1e-05, "local_rope_theta": 100.0, "mlp_bias": False,
    "mlp_dropout": 0.0, "norm_bias": False, "norm_eps": 1e-05, "position_embedding_type": "absolute",
    "reference_compile": None, "sparse_pred_ignore_index": -100, "sparse_prediction": False,
    "tie_word_embeddings": True, "torch_dtype": "float32",
}  # fmt: skip
MODERN_BIASES = dict.fromkeys(("attention_bias", "classifier_bias", "mlp_bias", "norm_bias"), True)
TINY = {
    "bert": (hf.BertModel, TEXT | {"hidden_act": "gelu_new"}, {}),
    "bert-mean": (hf.BertModel, TEXT, pooling("mean_tokens", "Normalize")),
    "bert-cls": (hf.BertModel, TEXT, pooling("cls_token")),
    "bert-max": (hf.BertModel, TEXT, pooling("max_tokens")),
    "bert-labels": (hf.BertForSequenceClassification, TEXT | LABELS, {}),
    "bert-tokens": (hf.BertForTokenClassification, TEXT | LABELS, {}),
    "distilbert": (hf.DistilBertForSequenceClassification, DISTIL | LABELS, {}),
    "roberta": (hf.RobertaForSequenceClassification, TEXT | LABELS | {"type_vocab_size": 1}, {}),
    "vit": (hf.ViTForImageClassification, IMAGE | LABELS | {"intermediate_size": 128}, {}),
    "dinov2": (hf.Dinov2Model, IMAGE | {"image_size": 48, "mlp_ratio": 2}, CROP),
    "dinov2-labels": (hf.Dinov2ForImageClassification, IMAGE | LABELS | {"mlp_ratio": 2}, {}),
    "whisper": (hf.WhisperModel, AUDIO, {}),
    "bert-reranker": (hf.BertForSequenceClassification, TEXT | {"num_labels": 1, "hidden_act": "silu"}, {}),
    "bert-spans": (hf.BertForQuestionAnswering, TEXT, {}),
    "xlm-roberta": (hf.XLMRobertaForTokenClassification, TEXT | LABELS | {"type_vocab_size": 1}, {}),
    "mpnet": (hf.MPNetModel, TEXT | {"max_position_embeddings": 162}, {}),
    "mpnet-labels": (hf.MPNetForSequenceClassification, TEXT | LABELS, {}),
    "vit-wide": (
        hf.ViTModel,
        IMAGE | {"image_size": [16, 26], "patch_size": [8, 4], "intermediate_size": 128},
        {},
    ),
    "dinov2-wide": (
        hf.Dinov2Model,
        IMAGE | {"mlp_ratio": 2},
        {"preprocessor_config.json": {"crop_size": [16, 34]}},
    ),
    "modernbert-mean": (hf.ModernBertForMaskedLM, PUBLISHED_MODERN, pooling("mean_tokens", "Normalize")),
    "modernbert-reranker": (
        hf.ModernBertForSequenceClassification,
        PUBLISHED_MODERN
        | {"architectures": ["ModernBertForSequenceClassification"], "id2label": {0: "score"}},
        {},
    ),
    "modernbert-labels": (hf.ModernBertForSequenceClassification, MODERN | LABELS | MODERN_BIASES, {}),
    "modernbert-tokens": (hf.ModernBertForTokenClassification, MODERN | LABELS, {}),
    "modernbert-spans": (hf.ModernBertForQuestionAnswering, MODERN, {}),
}
IMAGE_SIZES = {"dinov2": (32, 32), "vit-wide": (16, 26), "dinov2-wide": (16, 34)}
GPT2 = {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 48, "vocab_size": 272}
LLAMA = SIZES | {"vocab_size": 320, "intermediate_size": 96, "max_position_embeddings": 48}
GROUPED = LLAMA | {"num_key_value_heads": 2}
LLAMA_3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 32}
LLAMA_3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
# The keys of Qwen/Qwen3-0.6B and of google/gemma-3-1b-it, as transformers 4 wrote them.
PUBLISHED = {
    "attention_bias": False, "attention_dropout": 0.0, "head_dim": 32, "initializer_range": 0.02,
    "rms_norm_eps": 1e-06, "rope_scaling": None, "rope_theta": 1000, "torch_dtype": "float32",
    "use_cache": True,
}  # fmt: skip
QWEN_3 = GROUPED | PUBLISHED | {
    "model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"], "bos_token_id": 264, "eos_token_id": 264,
    "hidden_act": "silu", "max_window_layers": 2, "sliding_window": None, "tie_word_embeddings": True,
    "use_sliding_window": False,
}  # fmt: skip
GEMMA = LLAMA | {"num_hidden_layers": 3, "sliding_window": 8, "sliding_window_pattern": 2, "head_dim": 32}
GEMMA_3 = GEMMA | PUBLISHED | {
    "model_type": "gemma3_text", "architectures": ["Gemma3ForCausalLM"], "attn_logit_softcapping": None,
    "bos_token_id": 1, "cache_implementation": "hybrid", "eos_token_id": [2, 7],
    "final_logit_softcapping": None,
    "hidden_activation": "gelu_pytorch_tanh", "num_key_value_heads": 1, "pad_token_id": 0,
    "query_pre_attn_scalar": 24, "rope_local_base_freq": 100,
    "rope_scaling": {"rope_type": "linear", "factor": 2.0},
}  # fmt: skip
DECODERS = {
    "gpt2": (hf.GPT2LMHeadModel, GPT2 | {"bos_token_id": 264, "eos_token_id": 264}),
    "gpt2-untied": (
        hf.GPT2LMHeadModel,
        GPT2 | {"tie_word_embeddings": False, "n_inner": 80, "activation_function": "relu"},
    ),
    "llama": (hf.LlamaForCausalLM, GROUPED),
    "llama-3": (hf.LlamaForCausalLM, GROUPED | {"rope_parameters": LLAMA_3, "tie_word_embeddings": True}),
    "llama-biased": (
        hf.LlamaForCausalLM,
        LLAMA
        | {
            "attention_bias": True,
            "mlp_bias": True,
            "head_dim": 8,
            "hidden_act": "gelu",
            "rms_norm_eps": 0.01,
        }
        | {"rope_parameters": {"rope_type": "linear", "rope_theta": 100.0, "factor": 2.0}},
    ),
    "mistral": (hf.MistralForCausalLM, LLAMA | {"num_key_value_heads": 1, "sliding_window": 10}),
    "qwen2": (hf.Qwen2ForCausalLM, GROUPED | {"tie_word_embeddings": True}),
    "qwen3": (hf.Qwen3ForCausalLM, QWEN_3),
    "qwen3-biased": (hf.Qwen3ForCausalLM, GROUPED | {"head_dim": 8, "attention_bias": True}),
    "gemma3": (hf.Gemma3ForCausalLM, GEMMA_3),
    "gemma3-capped": (
        hf.Gemma3ForCausalLM,
        GEMMA | {"num_key_value_heads": 2, "query_pre_attn_scalar": 32, "final_logit_softcapping": 3.0},
    ),
}
REAL_DECODERS = ("distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")
REAL = {
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": hf.AutoModelForSequenceClassification,
    "dslim/bert-base-NER": hf.AutoModelForTokenClassification,
    "google-bert/bert-base-uncased": hf.AutoModel,
    "FacebookAI/roberta-base": hf.AutoModel,
    "answerdotai/ModernBERT-base": hf.AutoModel,
    "FacebookAI/xlm-roberta-base": hf.AutoModel,
    "cross-encoder/ms-marco-MiniLM-L6-v2": hf.AutoModelForSequenceClassification,
    "distilbert/distilbert-base-cased-distilled-squad": hf.AutoModelForQuestionAnswering,
    "google/vit-base-patch16-224": hf.AutoModelForImageClassification,
    "facebook/dinov2-small": hf.AutoModel,
    "openai/whisper-tiny": hf.AutoModel,
}


def inputs_for(config, size):
    if config.model_type == "whisper":
        return {
            "input_features": seeded("audio", (2, config.num_mel_bins, 2 * config.max_source_positions)) * 9
        }
    if hasattr(config, "patch_size"):
        return {"pixel_values": seeded("image", (2, 3, *size)) * size[0]}
    length = 160 if config.max_position_embeddings == 162 else 12  # past MPNet's farthest distance
    mask = (np.arange(length) < [[length], [7]]).astype(np.int64)
    ids = np.where(mask, np.random.RandomState(0).randint(5, 160, (2, length)), config.pad_token_id)
    return {"input_ids": ids, "attention_mask": mask}


def outputs_of(model, inputs):
    encoder = model.encoder if model.config.model_type == "whisper" else model
    encoder = model.base_model if isinstance(model, hf.ModernBertForMaskedLM) else encoder
    result = encoder.eval()(**{name: torch.tensor(array) for name, array in inputs.items()})
    if "start_logits" in result:
        return {"logits": torch.stack([result.start_logits, result.end_logits], -1).numpy()}
    name = "logits" if "logits" in result else "last_hidden_state"
    return {name: result[name].numpy()} | (
        {"embedding": result.pooler_output.numpy()} if isinstance(model, hf.Dinov2Model) else {}
    )


def pooled(name, hidden, mask):
    if name.endswith("-mean"):
        mean = (hidden * mask[..., None]).sum(1)
        return mean / np.linalg.norm(mean, axis=1, keepdims=True)
    return hidden[:, 0] if name == "bert-cls" else np.where(mask[..., None], hidden, -np.inf).max(1)


def record_tiny(scratch):
    descriptions, arrays = {}, {}
    for name, (kind, config, files) in TINY.items():
        kind(kind.config_class(**config)).save_pretrained(scratch / name)
        shapes = {key: array.shape for key, array in load_file(scratch / name / "model.safetensors").items()}
        saved = json.loads((scratch / name / "config.json").read_text())
        descriptions[name] = {
            "files": {"config.json": config if "model_type" in config else saved} | files,
            "tensors": shapes,
        }
        model = kind.from_pretrained(write_checkpoint(scratch / name, descriptions[name]))
        inputs = inputs_for(model.config, IMAGE_SIZES.get(name, (24, 24)))
        if name in ("bert-labels", "bert-reranker", "bert-spans"):
            inputs["token_type_ids"] = inputs["attention_mask"] * (np.arange(12) > 3)
        outputs = outputs_of(model, inputs)
        if "modules.json" in files:
            outputs = {"embedding": pooled(name, outputs["last_hidden_state"], inputs["attention_mask"])}
        arrays |= {f"{name}/{key}": value for key, value in (inputs | outputs).items()}
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(one)}" for name, one in descriptions.items())
    (RECORDED / "checkpoints.json").write_text(f"{{\n{lines}\n}}\n")
    np.savez_compressed(RECORDED / "transformers.npz", **arrays)


def record_real():
    arrays = {}
    for name in (
        "sentence-transformers/all-MiniLM-L6-v2",
        "sentence-transformers/all-mpnet-base-v2",
        "intfloat/e5-small-v2",
    ):
        arrays[f"{name}/embedding"] = SentenceTransformer(name).encode(SENTENCES[1:])[:, :32]
    for name, kind in REAL.items():
        model = kind.from_pretrained(name)
        inputs = {key: array[:1] for key, array in inputs_for(model.config, (224, 224)).items()}
        if "input_ids" in inputs:
            texts = SENTENCES if "marco" in name or "squad" in name else SENTENCES[1:]
            inputs = dict(hf.AutoTokenizer.from_pretrained(name)(*texts, return_tensors="np"))
            if model.config.model_type == "distilbert":
                inputs.pop("token_type_ids", None)
        arrays |= {
            f"{name}/{key}": array[..., :32][:, :32] for key, array in outputs_of(model, inputs).items()
        }
    np.savez_compressed(RECORDED / "hub.npz", **arrays)


def record_tokenizers(scratch):
    recorded = {}
    for name in TOKENIZERS:
        tokenizer = hf.AutoTokenizer.from_pretrained(write_tokenizer(scratch / name, name))
        cut = [
            tokenizer(*pair, truncation=True, max_length=limit) for pair in PAIRS for limit in (15, 16, 200)
        ]
        recorded[name] = {
            "texts": [tokenizer(text).input_ids for text in TEXTS],
            "pairs": [[one.input_ids, one.get("token_type_ids")] for one in cut],
            "offsets": [tokenizer(text, add_special_tokens=False).encodings[0].offsets for text in TEXTS],
        }
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(one)}" for name, one in recorded.items())
    (RECORDED / "tokenizers.json").write_text(f"{{\n{lines}\n}}\n")


def greedy(model, tokenizer, prompt, count):
    """The new ids, and their text as it follows the prompt."""
    if isinstance(prompt, str):
        ids = tokenizer(prompt).input_ids
    else:
        ids = tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"]
    new = model.generate(torch.tensor([ids]), max_new_tokens=count, do_sample=False)[0, len(ids) :].tolist()
    return {"prompt": ids, "ids": new, "text": tokenizer.decode(new, skip_special_tokens=True)}


def with_own_splitting(tokenizer, file):
    """The one place where bundles leave transformers, which drops SmolLM2's splitting of digits."""
    tokenizer.backend_tokenizer.pre_tokenizer = tokenizers.Tokenizer.from_file(str(file)).pre_tokenizer
    return tokenizer


def record_chats(scratch):
    recorded = {}
    for name, (key, template) in product(decoders.CHAT_TOKENIZERS, decoders.CHAT_TEMPLATES.items()):
        folder = decoders.write_chat_tokenizer(scratch / f"chat-{name}", name, template)
        apply = hf.AutoTokenizer.from_pretrained(folder).apply_chat_template
        recorded[f"{name}/{key}"] = [
            apply(chat, add_generation_prompt=True)["input_ids"] for chat in decoders.ORDINARY_CHATS
        ]
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(one)}" for name, one in recorded.items())
    (RECORDED / "chats.json").write_text(f"{{\n{lines}\n}}\n")


def record_texts(scratch):
    """Whole models on text, where the tokenizer alone does not decide the result."""
    arrays = {}
    for name in LOWERED:
        model = SentenceTransformer(str(write_lowering_encoder(scratch / f"lowered-{name}", name)))
        arrays[f"lowered {name}/embedding"] = model.encode(TEXTS)
    for name in ("roberta", "mpnet-labels"):
        model = TINY[name][0].from_pretrained(checkpoint(scratch / "padded", name))
        ids = np.array([[0, 9, 1, 7, 1, 1, 8, 2]])  # as from a text that spells <pad>
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
        arrays |= {f"padded {name}/{key}": one for key, one in (inputs | outputs_of(model, inputs)).items()}
    np.savez_compressed(RECORDED / "texts.npz", **arrays)


def record_decoders(scratch):
    recorded, arrays = {"checkpoints": {}, "written": {}, "tokenizers": {}}, {}
    for name, (kind, config) in DECODERS.items():
        folder = scratch / f"decoder-{name}"
        kind(kind.config_class(**config)).save_pretrained(folder)
        shapes = {key: array.shape for key, array in load_file(folder / "model.safetensors").items()}
        files = {
            file: json.loads((folder / file).read_text())
            for file in ("config.json", "generation_config.json")
        }
        if "model_type" in config:
            files["config.json"] = config
        recorded["checkpoints"][name] = {"files": files, "tensors": shapes}
        model = kind.from_pretrained(write_checkpoint(folder, recorded["checkpoints"][name])).eval()
        ids = np.random.RandomState(0).randint(0, config["vocab_size"], (1, 24))
        arrays |= {
            f"{name}/input_ids": ids,
            f"{name}/logits": model(torch.tensor(ids)).logits.numpy()[..., ::8],
        }
        if (decoders.with_tokenizer(folder, name) / "tokenizer.json").exists():
            tokenizer = hf.AutoTokenizer.from_pretrained(folder)
            prompts = decoders.PROMPTS + decoders.CHATS * bool(tokenizer.chat_template)
            recorded["written"][name] = [greedy(model, tokenizer, one, 16) for one in prompts]
    for name in decoders.WRITING_TOKENIZERS:
        tokenizer = hf.AutoTokenizer.from_pretrained(decoders.write_tokenizer(scratch / name, name))
        if name == "smollm":
            with_own_splitting(tokenizer, scratch / name / "tokenizer.json")
        ids = [tokenizer(text).input_ids for text in decoders.WRITTEN_TEXTS]
        recorded["tokenizers"][name] = {"ids": ids, "texts": tokenizer.decode(ids, skip_special_tokens=True)}
    tokenizer = hf.AutoTokenizer.from_pretrained(scratch / "llama")
    settings = {"chat_template": decoders.RICH_TEMPLATE, "add_generation_prompt": True, "tokenize": False}
    recorded["chats"] = [tokenizer.apply_chat_template(chat, **settings) for chat in decoders.CHATS]
    for name in REAL_DECODERS:
        model = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
        tokenizer = hf.AutoTokenizer.from_pretrained(name)
        with_own_splitting(tokenizer, hf_hub_download(name, "tokenizer.json"))
        ids = tokenizer(" ".join(SENTENCES), return_tensors="np").input_ids
        arrays |= {
            f"{name}/input_ids": ids,
            f"{name}/logits": model(torch.tensor(ids)).logits.numpy()[..., :64],
        }
        prompts = decoders.REAL_CHATS if tokenizer.chat_template else SENTENCES[:1]
        recorded["written"][name] = [greedy(model, tokenizer, one, 16) for one in prompts]
        recorded["tokenizers"][name] = {"ids": [tokenizer(text).input_ids for text in decoders.WRITTEN_TEXTS]}
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(one)}" for name, one in recorded.items())
    (RECORDED / "decoders.json").write_text(f"{{\n{lines}\n}}\n")
    np.savez_compressed(RECORDED / "decoders.npz", **arrays)


def record_images(scratch):
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    arrays = {}
    for name in PROCESSORS:
        processor = AutoImageProcessor.from_pretrained(write_processor(scratch / name, name), backend="pil")
        pixels = [processor(picture(*size)).pixel_values[0] for size in PICTURE_SIZES]
        arrays[f"{name}/pixel_values"] = np.array(pixels)
    np.savez_compressed(RECORDED / "images.npz", **arrays)


def record_layers():
    x, arrays = torch.tensor(seeded("x", (2, 6, 16)) * 12), {}
    for bias in (True, False):
        layer = torch.nn.MultiheadAttention(16, 4, bias=bias, batch_first=True).eval()
        layer.load_state_dict(
            {key: torch.tensor(seeded(key, one.shape)) for key, one in layer.state_dict().items()}
        )
        output, weights = layer(x, x, x, average_attn_weights=False)
        arrays |= {f"packed-{bias}/output": output, f"packed-{bias}/attention_weights": weights}

    def linear(index, tensor):
        weight, bias = (
            torch.tensor(seeded(f"{index}.{leaf}", shape))
            for leaf, shape in (("weight", (16, 16)), ("bias", (16,)))
        )
        return torch.nn.functional.linear(tensor, weight, bias)

    heads = (linear(index, x).view(2, 6, 4, 4).transpose(1, 2) for index in range(3))
    context = torch.nn.functional.scaled_dot_product_attention(*heads)
    arrays["separate/output"] = linear(3, context.transpose(1, 2).reshape(2, 6, 16))
    np.savez_compressed(RECORDED / "pytorch.npz", **{key: one.numpy() for key, one in arrays.items()})


if __name__ == "__main__":
    with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
        record_layers()
        record_tiny(Path(folder))
        record_tokenizers(Path(folder))
        record_images(Path(folder))
        record_real()
        record_decoders(Path(folder))
        record_chats(Path(folder))
        record_texts(Path(folder))
