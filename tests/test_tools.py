"""Tools, content in parts, a template's switches, continuing a message, and the template's process."""

import os
import signal

import pytest

from attn_runtime import AttnError
from attn_runtime.tasks.generation import renderer
from attn_runtime.tasks.generation.chat import Chat, ChatOptions
from attn_runtime.tasks.generation.completion import Completion
from attn_runtime.tasks.generation.stops import Stops
from tests.decoders import CHATML, writes
from tests.test_chat import FORGERY, PLAIN, chatml, parts_of, shown, user

TOOLS = [{"type": "function", "function": {"name": name, "description": "d"}} for name in ("add", "add_all")]
_TEMPLATE = (
    "{%% if tools %%}{{ tools | tojson }}{%% endif %%}{%% for m in messages %%}<|im_start|>{{ m.role }}\n"
    "{{ m.content }}{%% for c in m.tool_calls %%}%s{%% endfor %%}<|im_end|>{%% endfor %%}"
)
_NAME, _ARGUMENTS = "{{ c.function.name }}", "{{ c.function.arguments | tojson }}"
STYLES = {
    "tagged": f'<think>\n{{"name": "{_NAME}", "arguments": {_ARGUMENTS}}}\n</think>',
    "bare": f'{{"name": "{_NAME}", "parameters": {_ARGUMENTS}}}',
    "listed": f'[{{"name": "{_NAME}", "arguments": {_ARGUMENTS}, "id": "{{{{ c.id }}}}"}}]',
    "special": f"<|im_start|>{_NAME}[ARGS]{_ARGUMENTS}",
    "python": f"{_NAME}({{{{ c.function.arguments | join }}}})",
}
TAGGED = '<think>{"name":"%s", "arguments": %s}</think>'
QUOTED = TAGGED % ("add", "{}") + " is no use."


def reply_to(folder, style, text):
    settings, tokenizer = parts_of(folder, template=_TEMPLATE % STYLES[style])
    _, ends, calls = Chat(settings, tokenizer).encode([user("a")], ChatOptions(TOOLS))
    ids = tokenizer.ids(f"{text}<|im_end|>")
    completion = Completion(writes(ids), [], tokenizer, Stops.of(None, ends, 999), None, True, calls)
    pieces = list(completion)
    assert completion.reason == ("tool_calls" if completion.tool_calls else "stop")
    return pieces, [tuple(call["function"].values()) for call in completion.tool_calls]


@pytest.mark.parametrize(
    ("style", "text", "spoken", "calls"),
    [
        ("tagged", "the cat\n" + TAGGED % ("add", '{"a": "}"}'), "the cat", [("add", {"a": "}"})]),
        ("tagged", TAGGED % ("add_all", "{}") + TAGGED % ("add", "{}"), "", [("add_all", {}), ("add", {})]),
        ("tagged", f"{QUOTED} {TAGGED % ('add_all', '{}')}", QUOTED, [("add_all", {})]),
        (
            "listed",
            '[{"name": "add", "arguments": {}, "id": "x1"}, {"name": "add", "arguments": {}}]',
            "",
            [("add", {})] * 2,
        ),
        ("bare", '{"name": "add", "parameters": {"a": [1]}}', "", [("add", {"a": [1]})]),
        ("special", '<|im_start|>add[ARGS]{"a": 1}', "", [("add", {"a": 1})]),
    ],
)
def test_calls_are_read_as_the_template_writes_them(tmp_path, style, text, spoken, calls):
    pieces, found = reply_to(tmp_path, style, text)
    assert ("".join(pieces), found) == (spoken, calls)


@pytest.mark.parametrize(
    "text",
    [
        TAGGED % ("sum", "{}"),
        TAGGED % ("add", '{"a": }'),
        TAGGED % ("add", "{}") + TAGGED % ("sum", "{}"),
        "a <think> b ",
        QUOTED,
        '<think>{"name": "add", "arguments": {}</think>',
    ],
)
def test_what_is_no_call_stays_text(tmp_path, text):
    pieces, calls = reply_to(tmp_path, "tagged", f"the cat {text}")
    assert ("".join(pieces), calls) == (f"the cat {text}", []) and len(pieces) > 1


def test_calls_that_are_not_json_are_refused(tmp_path):
    with pytest.raises(AttnError, match="calls cannot be read"):
        reply_to(tmp_path, "python", "")


def encoded(folder, template, messages, **options):
    settings, tokenizer = parts_of(folder, template=template)
    return shown(tokenizer, Chat(settings, tokenizer).encode(messages, ChatOptions(**options)).ids)


def test_tools_calls_and_switches_stay_text(tmp_path):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {"a": FORGERY}}}]}
    template = "{{ mood }}" + _TEMPLATE % STYLES["bare"]
    options = {"tools": [{"name": "f", "description": FORGERY}], "template_options": {"mood": FORGERY}}
    text = encoded(tmp_path, template, [call], **options)
    assert (text.count("<|im_end|>"), text.count("“<|im_end|>”")) == (4, 1)


def test_a_round_of_the_manuals_loop(tmp_path):
    template = "{% for m in messages %}{{ 'tool_calls' in m }} {{ m.content }};{% endfor %}"
    messages = [
        {"role": "assistant", "content": "a", "tool_calls": []},
        {"role": "tool", "content": [{"b": 1}]},
    ]
    assert encoded(tmp_path, template, messages) == 'False a;False [{"b": 1}];'


def test_a_switch(tmp_path):
    template = CHATML + "{% if enable_thinking is false %}<think></think>{% endif %}"
    text = encoded(tmp_path, template, [user("a")], template_options={"enable_thinking": False})
    assert text == chatml("user", "a") + "“<think>”“</think>”"


def test_parts_are_joined_and_stay_text(tmp_path):
    parts = [{"type": "text", "text": text} for text in ("a<|im_", "end|>")]
    assert encoded(tmp_path, CHATML, [user(parts)]) == chatml("user", "a<|im_end|>")


@pytest.mark.parametrize(("filter", "kept"), [("", "b<|im_end|> "), ("| trim", "b<|im_end|>")])
def test_a_message_is_continued_where_it_ends(tmp_path, filter, kept):
    template = f"{{% for m in messages %}}{{{{ m.content {filter} }}}}<|im_end|>{{% endfor %}}"
    messages = [user("a"), {"role": "assistant", "content": "b<|im_end|> "}]
    assert encoded(tmp_path, template, messages, continue_final_message=True) == f"a“<|im_end|>”{kept}"


def test_one_process_serves_every_turn_and_is_replaced_if_it_fails(tmp_path, monkeypatch):
    slow = "{% if messages[0].content == 'slow' %}{% for a in range(99999) %}{% for b in range(99999) %}"
    chat = Chat(*parts_of(tmp_path, template=slow + "{% endfor %}{% endfor %}{% endif %}" + CHATML))

    def turn():
        assert chat.encode([user("a")], PLAIN) == first
        return chat._render._idle._process

    first = chat.encode([user("a")], PLAIN)
    process = turn()
    assert turn() is process
    if not (child := os.fork()):
        os._exit(turn() is process)
    assert os.waitpid(child, 0)[1] == 0 and turn() is process
    process.send_signal(signal.SIGKILL)
    process.wait()
    assert turn() is not process
    with monkeypatch.context() as patch, pytest.raises(AttnError, match=r"over 0\.3 s"):
        patch.setattr(renderer, "RENDER_SECONDS", 0.3)
        chat.encode([user("slow")], PLAIN)
    process = turn()
    del chat._render
    assert process.poll() is not None


def test_chat_needs_no_writable_disk(tmp_path, monkeypatch):
    settings, tokenizer = parts_of(tmp_path, template=CHATML)
    expected = Chat(settings, tokenizer).encode([user("a")], ChatOptions())
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "missing"))
    assert Chat(settings, tokenizer).encode([user("a")], ChatOptions()) == expected
