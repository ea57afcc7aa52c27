"""Turning chats into ids through a tokenizer's chat template, with a mask of the assistant's answers."""

import contextlib
import os
import re
from collections import Counter, defaultdict
from dataclasses import replace
from typing import Any

import numpy as np

from batchloom.errors import DataError
from batchloom.tokenizing.encoders import (
    BUILT_IN_TOKENIZERS,
    HuggingFaceEncoder,
    TokenizedExample,
    common_prefix_length,
    generation_stop_ids,
)
from batchloom.tokenizing.layouts import KNOWN_KEYS, SAID_KEYS, Chat, keys_left_out, read_chat
from batchloom.tokenizing.records import Record
from batchloom.tokenizing.rendering import ChatRefused, Failure, MarkedChat, Placed, Rendering, Template

_ROLES = ("system", "user", "assistant", "tool", "developer", "ipython", "observation")
_OPEN_TAG = re.compile(r"<[^<>\s]*$")  # as a prompt's <think> shares with an answer's <tool_call>
# Even a template that only takes turns gets these right. Each is a role, after that of the message before it.
_USUAL_TURNS = {("", "user"), ("system", "user"), ("user", "assistant"), ("assistant", "user"), ("tool", "assistant")}
_MOST_GAPS = 10_000  # that are remembered

Range = tuple[int, int]  # start and stop in the rendered text
_GapKey = tuple[str, str, str]  # which end of an answer, the gap there, and the chat's `settings`


class ChatEncoder:
    """Encodes chats. `name` is as for `HuggingFaceEncoder`.

    An answer is learnt from where its prompt ends, through the token that ends it. Both places lie in the gaps that the
    template fills between the texts of messages, and are found by rendering the chat only so far. Each kind of gap is
    measured once, so that a long chat is not rendered again for each of its turns.
    """

    def __init__(self, name: str, eos_token: str | None) -> None:
        tokenizer = None if name in BUILT_IN_TOKENIZERS else _load_chat_tokenizer(name)
        if tokenizer is None or not tokenizer.chat_template:
            raise ValueError(
                f"--messages-key needs a chat template, and --tokenizer {name!r} has none. Choose a model's "
                "instruction-tuned version, or use --prompt-key and --response-key."
            )
        self._tokenizer = tokenizer
        self._templates = {has_tools: Template(tokenizer, has_tools) for has_tools in (False, True)}
        self.encoder = HuggingFaceEncoder(name, separate=True, eos_token=eos_token or tokenizer.eos_token)
        self.encoder.adopt_added_tokens(tokenizer.backend_tokenizer)

        self._eos: str = tokenizer.convert_ids_to_tokens(self.encoder.eos)
        stop_ids = [number for number in generation_stop_ids(name) if 0 <= number < len(tokenizer)]
        self._stop_tokens = {self._eos, tokenizer.eos_token, *tokenizer.convert_ids_to_tokens(stop_ids)} - {None}
        special = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        longest_first = sorted(special | self._stop_tokens, key=len, reverse=True)
        self._special_token = re.compile("|".join(map(re.escape, longest_first)))

        self._checked_turns = {template: set(_USUAL_TURNS) for template in self._templates.values()}
        self._gap_cuts: dict[_GapKey, tuple[int, bool]] = {}

    def encode_record(self, record: Record, key: str) -> TokenizedExample | None:
        """The chat under `key`, or None if it has no answer to learn."""
        chat = read_chat(record, key)
        template = self._templates["tools" in chat.extras]
        for name, message in zip(chat.names, chat.messages, strict=True):
            if message["role"] not in _ROLES and not template.names(message["role"]):
                raise record.error(
                    f"{name} has the unknown role {message['role']!r}. Use one of {', '.join(_ROLES[:4])}"
                )
        if not any(chat.messages[turn].get(key) for turn in chat.learnt for key in (*SAID_KEYS, "tool_calls")):
            return None

        try:
            text, answers = self._answers_in_any_form(chat, template)
        except ChatRefused as refusal:
            raise record.error(str(refusal)) from None
        if not answers:
            return None
        record.check_encodable(text)

        encoded = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        token_starts, token_stops = np.array(encoded["offset_mapping"]).reshape(-1, 2).T
        mask = np.zeros(len(token_starts), bool)
        for start, stop in answers.values():
            mask[token_stops.searchsorted(start, "right") : token_starts.searchsorted(stop)] = True
        notes = self._notes(chat, template, text, answers)
        notes |= {f"A chat has no place for {other!r}, which is left out" for other in keys_left_out(record, key, text)}
        return TokenizedExample(np.array(encoded["input_ids"]), mask, notes)

    def _answers_in_any_form(self, chat: Chat, template: Template) -> tuple[str, dict[int, Range]]:
        """Most templates take the arguments of a call as an object, but some as JSON text."""
        refusals = []
        has_calls = any("tool_calls" in message for message in chat.messages)
        for arguments_as_text in (False, True) if has_calls else (False,):
            try:
                return self._answers(MarkedChat(chat, template, arguments_as_text), template)
            except ChatRefused as refusal:
                refusals.append(refusal)
        raise min(refusals, key=lambda refusal: isinstance(refusal, Failure))  # the form that came further

    def _answers(self, marked: MarkedChat, template: Template) -> tuple[str, dict[int, Range]]:
        """The text of a chat, and the range to learn for each turn that has one."""
        chat = marked.chat
        text, placed, generated = marked.whole
        self._check_roles(chat, template, text)
        self._check_no_control_tokens(marked.whole)
        tagged = np.array(generated, np.int64).reshape(-1, 2)

        answers = {}
        for turn, (first, last) in _extents(placed, chat).items():
            before = placed[first - 1] if first else None
            gap_start = before.stop if before else 0
            gap_stop = next((other.start for other in placed[last + 1 :] if other.piece.turn != turn), len(text))
            marked.check_calls(turn, text[gap_start:gap_stop])
            if turn not in chat.learnt:
                continue

            start = self._answer_start(marked, turn, before, placed[first])
            stop = self._answer_stop(marked, turn, placed[last], gap_stop)
            if stop is None and turn == len(chat.messages) - 1:
                text += self._eos
                stop = len(text)
            elif stop is None:
                raise ChatRefused(
                    f"the chat template puts no token that ends an answer after {chat.names[turn]}, so a model would "
                    "not learn to stop. If the next turn's first token is meant to, name it with --eos-token"
                )

            own_tags = tagged[(tagged[:, 0] < placed[last].stop) & (tagged[:, 1] > placed[first].start)]
            if len(own_tags):  # they have the last word, unless they leave out a text or the end
                tags_start, tags_stop = max(gap_start, own_tags[0, 0]), min(gap_stop, own_tags[-1, 1])
                start = tags_start if tags_start <= placed[first].start else start
                stop = stop if text[tags_stop:stop].strip() else tags_stop
            answers[turn] = (start, stop)
        return text, answers

    def _answer_start(self, marked: MarkedChat, turn: int, before: Placed | None, first: Placed) -> int:
        gap_start = before.stop if before else 0
        gap = marked.whole.text[gap_start : first.start]
        key = ("start", gap, marked.chat.settings)
        if key not in self._gap_cuts:
            prompt, header = marked.prompt_for(turn)
            stops = [placed.stop for placed in prompt.placed if before and placed.piece is before.piece]
            length = _cut_after_opening(gap, opening=prompt.text[stops[-1] if stops else 0 :], header=header)
            if length is None:
                raise _not_found(marked.chat, turn)
            self._remember(key, length)
        return gap_start + self._gap_cuts[key][0]

    def _answer_stop(self, marked: MarkedChat, turn: int, last: Placed, gap_stop: int) -> int | None:
        """None if no token ends the answer."""
        gap = marked.whole.text[last.stop : gap_stop]
        key = ("stop", gap, marked.chat.settings)
        if key not in self._gap_cuts:
            through = marked.through(turn)
            stops = [placed.stop for placed in through.placed if placed.piece is last.piece]
            if not stops:
                raise _not_found(marked.chat, turn)
            self._remember(key, *self._cut_after_ending(gap, ending=through.text[stops[0] :]))
        length, is_ended = self._gap_cuts[key]
        return last.stop + length if is_ended else None

    def _remember(self, key: _GapKey, length: int, is_ended: bool = True) -> None:
        if len(self._gap_cuts) >= _MOST_GAPS:
            self._gap_cuts.clear()
        self._gap_cuts[key] = (length, is_ended)

    def _cut_after_ending(self, gap: str, ending: str) -> tuple[int, bool]:
        """How much of the gap after an answer is its own, and whether that ends it. A last answer has `ending`."""
        tokens = list(self._special_token.finditer(gap))
        length = common_prefix_length(gap, ending)
        own = [token for token in tokens if token.end() <= length]
        others = tokens[len(own) :]
        if others:
            length = min(length, others[0].start())

        for token in own:
            if token[0] in self._stop_tokens:
                return length - len(gap[token.end() : length].lstrip()), True
        if others and not gap[length : others[0].start()].strip():
            # GLM stops at the next turn's first token. gpt-oss ends its last answer with another token than the rest.
            ends_otherwise = not own and len(others) > 1 and self._special_token.search(ending)
            if others[0][0] in self._stop_tokens or ends_otherwise:
                return others[0].end(), True
        return length, bool(own)

    def _check_roles(self, chat: Chat, template: Template, text: str) -> None:
        """Many templates take a role that they do not expect in its place for the user or for the assistant."""
        for turn, message in enumerate(chat.messages):
            roles = (chat.messages[turn - 1]["role"] if turn else "", message["role"])
            if roles in self._checked_turns[template]:
                continue
            for other in sorted({"user", "assistant"} - {message["role"]}):
                messages = [*chat.messages[:turn], message | {"role": other}, *chat.messages[turn + 1 :]]
                try:
                    is_same = template.render(replace(chat, messages=messages)) == text
                except Failure:
                    is_same = False
                if is_same:
                    raise ChatRefused(
                        f"the chat template gives {chat.names[turn]} the role {other!r} in place of "
                        f"{message['role']!r}. Change its role, or choose a tokenizer whose template knows it"
                    )
            self._checked_turns[template].add(roles)

    def _check_no_control_tokens(self, whole: Rendering) -> None:
        """In a text, a token with which the template builds turns would pass for the template's own."""
        found = [(token, at.piece) for at in whole.placed for token in self._special_token.findall(whole.text, *at[:2])]
        for token, count in Counter(token for token, _ in found).items():
            if token in self._stop_tokens or whole.text.count(token) > count:
                what = next(piece.what for other, piece in found if other == token)
                raise ChatRefused(f"{what} holds {token!r}, which would start or end a turn. Remove that token")

    def _notes(self, chat: Chat, template: Template, text: str, answers: dict[int, Range]) -> set[str]:
        """What a user should know of this chat, although it is learnt."""
        unknown_keys = {key for message in chat.messages for key in message} - KNOWN_KEYS
        notes = {
            f"The chat template does not use {key!r} of a message" for key in unknown_keys if not template.names(key)
        }
        if chat.learnt - answers.keys():
            notes.add("An empty answer is not learnt")
        if any(text.rfind(chat.messages[turn]["content"], 0, stop) < 0 for turn, (_, stop) in answers.items()):
            notes.add("The chat template trims white space from an answer")
        last_answer = text[slice(*max(answers.values()))]
        if not any(token in last_answer for token in self._stop_tokens):
            token = self._special_token.findall(last_answer)[-1]
            notes.add(f"An answer ends in {token!r}, at which the model's config does not stop generating")
        return notes


def _cut_after_opening(gap: str, opening: str, header: str) -> int | None:
    """How much of the gap before an answer is its prompt's, which ends in `opening`, and that in `header`."""
    length = common_prefix_length(gap, opening)
    if length == len(opening):
        return length
    if length < len(opening) - len(header):  # the turn before it reads otherwise when it is the last
        found = next((header[:stop] for stop in range(len(header), 0, -1) if header[:stop] in gap), None)
        if found is None:
            return None
        length = gap.rindex(found) + len(found)
    return len(_OPEN_TAG.sub("", gap[:length]))


def _extents(placed: list[Placed], chat: Chat) -> dict[int, tuple[int, int]]:
    """For each turn of the assistant that says something, which of `placed` are its first and its last."""
    numbers_by_turn: dict[int, dict[int, int]] = defaultdict(dict)
    for number, (_, _, piece) in enumerate(placed):
        if piece.turn is not None and chat.messages[piece.turn]["role"] == "assistant":
            numbers_by_turn[piece.turn].setdefault(id(piece), number)  # a result may repeat the name of its call

    extents = {}
    for turn, numbers in numbers_by_turn.items():
        first, last = min(numbers.values()), max(numbers.values())
        if any(piece.turn not in (turn, None) for _, _, piece in placed[first:last]):
            raise _not_found(chat, turn)
        extents[turn] = (first, last)
    return extents


def _not_found(chat: Chat, turn: int) -> ChatRefused:
    return ChatRefused(
        f"the chat template mixes {chat.names[turn]} with others. Split that message, or change the tokenizer"
    )


def has_chat_template(name: str) -> bool:
    with contextlib.suppress(DataError):  # as for a lone tokenizer.json
        return name not in BUILT_IN_TOKENIZERS and bool(_load_chat_tokenizer(name).chat_template)
    return False


def _load_chat_tokenizer(name: str) -> Any:
    try:
        from transformers import AutoTokenizer
    except ImportError:
        raise ImportError("Chats need `pip install transformers jinja2`.") from None
    path = os.path.expanduser(name)
    if os.path.isfile(path):
        path = os.path.dirname(os.path.abspath(path))
    try:
        return AutoTokenizer.from_pretrained(path, trust_remote_code=False)
    except Exception as error:  # its loaders and its HTTP client share no narrower base
        cause = str(error).strip().partition("\n")[0]
        raise DataError(f"--tokenizer {name!r}: transformers cannot load it for its chat template ({cause}).") from None
