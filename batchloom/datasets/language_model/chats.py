"""Conversations as ids, through a tokenizer's chat template, with the assistant's turns in the mask."""

import os
import re
from typing import Any

import numpy as np

from batchloom.datasets.language_model.encoders import Example, HuggingFaceEncoder, shared_length
from batchloom.datasets.language_model.records import Record
from batchloom.errors import DataError

TOOLS_KEY = "tools"
_MARKS_TURNS = re.compile(r"\{%-?\s*generation\s*-?%\}")
_STAND_INS = ("\ue000", "\ue001")  # private-use characters, which no template trims or looks for

Message = dict[str, Any]
Span = tuple[int, int]  # of characters


class ChatEncoder:
    """`name` is as for `HuggingFaceEncoder`. transformers renders the template, in Jinja's sandbox."""

    def __init__(self, name: str, eos_token: str | None) -> None:
        if name in ("chars", "bytes"):
            raise ValueError(f"--messages-key needs a chat template, which {name!r} lacks. Set --tokenizer to a model.")
        self._tokenizer = _load_tokenizer(name)
        if not self._tokenizer.chat_template:
            raise ValueError(
                f"--messages-key needs a chat template, and --tokenizer {name!r} has none. Choose the model's "
                "instruction-tuned version, or use --prompt-key and --response-key."
            )
        self.encoder = HuggingFaceEncoder(name, True, eos_token or self._tokenizer.eos_token)
        self.encoder.follow(self._tokenizer.backend_tokenizer)
        special = [token.content for token in self._tokenizer.added_tokens_decoder.values() if token.special]
        self._end_of_turn = re.compile(rf"\s*(?:{'|'.join(map(re.escape, sorted(special, key=len, reverse=True)))})")

    def example(self, record: Record, key: str) -> Example | None:
        """None if the assistant says nothing."""
        from jinja2 import TemplateError

        messages = _messages(record, key)
        turns = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
        if not any(messages[at]["content"] or messages[at].get("tool_calls") for at in turns):
            return None
        try:
            example = self._encode(record, messages, turns)
        except (TemplateError, TypeError, ValueError) as error:
            raise DataError(f"{record.place}: the chat template refuses it ({error}). Check {key!r}.") from None
        return example if example.mask.any() else None

    def _encode(self, record: Record, messages: list[Message], turns: list[int]) -> Example:
        tools = record.values.get(TOOLS_KEY) or None
        text = self._render(messages, tools)
        record.check_encodable(text)
        if _MARKS_TURNS.search(self._tokenizer.get_chat_template(tools=tools)):
            encoded = self._tokenizer.apply_chat_template(
                messages, tools=tools, return_dict=True, return_assistant_tokens_mask=True
            )
            return Example(np.array(encoded["input_ids"]), np.array(encoded["assistant_masks"], bool))
        encoded = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        starts, stops = np.array(encoded["offset_mapping"]).reshape(-1, 2).T
        mask = np.zeros(len(starts), bool)
        for turn in turns:
            span = self._added_by(messages, turn, tools, text) or self._content_of(messages, turn, tools, text)
            mask |= (stops > span[0]) & (starts < span[1])
        return Example(np.array(encoded["input_ids"]), mask)

    def _render(self, messages: list[Message], tools: Any, prompt: bool = False) -> str:
        return self._tokenizer.apply_chat_template(messages, tools=tools, tokenize=False, add_generation_prompt=prompt)

    def _added_by(self, messages: list[Message], turn: int, tools: Any, text: str) -> Span | None:
        """What a turn adds to the prompt for it. None if the template rewrites earlier turns, or has no prompt."""
        if not turn:
            return None
        before = self._render(messages[:turn], tools, prompt=True)
        through = self._render(messages[: turn + 1], tools)
        if not (through.startswith(before) and text.startswith(through)):
            return None
        if before == self._render(messages[:turn], tools) and messages[turn]["content"]:
            return None  # the role's name would be in the mask
        return len(before), len(through)

    def _content_of(self, messages: list[Message], turn: int, tools: Any, text: str) -> Span:
        """Where the text changes if a turn's content does, and the special token that follows."""
        first = len(text)
        stop = 0
        for stand_in in _STAND_INS:
            changed = [*messages[:turn], messages[turn] | {"content": stand_in}, *messages[turn + 1 :]]
            other = self._render(changed, tools)
            if other == text:
                continue
            first = min(first, shared_length(text, other))
            stop = max(stop, len(text) - shared_length(text[::-1], other[::-1]))
        if not stop or messages[turn].get("tool_calls"):
            raise ValueError(f"message {turn} cannot be found in its text; mark turns with {{% generation %}}")
        ending = self._end_of_turn.match(text, max(first, stop))
        return first, ending.end() if ending else stop


def _load_tokenizer(name: str) -> Any:
    try:
        from transformers import AutoTokenizer
    except ImportError:
        raise ImportError("--messages-key needs `pip install transformers jinja2`.") from None
    path = os.path.expanduser(name)
    if os.path.isfile(path):
        path = os.path.dirname(os.path.abspath(path))
    try:
        return AutoTokenizer.from_pretrained(path, trust_remote_code=False)
    except Exception as error:  # its loaders and its HTTP client share no narrower base
        cause = str(error).strip().partition("\n")[0]
        raise DataError(f"--tokenizer {name!r}: transformers cannot load it for its chat template ({cause}).") from None


def _messages(record: Record, key: str) -> list[Message]:
    given = record.value(key, "--messages-key")
    if given is None:
        return []
    shape = 'Write it as [{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}]'
    if not isinstance(given, list):
        raise DataError(f"{record.place}: {key!r} holds {type(given).__name__}, not a list of messages. {shape}.")
    messages = []
    for number, message in enumerate(given):
        has_role = isinstance(message, dict) and isinstance(message.get("role"), str)
        if not has_role or not ("content" in message or "tool_calls" in message):
            raise DataError(f"{record.place}: message {number} of {key!r} lacks 'role' or 'content'. {shape}.")
        # Parquet gives each message the keys of all, and templates ask whether a key is there.
        messages.append({"content": ""} | {name: value for name, value in message.items() if value is not None})
    return messages
