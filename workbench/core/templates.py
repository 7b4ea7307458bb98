"""Messages as text. Where a reply starts is read from the chat template's own rendering of that reply."""

from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple

from jinja2 import TemplateError

from workbench.inputs.cases import Messages
from workbench.support.errors import WorkbenchError

# Some templates write today's date, which would change every result from day to day. They get this one.
TEMPLATE_DATE = datetime(2024, 7, 26)
_DIRECTIVES = "".join(f" | replace('%{code}', '{TEMPLATE_DATE:%{code}}')" for code in "aAbBdfHIjmMpSyY")
_FIXED_CLOCK = "{% macro strftime_now(form) %}{{ form | replace('%-d', '%d')" + _DIRECTIVES + " }}{% endmacro +%}"
_MARK = "WORKBENCHREPLYGOESHERE"


class Rendered(NamedTuple):
    text: str  # what the model continues
    gap: str | None = None  # at the very start of a reply, the spaces that the template writes before it


def render_chat(tokenizer: Any, messages: Messages, arguments: Mapping[str, Any], *, may_think: bool) -> Rendered:
    """The conversation up to where the reply goes on. A last message from the assistant is the start of that reply.

    A thinking model's template closes an empty thought before a reply. With `may_think` and the template argument
    `enable_thinking=True`, the text stops before that.
    """
    if not tokenizer.chat_template:
        raise WorkbenchError("This model has no chat template. Give the prompt as a string, or use a chat model.")
    apply = partial(apply_template, tokenizer, arguments)
    *earlier, reply = messages if messages[-1]["role"] == "assistant" else [*messages, {"role": "assistant"}]
    prefill = reply.get("content", "")
    if may_think and arguments.get("enable_thinking") and not prefill:
        return Rendered(apply(earlier, True), "")
    try:
        text, marked, after = apply([*earlier, reply | {"content": f"{prefill}{_MARK}\t"}], False).partition(_MARK)
    except WorkbenchError:
        if prefill:
            raise
        text = marked = after = ""
    if not marked:  # the template shows no replies
        if prefill:
            raise WorkbenchError("The model's chat template does not show a prefilled reply. Leave the prefill out.")
        text = apply(earlier, True)
    elif lost := [turn["content"].strip() for turn in earlier if turn["content"].strip() not in text]:
        asked = apply(earlier, True)  # Mistral's template writes the system message only before an unanswered question
        if any(content in asked for content in lost):
            text = asked.rstrip(" ") + text[len(text.removesuffix(prefill.lstrip()).rstrip(" ")) :]
    if prefill.strip():
        trims = not after.startswith("\t")
        return Rendered(text.rstrip(" ") if trims else text)
    return Rendered(text.rstrip(" "), text[len(text.rstrip(" ")) :])


def between_turns(tokenizer: Any, arguments: Mapping[str, Any]) -> tuple[str, str]:
    """What the template writes after a last reply, and between a reply and the user's next words."""
    question, reply = {"role": "user", "content": "Hello"}, {"role": "assistant", "content": _MARK}
    last = between = ""
    with suppress(WorkbenchError):
        last = apply_template(tokenizer, arguments, [question, reply], False).partition(_MARK)[2]
        rest = apply_template(tokenizer, arguments, [question, reply, question], False).partition(_MARK)[2]
        between = rest.rpartition("Hello")[0]
    return last, between


def leading_token(tokenizer: Any, text: str) -> int | None:
    """The added token with which a text starts, after any white space."""
    marks = [mark for mark in tokenizer.get_added_vocab() if mark.strip() and text.lstrip().startswith(mark)]
    return int(tokenizer.convert_tokens_to_ids(max(marks, key=len))) if marks else None


def turn_end(tokenizer: Any, arguments: Mapping[str, Any]) -> int | None:
    """The token that the template writes after a reply. In some templates it is the one that opens the next turn."""
    if not tokenizer.chat_template:
        return None
    last, between = between_turns(tokenizer, arguments)
    return leading_token(tokenizer, last.strip() or between)


def apply_template(tokenizer: Any, arguments: Mapping[str, Any], messages: Messages, ask: bool) -> str:
    try:
        template = tokenizer.get_chat_template(arguments.get("chat_template"), arguments.get("tools"))
        options = {**arguments, "chat_template": _FIXED_CLOCK * ("strftime_now" in template) + template}
        return str(tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=ask, **options))
    except (TemplateError, ValueError, TypeError) as error:
        raise WorkbenchError(f"The model's chat template rejects these messages or arguments: {error}") from error
