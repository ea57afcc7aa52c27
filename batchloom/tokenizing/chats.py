"""Turning conversations into ids through a tokenizer's chat template, with a mask of the assistant's turns."""

import os
import re
from typing import Any

import numpy as np

from batchloom.errors import DataError
from batchloom.tokenizing.encoders import (
    BUILT_IN_TOKENIZERS,
    HuggingFaceEncoder,
    TokenizedExample,
    common_prefix_length,
)
from batchloom.tokenizing.inputs import Record

TOOLS_KEY = "tools"
# The tag with which a template itself marks what the assistant generates.
_GENERATION_TAG = re.compile(r"\{%-?\s*generation\s*-?%\}")
# They replace a turn's content. There are two, in case the content itself starts or ends with one.
_STAND_INS = ("\ue000", "\ue001")  # private-use characters, which no template trims or looks for

Message = dict[str, Any]
CharacterRange = tuple[int, int]  # start and stop in the rendered text


class ChatEncoder:
    """Encodes conversations. `name` is as for `HuggingFaceEncoder`.

    transformers renders the template, in Jinja's sandbox.
    """

    def __init__(self, name: str, eos_token: str | None) -> None:
        if name in BUILT_IN_TOKENIZERS:
            raise ValueError(f"--messages-key needs a chat template, which {name!r} lacks. Set --tokenizer to a model.")
        self._tokenizer = _load_chat_tokenizer(name)
        if not self._tokenizer.chat_template:
            raise ValueError(
                f"--messages-key needs a chat template, and --tokenizer {name!r} has none. Choose the model's "
                "instruction-tuned version, or use --prompt-key and --response-key."
            )

        if not eos_token:
            eos_token = self._tokenizer.eos_token
        self.encoder = HuggingFaceEncoder(name, separate=True, eos_token=eos_token)
        self.encoder.adopt_added_tokens(self._tokenizer.backend_tokenizer)
        self._end_of_turn = _special_token_pattern(self._tokenizer)

    def encode_record(self, record: Record, key: str) -> TokenizedExample | None:
        """The conversation under `key`, or None if the assistant says nothing in it."""
        from jinja2 import TemplateError

        messages = _checked_messages(record, key)
        assistant_turns = [turn for turn, message in enumerate(messages) if message["role"] == "assistant"]
        if not any(messages[turn]["content"] or messages[turn].get("tool_calls") for turn in assistant_turns):
            return None
        try:
            example = self._encode(record, messages, assistant_turns)
        except (TemplateError, TypeError, ValueError) as error:
            raise DataError(f"{record.location}: the chat template refuses it ({error}). Check {key!r}.") from None
        return example if example.mask.any() else None

    def _encode(self, record: Record, messages: list[Message], assistant_turns: list[int]) -> TokenizedExample:
        tools = record.values.get(TOOLS_KEY)
        if not tools:
            tools = None  # also for an empty list
        text = self._render(messages, tools)
        record.check_encodable(text)

        if _GENERATION_TAG.search(self._tokenizer.get_chat_template(tools=tools)):
            encoded = self._tokenizer.apply_chat_template(
                messages, tools=tools, return_dict=True, return_assistant_tokens_mask=True
            )
            return TokenizedExample(np.array(encoded["input_ids"]), np.array(encoded["assistant_masks"], bool))

        # The template does not mark the turns. So find the characters of each, and mask the tokens that overlap them.
        encoded = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        token_starts, token_stops = np.array(encoded["offset_mapping"]).reshape(-1, 2).T
        mask = np.zeros(len(token_starts), bool)
        for turn in assistant_turns:
            characters = self._range_after_prompt(messages, turn, tools, text)
            if characters is None:
                characters = self._range_of_content(messages, turn, tools, text)
            start, stop = characters
            mask |= (token_stops > start) & (token_starts < stop)
        return TokenizedExample(np.array(encoded["input_ids"]), mask)

    def _render(self, messages: list[Message], tools: Any, add_prompt: bool = False) -> str:
        return self._tokenizer.apply_chat_template(
            messages, tools=tools, tokenize=False, add_generation_prompt=add_prompt
        )

    def _range_after_prompt(self, messages: list[Message], turn: int, tools: Any, text: str) -> CharacterRange | None:
        """The text that a turn adds to the prompt for it. None if the template rewrites turns, or has no prompt."""
        if turn == 0:
            return None
        prompt = self._render(messages[:turn], tools, add_prompt=True)
        through_turn = self._render(messages[: turn + 1], tools)
        if not (through_turn.startswith(prompt) and text.startswith(through_turn)):
            return None
        template_has_prompt = prompt != self._render(messages[:turn], tools)
        if not template_has_prompt and messages[turn]["content"]:
            return None  # the role's name would be in the mask
        return len(prompt), len(through_turn)

    def _range_of_content(self, messages: list[Message], turn: int, tools: Any, text: str) -> CharacterRange:
        """The text that changes if a turn's content is replaced, and the special token that follows it."""
        start = len(text)
        stop = 0
        for stand_in in _STAND_INS:
            changed_messages = list(messages)
            changed_messages[turn] = messages[turn] | {"content": stand_in}
            changed_text = self._render(changed_messages, tools)
            if changed_text == text:
                continue
            common_suffix_length = common_prefix_length(text[::-1], changed_text[::-1])
            start = min(start, common_prefix_length(text, changed_text))
            stop = max(stop, len(text) - common_suffix_length)
        if not stop or messages[turn].get("tool_calls"):
            raise ValueError(f"message {turn} cannot be found in its text; mark turns with {{% generation %}}")

        end_of_turn = self._end_of_turn.match(text, max(start, stop))
        if end_of_turn:
            stop = end_of_turn.end()
        return start, stop


def _special_token_pattern(tokenizer: Any) -> re.Pattern[str]:
    """A pattern for any special token after optional white space. Of several that match, it takes the longest."""
    tokens = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    longest_first = sorted(tokens, key=len, reverse=True)
    alternatives = "|".join(re.escape(token) for token in longest_first)
    return re.compile(rf"\s*(?:{alternatives})")


def _load_chat_tokenizer(name: str) -> Any:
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


def _checked_messages(record: Record, key: str) -> list[Message]:
    """The messages under `key`. Each has a `role` and a `content`, which may be empty."""
    stored_messages = record.value(key, "--messages-key")
    if stored_messages is None:
        return []
    remedy = 'Write it as [{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}]'
    if not isinstance(stored_messages, list):
        stored_type = type(stored_messages).__name__
        raise DataError(f"{record.location}: {key!r} holds {stored_type}, not a list of messages. {remedy}.")

    messages = []
    for number, message in enumerate(stored_messages):
        has_role = isinstance(message, dict) and isinstance(message.get("role"), str)
        if not has_role or not ("content" in message or "tool_calls" in message):
            raise DataError(f"{record.location}: message {number} of {key!r} lacks 'role' or 'content'. {remedy}.")
        # Parquet gives each message the keys of all, as nulls, and templates ask whether a key is there.
        without_nulls = {name: value for name, value in message.items() if value is not None}
        messages.append({"content": ""} | without_nulls)
    return messages
