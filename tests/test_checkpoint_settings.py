"""Whatever a checkpoint holds is implemented or refused by name, and refused before its weights download."""

import hashlib
import http.server
import json
import os
import sys
import threading

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from attn_export.options import Options
from attn_export.sources.loader import open_source
from attn_runtime import AttnError
from attn_runtime.tasks import labels
from attn_runtime.tasks.tokenizer import Tokenizer
from tests.checkpoints import change_tensors, checkpoint, recorded, write_json
from tests.conftest import run
from tests.lowering import LOWERED, write_lowering_encoder
from tests.preprocessors import TEXTS

INDEX = "model.safetensors.index.json"
TRANSFORMER = {"path": "", "type": "sentence_transformers.base.modules.transformer.Transformer"}


def opened(folder, **options):
    return open_source(folder, Options(**options), None)


def outputs(folder, name):
    original, arrays = opened(folder), recorded("transformers.npz", name)
    return original.expected(
        {one.name: arrays[one.name].astype(one.dtype) for one in original.signature.inputs}
    )


@pytest.mark.parametrize(
    ("extra", "layer"),
    [
        ("encoder.layer.1.attention.self.query.lora_A.weight", None),
        ("encoder.layer.1.attention.self.distance_embedding.weight", 1),
        ("encoder.layer.2.output.dense.bias", None),
        ("linear.weight", None),
        ("classifier.weight", None),
    ],
)
def test_a_tensor_that_is_not_read(tmp_path, extra, layer):
    folder = checkpoint(tmp_path, "bert")
    change_tensors(folder, lambda tensors: tensors | {extra: np.ones(4, np.float32)})
    with pytest.raises(AttnError, match=f"does not use: {extra}"):
        opened(folder, layer=layer)


def test_leftovers_of_training_are_no_obstacle(tmp_path):
    folder = checkpoint(
        tmp_path, "bert", finetuning_task="sst-2", output_past=True, pooler_fc_size=768, other=None
    )
    extras = {"cls.predictions.bias": np.ones(4, np.float32), "embeddings.position_ids": np.arange(34)}
    change_tensors(folder, lambda tensors: tensors | extras)
    assert opened(folder).task.kind == "features"


@pytest.mark.parametrize(
    ("name", "config", "files", "message"),
    [
        ("bert", {"architectures": ["BertClassifier"]}, {}, "the class BertClassifier"),
        ("bert-labels", {"architectures": ["MyBertForSequenceClassification"]}, {}, "the class MyBertFor"),
        ("bert", {"pre_layer_norm": True}, {}, "pre_layer_norm = True"),
        ("bert", {"hidden_act": "mish"}, {}, "activation 'mish'"),
        ("bert", {"tokenizer_class": "BertJapaneseTokenizer"}, {}, "BertJapaneseTokenizer"),
        ("bert", {}, {"adapter_config.json": {}}, "merge_and_unload"),
        ("bert", {}, {"modules.json": [TRANSFORMER | {"type": "own.Transformer"}]}, "own.Transformer"),
        ("bert-mean", {}, {"1_Pooling/config.json": {}}, "missing 1_Pooling/config.json"),
        ("bert-mean", {}, {"1_Pooling/config.json": {"pooling_mode": ["cls", "mean"]}}, "the pooling"),
        (
            "bert-mean",
            {},
            {"config_sentence_transformers.json": {"default_prompt_name": "q"}},
            "default_prompt",
        ),
        ("dinov2", {}, {"preprocessor_config.json": {"do_center_crop": False}}, "do_center_crop is false"),
        ("dinov2", {}, {"preprocessor_config.json": {"crop_pct": 0.9}}, "image setting crop_pct"),
        ("dinov2", {}, {"preprocessor_config.json": {"size": {"longest_edge": 9}}}, "longest_edge"),
        ("vit", {}, {"preprocessor_config.json": {"image_processor_type": "Own"}}, "image processor Own"),
        (
            "vit",
            {},
            {"preprocessor_config.json": {"size": 32}},
            r"gives \(32, 32\) for a model of \(24, 24\)",
        ),
    ],
)
def test_refusals_need_no_weights(tmp_path, name, config, files, message):
    folder = checkpoint(tmp_path, name, **config)
    (folder / "model.safetensors").unlink()
    for file, content in files.items():
        write_json(folder, file, content)
    with pytest.raises(AttnError, match=message):
        opened(folder)


def write_shards(folder, tensors, count):
    places = {name: f"model-{at % count + 1:05}-of-{count:05}.safetensors" for at, name in enumerate(tensors)}
    for shard in set(places.values()):
        save_file({name: tensors[name] for name in tensors if places[name] == shard}, folder / shard)
    write_json(folder, INDEX, {"metadata": {}, "weight_map": places})


def sharded(folder):
    """Saved in two shards, over an older model in three."""
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    write_shards(folder, {name: -one for name, one in tensors.items()}, 3)
    write_shards(folder, tensors, 2)
    return folder


def test_the_one_file_decides_and_then_the_index(tmp_path):
    expected = recorded("transformers.npz", "bert-cls")["embedding"]
    folder = sharded(checkpoint(tmp_path, "bert-cls"))
    np.testing.assert_allclose(outputs(folder, "bert-cls")["embedding"], expected, atol=1e-4)
    tensors = load_file(checkpoint(tmp_path, "bert-cls") / "model.safetensors")
    write_shards(folder, {name: -one for name, one in tensors.items()}, 2)
    np.testing.assert_allclose(outputs(folder, "bert-cls")["embedding"], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("index", "message"),
    [
        (None, f"no {INDEX} to name its shards"),
        ([], "has no weight_map"),
        ({"weight_map": {"a": "lost.safetensors"}}, "is missing lost.safetensors"),
        ({"weight_map": {"a": "../other.safetensors"}}, "in its own folder"),
        ({"weight_map": {"a": "pytorch_model.bin"}}, "expected a .safetensors file"),
    ],
)
def test_shards_without_a_sound_index(tmp_path, index, message):
    folder = sharded(checkpoint(tmp_path, "bert"))
    (folder / INDEX).unlink()
    if index is not None:
        write_json(folder, INDEX, index)
    with pytest.raises(AttnError, match=message):
        opened(folder)


@pytest.mark.parametrize("name", LOWERED)
def test_lower_casing_as_in_sentence_transformers(tmp_path, name):
    original = opened(write_lowering_encoder(tmp_path, name))
    tokenizer = Tokenizer(original.tokenizer)
    rows = [original.expected(tokenizer.encode(text, 32, False))["embedding"][0] for text in TEXTS]
    np.testing.assert_allclose(rows, recorded("texts.npz", f"lowered {name}")["embedding"], atol=1e-5)
    assert tokenizer.token_format.splits_ideographs == (name != "accents kept")


@pytest.mark.parametrize("name", ["roberta", "mpnet-labels"])
def test_a_padding_token_inside_a_text_takes_no_position(tmp_path, name):
    arrays = recorded("texts.npz", f"padded {name}")
    inputs = {key: arrays[key].astype(np.int32) for key in ("input_ids", "attention_mask")}
    logits = opened(checkpoint(tmp_path, name)).expected(inputs)["logits"]
    np.testing.assert_allclose(logits, arrays["logits"], atol=1e-4)


def test_a_regression_gives_its_raw_value(tmp_path):
    task = opened(checkpoint(tmp_path, "bert-reranker", problem_type="regression")).task
    assert labels.best(task, np.array([[2.37]])) == [("LABEL_0", 2.37)]


def test_a_reranker_saved_by_sentence_transformers_keeps_its_segments(tmp_path):
    folder = checkpoint(tmp_path, "bert-reranker", problem_type="regression")
    write_json(folder, "modules.json", [TRANSFORMER])
    write_json(folder, "config_sentence_transformers.json", {"model_type": "CrossEncoder"})
    expected = recorded("transformers.npz", "bert-reranker")["logits"]
    np.testing.assert_allclose(outputs(folder, "bert-reranker")["logits"], expected, atol=1e-4)
    assert opened(folder).task.preprocessor.pairs == "expected"


def test_pooling_marks_a_sentence_encoder_whatever_its_class(tmp_path):
    folder = checkpoint(tmp_path, "bert-mean", architectures=["BertForSequenceClassification"])
    write_json(folder, "config_sentence_transformers.json", {"truncate_dim": 24})
    write_json(folder, "sentence_bert_config.json", {"max_seq_length": 20})
    expected = recorded("transformers.npz", "bert-mean")["embedding"][:, :24]
    np.testing.assert_allclose(outputs(folder, "bert-mean")["embedding"], expected, atol=1e-5)
    assert [opened(folder, seq_len=given).signature.lengths[-1] for given in (None, 30)] == [20, 30]


@pytest.mark.parametrize("name", ["vit", "dinov2-labels"])
def test_the_newer_names_of_tensors(tmp_path, name):
    renames = {f"attention.attention.{one}": f"attention.{one[0]}_proj" for one in ("query", "key", "value")}
    renames["attention.output.dense"] = "attention.o_proj"
    if name == "vit":
        renames |= {"encoder.layer.": "layers.", "intermediate.dense": "mlp.fc1", "output.dense": "mlp.fc2"}

    def renamed(key):
        for old, new in renames.items():
            key = key.replace(old, new)
        return key

    folder = checkpoint(tmp_path, name)
    change_tensors(folder, lambda tensors: {renamed(key): one for key, one in tensors.items()})
    np.testing.assert_allclose(
        outputs(folder, name)["logits"], recorded("transformers.npz", name)["logits"], atol=1e-4
    )


@pytest.mark.parametrize("name", ["dinov2", "whisper"])
def test_no_path_in_a_config_reaches_the_bundle(tmp_path, name):
    folder = checkpoint(tmp_path, name, _name_or_path="/home/ann/run")
    write_json(
        folder, "preprocessor_config.json", {"_name_or_path": "/home/ann", "processor_class": "/home/ann"}
    )
    original = opened(folder)
    assert "input" in original.task.preprocessing
    assert "/home/ann" not in repr((original.task, original.description, original.notes))


class Hub(http.server.BaseHTTPRequestHandler):
    """As much of Hugging Face's protocol as a download needs. Each folder of `server.root` is a model."""

    def do_GET(self):
        self.server.paths.append(self.path)
        words = self.path.partition("?")[0].removeprefix("/api/models").split("/")
        folder, commit, status, headers = self.server.root / words[2], "a" * 40, 200, {}
        files = [path for path in folder.rglob("*") if path.is_file()]
        if "tree" in words:
            entries = ({"path": str(one.relative_to(folder)), "size": one.stat().st_size} for one in files)
            body = json.dumps([one | {"type": "file", "oid": commit} for one in entries]).encode()
        elif "resolve" not in words:
            body = json.dumps({"id": "/".join(words[1:3]), "sha": commit}).encode()
        elif words[2] == "gated":
            status, headers, body = 401, {"X-Error-Code": "GatedRepo"}, b""
        else:
            body = folder.joinpath(*words[5:]).read_bytes()
            headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(body).hexdigest()[:40]}"'}
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    do_HEAD = do_GET

    def log_message(self, *words):
        pass


@pytest.mark.slow
def test_downloads(tmp_path):
    sharded(checkpoint(tmp_path, "bert-mean"))
    checkpoint(tmp_path, "bert-cls")
    checkpoint(tmp_path, "bert", model_type="mamba")
    checkpoint(tmp_path, "vit").rename(tmp_path / "gated")
    script = """
from huggingface_hub import constants, hf_hub_download
from attn_export.options import Options
from attn_export.sources.loader import open_source

def attempt(name):
    try:
        print(open_source(f"local/{name}", Options(), None).task.kind)
    except ValueError as error:
        print(error)

for name in ("bert", "gated", "bert-mean"):
    attempt(name)
for file in ("config.json", "model.safetensors"):  # all that AutoModel fetches
    hf_hub_download("local/bert-cls", file)
constants.HF_HUB_OFFLINE = True
for name in ("bert-mean", "bert-cls"):
    attempt(name)
"""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.root, server.paths = tmp_path, []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
        environment |= {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "home"),
        }
        process = run(sys.executable, "-c", script, env=environment | {"no_proxy": "127.0.0.1"})
        server.shutdown()
    assert process.returncode == 0, process.stderr
    unsupported, gated, online, offline, partial = process.stdout.splitlines()
    assert "model type 'mamba'" in unsupported
    assert "is gated" in gated and "log in" in gated
    assert (online, offline) == ("embedding", "embedding")
    assert "is missing modules.json" in partial
    assert {path.split("/")[2] for path in server.paths if "safetensors" in path} == {"bert-mean", "bert-cls"}
    assert not any("of-00003" in path for path in server.paths)
