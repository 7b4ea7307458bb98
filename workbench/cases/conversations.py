"""Conversations to train on, from OpenAI's and ShareGPT's ways of writing them to the one that chat templates take."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from workbench.cases.case import array_to_list, check_prompt
from workbench.support.errors import WorkbenchError, naming

THOUGHT_KEYS = ("reasoning_content", "reasoning", "thinking")  # templates differ in which they read
_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "observation": "tool",
    "function": "tool",
}
_FLAGS = {"true": 1, "false": 0}

Message = dict[str, Any]


class Conversation(list[Message]):
    """Messages, with what else its template is given. A message with a weight of 0 is read, but not learned."""

    def __init__(
        self, messages: Iterable[Message], tools: list[Any] | None = None, is_instruction: bool = False
    ) -> None:
        super().__init__(messages)
        self.tools = tools
        self.is_instruction = is_instruction  # so it also suits a model that has no chat template
        self.template_args: Mapping[str, Any] | None = None  # in place of the model's own


def read_conversation(messages: Any, tools: Any = None, *, learned: bool = True) -> Conversation:
    """`learned=False` marks all its replies as not to be learned."""
    messages = unpacked(messages)
    tools = unpacked(tools) or None
    if not isinstance(messages, list | tuple) or not all(isinstance(message, Mapping) for message in messages):
        raise WorkbenchError(f"A conversation must be a list of messages, not {messages!r:.80}.")
    if not isinstance(tools, list | tuple | None):
        raise WorkbenchError(f"tools must be a list, not {tools!r:.80}.")
    standard = []
    for number, message in enumerate(messages, 1):
        with naming(f"Message {number}"):
            standard.append(_read_message(message))
    if not any(_is_reply(message) for message in standard):
        raise WorkbenchError("The conversation has no reply to learn from. Add a message whose role is 'assistant'.")
    check_prompt(standard, "example")
    if not learned:
        standard = [unlearned(message) for message in standard]
    functions = [_wrap_function(tool) for tool in tools] if tools else None
    return Conversation(standard, functions)


def _is_reply(message: Message) -> bool:
    """Whether the assistant says, calls or thinks anything in it."""
    if message["role"] != "assistant":
        return False
    return bool(message["content"].strip()) or any(message.get(key) for key in ("tool_calls", *THOUGHT_KEYS))


def is_learned(message: Message) -> bool:
    return _is_reply(message) and message.get("weight") != 0


def unlearned(message: Mapping[str, Any]) -> Message:
    return {**message, "weight": 0}


def read_flag(name: str, value: Any) -> bool:
    """A label or a weight, which says whether to learn a reply. A missing one says yes."""
    if value is None or value == "":
        return True
    text = str(value).strip().lower()
    with suppress(ValueError):
        number = float(_FLAGS.get(text, text))
        if number in (0, 1):
            return number == 1
    raise WorkbenchError(
        f"{name} is {value!r:.40}. It must be 1 or true to learn a reply, and 0 or false not to. If it means "
        f"something else, remove it from the message, or for a column pass columns={{{name!r}: None}}."
    )


def unpacked(value: Any) -> Any:
    """Tables and some data sets hold lists and objects as JSON text, and Parquet holds lists as arrays."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return array_to_list(value)


def _read_message(written: Mapping[str, Any]) -> Message:
    """Keys that are not known here stay, since a template may read them."""
    message = {key: value for key, value in written.items() if value is not None}  # a data set fills gaps with None
    role = message.pop("role", None) or message.pop("from", None)
    content = message.pop("content") if "content" in message else message.pop("value", "")
    if not isinstance(role, str):
        raise WorkbenchError(f"It needs a 'role' and a 'content', or 'from' and 'value', but is {written!r:.80}.")

    calls = unpacked(message.pop("tool_calls", None)) or unpacked(message.pop("function_call", None))
    if role == "function_call":  # ShareGPT writes a call as a turn of its own
        calls = unpacked(content)
        content = ""
    if calls:
        if not isinstance(calls, list):
            calls = [calls]
        message["tool_calls"] = [_read_call(call) for call in calls]

    role = _ROLES.get(role.lower(), role.lower())
    if role == "assistant" and not all(read_flag(name, message.get(name)) for name in ("weight", "label")):
        message["weight"] = 0
    return {"role": role, "content": _read_content(content, role), **message}


def _read_content(content: Any, role: str) -> str:
    if isinstance(content, str):
        return content
    parts = unpacked(content)
    if isinstance(parts, list) and all(_is_text_part(part) for part in parts):
        return "".join(part["text"] for part in parts)
    if role == "tool":
        return json.dumps(parts, ensure_ascii=False, default=str)
    raise WorkbenchError(f"Its content must be text, or parts that are all text, not {content!r:.80}.")


def _is_text_part(part: Any) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("text"), str)


def _wrap_function(written: Any) -> Any:
    """A tool or a call as OpenAI wraps it."""
    is_bare = isinstance(written, Mapping) and "function" not in written and "name" in written
    return {"type": "function", "function": dict(written)} if is_bare else written


def _read_call(written: Any) -> Message:
    """OpenAI writes the arguments as JSON text. Templates take an object, and would quote the text."""
    call = _wrap_function(written)
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or "name" not in function:
        raise WorkbenchError(f"A tool call needs a function's name and arguments, but is {written!r:.80}.")
    arguments = unpacked(function.get("arguments") or {})
    return {**call, "function": {**function, "arguments": arguments}}
