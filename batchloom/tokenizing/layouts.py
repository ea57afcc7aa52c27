"""The layouts in which records hold examples: pairs, OpenAI's and Hugging Face's messages, ShareGPT's and Alpaca's."""

import contextlib
import json
import re
from dataclasses import dataclass, field
from typing import Any

from batchloom.tokenizing.records import Record

Message = dict[str, Any]

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")  # transformers takes them for one
SAID_KEYS = ("content", *REASONING_KEYS, "tool_plan", "refusal")  # the texts that a message may have
KNOWN_KEYS = frozenset({"role", "name", *SAID_KEYS, "tool_calls", "tool_call_id"})

# What a record may have beside its example.
PAIR_KEYS = ("input", "system", "history", "weight", "label")
CHAT_KEYS = (*PAIR_KEYS, "output", "prompt", "tools", "functions", "documents", "chat_template_kwargs")

_WHOLE_CHAT_KEYS = ("messages", "conversations", "conversation")
_ROLES = {"human": "user", "function": "tool", "function_response": "tool"}
_ROLES |= dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "bot", "function_call"), "assistant")
_WEIGHT_KEYS = ("weight", "train", "training", "loss", "loss_mask")  # as other trainers name it
_LIKE_A_WEIGHT = re.compile(r"(\b|_)(weights?|train(ing|able)?|loss|mask(ed)?)(\b|_)")
_LAYOUT = 'Write it as [{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}]'


@dataclass(frozen=True)
class ExampleKeys:
    """The keys under which a record holds its example: either `prompt` and `response`, or `messages`."""

    prompt: str | None = None
    response: str | None = None
    messages: str | None = None

    def __post_init__(self) -> None:
        if self.messages is not None and (self.prompt, self.response) != (None, None):
            raise ValueError("--messages-key reads chats, and --prompt-key and --response-key read pairs. Keep one.")
        if self.messages is None and None in (self.prompt, self.response):
            raise ValueError("--prompt-key and --response-key go together. Set both, or --messages-key for chats.")

    @property
    def names(self) -> list[str]:
        return [key for key in (self.prompt, self.response, self.messages) if key is not None]


def keys_in(record: Record) -> ExampleKeys | None:
    """The keys of the usual layout that a record has, if it has one."""
    for response in ("response", "completion"):
        if "prompt" in record.values and response in record.values:
            is_chat = isinstance(record.values[response], list)
            return ExampleKeys(messages=response) if is_chat else ExampleKeys("prompt", response)
    for key in _WHOLE_CHAT_KEYS:
        if key in record.values:
            return ExampleKeys(messages=key)
    return ExampleKeys(messages="instruction") if {"instruction", "output"} <= record.values.keys() else None


def read_pair(record: Record, prompt_key: str, response_key: str) -> tuple[str, str, list[str]]:
    """The prompt, the response, and the keys that are left out although other trainers would heed them."""
    prompt = record.text(prompt_key, "--prompt-key")
    response = record.text(response_key, "--response-key")
    others = [key for key in PAIR_KEYS if record.values.get(key) not in (None, "", [])]
    if (prompt_key, response_key) != ("instruction", "output"):
        return prompt, response, [key for key in others if key not in (prompt_key, response_key)]
    for key in ("system", "history"):
        if key in others:
            raise record.error(f"a pair has no place for its {key!r}. Read it as a chat: --messages-key instruction")
    return _alpaca_prompt(record), response, [key for key in others if key != "input"]


@dataclass
class Chat:
    """A conversation as chat templates take it. The arguments of its tool calls are objects."""

    messages: list[Message] = field(default_factory=list)
    names: list[str] = field(default_factory=list)  # of the messages, as errors call them
    learnt: set[int] = field(default_factory=set)  # the numbers of the answers to learn
    extras: dict[str, Any] = field(default_factory=dict)  # the template's other variables, such as `tools`


class _Malformed(Exception):
    """Its text is what is wrong, and the remedy. The caller adds the place."""


def read_chat(record: Record, key: str) -> Chat:
    """The chat under `key`, with all else in the record that belongs to it."""
    chat = Chat()
    name = "it"
    try:
        chat.extras = _extras(record.values)
        is_wanted = _weight({"weight": record.values.get("weight")}) is not False
        for name, stored in _stored_messages(record, key):
            message, weight = _message(stored)
            if message["role"] == "assistant" and weight is not False and is_wanted:
                chat.learnt.add(len(chat.messages))
            chat.messages.append(message)
            chat.names.append(name)
    except _Malformed as error:
        raise record.error(f"{name} {error}") from None

    system = record.values.get("system")
    if system and chat.messages[:1] != [{"role": "system", "content": system}]:
        chat.messages.insert(0, {"role": "system", "content": record.text("system", "that key")})
        chat.names.insert(0, "'system'")
        chat.learnt = {turn + 1 for turn in chat.learnt}
    return chat


def _alpaca_prompt(record: Record) -> str:
    texts = [record.text(key, "that key") for key in ("instruction", "input") if key in record.values]
    return "\n\n".join(filter(None, texts))


def _stored_messages(record: Record, key: str) -> list[tuple[str, Any]]:
    """Each message, after its name."""
    stored = record.value(key, "--messages-key")
    if key != "instruction" or isinstance(stored, list):
        stored = _list(stored, key, f"a list of messages. {_LAYOUT}")
        messages = [(f"message {number} of {key!r}", message) for number, message in enumerate(stored)]
        prompt = record.values.get("prompt")
        if key in _WHOLE_CHAT_KEYS or not isinstance(prompt, list) or stored[: len(prompt)] == prompt:
            return messages
        # TRL keeps the messages that are only context apart.
        context = [message | {"weight": 0} for message in _objects(record.values, "prompt")]
        return [(f"message {number} of 'prompt'", message) for number, message in enumerate(context)] + messages

    if "output" not in record.values:
        raise _Malformed("has an 'instruction' but no 'output'. Add it, or set --prompt-key and --response-key")
    messages = []
    for pair in _list(record.values.get("history") or None, "history", "a list. Write it as [[prompt, response]]"):
        if not isinstance(pair, list) or len(pair) != 2:
            raise _Malformed("has a 'history' that is not made of pairs. Write it as [[prompt, response]]")
        messages.append(("'history'", {"role": "user", "content": pair[0]}))
        messages.append(("'history'", {"role": "assistant", "content": pair[1]}))
    messages.append(("'instruction'", {"role": "user", "content": _alpaca_prompt(record)}))
    messages.append(("'output'", {"role": "assistant", "content": record.values["output"]}))
    return messages


def _extras(values: dict[str, Any]) -> dict[str, Any]:
    extras = _parsed(values.get("chat_template_kwargs")) or {}
    if not isinstance(extras, dict):
        raise _Malformed("has a 'chat_template_kwargs' that is no object. Remove it")
    functions = [{"type": "function", "function": function} for function in _objects(values, "functions")]
    lists = {"tools": _objects(values, "tools") + functions, "documents": _objects(values, "documents")}
    as_json([extras, lists])
    return extras | {name: items for name, items in lists.items() if items}


def _message(stored: Any) -> tuple[Message, bool | None]:
    """A message in Hugging Face's layout, and its weight if it has one."""
    stored = _parsed(stored)
    if not isinstance(stored, dict) or not isinstance(stored.get("role") or stored.get("from"), str):
        raise _Malformed(f"lacks 'role'. {_LAYOUT}")
    weight = _weight(stored)
    message = {key: value for key, value in stored.items() if value is not None and key not in _WEIGHT_KEYS}

    is_sharegpt = not message.get("role")
    role = message.pop("from" if is_sharegpt else "role").strip().lower()
    content = message.pop("content" if "content" in message else "value", None)

    calls = _objects(message, "tool_calls")
    functions = _objects(message, "function_call")
    if role == "function_call":
        functions += _objects({"value": content}, "value")
        content = None
    calls += [{"type": "function", "function": function} for function in functions]

    role = "tool" if is_sharegpt and role == "observation" else _ROLES.get(role, role)
    is_null = "content" in stored or "value" in stored or (role == "assistant" and message.keys() <= KNOWN_KEYS)
    if content is None and not (calls or is_null):
        raise _Malformed(f"lacks 'content'. {_LAYOUT}")

    if weight and role != "assistant":
        raise _Malformed(f"has a weight, but only the assistant's turns are learnt, and it is {role!r}. Set that to 0")
    others = {key: value for key, value in message.items() if key not in ("role", "tool_calls", "function_call")}
    message = {"role": role, "content": _content(content, role)} | others
    if calls:
        message["tool_calls"] = list(map(_call, calls))
    return message, weight


def _weight(values: dict[str, Any]) -> bool | None:
    """Whether it is to be learnt. None if it does not say."""
    given = {key: value for key, value in values.items() if value is not None and _LIKE_A_WEIGHT.search(key.lower())}
    for key, value in given.items():
        if key not in _WEIGHT_KEYS or value not in (0, 1):
            raise _Malformed(
                f"has {key}={value!r:.40}, and a turn is learnt whole or not at all. Set 'weight' to 0 or 1"
            )
    return all(given.values()) if given else None


def _content(content: Any, role: str) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    has_parts = isinstance(content, list) and all(map(_is_text_part, content))
    if role == "tool" and not (has_parts and content):
        return as_json(content)
    if has_parts:
        return "".join(part["text"] for part in content)
    raise _Malformed(f"has a content that is not only text: {content!r:.60}. Write it as a string")


def _is_text_part(part: Any) -> bool:
    has_text = isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)
    return has_text and not any(_LIKE_A_WEIGHT.search(key) for key in part)


def _call(call: dict[str, Any]) -> dict[str, Any]:
    function = function_of(call)
    if not isinstance(function.get("name"), str) or function.keys() - {"name", "arguments", "id", "type", "index"}:
        raise _Malformed('has a tool call of another layout. Write it as {"function": {"name": ..., "arguments": ...}}')
    arguments = _parsed(function.get("arguments"))
    if arguments in (None, "", []):
        arguments = {}
    if not isinstance(arguments, dict):
        raise _Malformed(f"has a tool call whose arguments are no JSON object: {arguments!r:.60}. Repair them")
    as_json(arguments)
    return with_function(call, arguments=arguments)


def function_of(tool: dict[str, Any]) -> dict[str, Any]:
    """What a tool or a call says of its function, which it may hold under "function" or itself."""
    function = tool.get("function")
    return function if isinstance(function, dict) else tool


def with_function(tool: dict[str, Any], **changes: Any) -> dict[str, Any]:
    """A tool or a call with these changes to its function."""
    function = function_of(tool)
    return tool | changes if function is tool else tool | {"function": function | changes}


def as_json(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except TypeError as error:  # Arrow takes some texts for dates
        raise _Malformed(f"holds a value that JSON has not ({error}). Store it as text") from None


def _objects(values: dict[str, Any], key: str) -> list[dict[str, Any]]:
    """The objects under `key`, which may also be absent, or a lone object."""
    value = _parsed(values.get(key))
    items = [value] if value and isinstance(value, dict) else _list(value or None, key, "a list of objects. Repair it")
    objects = list(map(_parsed, items))
    if not all(isinstance(item, dict) for item in objects):
        raise _Malformed(f"has items in {key!r} that are no objects. Repair them")
    return objects


def _list(value: Any, key: str, expected: str) -> list[Any]:
    value = _parsed(value)
    if value is None or isinstance(value, list):
        return value or []
    raise _Malformed(f"is malformed: {key!r} holds {type(value).__name__}, not {expected}")


def _parsed(value: Any) -> Any:
    """The value that JSON text stands for, as tables often hold nested values. Any other value is left as it is."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
    return value
