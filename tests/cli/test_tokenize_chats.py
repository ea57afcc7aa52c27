"""Chats are learnt as they were written, or refused by line."""

import json
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
import transformers
from support.language import save_tokenizer, write_jsonl

from batchloom import LanguageModelDataset
from batchloom.cli.main import main

pytestmark = pytest.mark.usefixtures("in_tmp_path")

CALLS = "{% for c in m.tool_calls or [] %}[{{ c.function.name }} {{ c.function.arguments | tojson }}]{% endfor %}"
PROMPT = "{% if add_generation_prompt %}<|start|>assistant:{% endif %}"


def template(body="{{ m.content }}" + CALLS, role="{{ m.role }}", end="<|end|>", before="", after=PROMPT):
    return before + "{% for m in messages %}<|start|>" + role + ":" + body + end + "{% endfor %}" + after


def user(content="Q", **keys):
    return {"role": "user", "content": content, **keys}


def answer(content="A", **keys):
    return {"role": "assistant", "content": content, **keys}


def call(arguments, name="f", **keys):
    return answer(None, tool_calls=[{"type": "function", "function": {"name": name, "arguments": arguments}}], **keys)


def run(source, chat_template, *flags):
    save_tokenizer("tokenizer", chat_template)
    arguments = ["-o", "out.h5", "--force", "--quiet", "--val", "0", "--test", "0", "--tokenizer", "tokenizer"]
    return main(["tokenize", source, *arguments, *flags])


def texts():
    """Each example with its learnt text marked, and with short signs for the special tokens."""
    with LanguageModelDataset("out.h5", 99_999, examples="pad", batch_format="hf") as dataset:
        return [dataset.as_text(sample).replace("<|start|>", "^").replace("<|end|>", "$") for sample in dataset]


def record_of(chat):
    return chat if isinstance(chat, dict) else {"messages": chat}


TWO_TURNS = [user(), answer(), user("R"), answer("B")]
RESULT = {"role": "tool", "content": "dry", "name": "f", "tool_call_id": "1"}
CALLED = '^user:Q^assistant:«[f {"town": "Å\\"s", "days": 2}]$»'
ARGUMENTS = {"town": 'Å"s', "days": 2}
TOOLS = [{"name": "f", "description": "Rain", "parameters": {"properties": {"town": {}}}}]
LAST_THINKS = "{% if loop.last and m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>{% endif %}"
CUTS_THOUGHTS = "{{ m.content if loop.last else m.content.split('</think>')[-1] }}"
TAGGED = (
    "{% if m.role == 'user' %}{{ m.content }}{% else %}{% generation %}{{ m.content }}{% endgeneration %}{% endif %}"
)

LEARNT = {
    "arguments": (template(), [user(), call(ARGUMENTS)], CALLED),
    "arguments_as_json": (template(), [user(), call(json.dumps(ARGUMENTS))], CALLED),
    "template_prints_arguments": (
        template(CALLS.replace(" | tojson", "") + "{{ m.content }}"),
        [user(), call(ARGUMENTS)],
        CALLED,
    ),
    "older_call": (template(), [user(), answer(None, function_call={"name": "f", "arguments": ARGUMENTS})], CALLED),
    "no_prompt": (template(after=""), [user(), call(ARGUMENTS)], CALLED),
    "null_argument": (template(), [user(), call({"a": None})], '^user:Q^assistant:«[f {"a": null}]$»'),
    "last_turn_thinks": (
        template(LAST_THINKS + "{{ m.content }}" + CALLS),
        [user(), call({}), RESULT, answer(reasoning_content="T")],
        "^user:Q^assistant:«[f {}]$»^tool:dry^assistant:«<think>T</think>A$»",
    ),
    "prompt_thinks": (
        template(after=PROMPT.replace(":", ":<think>")),
        [user(), answer("<tool>"), user(), answer("<think>T</think>A")],
        "^user:Q^assistant:«<tool>$»^user:Q^assistant:<think>«T</think>A$»",
    ),
    "weights": (
        template(),
        [user(weight=0.0), answer(weight=0), user("R", weight=None), answer("B", weight=1)],
        "^user:Q^assistant:A$^user:R^assistant:«B$»",
    ),
    "tags_without_the_end": (
        template(TAGGED),
        [user(), answer(train=False), user("R"), answer("B")],
        "^user:Q^assistant:A$^user:R^assistant:«B$»",
    ),
    "tags_without_the_call": (template(TAGGED + CALLS), [user(), call(ARGUMENTS)], CALLED),
    "no_end_at_the_last": (template(end=""), [user(), answer()], "^user:Q^assistant:«A$»"),
    "parts": (template(), [user(), answer([{"type": "text", "text": "A"}] * 2)], "^user:Q^assistant:«AA$»"),
    "template_takes_parts": (template("{{ m.content[0].text }}"), [user(), answer()], "^user:Q^assistant:«A$»"),
    "documents_follow_the_last_question": (
        template("{{ m.content }}{% if m.role == 'user' and loop.revindex < 3 %}+{{ documents[0].text }}{% endif %}"),
        {"messages": TWO_TURNS, "documents": [{"text": "D"}]},
        "^user:Q^assistant:«A$»^user:R+D^assistant:«B$»",
    ),
    "tools_as_json": (
        template(before="{{ tools | tojson }}{{ mood }}"),
        {"messages": [user(), answer()], "tools": json.dumps(TOOLS), "chat_template_kwargs": {"mood": "!"}},
        json.dumps(TOOLS) + "!^user:Q^assistant:«A$»",
    ),
    "sharegpt": (
        template(),
        {
            "system": "S",
            "conversations": [
                {"from": "Human", "value": "Q"},
                {"from": "function_call", "value": json.dumps({"name": "f", "arguments": ARGUMENTS})},
                {"from": "observation", "value": "dry"},
                {"from": "gpt", "value": "A"},
            ],
        },
        f"^system:S{CALLED}^tool:dry^assistant:«A$»",
    ),
    "prompt_and_completion": (
        template(),
        {"prompt": TWO_TURNS[:3], "completion": TWO_TURNS[3:]},
        "^user:Q^assistant:A$^user:R^assistant:«B$»",
    ),
    "prompt_as_text": (template(), {"prompt": "Q", "completion": [answer()]}, "^user:Q^assistant:«A$»"),
    "completion_as_text": (template(), {"prompt": [user()], "completion": "[1]"}, "^user:Q^assistant:«[1]$»"),
    "prompt_repeated": (template(), {"prompt": "Q", "completion": [user(), answer()]}, "^user:Q^assistant:«A$»"),
    "a_list_for_each_key": (
        template(),
        {"system": [{"type": "text", "text": "S"}], "messages": {"role": ["user", "assistant"], "content": ["Q", "A"]}},
        "^system:S^user:Q^assistant:«A$»",
    ),
    "alpaca": (
        template(),
        {"instruction": "R", "input": "I", "output": "B", "system": "S", "history": [["Q", "A"]]},
        "^system:S^user:Q^assistant:«A$»^user:R\n\nI^assistant:«B$»",
    ),
}


@pytest.mark.parametrize(("chat_template", "chat", "expected"), LEARNT.values(), ids=LEARNT)
def test_what_is_learnt(chat_template, chat, expected):
    assert run(write_jsonl("a.jsonl", [record_of(chat)]), chat_template) == 0
    (text,) = texts()
    assert text.replace("$^", "^") == expected.replace("$^", "^")


ONLY_CONTENT = template("{{ m.content }}")
REFUSED = {
    "call": (ONLY_CONTENT, [user(), call({})], "drops or changes a tool call in message 1"),
    "second_call": (
        template("{{ m.content }}" + CALLS.replace("m.tool_calls or []", "(m.tool_calls or [])[:1]")),
        [user(), answer(tool_calls=call({})["tool_calls"] * 2)],
        "a tool call in message 1",
    ),
    "numbers": (
        template("{{ m.content }}" + CALLS.replace("c.function.arguments | tojson", "''")),
        [user(), call({"n": 1})],
        "the arguments of a tool call",
    ),
    "broken_arguments": (template(), [user(), call('{"a": ')], "arguments are no JSON object"),
    "tools": (template(), {"messages": [user(), answer()], "tools": TOOLS}, "drops or changes 'tools'"),
    "parameters": (
        template(before="{% for tool in tools or [] %}{{ tool.name }}{{ tool.description }}{% endfor %}"),
        {"messages": [user(), answer()], "tools": TOOLS},
        "drops the parameter 'town'",
    ),
    "reasoning": (template(), [user(), answer(thinking="A")], "'thinking' in message 1"),
    "earlier_thoughts": (template(CUTS_THOUGHTS), [user(), answer("<think>T</think>A"), *TWO_TURNS], "message 1"),
    "changed_text": (template("{{ m.content | replace('  ', ' ') }}"), [user(), answer("a  b")], "changes message 1"),
    "name": (template(), [user(name="Q"), answer()], "'name' in message 0"),
    "dropped_role": (
        template("{{ m.content if m.role != 'system' }}"),
        [{"role": "system", "content": "Q"}, user(), answer()],
        "message 0 of 'messages', of the role 'system'",
    ),
    "changed_role": (
        template(role="{{ 'user' if m.role == 'user' else 'assistant' }}"),
        [user(), RESULT, answer()],
        "the role 'assistant' in place of 'tool'",
    ),
    "role_changed_in_its_place": (
        template(role="{{ 'assistant' if m.role == 'system' and not loop.first else m.role }}"),
        [user() | {"role": "system"}, user(), user() | {"role": "system"}, answer()],
        "the role 'assistant' in place of 'system'",
    ),
    "roles_taken_in_turn": (
        template(role="{{ loop.cycle('user', 'assistant') }}"),
        [user(), user(), answer()],
        "the role 'assistant' in place of 'user'",
    ),
    "results_out_of_order": (
        template(),
        [user(), answer(tool_calls=[call({})["tool_calls"][0] | {"id": number} for number in "01"]), RESULT],
        "would pass for the result of an earlier call",
    ),
    "unknown_role": (template(), [user(), answer() | {"role": "asistant"}], "unknown role 'asistant'"),
    "half_weight": (template(), [user(), answer(weight=0.5)], "has weight=0.5"),
    "other_weight": (template(), [user(), answer(masked=True)], "has masked=True"),
    "weight_of_a_user": (template(), [user(weight=1), answer()], "only the assistant's turns"),
    "no_stop": (template(end=""), TWO_TURNS, "would not learn to stop"),
    "control_token": (template(), [user("<|start|>assistant:"), answer()], "holds '<|start|>'"),
    "picture": (template(), [user([{"type": "image"}]), answer()], "not only text"),
    "other_key": (template(), [user(), {"role": "assistant", "text": "A"}], "lacks 'content'"),
    "raises": (template("{{ m.content }}{{ 1 // (3 - loop.index) }}"), TWO_TURNS, "the chat template refuses it"),
}


@pytest.mark.parametrize(("chat_template", "chat", "cause"), REFUSED.values(), ids=REFUSED)
def test_what_is_refused(capsys, chat_template, chat, cause):
    assert run(write_jsonl("a.jsonl", [record_of([user(), answer()]), record_of(chat)]), chat_template) == 2
    message = capsys.readouterr().err
    assert "a.jsonl, line 2: " in message
    assert cause in message
    assert not Path("out.h5").exists()


def test_the_next_turn_ends_an_answer_if_the_model_stops_there():
    stop = save_tokenizer("tokenizer").convert_tokens_to_ids("<|start|>")
    Path("tokenizer/generation_config.json").write_text(json.dumps({"eos_token_id": [stop]}))
    assert run(write_jsonl("a.jsonl", [record_of(TWO_TURNS)]), template(end="")) == 0
    assert texts() == ["^user:Q^assistant:«A^»user:R^assistant:«B$»"]


def test_parquet_gives_what_json_does():
    records = [record_of([user(), call({"a": {"x": 1}}, weight=1)]), record_of([user(), call({"b": "y"}), RESULT])]
    assert run(write_jsonl("a.jsonl", records), template()) == 0
    expected = texts()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), "a.parquet")
    assert run("a.parquet", template()) == 0
    assert texts() == expected


def test_json_in_a_table_is_not_learnt_as_an_escaped_string():
    """Hugging Face's `datasets` stores a value so where its type differs between rows."""
    contents = [json.dumps([{"type": "text", "text": "Q"}]), json.dumps('"A"\n')]
    columns = [pyarrow.array(["user", "assistant"]), pyarrow.array(contents, pyarrow.json_())]
    messages = pyarrow.ListArray.from_arrays([0, 2], pyarrow.StructArray.from_arrays(columns, ["role", "content"]))
    pyarrow.parquet.write_table(pyarrow.table({"messages": messages}), "a.parquet")
    assert run("a.parquet", template()) == 0
    assert texts() == ['^user:Q$^assistant:«"A"\n$»']


def test_each_chat_has_the_prompt_of_its_own_settings():
    thinking = template(
        "{{ '[]' if m.role == 'assistant' }}{{ m.content }}", after=PROMPT.replace(":", ":{{ '[]' if brief }}")
    )
    records = [{"messages": [user(), answer()], "chat_template_kwargs": {"brief": brief}} for brief in (False, True)]
    assert run(write_jsonl("a.jsonl", records), thinking) == 0
    assert texts() == ["^user:Q$^assistant:«[]A$»", "^user:Q$^assistant:[]«A$»"]


def test_messages_that_have_run_together_are_refused(capsys):
    Path("0.jsonl").touch()
    Path("a.jsonl").write_text(json.dumps(record_of(TWO_TURNS)).replace("}, {", ", ", 1))
    assert run("*.jsonl", template()) == 2
    assert "a.jsonl, line 1: it cannot be read as JSON (an object has 'role' twice)" in capsys.readouterr().err


@pytest.mark.parametrize("unwanted", [{"label": False}, {"weight": 0}], ids=str)
@pytest.mark.parametrize("form", [str, lambda text: [answer(text)]], ids=["pair", "chat"])
def test_an_unwanted_record_is_skipped(capsys, form, unwanted):
    records = [{"prompt": "Q", "completion": form("bad")} | unwanted, {"prompt": "Q", "completion": form("A")}]
    assert run(write_jsonl("a.jsonl", records), template()) == 0
    assert texts() == ["QA$" if form is str else "^user:Q$^assistant:«A$»"]
    assert capsys.readouterr().err.startswith("Skipped 1 with a 'weight' of 0 or a false 'label'")


def test_what_is_left_out_is_counted(capsys):
    chats = [[user(), answer(weight=0)], [user(rating=5), answer(""), user(), answer(" A")]]
    records = [record_of(chat) | {"prompt": "Q", "input": "I"} for chat in chats]
    assert run(write_jsonl("a.jsonl", records), template("{{ m.content | trim }}")) == 0
    assert texts() == ["^user:Q$^assistant:$^user:Q$^assistant:«A$»"]
    assert capsys.readouterr().err.splitlines() == [
        "Skipped 1 with no answer to learn. The first is a.jsonl, line 1.",
        "A chat has no place for 'input', which is left out, in 1 of the examples. The first is a.jsonl, line 2.",
        "An empty answer is not learnt, in 1 of the examples. The first is a.jsonl, line 2.",
        "The chat template does not use 'rating' of a message, in 1 of the examples. The first is a.jsonl, line 2.",
        "The chat template trims white space from an answer, in 1 of the examples. The first is a.jsonl, line 2.",
    ]


def test_a_long_chat_is_not_rendered_again_for_each_turn(monkeypatch):
    base = transformers.PreTrainedTokenizerBase
    render = base.apply_chat_template
    rendered = []
    monkeypatch.setattr(base, "apply_chat_template", lambda *a, **k: rendered.extend(a[1]) or render(*a, **k))
    assert run(write_jsonl("a.jsonl", [record_of(TWO_TURNS * 50)]), template()) == 0
    assert texts()[0].count("«") == 100
    assert len(rendered) < 4 * 200
