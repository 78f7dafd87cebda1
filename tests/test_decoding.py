"""Kept caches and drafts leave a text as it is, and a schema makes it JSON."""

import json
import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

import attn_runtime
from attn_runtime.streams.steps import StepRunner
from attn_runtime.tasks.generation import drafts
from tests.conftest import assert_refused, runtime_cli
from tests.decoders import CHATS, decoder

CATS, SATS = " ".join(["the cat"] * 6), " ".join(["sat"] * 5)
SCHEMA = {
    "type": "object",
    "properties": {
        "the cat": {"enum": ["café", 'a "b"']},
        "sizes": {"type": "array", "items": {"type": "integer", "minimum": 1, "maximum": 9}, "maxItems": 2},
    },
    "required": ["the cat", "sizes"],
}


@pytest.fixture(params=["llama", "gpt2"])
def model(bundles, request):
    return attn_runtime.load(bundles(request.param))


@pytest.fixture
def steps(monkeypatch):
    """How many tokens each step has taken."""
    counts, step = [], StepRunner.step
    monkeypatch.setattr(StepRunner, "step", lambda *given: counts.append(given[3]) or step(*given))
    return counts


def written(model, prompt, **settings):
    completion = model.generate(prompt, **{"max_tokens": 8} | settings)
    list(completion)
    return completion


def afresh(model, prompt, **settings):
    return written(attn_runtime.load(model.bundle.path), prompt, drafts=False, **settings).tokens


def test_a_prompt_reads_only_what_is_new(model, steps):
    shared = model.count_tokens(CATS)
    assert written(model, CATS).cached_tokens == 0
    for prompt, cached in (
        (f"{CATS} {SATS}", shared),
        (CATS, shared - 1),
        (CATS, shared),
        (f"{SATS} {CATS}", 0),
    ):
        expected = afresh(model, prompt)
        steps.clear()
        completion = written(model, prompt, drafts=False)
        assert (completion.tokens, completion.cached_tokens) == (expected, cached)
        assert sum(steps) == completion.prompt_tokens - cached + len(expected) - 1


def test_a_seeded_text_owes_nothing_to_earlier_ones(model):
    written(model, CATS)
    assert written(model, CATS, seed=0).cached_tokens == 0


def test_two_talks_with_one_start_keep_their_caches_within_the_bound(model):
    start = " ".join(["cat"] * 8)
    one, other = f"{start} {' '.join(['the'] * 14)}", f"{start} a"
    assert written(model, one, max_tokens=1).cached_tokens == 0
    branch = written(model, other)
    assert branch.cached_tokens >= 8 and branch.tokens == afresh(model, other)
    again = written(model, one)
    assert again.cached_tokens == again.prompt_tokens and again.tokens == afresh(model, one)
    for word in ("the", "sat", "a"):
        written(model, f"{word} {CATS}")
    assert (
        sum(kept.stream.position for kept in model._generator._prefixes._kept) <= model.signature.lengths[-1]
    )
    assert written(model, one).cached_tokens == 0


def test_threads_and_abandoned_texts_share_caches_safely(model):
    prompts = [f"{CATS} {' '.join(['sat'] * count)}" for count in range(1, 4)]
    expected = [afresh(model, prompt) for prompt in prompts]

    def write(prompt):
        next(model.generate(prompt, temperature=3), None)
        return written(model, prompt).tokens

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(write, prompts * 8)) == expected * 8


def test_overflow_is_an_error_of_its_own(bundles):
    model, messages = attn_runtime.load(bundles("llama")), CHATS[1] * 9
    with pytest.raises(attn_runtime.ContextOverflowError) as caught:
        model.generate(messages)
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.tokens, error.limit) == (model.count_tokens(messages), 48)
    assert model.count_tokens(CHATS[0]) == model.generate(CHATS[0]).prompt_tokens


def test_a_draft_copies_what_followed_the_longest_match():
    drafter = drafts.Drafter([1, 2, 3, 4, 5, 6, 7, 8, 9, 4, 0, 1])
    for token in (2, 3):
        drafter.add(token)
        assert drafter.draft(3) == []
    drafter.add(4)
    assert drafter.draft(3) == [5, 6, 7]
    for token in range(20, 20 + drafts.MISSES_TO_STOP):
        drafter.add(token)
    assert drafter.draft(3) == []


@pytest.mark.parametrize("right", [0, 1, 3])
def test_greedy_text_is_the_same_whatever_is_drafted(model, monkeypatch, steps, right):
    """To the end of the context, with so many of each draft's tokens right."""
    expected, prompt = afresh(model, CATS, max_tokens=None), model.count_tokens(CATS)

    def draft(self, count):
        coming = expected[len(self._ids) - prompt :] + [5] * count
        return [token if at < right else (token + 1) % 300 for at, token in enumerate(coming[:count])]

    monkeypatch.setattr(drafts.Drafter, "draft", draft)
    steps.clear()
    assert written(model, CATS, max_tokens=None).tokens == expected
    assert len(steps) - 1 == pytest.approx(len(expected) / (right + 1), abs=1.5)


@pytest.mark.slow
def test_sampling_keeps_its_distribution(model, monkeypatch):
    """The draft is always the likeliest token, which a wrong rule of acceptance would favour."""
    first, second = afresh(model, CATS, max_tokens=2)
    ids = model.tokenizer.opening_ids() + model.tokenizer.ids(CATS) + [first]
    logits = np.sort(model.run(np.array([ids]))["logits"][0, -1].astype(float))[-3:]
    monkeypatch.setattr(drafts.Drafter, "draft", lambda self, count: [second] * count)
    texts = [written(model, CATS, max_tokens=3, top_k=3, seed=seed).tokens for seed in range(300)]
    seconds = [text[1] for text in texts if text[0] == first]
    share = np.exp(logits[-1] - np.logaddexp.reduce(logits))
    assert stats.binomtest(seconds.count(second), len(seconds), share).pvalue > 0.001
    assert texts[:20] == [
        written(model, CATS, max_tokens=3, top_k=3, seed=seed, drafts=False).tokens for seed in range(20)
    ]


@pytest.mark.slow
def test_a_sliding_window_that_cannot_go_back_reads_again(deploy, tmp_path):
    model = deploy(decoder(tmp_path, "gemma3", max_position_embeddings=400), seq_len=300)
    long = " ".join(["the cat sat"] * 45)
    written(model, long)
    for prompt, is_kept in ((f"{long} a", True), (f"{CATS.replace('cat', 'cat sat')} a", False)):
        completion = written(model, prompt)
        assert (completion.tokens, completion.cached_tokens > 0) == (afresh(model, prompt), is_kept)


def test_random_weights_write_json_that_fits(model):
    found = set()
    for seed in range(12):
        completion = model.generate("a", schema=SCHEMA, temperature=2, seed=seed)
        text = "".join(completion)
        if completion.reason != "context":
            value = json.loads(text)
            assert completion.reason == "stop" and value["the cat"] in ("café", 'a "b"')
            assert (
                len(value) == 2
                and len(value["sizes"]) <= 2
                and all(1 <= size <= 9 for size in value["sizes"])
            )
            found.add(text)
    assert len(found) > 3


def test_parts_that_are_combined_stay_open(model):
    parts = {name: {"properties": {name: {"const": 1}}, "required": [name]} for name in "ab"}
    schema = {"$defs": parts, "type": "object", "allOf": [{"$ref": f"#/$defs/{name}"} for name in parts]}
    assert "".join(model.generate("a", schema=schema)).startswith('{"a": 1, "b": 1')


def test_the_checkpoints_own_sampling(model):
    model.task = replace(model.task, sampling={"temperature": 2.0, "top_k": 9})
    own = written(model, CATS, checkpoint_sampling=True, top_k=30, seed=1).tokens
    assert own == written(model, CATS, temperature=2, top_k=30, seed=1).tokens != written(model, CATS).tokens


@pytest.mark.slow
def test_the_command(bundles, tmp_path):
    (tmp_path / "schema.json").write_text(json.dumps({"enum": [[1, 2]]}))
    words = "generate", bundles("llama"), "a", "--schema", tmp_path / "schema.json"
    assert json.loads(runtime_cli(*words, "--min-p", 0.1, "--repetition-penalty", 1.2).stdout) == [1, 2]
    assert_refused(runtime_cli(*words, "--max-tokens", 1, "--json"), "cut short")
    messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "the cat"}]
    expected = written(attn_runtime.load(bundles("llama")), messages, continue_final_message=True).tokens
    record = runtime_cli(*words[:3], "--reply-start", "the cat", "--max-tokens", 8, "--json").stdout
    assert json.loads(record)["tokens"] == expected
