"""The layouts in which records hold examples: pairs, OpenAI's and Hugging Face's messages, ShareGPT's and Alpaca's."""

import contextlib
import json
import re
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

from batchloom.tokenizing.records import Record

Message = dict[str, Any]

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")  # transformers takes them for one
SAID_KEYS = ("content", *REASONING_KEYS, "tool_plan", "refusal")  # the texts that a message may have
KNOWN_KEYS = frozenset({"role", "name", *SAID_KEYS, "tool_calls", "tool_call_id"})

_WHOLE_CHAT_KEYS = ("messages", "conversations", "conversation")

# What a record may have beside its example, and other trainers would heed.
_TEXT_KEYS = ("system", "system_prompt", "prompt", "input", "output", "response", "completion")
PAIR_KEYS = ("system", "system_prompt", "input", "history", "tools", "weight", "label", *_WHOLE_CHAT_KEYS)
CHAT_KEYS = (*_TEXT_KEYS, "history", "weight", "label", "tools", "functions", "documents", "chat_template_kwargs")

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
            is_chat = any(isinstance(record.values[key], list) for key in ("prompt", response))
            return ExampleKeys(messages=response) if is_chat else ExampleKeys("prompt", response)
    for key in _WHOLE_CHAT_KEYS:
        if key in record.values:
            return ExampleKeys(messages=key)
    if {"role", "content"} <= record.values.keys():
        raise record.error('it is a lone message. Write each chat as {"messages": [...]}, or name a text with --key')
    return ExampleKeys(messages="instruction") if {"instruction", "output"} <= record.values.keys() else None


def is_unwanted(record: Record) -> bool:
    """Whether it says that none of it is to be learnt. Data for KTO labels a bad `completion` false."""
    return record.values.get("weight") == 0 or ("completion" in record.values and record.values.get("label") is False)


def read_pair(record: Record, prompt_key: str, response_key: str) -> tuple[str, str, list[str]]:
    """The prompt, the response, and the keys that are left out although other trainers would heed them."""
    prompt = record.text(prompt_key, "--prompt-key")
    response = record.text(response_key, "--response-key")
    others = [key for key in PAIR_KEYS if record.values.get(key) not in (None, "", [], 1)]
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

    @property
    def settings(self) -> str:
        """Those of `extras` that may change a prompt, such as `enable_thinking`."""
        return repr({name: value for name, value in self.extras.items() if name not in ("tools", "documents")})


class _Malformed(Exception):
    """Its text is what is wrong, and the remedy. The caller adds the place."""


def read_chat(record: Record, key: str) -> Chat:
    """The chat under `key`, with all else in the record that belongs to it."""
    chat = Chat()
    name = "it"
    try:
        chat.extras = _extras(record.values)
        _weight({"weight": record.values.get("weight")})
        for name, stored in _stored_messages(record, key):
            message, weight = _message(stored)
            if message["role"] == "assistant" and weight is not False:
                chat.learnt.add(len(chat.messages))
            chat.messages.append(message)
            chat.names.append(name)
        name = "'system'"
        system = {"role": "system", "content": _content(record.values.get("system"), "system")}
    except _Malformed as error:
        raise record.error(f"{name} {error}") from None

    if system["content"] and chat.messages[:1] != [system]:
        chat.messages.insert(0, system)
        chat.names.insert(0, name)
        chat.learnt = {turn + 1 for turn in chat.learnt}
    return chat


def keys_left_out(record: Record, key: str, text: str) -> list[str]:
    """Those beside the chat under `key` that hold a text which its rendering lacks."""
    values = {other: _parsed(record.values.get(other)) for other in _TEXT_KEYS if other != key}
    return [other for other, value in values.items() if isinstance(value, str) and value.strip() not in text]


def _alpaca_prompt(record: Record) -> str:
    texts = [record.text(key, "that key") for key in ("instruction", "input") if key in record.values]
    return "\n\n".join(filter(None, texts))


def _stored_messages(record: Record, key: str) -> list[tuple[str, Any]]:
    """Each message, after its name."""
    stored = record.value(key, "--messages-key")
    if key == "instruction" and not isinstance(stored, list):
        return _alpaca_messages(record)

    # TRL keeps the messages that are only context apart. Either side may be a lone text.
    prompt = None if key in (*_WHOLE_CHAT_KEYS, "prompt") else record.values.get("prompt")
    context = _message_list(prompt or None, "prompt", role_of_text="user")
    messages = _message_list(stored, key, role_of_text="assistant" if context else None)
    named = [(f"message {number} of {key!r}", message) for number, message in enumerate(messages)]
    is_text = isinstance(prompt, str) and context == [{"role": "user", "content": prompt}]
    if messages[: len(context)] == context or (is_text and any(_message(m)[0]["role"] == "user" for m in messages)):
        return named  # it is the whole chat
    context = [message | {"weight": 0} if isinstance(message, dict) else message for message in context]
    return [(f"message {number} of 'prompt'", message) for number, message in enumerate(context)] + named


def _message_list(stored: Any, key: str, role_of_text: str | None) -> list[Any]:
    value = _parsed(stored)
    if isinstance(value, dict) and value and all(isinstance(column, list) for column in value.values()):
        # A `Sequence` of Hugging Face's `datasets` has a list for each key.
        value = [dict(zip(value, row, strict=True)) for row in zip_longest(*value.values())]
    items = list(map(_parsed, value)) if isinstance(value, list) else []
    has_roles = any(isinstance(item, dict) and item.keys() & {"role", "from"} for item in items)
    if role_of_text and isinstance(stored, str) and not has_roles:
        return [{"role": role_of_text, "content": stored}]
    return items or _list(value, key, f"a list of messages. {_LAYOUT}")


def _alpaca_messages(record: Record) -> list[tuple[str, Any]]:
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
