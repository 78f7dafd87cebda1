"""`bench` and `tune` time what the user of each task waits for."""

import json
import sys
from dataclasses import asdict

import pytest

import attn_export
import attn_runtime
from attn_export.commands.report import speed
from attn_runtime.commands import benchmark, display, workloads
from attn_runtime.runner import Runner
from attn_runtime.streams.steps import StepRunner
from attn_runtime.tasks.speech import spectrogram
from tests.checkpoints import checkpoint
from tests.decoders import decoder
from tests.preprocessors import write_processor
from tests.speech import whisper

pytestmark = pytest.mark.slow


@pytest.fixture
def clock(monkeypatch):
    """Time passes only in the functions that it is told of, by as many milliseconds."""
    now = [0.0]
    monkeypatch.setattr(benchmark.time, "perf_counter", lambda: now[0])

    def charge(owner, name, cost):
        real = getattr(owner, name)

        def charged(*arguments, **keywords):
            now[0] += cost(*arguments) / 1e3
            return real(*arguments, **keywords)

        monkeypatch.setattr(owner, name, charged)

    return charge


def test_a_clip_takes_its_spectrogram_the_encoder_and_the_decoder(export, tmp_path, clock, monkeypatch):
    bundle = export(whisper(tmp_path)).bundle
    clock(spectrogram, "log_mel", lambda *_: 100)
    clock(StepRunner, "call", lambda _, entry, *rest: 1000 if entry.name == "start" else 1)
    result = attn_runtime.bench(bundle, seconds=0.01)
    (wait,) = result.waits
    expected = pytest.approx(1100 + int(wait.what.split()[-2]))
    assert (wait.p50_ms, result.latencies[0].p50_ms) == (expected, pytest.approx(1))
    assert "a clip of" in display.bench_text(result)
    assert attn_runtime.tune(bundle, seconds=0.01).winner.p50_ms == expected
    assert benchmark.BenchResult.from_dict(json.loads(json.dumps(asdict(result)))) == result
    monkeypatch.setattr(speed, "SECONDS", 0.01)
    assert wait.what in attn_export.write_report(bundle).read_text()


def test_a_language_model_has_a_first_token_and_a_rate(export, tmp_path, clock):
    bundle = export(decoder(tmp_path, "llama"), seq_len=32).bundle
    clock(StepRunner, "call", lambda _, entry, graph, *rest: 10 + graph[0])
    result = attn_runtime.bench(bundle, seconds=0.01)
    assert [one.p50_ms for one in result.waits] == pytest.approx([10 + 16, 10 + 1])
    assert result.tokens_per_second == pytest.approx(1000 / 11)


def test_a_stream_is_tuned_for_its_steps(export, clock):
    bundle = export(causal=True, stream=True, d_model=32).bundle
    clock(StepRunner, "call", lambda *_: 2)
    clock(attn_runtime.Model, "run", lambda *_: 50)
    assert attn_runtime.tune(bundle, seconds=0.01).winner.p50_ms == pytest.approx(2)


@pytest.mark.parametrize(
    ("name", "step", "phrase"),
    [
        ("bert-mean", "encode", "a sentence to its embedding"),
        ("bert-reranker", "encode", "a sentence to its score"),
        ("vit", "prepare", "JPEG to its label"),
    ],
)
def test_texts_and_photographs_take_their_preparing(export, tmp_path, clock, monkeypatch, name, step, phrase):
    source = write_processor(tmp_path, "stretched") if name == "vit" else checkpoint(tmp_path, name)
    model = attn_runtime.load(export(source).bundle)
    clock(workloads.images if step == "prepare" else type(model.tokenizer), step, lambda *_: 50)
    clock(Runner, "_run", lambda *_: 1)
    clock(attn_runtime.Model, "run", lambda *_: 1)
    wait = attn_runtime.bench(model.bundle.path, seconds=0.01).waits[0]
    assert (phrase in wait.what, wait.p50_ms) == (True, pytest.approx(51))
    monkeypatch.setitem(sys.modules, "PIL" if step == "prepare" else "tokenizers", None)
    assert "Only the model is timed" in display.bench_text(
        attn_runtime.bench(model.bundle.path, seconds=0.01)
    )
