"""Finding where a chat template puts each text of a chat, and refusing a chat that it does not keep.

A template is a program, so it is watched. The chat is rendered twice: as it is, and with a numbered mark before each of
its texts. Without their marks the two must be equal, and each mark must be followed by its text::

    as it is   <user>Rain?<end><assistant>weather {"town": "Ash"}<end>
    marked     <user>①Rain?<end><assistant>②weather {"town": "③Ash"}<end>
"""

import contextlib
import json
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from batchloom.tokenizing.encoders import common_prefix_length
from batchloom.tokenizing.layouts import REASONING_KEYS, SAID_KEYS, Chat, Message, as_json, function_of, with_function

# In printable ASCII, which no kind of quoting changes.
_MARK = "~40961~{}~"
_MARKS = re.compile(_MARK.format(r"(\d+|\(|\))"))
# The tags with which a template itself says what the assistant generates.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")
# Templates look for these in a text, and cut it there.
_KEYWORD = re.compile(r"(</?think>|</?tool_response>|/(?:no_?)?think\b)")

_OTHER_TEMPLATE = "or choose a tokenizer whose template keeps it"


class ChatRefused(Exception):
    """The template does not keep the chat. Its text is the cause and the remedy."""


class Failure(ChatRefused):
    """The template raised an error."""


class ChatText(NamedTuple):
    """One text of a chat, without the white space around it."""

    text: str
    what: str  # as an error calls it
    turn: int | None  # of the message that says it, if one does
    may_be_quoted: bool


class Placed(NamedTuple):
    """A piece, and where it is in a rendered text."""

    start: int
    stop: int
    piece: ChatText


class Rendering(NamedTuple):
    text: str
    placed: list[Placed]  # in the order of the text. A piece may come several times
    generated: list[int]  # where the template's `generation` tags open and close, in turn


class Template:
    """A tokenizer's chat template. transformers renders it, in Jinja's sandbox."""

    def __init__(self, tokenizer: Any, has_tools: bool) -> None:
        self._tokenizer = tokenizer
        self.source: str = tokenizer.get_chat_template(tools=[{}] if has_tools else None)
        self._marking_source = _GENERATION_TAG.sub(_printing_a_mark, self.source)
        self._takes_parts = False  # as the templates of models that also see pictures do
        if not self._shows_content():
            self._takes_parts = True
            self._takes_parts = self._shows_content()

    def _shows_content(self) -> bool:
        content = _MARK.format("content")
        with contextlib.suppress(Failure):
            return content in self.render(Chat([{"role": "user", "content": content}]))
        return False

    def names(self, word: str) -> bool:
        """Whether its source has this word as a string or an attribute."""
        return re.search(rf"""['".]{re.escape(word)}\b""", self.source) is not None

    def render(self, chat: Chat, add_prompt: bool = False, marking: bool = False) -> str:
        source = self._marking_source if marking else self.source
        messages = chat.messages
        if self._takes_parts:
            messages = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]
        try:
            return self._tokenizer.apply_chat_template(
                messages, chat_template=source, tokenize=False, add_generation_prompt=add_prompt, **chat.extras
            )
        except ImportError:
            raise
        except Exception as error:  # a template may raise anything
            raise Failure(f"the chat template refuses it ({error}). Change the chat, or the tokenizer") from None


def _printing_a_mark(tag: re.Match[str]) -> str:
    mark = _MARK.format(")" if tag[2] else "(")
    return f"{tag[1]}print '{mark}'{tag[3]}"


class MarkedChat:
    """A chat under a template. Making it raises `ChatRefused` if the template drops or changes any of its texts.

    Attributes:
        whole: The rendering of all messages.
    """

    def __init__(self, chat: Chat, template: Template, arguments_as_text: bool) -> None:
        self.chat = _with_text_arguments(chat) if arguments_as_text else chat
        self._template = template
        self._pieces: list[ChatText] = []
        messages = [self._marked_message(message, turn) for turn, message in enumerate(self.chat.messages)]
        self._marked = replace(chat, messages=messages, extras=self._marked_extras(chat.extras))

        text = template.render(self.chat)
        self.whole = self._render(messages)
        self._check_kept(text)
        self._check_order_of_results(text)

    def through(self, turn: int) -> Rendering:
        """The chat as it is if it ends with this turn."""
        return self._render(self._marked.messages[: turn + 1])

    def prompt_for(self, turn: int) -> tuple[Rendering, str]:
        """What a model is given to write this turn, and the header: the end of it that earlier turns lack.

        Without a generation prompt, it is all that comes before a plain answer.
        """
        earlier = self._marked.messages[:turn]
        earlier_text = self._render(earlier).text if earlier else ""
        prompt = self._render(earlier, add_prompt=True) if earlier else None
        if prompt is None or prompt.text == earlier_text:
            answer = _MARK.format("answer")
            prompt = self._render([*earlier, {"role": "assistant", "content": answer}])
            prompt = prompt._replace(text=prompt.text.partition(answer)[0])
        return prompt, prompt.text[common_prefix_length(prompt.text, earlier_text) :]

    def _render(self, messages: list[Message], add_prompt: bool = False) -> Rendering:
        marked_text = self._template.render(replace(self._marked, messages=messages), add_prompt, marking=True)
        parts = _MARKS.split(marked_text)
        text = "".join(parts[::2])
        rendering = Rendering(text, [], [])
        position = 0
        for before, mark in zip(parts[::2], parts[1::2], strict=False):
            position += len(before)
            if not mark.isdigit():
                rendering.generated.append(position)
            elif int(mark) < len(self._pieces):
                piece = self._pieces[int(mark)]
                form = next((form for form in _forms_of(piece) if text.startswith(form, position)), None)
                if form is not None:
                    rendering.placed.append(Placed(position, position + len(form), piece))
        return rendering

    def _check_kept(self, text: str) -> None:
        kept = {id(placed.piece) for placed in self.whole.placed}
        lost = [piece for piece in self._pieces if id(piece) not in kept]
        if lost:
            whats = list(dict.fromkeys(piece.what for piece in lost))
            more = {1: "", 2: f", and {whats[-1]}"}.get(len(whats), f", and more, up to {whats[-1]}")
            raise ChatRefused(
                f"the chat template drops or changes {lost[0].what} ({lost[0].text[:40]!r}){more}. "
                f"Remove that, {_OTHER_TEMPLATE}"
            )
        if text != self.whole.text:
            raise ChatRefused(
                "the chat template acts on the wording of a message, so its text cannot be checked. Remove it"
            )
        for tool in self.chat.extras.get("tools", ()):
            parameters = function_of(tool).get("parameters")
            names = parameters.get("properties") if isinstance(parameters, dict) else None
            for name in names if isinstance(names, dict) else ():
                if name not in text:
                    raise ChatRefused(
                        f"the chat template drops the parameter {name!r} of 'tools'. Remove it, {_OTHER_TEMPLATE}"
                    )

    def _check_order_of_results(self, text: str) -> None:
        """Where a template leaves out the ids, only their order says which call each result is for."""
        waiting: list[Any] = []
        for name, message in zip(self.chat.names, self.chat.messages, strict=True):
            if "tool_calls" in message:
                waiting = [call.get("id") for call in message["tool_calls"]]
            call_id = message.get("tool_call_id")
            if call_id is not None and call_id in waiting:
                if call_id != waiting[0] and not _has_word(text, call_id):
                    raise ChatRefused(
                        f"the chat template drops the ids of tool calls, and {name} would pass for the result of an "
                        "earlier call. Put the results in the order of their calls"
                    )
                waiting.remove(call_id)

    def check_calls(self, turn: int, text: str) -> None:
        """Look in the text of a turn for what can have no mark: the names of arguments, and values that are no text."""
        for call in self.chat.messages[turn].get("tool_calls", ()):
            arguments = function_of(call)["arguments"]
            is_python = isinstance(arguments, dict) and arguments and str(arguments) in text
            if is_python or not all(_has_word(text, word) for word in _words_in(arguments)):
                what = f"the arguments of a tool call in {self.chat.names[turn]}"
                raise ChatRefused(f"the chat template drops or changes {what}. Remove that, {_OTHER_TEMPLATE}")

    def _marked_message(self, message: Message, turn: int) -> Message:
        name = self.chat.names[turn]
        is_result = message["role"] not in ("system", "user", "assistant")
        marked = dict(message)
        reasonings: dict[str, Any] = {}  # transformers shows only one, so equal ones share their marks
        for key in SAID_KEYS:
            what = f"{name}, of the role {message['role']!r}" if key == "content" else f"{key!r} in {name}"
            if key in REASONING_KEYS and isinstance(message.get(key), str):
                if message[key] not in reasonings:
                    reasonings[message[key]] = self._with_marks(message[key], what, turn, is_result)
                marked[key] = reasonings[message[key]]
            elif key in message:
                marked[key] = self._with_marks(message[key], what, turn, is_result)
        if "name" in message and not is_result:  # that of a result only repeats its call's
            marked["name"] = self._with_marks(message["name"], f"'name' in {name}", None, False)
        if "tool_calls" in message:
            marked["tool_calls"] = [self._marked_call(call, turn) for call in message["tool_calls"]]
        return marked

    def _marked_call(self, call: dict[str, Any], turn: int) -> dict[str, Any]:
        function = function_of(call)
        what = f"a tool call in {self.chat.names[turn]}"
        name = self._with_marks(function["name"], what, turn, False)
        arguments = self._with_marks(function["arguments"], what, turn, isinstance(function["arguments"], dict))
        return with_function(call, name=name, arguments=arguments)

    def _marked_extras(self, extras: dict[str, Any]) -> dict[str, Any]:
        marked = dict(extras)
        if "documents" in extras:
            marked["documents"] = self._with_marks(extras["documents"], "'documents'", None, True)
        if "tools" in extras:
            marked["tools"] = []
            for tool in extras["tools"]:  # templates put the rest of a schema in words of their own
                texts = {key: value for key, value in function_of(tool).items() if key in ("name", "description")}
                marked["tools"].append(with_function(tool, **self._with_marks(texts, "'tools'", None, True)))
        return marked

    def _with_marks(self, value: Any, what: str, turn: int | None, may_be_quoted: bool) -> Any:
        """The same value with a mark before each text in it."""
        if isinstance(value, dict):
            return {key: self._with_marks(item, what, turn, may_be_quoted) for key, item in value.items()}
        if isinstance(value, list):
            return [self._with_marks(item, what, turn, may_be_quoted) for item in value]
        if not isinstance(value, str):
            return value

        parts = _KEYWORD.split(value)
        for number in range(0, len(parts), 2):
            part = parts[number]
            if part.strip():
                start = len(part) - len(part.lstrip())
                parts[number] = part[:start] + _MARK.format(len(self._pieces)) + part[start:]
                self._pieces.append(ChatText(part.strip(), what, turn, may_be_quoted))
        return "".join(parts)


def _with_text_arguments(chat: Chat) -> Chat:
    messages = []
    for message in chat.messages:
        calls = message.get("tool_calls", ())
        as_text = [with_function(call, arguments=as_json(function_of(call)["arguments"])) for call in calls]
        messages.append(message | {"tool_calls": as_text} if calls else message)
    return replace(chat, messages=messages)


def _forms_of(piece: ChatText) -> Iterator[str]:
    """How a piece may be written: as it is, or as the inside of a string of JSON or Python."""
    yield piece.text
    if piece.may_be_quoted:
        for quoted in (as_json(piece.text), json.dumps(piece.text), repr(piece.text)):
            yield quoted[1:-1]


def _words_in(value: Any) -> Iterator[Any]:
    """The keys in a value of JSON, and its numbers, truth values and nulls."""
    if isinstance(value, dict):
        yield from value
        yield from _words_in(list(value.values()))
    elif isinstance(value, list):
        for item in value:
            yield from _words_in(item)
    elif not isinstance(value, str):
        yield value


def _has_word(text: str, word: Any) -> bool:
    forms = (str(word), json.dumps(word).strip('"'))
    return any(re.search(rf"(?<![^\W_]){re.escape(form)}(?![^\W_])", text) for form in forms)
