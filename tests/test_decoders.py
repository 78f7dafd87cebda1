"""Language models from the hub, on tiny checkpoints, pinned to outputs recorded from transformers."""

import json
import os
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import attn_runtime
from attn_export.options import Options
from attn_export.planning.planner import draft_plan, recipes_for
from attn_export.sites.survey import take_survey
from attn_export.sources.hub.registry import opened
from attn_export.sources.hub.settings.tokenizer import definition_of
from attn_export.sources.loader import open_source
from attn_runtime import AttnError
from attn_runtime.tasks.tokenizer import Tokenizer
from attn_runtime.verify.parity import DIVERGENCE_AT_0_DB
from tests.checkpoints import change_tensors, recorded, sentences, write_json
from tests.conftest import OLD_PYTHON, needs_old_python, run
from tests.decoders import (
    TEMPLATE,
    WRITING_TOKENIZERS,
    WRITTEN_TEXTS,
    decoder,
    recorded_decoders,
    write_tokenizer,
)
from tests.reference import snr

EXPECTED = recorded_decoders()


def original_of(folder, **options):
    return open_source(folder, Options(**options), None)


def agreement(name, run):
    arrays = recorded("decoders.npz", name)
    return snr(arrays["logits"], run({"input_ids": arrays["input_ids"].astype(np.int32)})["logits"][..., ::8])


@pytest.mark.parametrize("name", EXPECTED["checkpoints"])
def test_each_family_matches_transformers(tmp_path, name):
    original = original_of(decoder(tmp_path, name))
    assert agreement(name, original.expected) > 100
    assert original.signature.lengths == (48,)


@pytest.mark.parametrize(("name", "kind"), [("llama-3", "rope_type"), ("llama-biased", "type")])
def test_rotary_settings_as_transformers_4_wrote_them(tmp_path, name, kind):
    scaling = dict(EXPECTED["checkpoints"][name]["files"]["config.json"]["rope_parameters"])
    theta, scaling[kind] = scaling.pop("rope_theta"), scaling.pop("rope_type")
    folder = decoder(tmp_path, name, rope_parameters=None, rope_scaling=scaling, rope_theta=theta)
    assert agreement(name, original_of(folder).expected) > 100


def test_tensors_as_older_checkpoints_hold_them(tmp_path):
    def change(tensors):
        tensors = {name.removeprefix("transformer."): one for name, one in tensors.items()}
        return tensors | {
            "h.0.attn.bias": np.ones((1, 1, 48, 48), bool),
            "lm_head.weight": tensors["wte.weight"],
        }

    change_tensors(folder := decoder(tmp_path, "gpt2"), change)
    assert agreement("gpt2", original_of(folder).expected) > 100


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", "gemma3"])
def test_a_static_export_gives_every_positions_logits(deploy, tmp_path, format, name):
    model = deploy(decoder(tmp_path, name), format=format, stream=False, seq_len=[16, 32])
    assert agreement(name, model.run) > 90


SLIDING_STREAM = """
import sys, numpy as np
sys.path.insert(0, sys.argv[1] + "/check.pyz")
import attn_runtime
ids, stream = np.load(sys.argv[2]), attn_runtime.load(sys.argv[1]).stream()
logits = []
for stop in (3, 100, 127, 129, 240, 241, 260, 390):
    stream.advance(ids[:, ::-1][:, :10].copy())
    stream.trim(10)
    logits.append(stream.advance(ids[:, stream.position : stop])["logits"][0, 0])
stream.trim(64)
logits.append(stream.advance(ids[:, 326:327])["logits"][0, 0])
np.save(sys.argv[3], logits)
stream.trim(2)
"""


@pytest.mark.slow
@needs_old_python
def test_sliding_layers_have_a_shorter_cache(export, tmp_path, format):
    folder = decoder(tmp_path, "gemma3", max_position_embeddings=400, sliding_window=65)
    bundle, ids = export(folder, format=format).bundle, np.random.default_rng(0).integers(0, 320, (1, 400))
    step = attn_runtime.load(bundle).bundle.manifest.entry("step")
    assert [state.axis for state in step.state] == [*["cache_128"] * 2, *["cache"] * 2, *["cache_128"] * 2]
    expected = original_of(folder).expected({"input_ids": ids.astype(np.int32)})["logits"][0]
    np.save(tmp_path / "ids.npy", ids)
    for python in (sys.executable, OLD_PYTHON):  # graphs that resize, and static ones
        process = run(python, "-c", SLIDING_STREAM, bundle, tmp_path / "ids.npy", tmp_path / "logits.npy")
        assert "can go back to position 326 at most" in process.stderr
        assert (
            snr(expected[[2, 99, 126, 128, 239, 240, 259, 389, 326]], np.load(tmp_path / "logits.npy")) > 90
        )


@pytest.mark.parametrize(
    ("name", "config", "options", "message"),
    [
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, {}, "scale_attn_by_inverse_layer_idx"),
        ("gpt2", {"add_cross_attention": True}, {}, "add_cross_attention"),
        ("gpt2", {"architectures": ["GPT2DoubleHeadsModel"]}, {}, "class GPT2DoubleHeadsModel"),
        ("gpt2", {"n_layer": 1}, {}, "does not use: h.1."),
        ("gpt2", {"tie_word_embeddings": False}, {}, "no tensor 'lm_head.weight'"),
        ("llama", {"tie_word_embeddings": True}, {}, "lm_head.weight that differs"),
        ("llama", {"rope_scaling": {"rope_type": "yarn", "factor": 4}}, {}, "rope scaling 'yarn'"),
        ("llama", {"rope_scaling": {"type": "linear"}}, {}, "factor = None; expected a positive number"),
        ("llama", {"rope_parameters": {"partial_rotary_factor": 0.5}}, {}, "partial_rotary_factor = 0.5"),
        ("llama", {"rope_interleaved": True}, {}, "rope_interleaved"),
        ("llama", {"sliding_window": 8}, {}, "not implemented: sliding_window"),
        ("llama", {"num_key_value_heads": 3}, {}, "divides its 4 heads"),
        ("llama", {"rms_norm_eps": "small"}, {}, "expected a positive number"),
        ("llama-biased", {"mlp_bias": False}, {}, "does not use: layers.0.mlp.down_proj.bias"),
        ("qwen3", {"use_sliding_window": True}, {}, "use_sliding_window"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, {}, "attn_logit_softcapping"),
        ("gemma3", {"use_bidirectional_attention": True}, {}, "use_bidirectional_attention"),
        ("gemma3", {"rope_parameters": {"rope_theta": 5}}, {}, "a set for each layer type"),
        ("qwen2", {"use_sliding_window": True}, {}, "use_sliding_window"),
        ("llama", {}, {"seq_len": 49}, "only 48 positions"),
        ("llama", {}, {"seq_len": [16, 32]}, "one number, the context"),
        ("llama", {}, {"batch": 2}, "one text at a time"),
        ("llama", {}, {"layer": 0}, "Leave the flag out"),
    ],
)
def test_what_is_not_implemented_is_an_error(tmp_path, name, config, options, message):
    with pytest.raises(AttnError, match=message):
        original_of(decoder(tmp_path, name, **config), **options)


def test_the_checkpoints_settings_for_writing(tmp_path):
    folder = decoder(tmp_path, "llama")
    assert (original_of(folder).task.preprocessor.chat_template, original_of(folder).notes) == (TEMPLATE, ())
    settings = {
        "eos_token_id": [2, 7],
        "do_sample": True,
        "num_beams": 2,
        "top_p": 0.9,
        "repetition_penalty": 1.1,
    }
    write_json(folder, "generation_config.json", settings)
    (folder / "chat_template.jinja").write_text("its own file comes first")
    original = original_of(folder)
    assert (original.task.start_token, original.task.stop_tokens) == (1, (2, 7))
    assert original.task.preprocessor.chat_template == "its own file comes first"
    assert "jinja2" in original.task.preprocessor.packages
    assert original.task.sampling == {"temperature": 1, "top_k": 50, "top_p": 0.9, "repetition_penalty": 1.1}
    assert "top_p=0.9" in original.notes[0]
    assert "num_beams" in original.notes[1]
    write_json(folder, "generation_config.json", {"eos_token_id": "end"})
    with pytest.raises(AttnError, match="eos_token_id = 'end'; expected token ids"):
        original_of(folder)


def test_int4_holds_a_language_model_to_a_stricter_threshold(tmp_path):
    original = original_of(decoder(tmp_path, "gpt2"))
    draft = draft_plan(take_survey(original), {})

    def threshold(task, **options):
        return recipes_for(Options(**options), draft, replace(original, task=task))[0].min_snr

    assert 0.2 < DIVERGENCE_AT_0_DB * 10 ** (-threshold(original.task, precision="int4") / 10) < 0.26
    assert threshold(original.task, precision="int4", min_snr=9) == 9
    assert (threshold(original.task, precision="int8"), threshold(None, precision="int4")) == (25, 12)


def test_lines_become_running_text(tmp_path):
    original = original_of(decoder(tmp_path, "llama"))
    tokenizer, lines = Tokenizer(original.tokenizer), sentences(12, longest=5)
    samples = [one["input_ids"][0] for one in original.read_text(lines, [])]
    assert 1 < len(samples) < len(lines)
    assert all(ids[0] == 1 and len(ids) <= 48 for ids in samples)
    assert "\n".join(map(tokenizer.decode, samples)) == "\n".join(lines)
    assert [one["input_ids"].shape[1] for one in original.read_text([" ".join(["cat"] * 100)], [])] == [
        48,
        48,
        7,
    ]


def definition(folder, name):
    with opened(str(write_tokenizer(folder / name, name))) as checkpoint:
        return definition_of(checkpoint)


@pytest.mark.parametrize("name", WRITING_TOKENIZERS)
def test_ids_and_their_text_are_those_of_transformers(tmp_path, name):
    tokenizer = Tokenizer(definition(tmp_path, name))
    ids = [tokenizer.encode(text, 200, False)["input_ids"][0].tolist() for text in WRITTEN_TEXTS]
    assert {"ids": ids, "texts": list(map(tokenizer.decode, ids))} == EXPECTED["tokenizers"][name]
    assert tokenizer.bytes_of(999) == b""  # a spare row of the model's table


@needs_old_python
def test_the_oldest_tokenizers_agree(tmp_path):
    script = """
import json, sys
from attn_runtime.tasks.tokenizer import Tokenizer
definitions, texts = json.load(sys.stdin)
results = {}
for name, definition in definitions.items():
    tokenizer = Tokenizer(definition)
    ids = [tokenizer.encode(text, 200, False)["input_ids"][0].tolist() for text in texts]
    results[name] = {"ids": ids, "texts": list(map(tokenizer.decode, ids))}
print(json.dumps(results))
"""
    given = json.dumps([{name: definition(tmp_path, name) for name in WRITING_TOKENIZERS}, WRITTEN_TEXTS])
    environment = os.environ | {"PYTHONPATH": str(Path(attn_runtime.__file__).parent.parent)}
    process = run(OLD_PYTHON, "-c", script, input=given, env=environment)
    assert process.returncode == 0, process.stderr
    assert json.loads(process.stdout) == {name: EXPECTED["tokenizers"][name] for name in WRITING_TOKENIZERS}
