"""Generation: sampling, stopping, whole characters, chat templates, and `generate` on tiny checkpoints."""

import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import attn_runtime
from attn_export.boards.guest import guest_python
from attn_export.options import Options
from attn_export.sources.hub.registry import opened
from attn_export.sources.hub.settings.tokenizer import definition_of
from attn_export.sources.loader import open_source
from attn_runtime import AttnError
from attn_runtime.bundle.generation import Prompts
from attn_runtime.tasks.generation import renderer
from attn_runtime.tasks.generation.chat import ChatOptions, request_for
from attn_runtime.tasks.generation.completion import Completion
from attn_runtime.tasks.generation.sampling import Sampler
from attn_runtime.tasks.generation.stops import Stops
from attn_runtime.tasks.tokenizer import Tokenizer
from tests.checkpoints import sentences, write_json
from tests.conftest import FORMATS, OLD_PYTHON, ROOT, assert_refused, needs_old_python, run, runtime_cli
from tests.decoders import (
    CHATS,
    PROMPTS,
    RICH_TEMPLATE,
    TEMPLATE,
    decoder,
    recorded_decoders,
    write_tokenizer,
    writes,
)

EXPECTED = recorded_decoders()
ODDS = np.array([0.05, 0.4, 0.02, 0.25, 0.1, 0.18])


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, ODDS == 0.4),
        ({"temperature": 0, "top_k": 3}, ODDS == 0.4),
        ({"temperature": 1e-12}, ODDS == 0.4),
        ({"temperature": 1}, ODDS),
        ({"temperature": 2, "top_k": 99, "top_p": 1}, ODDS**0.5),
        ({"top_k": 2}, ODDS * (ODDS > 0.2)),
        ({"top_p": 0.7}, ODDS * (ODDS > 0.15)),  # with the token that crosses it
        ({"top_p": 0.01}, ODDS == 0.4),
        ({"top_k": 3, "top_p": 0.7}, ODDS * (ODDS > 0.2)),  # of what top-k leaves
        ({"temperature": 0.5, "top_p": 0.7}, ODDS**2 * (ODDS > 0.2)),  # after the temperature
        ({"min_p": 0.3}, ODDS * (ODDS > 0.12)),
        ({"temperature": 0.5, "min_p": 0.3}, ODDS**2 * (ODDS > 0.2)),
        ({"top_p": 0.8, "min_p": 0.3}, ODDS * (ODDS > 0.15)),  # top-p counts the tokens that min-p drops
    ],
)
def test_tokens_are_drawn_with_the_right_odds(settings, weights):
    sampler, logits = Sampler(seed=0, **settings), np.log(ODDS, dtype=np.float32) + 100
    shares = np.bincount([sampler(logits) for _ in range(4000)], minlength=len(ODDS)) / 4000
    np.testing.assert_array_equal(shares > 0, weights > 0)
    np.testing.assert_allclose(shares, weights / weights.sum(), atol=0.025)


def test_the_odds_hold_across_a_large_vocabulary():
    places, logits = [0, 255, 256, 40_000, 65_536, 69_999], np.full(70_000, -np.inf, np.float32)
    logits[places] = np.log(ODDS)
    sampler = Sampler(temperature=1, seed=0)
    counts = np.bincount([sampler(logits) for _ in range(1500)], minlength=len(logits))
    np.testing.assert_array_equal(np.flatnonzero(counts), places)
    np.testing.assert_allclose(counts[places] / 1500, ODDS, atol=0.04)


def test_the_penalty_counts_the_prompt_and_the_text():
    sampler, logits = Sampler(repetition_penalty=2), np.array([4, 3, 2.5, -1], np.float32)
    sampler.note([0])
    assert [sampler(logits) for _ in range(4)] == [1, 2, 0, 0]
    assert sampler(np.array([-1, -9, -9, -1.5], np.float32)) == 3


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_logits_that_are_not_finite(bad):
    with pytest.raises(AttnError, match="NaN or infinity"):
        Sampler()(np.array([0, bad, 1], np.float32))


@pytest.fixture(scope="module", params=["gpt2", "llama"])
def tokenizer(request, tmp_path_factory):
    with opened(str(write_tokenizer(tmp_path_factory.mktemp("tokenizer"), request.param))) as checkpoint:
        return Tokenizer(definition_of(checkpoint))


def completion_of(tokenizer, text, stop=None, max_tokens=None):
    """As from a model that writes this text, and then finds its context full."""
    return Completion(writes(tokenizer.ids(text)), [], tokenizer, Stops.of(stop, (), 320), max_tokens, True)


def test_a_character_of_several_tokens_comes_whole(tokenizer):
    text = "the caf\u00e9 \u732b\U0001f600"
    pieces = list(completion_of(tokenizer, text))
    assert ("".join(pieces), pieces[-2:]) == (text, ["\u732b", "\U0001f600"])
    cut = completion_of(tokenizer, text, max_tokens=len(tokenizer.ids(text)) - 1)
    assert ("".join(cut), cut.reason) == (text[:-1], "max_tokens")


def test_text_waits_only_while_it_may_be_a_stop_string(tokenizer):
    writing = completion_of(tokenizer, "the cat the x cat", stop=["t the y", "e x"])
    assert list(writing) == ["th", "e ca", "t th"]
    assert (writing.reason, tokenizer.decode(writing.tokens)) == ("stop", "the cat the x")


@given(st.text("cat é", max_size=20), st.lists(st.text("cat é", min_size=1, max_size=4), max_size=3))
def test_no_stop_string_is_ever_shown(tokenizer, text, stops):
    text = f"a{text}"
    writing = completion_of(tokenizer, text, stops)
    written = "".join(writing)
    assert not any(stop in written for stop in stops)
    if any(stop in text for stop in stops):
        assert (writing.reason, text.startswith(tuple(written + stop for stop in stops))) == ("stop", True)
    else:
        assert (writing.reason, written) == ("context", text)


def render(template, messages=CHATS[0]):
    special = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    settings = Prompts(chat_template=template, special_tokens=special)
    return "".join(renderer.Renderer()(request_for(settings, messages, ["</s>"], ChatOptions()))["pieces"])


def test_a_template_renders_as_in_transformers():
    assert [render(RICH_TEMPLATE, messages) for messages in CHATS] == EXPECTED["chats"]
    with pytest.raises(AttnError, match="refuses these messages: No such role"):
        render(RICH_TEMPLATE, [{"role": "bot", "content": "a"}])


on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits the memory")


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages.__class__.__name__ }}", "SecurityError"),
        ("{{ messages.append(1) }}", "SecurityError"),
        ("{% include 'config.json' %}", "no loader"),
        ("{% for %}", "TemplateSyntaxError"),
        ("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}", "RecursionError"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "over 0.5 s"),
        ("{{ 'a' * 2000000 }}", "gives 2000000 characters"),
        ("{# nothing #}", "gives 0 characters"),
        pytest.param("{{ 'a' | center(300000000) }}", "needs over 256 MiB", marks=on_linux),
    ],
)
def test_a_template_that_misbehaves(monkeypatch, template, message):
    if "0.5 s" in message:
        monkeypatch.setattr(renderer, "RENDER_SECONDS", 0.5)
    with pytest.raises(AttnError, match=message):
        render(template)


def test_an_old_sandbox_is_refused(tmp_path, monkeypatch):
    import jinja2

    copy = shutil.copytree(jinja2.__path__[0], tmp_path / "jinja2") / "__init__.py"
    copy.write_text(f"{copy.read_text()}\n__version__ = '3.1.2'\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(AttnError, match=r"jinja2 is 3\.1\.2, .* --upgrade jinja2"):
        render("a")


@pytest.fixture(scope="module")
def model(bundles):
    return attn_runtime.load(bundles("llama"))


def require_tokens_of_transformers(model, name):
    for prompt, expected in zip(PROMPTS + CHATS, EXPECTED["written"][name], strict=False):
        writing = model.generate(prompt, max_tokens=16)
        text = "".join(writing)
        assert (writing.prompt_tokens, writing.tokens) == (len(expected["prompt"]), expected["ids"])
        # Random weights write bytes that are no character, for which the libraries count differently.
        assert text.rstrip("\ufffd") == model.tokenizer.decode(writing.tokens).rstrip("\ufffd")


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_greedy_tokens_are_those_of_transformers(bundles, name):
    model = attn_runtime.load(bundles(name))
    assert model.methods == ("generate",)
    require_tokens_of_transformers(model, name)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "format"), [("llama", "onnx"), ("gpt2", "tflite"), *product(("qwen3", "gemma3"), FORMATS)]
)
def test_the_same_in_other_formats_and_families(deploy, tmp_path, name, format):
    require_tokens_of_transformers(deploy(decoder(tmp_path, name), format=format), name)


def tokens_of(writing):
    list(writing)
    return writing.tokens


def test_a_seed_repeats_a_text_whatever_else_is_being_written(model):
    def write(seed):
        return model.generate(PROMPTS[0], max_tokens=12, temperature=1.2, top_p=0.95, seed=seed)

    alone = [tokens_of(write(seed)) for seed in range(4)]
    assert len(set(map(tuple, alone))) == 4
    in_turn = [write(0), write(1)]
    list(zip(*in_turn, strict=False))
    assert list(map(tokens_of, in_turn)) == alone[:2]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(tokens_of, map(write, range(4)))) == alone


def test_why_a_text_ends(model):
    ids = EXPECTED["written"]["llama"][0]["ids"]
    stopped = model.generate(PROMPTS[0], stop=ids[3])
    assert (stopped.reason, stopped.tokens) == (None, [])
    assert (tokens_of(stopped), stopped.reason) == (ids[: ids.index(ids[3]) + 1], "stop")
    nothing = model.generate(PROMPTS[0], max_tokens=0)
    assert (list(nothing), nothing.reason) == ([], "max_tokens")
    for words, room in ((44, 4), (47, 1)):  # the last token is written, and never fed
        full = model.generate(" ".join(["cat"] * words))
        assert (len(tokens_of(full)), full.reason) == (room, "context")


def test_the_models_own_stop_token_ends_a_text(model):
    texts = (model.generate("", temperature=9, seed=seed) for seed in range(99))
    ended = next(one for one in texts if 2 in tokens_of(one))
    assert (ended.tokens.index(2), ended.reason) == (len(ended.tokens) - 1, "stop")


@pytest.mark.slow
def test_a_reply_ends_at_a_token_that_only_the_template_names(model, deploy, tmp_path):
    folder, expected = decoder(tmp_path, "llama"), EXPECTED["written"]["llama"][2]
    end = expected["ids"][3]
    (piece,) = model.tokenizer.pieces([end])
    template = TEMPLATE.replace("\n", f"{{{{ '{piece}' if m.role == 'assistant' }}}}\n")
    settings = {"chat_template": template, "added_tokens_decoder": {end: {"content": piece}}}
    write_json(folder, "tokenizer_config.json", {"tokenizer_class": "LlamaTokenizer"} | settings)
    tuned = deploy(folder, format="onnx")
    reply = tuned.generate(CHATS[0], max_tokens=16)
    assert (tokens_of(reply), reply.reason) == (expected["ids"][: expected["ids"].index(end) + 1], "stop")
    as_string = f"<s>u:{CHATS[0][0]['content']}\na:"
    assert tuned.tokenizer.ids(as_string) == expected["prompt"]
    tuned.tokenizer.opening_ids = list  # the string has its own
    assert tokens_of(tuned.generate(as_string, max_tokens=16)) == expected["ids"]


def test_a_model_with_no_template_and_no_opening_token(bundles):
    model = attn_runtime.load(bundles("gpt2"))
    assert tokens_of(model.generate("", max_tokens=3)) == tokens_of(
        model.generate("<|endoftext|>", max_tokens=3)
    )
    assert model.task.preprocessor.packages == ("tokenizers",)
    with pytest.raises(AttnError, match="no chat template"):
        model.generate(CHATS[0])


@pytest.mark.parametrize(
    ("prompt", "settings", "message"),
    [
        (" ".join(["cat"] * 48), {}, "has 49 tokens; this model's context is 48. Shorten the prompt"),
        (CHATS[1] * 9, {}, "Shorten the conversation"),
        ("caf\udce9", {}, "lone surrogate"),
        (b"cat", {}, "expected a string, or messages"),
        ([], {}, "expected a string, or messages"),
        (["a cat"], {}, "message 1 is 'a cat'; expected a role and a content"),
        ([{"role": "user", "content": None}], {}, "content of message 1 is a NoneType"),
        ([{"role": "user", "content": "a", "sent": object()}], {}, "more than plain data"),
        ("a", {"max_tokens": -1}, "max_tokens is -1"),
        ("a", {"max_tokens": 2.5}, "max_tokens is 2.5"),
        ("a", {"temperature": float("nan")}, "temperature is nan"),
        ("a", {"temperature": "1"}, "temperature is '1'"),
        ("a", {"top_k": 0}, "top_k is 0"),
        ("a", {"top_p": 90}, "top_p is 90"),
        ("a", {"min_p": 2}, "min_p is 2"),
        ("a", {"repetition_penalty": 0}, "repetition_penalty is 0"),
        ("a", {"continue_final_message": True}, "is for a list of messages"),
        ("a", {"schema": {"type": "text"}}, "schema cannot be used"),
        ("a", {"schema": {"type": "array", "uniqueItems": True}}, "schema cannot be used"),
        ("a", {"schema": {"name": "a", "schema": {}}}, "no wrapper"),
        (CHATS[0], {"schema": {}, "continue_final_message": True}, "would break its JSON"),
        ("a", {"schema": "{}"}, "expected a dict"),
        ("a", {"schema": {}, "stop": "}"}, "would break its JSON"),
        (CHATS[0], {"tools": [{"name": "f"}]}, "template ignores them"),
        (CHATS[0], {"tools": [len]}, "get_json_schema"),
        (CHATS[0], {"template_options": {"think": False}}, "no option 'think'; it has none"),
        ([{"role": "user", "content": [{"type": "image"}]}], {}, "reads only text"),
        ("a", {"seed": -1}, "seed is -1"),
        ("a", {"stop": ""}, "stop holds ''"),
        ("a", {"stop": ["a", 320]}, "token ids below 320"),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_bad_input_is_refused_at_the_call(model, prompt, settings, message):
    with pytest.raises(AttnError, match=message):
        model.generate(prompt, **settings)


def test_other_bundles_and_other_methods(model):
    with pytest.raises(AttnError, match="task is features, not generation"):
        attn_runtime.load(ROOT / "tests/bundles/v2-tflite").generate("a")
    with pytest.raises(AttnError, match="Use `generate`"):
        model.embed(["a"])


def test_the_command(model):
    folder, checker = model.bundle.path, (sys.executable, model.bundle.path / "check.pyz")
    flags = ("--max-tokens", 9, "--temperature", 0.8, "--top-k", 40, "--top-p", 0.9, "--seed", 3)
    messages = [{"role": "system", "content": "Be"}, {"role": "user", "content": "a\ncafé"}]
    writing = model.generate(messages, max_tokens=9, temperature=0.8, top_k=40, top_p=0.9, seed=3)
    printed = run(*checker, "generate", "--system", "Be", *flags, "-", "--json", input="\ufeffa\r\ncafé\r\n")
    record = json.loads(printed.stdout)
    assert (record["text"], record["tokens"]) == ("".join(writing), writing.tokens)
    assert (record["reason"], record["prompt_tokens"]) == ("max_tokens", writing.prompt_tokens)

    long = " ".join(["cat"] * 44)
    full = runtime_cli("generate", folder, long)
    assert full.stdout.splitlines() == f"{''.join(model.generate(long))}\n".splitlines()
    assert (full.returncode, "context of 48 tokens is full" in full.stderr) == (0, True)
    assert_refused(run(*checker, "generate", long * 2), "context is 48")
    assert_refused(run(*checker, "generate", "-", input=""), "standard input is empty")
    assert_refused(run(*checker, "run", "--text", "a"), "Use `generate`")


@needs_old_python
@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_the_oldest_libraries_write_the_same(bundles, name):
    process = run(
        OLD_PYTHON, bundles(name) / "check.pyz", "generate", PROMPTS[1], "--max-tokens", 16, "--json"
    )
    assert process.returncode == 0, process.stderr
    assert json.loads(process.stdout)["tokens"] == EXPECTED["written"][name][1]["ids"]


def test_the_example_keeps_the_conversation(model):
    process = run(
        sys.executable, ROOT / "examples/chat.py", model.bundle.path, input="a cat\n" * 9 + "cat " * 99
    )
    assert process.stdout.startswith("> ")
    assert process.stdout.count("\n> ") >= 9
    assert "Shorten the conversation" in process.stderr


@pytest.mark.pi
def test_chat_from_the_checker_on_an_emulated_pi(export, tmp_path, format):
    folder = decoder(tmp_path, "llama")
    result = export(folder, format=format, precision="int8", calibration=sentences(60))
    packages = [result.models[0].runtimes[0], *attn_runtime.load(result.bundle).task.preprocessor.packages]
    command = [result.bundle / "check.pyz", "generate", "--chat", CHATS[0][0]["content"], "--max-tokens", 8]
    with guest_python("pi5", "bookworm", packages) as python:
        there = run(python, *command, "--json")
    assert there.returncode == 0, there.stderr
    # int8 may break a near tie the other way, so each token has to be about the original's best.
    prompt, tokens = EXPECTED["written"]["llama"][2]["prompt"], json.loads(there.stdout)["tokens"]
    ids = np.array([prompt + tokens[:-1]], np.int32)
    logits = open_source(folder, Options(), None).expected({"input_ids": ids})["logits"][0, len(prompt) - 1 :]
    np.testing.assert_allclose(logits[range(8), tokens], logits.max(-1), atol=0.15)
