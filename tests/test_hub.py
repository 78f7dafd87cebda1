"""Real checkpoints, downloaded from Hugging Face. LARGE_MODELS=1 adds those of over 200 MB."""

import os
import sys

import numpy as np
import pytest

import attn_export
import attn_runtime
from attn_export.boards.guest import check_emulated, guest_python
from attn_export.options import Options
from attn_export.sources.loader import open_source
from benchmarks.corpus import sentences
from tests.checkpoints import SENTENCES, recorded, seeded
from tests.conftest import ROOT, run
from tests.reference import snr

pytestmark = pytest.mark.hub

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER, VIT = "cross-encoder/ms-marco-MiniLM-L6-v2", "google/vit-base-patch16-224"
NER, SQUAD = "dslim/bert-base-NER", "distilbert/distilbert-base-cased-distilled-squad"
SMALL = [MINILM, RERANKER, "intfloat/e5-small-v2", "facebook/dinov2-small", "openai/whisper-tiny"]
LARGE = [NER, SQUAD, VIT, "distilbert/distilbert-base-uncased-finetuned-sst-2-english"]
LARGE += ["google-bert/bert-base-uncased", "FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base"]
LARGE += ["sentence-transformers/all-mpnet-base-v2", "answerdotai/ModernBERT-base"]
HANDBOOK = ROOT / "examples/handbook.txt"

large = pytest.mark.skipif(not os.environ.get("LARGE_MODELS"), reason="set LARGE_MODELS=1")


def example(name, *words):
    process = run(sys.executable, ROOT / f"examples/{name}.py", *words)
    assert process.returncode == 0, process.stderr
    return process.stdout.splitlines()


@pytest.mark.parametrize("name", [*SMALL, *(pytest.param(one, marks=large) for one in LARGE)])
def test_the_original_matches_transformers(name):
    original = open_source(name, Options(stream=False if "whisper" in name else None), None)
    if original.read_text:
        (feed,) = original.read_text([tuple(SENTENCES) if name in (RERANKER, SQUAD) else SENTENCES[1]], [])
    elif "whisper" in name:
        feed = {"input_features": seeded("audio", (2, 80, 3000))[:1] * 9}
    else:
        feed = {"pixel_values": seeded("image", (2, 3, 224, 224))[:1] * 224}
    expected = recorded("hub.npz", name)
    for output, array in original.expected(feed).items():
        assert snr(expected[output], array[..., :32][:, :32]) > 70


def test_minilm_embeds_text_here_and_on_an_emulated_pi(export, format):
    prose = sentences(longest=40)
    result = export(MINILM, format=format, precision="int8", calibration=prose[:256], seq_len=[16, 32, 64])
    assert (result.models[0].float_sites, result.models[0].bytes < 26 << 20) == ((), True)
    cosines = attn_export.check_data(result.bundle, prose[-64:]).parity.task
    assert cosines["mean_cosine"] >= 0.9997
    assert cosines["min_cosine"] >= 0.999
    assert (
        "does not boot" in example("semantic_search", result.bundle, HANDBOOK, "my board will not start")[0]
    )
    assert all(one.passed for one in check_emulated(result.bundle, "pi4", "bookworm", None, None))
    with guest_python("pi4", "bookworm", [result.models[0].runtimes[0], "tokenizers"]) as python:
        printed = run(python, result.bundle / "check.pyz", "run", "--text", SENTENCES[0]).stdout
    assert np.array(printed.split(), float) @ attn_runtime.load(result.bundle).embed(SENTENCES[:1])[0] > 0.999


def test_reranking_paragraphs(export, format):
    result = export(
        RERANKER, format=format, precision="int8", calibration=sentences()[:64], seq_len=[64, 128]
    )
    for query, start in (
        ("when should I water the plants", "Water the"),
        ("what is the fee", "Membership costs"),
    ):
        assert start in example("rerank", result.bundle, HANDBOOK, query)[0]


@large
def test_entities_of_a_long_text(export):
    lines = example("entities", export(NER, precision="int8", seq_len=128).bundle, HANDBOOK)
    found = {(words[1], " ".join(words[3:])) for words in map(str.split, lines)}
    assert found >= {("PER", "Margaret Okafor"), ("ORG", "Royal Horticultural Society"), ("LOC", "Bradford")}


@large
def test_an_answer_late_in_a_long_text(export):
    bundle = export(SQUAD, format="onnx", precision="int8", seq_len=384).bundle
    assert example("questions", bundle, HANDBOOK, "Who keeps the spare key?")[0].startswith("Daniel Novak  ")


@large
def test_a_photograph(export):
    photos = pytest.importorskip("skimage.data").data_dir
    (line,) = example("photographs", export(VIT, precision="int8").bundle, f"{photos}/coffee.png")
    assert "espresso" in line
