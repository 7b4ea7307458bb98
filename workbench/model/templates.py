"""Messages as text. Where a reply starts is read from the chat template's own rendering of that reply."""

from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from typing import Any, NamedTuple

from jinja2 import TemplateError

from workbench.cases.case import Messages
from workbench.support.errors import WorkbenchError

# Some templates write today's date, which would change every result from day to day. They get this one.
TEMPLATE_DATE = datetime(2024, 7, 26)
_DIRECTIVES = "".join(f" | replace('%{code}', '{TEMPLATE_DATE:%{code}}')" for code in "aAbBdfHIjmMpSyY")
_FIXED_CLOCK = "{% macro strftime_now(form) %}{{ form | replace('%-d', '%d')" + _DIRECTIVES + " }}{% endmacro +%}"
_MARK = "WORKBENCHREPLYGOESHERE"  # it stands for a reply's words, to show where the template puts them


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
    if messages[-1]["role"] == "assistant":
        *earlier, reply = messages
    else:
        earlier, reply = list(messages), {"role": "assistant"}
    prefill = reply.get("content", "")

    def asking_for_a_reply() -> str:
        return apply_template(tokenizer, arguments, earlier, ask=True)

    if may_think and arguments.get("enable_thinking") and not prefill:
        return Rendered(asking_for_a_reply(), gap="")

    marked_reply = reply | {"content": f"{prefill}{_MARK}\t"}  # the tab shows whether the template trims a reply
    try:
        whole = apply_template(tokenizer, arguments, [*earlier, marked_reply], ask=False)
    except WorkbenchError:
        if prefill:
            raise
        whole = ""
    text, mark, after_mark = whole.partition(_MARK)
    if not mark:  # the template shows no replies
        if prefill:
            raise WorkbenchError("The model's chat template does not show a prefilled reply. Leave the prefill out.")
        text = asking_for_a_reply()
    else:
        # Mistral's template writes the system message only before an unanswered question.
        lost = [turn["content"].strip() for turn in earlier if turn["content"].strip() not in text]
        asked = asking_for_a_reply() if lost else ""
        if any(content in asked for content in lost):
            reply_start = len(text.removesuffix(prefill.lstrip()).rstrip(" "))
            text = asked.rstrip(" ") + text[reply_start:]

    trimmed = text.rstrip(" ")
    if not prefill.strip():
        return Rendered(trimmed, gap=text[len(trimmed) :])
    template_trims = not after_mark.startswith("\t")
    return Rendered(trimmed if template_trims else text)


def between_turns(tokenizer: Any, arguments: Mapping[str, Any]) -> tuple[str, str]:
    """What the template writes after a last reply, and between a reply and the user's next words."""
    question = {"role": "user", "content": "Hello"}
    reply = {"role": "assistant", "content": _MARK}

    def after_reply(messages: Messages) -> str:
        return apply_template(tokenizer, arguments, messages, ask=False).partition(_MARK)[2]

    after_last = between = ""
    with suppress(WorkbenchError):
        after_last = after_reply([question, reply])
        between = after_reply([question, reply, question]).rpartition(question["content"])[0]
    return after_last, between


def leading_token(tokenizer: Any, text: str) -> int | None:
    """The added token with which a text starts, after any white space."""
    matches = [token for token in tokenizer.get_added_vocab() if token.strip() and text.lstrip().startswith(token)]
    if not matches:
        return None
    return int(tokenizer.convert_tokens_to_ids(max(matches, key=len)))


def turn_end(tokenizer: Any, arguments: Mapping[str, Any]) -> int | None:
    """The token that the template writes after a reply. In some templates it is the one that opens the next turn."""
    if not tokenizer.chat_template:
        return None
    after_last, between = between_turns(tokenizer, arguments)
    return leading_token(tokenizer, after_last.strip() or between)


def apply_template(tokenizer: Any, arguments: Mapping[str, Any], messages: Messages, ask: bool) -> str:
    """The messages as the template writes them on `TEMPLATE_DATE`. With `ask`, it also opens a reply."""
    try:
        template = tokenizer.get_chat_template(arguments.get("chat_template"), arguments.get("tools"))
        if "strftime_now" in template:
            template = _FIXED_CLOCK + template
        options = {**arguments, "chat_template": template}
        return str(tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=ask, **options))
    except (TemplateError, ValueError, TypeError) as error:
        raise WorkbenchError(f"The model's chat template rejects these messages or arguments: {error}") from error
