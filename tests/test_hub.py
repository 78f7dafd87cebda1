"""Real checkpoints, downloaded from Hugging Face."""

import numpy as np
import pytest

import attn_export
import attn_runtime
from attn_export.boards.guest import check_emulated, guest_python
from attn_export.options import Options
from attn_export.sources.opening import open_source
from benchmarks.corpus import sentences
from tests.checkpoints import SENTENCES, recorded, seeded
from tests.conftest import run
from tests.reference import snr

pytestmark = pytest.mark.hub

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
OTHERS = [
    "intfloat/e5-small-v2",
    "dslim/bert-base-NER",
    "google-bert/bert-base-uncased",
    "FacebookAI/roberta-base",
]
OTHERS += ["google/vit-base-patch16-224", "facebook/dinov2-small", "openai/whisper-tiny"]


@pytest.mark.parametrize("name", [MINILM, SST2, *OTHERS])
def test_the_original_matches_transformers(name):
    original = open_source(name, Options(), None)
    if original.read_text:
        (feed,) = original.read_text(SENTENCES[1:], [])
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
    assert all(one.passed for one in check_emulated(result.bundle, "pi4", "bookworm", None, None))
    with guest_python("pi4", "bookworm", [result.models[0].runtimes[0], "tokenizers"]) as python:
        printed = run(python, result.bundle / "check.pyz", "run", "--text", SENTENCES[0]).stdout
    assert np.array(printed.split(), float) @ attn_runtime.load(result.bundle).embed(SENTENCES[:1])[0] > 0.999
