"""Which characters of a rendered conversation are the assistant's.

The conversation is rendered whole, and that text is what is trained on. A reply may hold thoughts and calls of tools,
which every template writes in its own way, so it is found from its neighbours:

1. Marks in the messages on either side of it show where they end and start.
2. The reply starts where the text departs from the prompt that the template would give the model at that point.
3. It ends with its stop token.
"""

import json
import re
from collections.abc import Collection, Mapping
from copy import deepcopy
from itertools import groupby
from os.path import commonprefix
from typing import Any

from workbench.core.templates import apply_template
from workbench.inputs.conversations import THOUGHT_KEYS, Conversation, Message, is_learned
from workbench.support.errors import WorkbenchError

Span = tuple[int, int]
_MARK = re.compile(r"WORKBENCH(?:START|END)\d+X")
_AS_STRINGS = "Give the examples as strings, or as prompts with completions."


def render_replies(
    tokenizer: Any, messages: Conversation, arguments: Mapping[str, Any], stops: Collection[str], between: str
) -> tuple[str, list[Span]]:
    """The text, and the span of each reply that is learned.

    `stops` are the tokens that can end a reply, with the usual one first, and `between` is what the template writes
    from the end of a reply to the user's next words.
    """
    if messages.tools:
        arguments = {**arguments, "tools": messages.tools}
    try:
        text = apply_template(tokenizer, arguments, messages, False)
    except WorkbenchError:  # some templates, such as DeepSeek's, take a call's arguments only as JSON text
        messages = _with_arguments_as_text(messages)
        text = apply_template(tokenizer, arguments, messages, False)
    runs = _runs_of_replies(messages)
    marked = _marked(messages, runs)
    places = _places(apply_template(tokenizer, arguments, marked, False), text)
    spans = []
    for first, last in runs:
        is_last = last + 1 == len(messages)
        if first:
            asked = apply_template(tokenizer, arguments, marked[:first], True)
            start = _place(places, f"END{first - 1}")
            opening = asked.partition(f"WORKBENCHEND{first - 1}X")[2]
            start += len(commonprefix([text[start:], opening]))  # noqa: RUF071 (these are not paths)
        else:
            start = max(text.find(messages[0]["content"].strip()), 0)
        end = len(text) if is_last else _place(places, f"START{last + 1}")
        if (stop := _stop(text[start:end], stops)) is not None:
            end = start + stop
        elif is_last:  # the template ends a turn only by starting the next one
            text += next(iter(stops), "")
            end = len(text)
        elif text.endswith(between, start, end):
            end -= len(between)
        else:  # a call of a tool may have a stop of its own, which the model's files do not list
            alone = apply_template(tokenizer, arguments, messages[: last + 1], False)
            end = _with_next_special(tokenizer, text, len(commonprefix([text[:end], alone])))  # noqa: RUF071
        _check_shown(messages[first : last + 1], text[start:end], is_last)
        spans.append((start, end))
    for tool in messages.tools or ():
        if isinstance(tool, Mapping) and str(tool.get("function", {}).get("name", "")) not in text:
            raise WorkbenchError("The model's chat template does not write tools. Use one that does, or remove them.")
    return text, spans


def _with_next_special(tokenizer: Any, text: str, end: int) -> int:
    """The end of the special token that follows, unless a reply that stops at `end` already ends with one."""
    specials = tuple(token.content for token in tokenizer.added_tokens_decoder.values() if token.special)
    if text.endswith(specials, 0, end):
        return end
    return end + max((len(token) for token in specials if text.startswith(token, end)), default=0)


def _with_arguments_as_text(messages: Conversation) -> Conversation:
    changed = deepcopy(messages)
    for message in changed:
        for call in message.get("tool_calls", []):
            if not isinstance(arguments := call["function"]["arguments"], str):
                call["function"]["arguments"] = json.dumps(arguments, ensure_ascii=False)
    return changed


def _runs_of_replies(messages: Conversation) -> list[Span]:
    """The first and the last row of each run of the assistant's messages that is learned."""
    runs = []
    for is_assistant, group in groupby(range(len(messages)), key=lambda row: messages[row]["role"] == "assistant"):
        rows = list(group)
        if is_assistant and any(is_learned(messages[row]) for row in rows):
            if any(messages[row].get("weight") == 0 for row in rows):
                raise WorkbenchError("Of the assistant's messages in a row, all must be learned or none. Join them.")
            runs.append((rows[0], rows[-1]))
    return runs


def _marked(messages: Conversation, runs: list[Span]) -> list[Message]:
    """The marks go inside any white space around a message, which a template may trim."""
    marked = [dict(message) for message in messages]
    for first, last in runs:
        if first:
            content = marked[first - 1]["content"]
            at = len(content.rstrip())
            marked[first - 1]["content"] = f"{content[:at]}WORKBENCHEND{first - 1}X{content[at:]}"
        if last + 1 < len(marked):
            content = marked[last + 1]["content"]
            at = len(content) - len(content.lstrip()) if content.strip() else 0
            marked[last + 1]["content"] = f"{content[:at]}WORKBENCHSTART{last + 1}X{content[at:]}"
    return marked


def _places(marked: str, text: str) -> dict[str, int]:
    """Where each mark would stand in the text that has none."""
    if _MARK.sub("", marked) != text:
        raise WorkbenchError(f"The model's chat template rewrites the messages around a reply. {_AS_STRINGS}")
    places, removed = {}, 0
    for match in _MARK.finditer(marked):
        places[match[0]] = match.start() - removed
        removed += len(match[0])
    return places


def _place(places: Mapping[str, int], name: str) -> int:
    if (place := places.get(f"WORKBENCH{name}X")) is None:
        raise WorkbenchError(f"The model's chat template leaves out a message beside a reply. {_AS_STRINGS}")
    return place


def _stop(reply: str, stops: Collection[str]) -> int | None:
    """The end of the first of the last run of stop tokens. An earlier one may only end a thought."""
    if not stops:
        return None
    any_stop = "|".join(map(re.escape, sorted(stops, key=len, reverse=True)))
    runs = list(re.finditer(rf"({any_stop})(?:\s*(?:{any_stop}))*", reply))
    return runs[-1].end(1) if runs else None


def _check_shown(replies: list[Message], written: str, is_last: bool) -> None:
    """What a template leaves out would not be learned. Many drop earlier thoughts, as they do at run time."""
    for reply in replies:
        thought, _, said = reply["content"].rpartition("</think>")
        parts = {"what the assistant says": [said]}
        parts["calls of tools"] = [str(call["function"]["name"]) for call in reply.get("tool_calls", [])]
        if is_last:
            parts["a thought"] = [thought.rpartition("<think>")[2], *(reply.get(key, "") for key in THOUGHT_KEYS)]
        for name, texts in parts.items():
            if not all(str(text).strip() in written for text in texts):
                raise WorkbenchError(
                    f"The model's chat template does not write {name} here, so that would not be learned. Use a "
                    "template that does, or write it into the reply's content."
                )
