"""Hugging Face families on tiny generated checkpoints, pinned to outputs recorded from transformers."""

import json
import unicodedata

import numpy as np
import pytest

import attn_export
import attn_runtime
from attn_export.data.dataset import open_data
from attn_export.options import Options
from attn_export.sources.loader import open_source
from attn_runtime import AttnError
from tests.checkpoints import change_tensors, checkpoint, descriptions, recorded, sentences
from tests.conftest import assert_refused, runtime_cli
from tests.reference import snr


def agreement(arrays, run, signature):
    feed = {
        spec.name: arrays[spec.name].astype(spec.dtype) for spec in signature.inputs if spec.name in arrays
    }
    actual, real = run(feed), arrays.get("attention_mask", np.ones(2)) != 0
    rows = {spec.name: real if spec.length_axes else ... for spec in signature.outputs}
    return min(snr(arrays[name][chosen], actual[name][chosen]) for name, chosen in rows.items())


@pytest.mark.parametrize("name", descriptions())
def test_each_family_matches_transformers(tmp_path, name):
    original = open_source(checkpoint(tmp_path, name), Options(), None)
    assert agreement(recorded("transformers.npz", name), original.expected, original.signature) > 95


@pytest.mark.parametrize(
    "name",
    [
        "bert-labels",
        "bert-max",
        "bert-tokens",
        "roberta",
        "mpnet-labels",
        "modernbert-reranker",
        "vit",
        "dinov2",
        "whisper",
    ],
)
@pytest.mark.slow
def test_each_kind_of_model_converts(deploy, tmp_path, format, name):
    lengths = 16 if "bert" in name or "mpnet" in name else None
    model = deploy(checkpoint(tmp_path, name), format=format, precision="int8", seq_len=lengths)
    assert agreement(recorded("transformers.npz", name), model.run, model.signature) > 25
    assert lengths or "input" in model.task.preprocessing


@pytest.mark.slow
def test_local_attention_at_a_free_length(deploy, tmp_path, format):
    model = deploy(checkpoint(tmp_path, "modernbert-mean"), format=format)
    assert model.signature.is_free
    assert agreement(recorded("transformers.npz", "modernbert-mean"), model.run, model.signature) > 90


@pytest.fixture(scope="module")
def encoder(format, tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoder")
    options = {"format": format, "precision": "int8", "calibration": sentences(40), "out": folder / "bundle"}
    return attn_export.export(checkpoint(folder, "bert-mean"), **options)


def test_embedding_text(encoder):
    model, texts = attn_runtime.load(encoder.bundle), sentences(6, seed=1, longest=30)
    assert model.signature.lengths == (16, 32, 34)
    assert encoder.parity.task["min_cosine"] > 0.999
    together = model.embed(texts)
    np.testing.assert_array_equal(together, np.concatenate([model.embed([text]) for text in texts]))
    assert model.embed([]).shape == (0, 64)
    assert attn_export.check_data(encoder.bundle, texts).parity.task["mean_cosine"] > 0.999
    assert model.tokenizer.encode("The Café, cats!", 99, False)["input_ids"].tolist() == [
        [2, 5, 15, 26, 7, 27, 1, 3]
    ]


def test_over_long_text_is_never_cut_silently(encoder):
    model = attn_runtime.load(encoder.bundle)
    with pytest.raises(AttnError, match="text 2 has 52 tokens; this model takes at most 34"):
        model.embed(["a cat", "cat " * 50])
    np.testing.assert_array_equal(model.embed(["cat " * 50], truncate=True), model.embed(["cat " * 32]))
    with pytest.raises(AttnError, match="list of strings"):
        model.embed("a cat")


def test_text_files_as_people_save_them(encoder, tmp_path):
    def embed(content):
        (tmp_path / "in.txt").write_bytes(content)
        return runtime_cli("run", encoder.bundle, "--text-file", tmp_path / "in.txt")

    clean = embed("the café\na dog ran\n".encode())
    assert len(clean.stdout.splitlines()) == 2
    messy = unicodedata.normalize("NFD", "the café \r\na dog ran\r\n\r\n  ")
    assert embed(messy.encode("utf-8-sig")).stdout == clean.stdout
    rows = embed("the café\n\na dog ran\n".encode()).stdout.splitlines()
    assert [rows[0], rows[2]] == clean.stdout.splitlines()
    assert_refused(embed("the café".encode("cp1252")), "not UTF-8")
    assert_refused(embed("the cafe".encode("utf-16-le")), "UTF-16")


def test_labels_for_text(export, tmp_path, format):
    result = export(checkpoint(tmp_path, "distilbert"), format=format, seq_len=8, calibration=sentences(10))
    assert "only their starts were used" in result.notes[0]
    model = attn_runtime.load(result.bundle)
    logits = model.run(model.tokenizer.encode("a good film", 8, False))["logits"][0]
    (answer,) = json.loads(runtime_cli("run", result.bundle, "--text", "a good film", "--json").stdout)
    assert answer["label"] == ("bad", "fair", "good")[logits.argmax()]
    assert answer["score"] == pytest.approx(np.exp(logits).max() / np.exp(logits).sum(), abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("masked", [False, True])
def test_one_layer_calibrated_on_text(export, tmp_path, masked):
    result = export(
        checkpoint(tmp_path, "bert"),
        layer=1,
        precision="int8",
        seq_len=26,
        padding_mask=masked,
        calibration=sentences(60),
    )
    assert result.calibration_samples > 16
    assert attn_export.check_data(result.bundle, sentences(20, seed=1)).passed


def test_a_layers_inputs_come_from_the_blocks_before_it(tmp_path):
    data = open_data(["a cat sat"])
    layer = open_source(checkpoint(tmp_path, "bert"), Options(layer=1, padding_mask=True, seq_len=8), data)
    folder = checkpoint(tmp_path / "short", "bert", num_hidden_layers=1)
    change_tensors(
        folder, lambda tensors: {name: one for name, one in tensors.items() if ".layer.1." not in name}
    )
    shorter = open_source(folder, Options(), None)
    (tokens,), (sample,) = shorter.read_text(["a cat sat"], []), layer.read_text(data.pieces, [])
    np.testing.assert_array_equal(sample["x"], shorter.expected(tokens)["last_hidden_state"])


@pytest.mark.parametrize(
    ("name", "config", "options", "message"),
    [
        ("bert", {"model_type": "t5"}, {}, "model type 't5', which is not implemented"),
        ("bert", {"position_embedding_type": "relative_key"}, {}, "position_embedding_type"),
        ("bert", {"is_decoder": True}, {}, "is_decoder"),
        ("bert", {"hidden_act": "mish"}, {}, "activation 'mish'"),
        ("bert", {"architectures": ["BertForMultipleChoice"]}, {}, "class BertForMultipleChoice"),
        ("bert", {"num_hidden_layers": 3}, {}, "no tensor 'encoder.layer.2"),
        ("dinov2", {"use_swiglu_ffn": True}, {}, "use_swiglu_ffn"),
        ("bert", {}, {"seq_len": 64}, "only 34 positions"),
        ("bert", {}, {"layer": 2}, "1  block1"),
        ("modernbert-labels", {}, {"layer": 1}, "puts positions into its attention"),
        ("modernbert-labels", {"norm_bias": False}, {}, "does not use: embeddings.norm.bias"),
        ("vit", {}, {"seq_len": 16}, "--seq-len does not apply"),
    ],
)
def test_what_is_not_implemented_is_an_error(tmp_path, name, config, options, message):
    with pytest.raises(AttnError, match=message):
        open_source(checkpoint(tmp_path, name, **config), Options(**options), None)
