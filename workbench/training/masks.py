"""Which characters of a rendered conversation are the assistant's.

The conversation is rendered whole, and that text is what is trained on. A reply may hold thoughts and calls of tools,
which every template writes in its own way, so it is found from its neighbours:

1. Marks in the messages on either side of it show where they end and start.
2. The reply starts where the text departs from the prompt that the template would give the model at that point.
3. It ends with its stop token.
"""

import json
import re
from collections.abc import Mapping, Sequence
from copy import deepcopy
from itertools import groupby
from os.path import commonprefix
from typing import Any

from workbench.cases.conversations import THOUGHT_KEYS, Conversation, Message, is_learned
from workbench.model.templates import apply_template
from workbench.support.errors import WorkbenchError

Span = tuple[int, int]  # the start and end of some characters
_ANY_MARK = re.compile(r"WORKBENCH(?:START|END)\d+X")
_AS_STRINGS = "Give the examples as strings, or as prompts with completions."


def render_replies(
    tokenizer: Any, messages: Conversation, arguments: Mapping[str, Any], stops: Sequence[str], between: str
) -> tuple[str, list[Span]]:
    """The text, and the span of each reply that is learned.

    `stops` are the tokens that can end a reply, with the usual one first, and `between` is what the template writes
    from the end of a reply to the user's next words.
    """
    if messages.tools:
        arguments = {**arguments, "tools": messages.tools}

    def render(some_messages: list[Message], ask: bool = False) -> str:
        return apply_template(tokenizer, arguments, some_messages, ask)

    try:
        text = render(messages)
    except WorkbenchError:  # some templates, such as DeepSeek's, take a call's arguments only as JSON text
        messages = _with_arguments_as_text(messages)
        text = render(messages)
    replies = _learned_replies(messages)
    marked = _with_marks(messages, replies)
    mark_places = _locate_marks(render(marked), text)

    spans = []
    for reply in replies:
        if reply.start == 0:
            start = max(text.find(messages[0]["content"].strip()), 0)
        else:
            mark = _end_mark(reply.start - 1)
            _, _, opening = render(marked[: reply.start], ask=True).partition(mark)
            start = _place_of(mark, mark_places)
            start += _shared_characters(text[start:], opening)

        is_last = reply.stop == len(messages)
        end = len(text) if is_last else _place_of(_start_mark(reply.stop), mark_places)
        stop_end = _end_of_stop(text[start:end], stops)
        if stop_end is not None:
            end = start + stop_end
        elif is_last:  # the template ends a turn only by starting the next one
            text += stops[0] if stops else ""
            end = len(text)
        elif text.endswith(between, start, end):
            end -= len(between)
        else:  # a call of a tool may have a stop of its own, which the model's files do not list
            end = _shared_characters(text[:end], render(messages[: reply.stop]))
            end = _with_next_special(tokenizer, text, end)

        for row in reply:
            _check_written(messages[row], text[start:end], is_last)
        spans.append((start, end))
    _check_tools_written(messages, text)
    return text, spans


def _with_arguments_as_text(messages: Conversation) -> Conversation:
    changed = deepcopy(messages)
    for message in changed:
        for call in message.get("tool_calls", []):
            function = call["function"]
            if not isinstance(function["arguments"], str):
                function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
    return changed


def _learned_replies(messages: Conversation) -> list[range]:
    """The rows of each reply that is learned. Messages of the assistant that follow each other are one reply."""
    replies = []
    for role, group in groupby(range(len(messages)), key=lambda row: messages[row]["role"]):
        rows = list(group)
        if role != "assistant" or not any(is_learned(messages[row]) for row in rows):
            continue
        if any(messages[row].get("weight") == 0 for row in rows):
            raise WorkbenchError("Of the assistant's messages in a row, all must be learned or none. Join them.")
        replies.append(range(rows[0], rows[-1] + 1))
    return replies


def _start_mark(row: int) -> str:
    return f"WORKBENCHSTART{row}X"


def _end_mark(row: int) -> str:
    return f"WORKBENCHEND{row}X"


def _with_marks(messages: Conversation, replies: list[range]) -> list[Message]:
    """The marks go inside any white space around a message, which a template may trim."""
    marked = [dict(message) for message in messages]
    for reply in replies:
        before, after = reply.start - 1, reply.stop
        if before >= 0:
            content = marked[before]["content"]
            place = len(content.rstrip())
            marked[before]["content"] = content[:place] + _end_mark(before) + content[place:]
        if after < len(marked):
            content = marked[after]["content"]
            place = len(content) - len(content.lstrip()) if content.strip() else 0
            marked[after]["content"] = content[:place] + _start_mark(after) + content[place:]
    return marked


def _locate_marks(marked_text: str, text: str) -> dict[str, int]:
    """Where each mark would stand in the text that has none."""
    if _ANY_MARK.sub("", marked_text) != text:
        raise WorkbenchError(f"The model's chat template rewrites the messages around a reply. {_AS_STRINGS}")
    places = {}
    n_removed = 0
    for match in _ANY_MARK.finditer(marked_text):
        places[match[0]] = match.start() - n_removed
        n_removed += len(match[0])
    return places


def _place_of(mark: str, places: Mapping[str, int]) -> int:
    if mark not in places:
        raise WorkbenchError(f"The model's chat template leaves out a message beside a reply. {_AS_STRINGS}")
    return places[mark]


def _shared_characters(one: str, other: str) -> int:
    """How many leading characters two texts have in common."""
    return len(commonprefix([one, other]))  # noqa: RUF071 (these are not paths)


def _end_of_stop(reply: str, stops: Sequence[str]) -> int | None:
    """Where the first token of the last run of stop tokens ends. An earlier run may only end a thought."""
    if not stops:
        return None
    any_stop = "|".join(re.escape(stop) for stop in sorted(stops, key=len, reverse=True))
    runs = list(re.finditer(rf"({any_stop})(?:\s*(?:{any_stop}))*", reply))
    return runs[-1].end(1) if runs else None


def _with_next_special(tokenizer: Any, text: str, end: int) -> int:
    """The end of the special token that follows, unless a reply that stops at `end` already ends with one."""
    specials = tuple(token.content for token in tokenizer.added_tokens_decoder.values() if token.special)
    if text.endswith(specials, 0, end):
        return end
    return end + max((len(token) for token in specials if text.startswith(token, end)), default=0)


def _check_written(message: Message, written: str, is_last: bool) -> None:
    """What a template leaves out would not be learned. Many drop earlier thoughts, as they do at run time."""
    thought, _, said = message["content"].rpartition("</think>")
    parts = {
        "what the assistant says": [said],
        "calls of tools": [call["function"]["name"] for call in message.get("tool_calls", [])],
    }
    if is_last:
        parts["a thought"] = [thought.rpartition("<think>")[2], *(message.get(key, "") for key in THOUGHT_KEYS)]
    for name, texts in parts.items():
        if not all(str(text).strip() in written for text in texts):
            raise WorkbenchError(
                f"The model's chat template does not write {name} here, so that would not be learned. Use a "
                "template that does, or write it into the reply's content."
            )


def _check_tools_written(messages: Conversation, text: str) -> None:
    for tool in messages.tools or ():
        if isinstance(tool, Mapping) and str(tool.get("function", {}).get("name", "")) not in text:
            raise WorkbenchError("The model's chat template does not write tools. Use one that does, or remove them.")
