"""Conversations to train on, from OpenAI's and ShareGPT's ways of writing them to the one that chat templates take."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from workbench.inputs.cases import check_prompt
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
    messages, tools = unpacked(messages), unpacked(tools) or None
    if not isinstance(messages, list | tuple) or not all(isinstance(message, Mapping) for message in messages):
        raise WorkbenchError(f"A conversation must be a list of messages, not {messages!r:.80}.")
    if not isinstance(tools, list | tuple | None):
        raise WorkbenchError(f"tools must be a list, not {tools!r:.80}.")
    read = []
    for number, message in enumerate(messages, 1):
        with naming(f"Message {number}"):
            read.append(_message(message))
    if not any(map(says_something, read)):
        raise WorkbenchError("The conversation has no reply to learn from. Add a message whose role is 'assistant'.")
    check_prompt(read, "example")
    functions = [_function(tool) for tool in tools] if tools else None
    return Conversation(read if learned else map(unlearned, read), functions)


def says_something(message: Message) -> bool:
    said = message["content"].strip() or message.get("tool_calls") or any(map(message.get, THOUGHT_KEYS))
    return message["role"] == "assistant" and bool(said)


def is_learned(message: Message) -> bool:
    return says_something(message) and message.get("weight") != 0


def unlearned(message: Mapping[str, Any]) -> Message:
    return {**message, "weight": 0}


def read_flag(name: str, value: Any) -> bool:
    """A label or a weight, which says whether to learn a reply. A missing one says yes."""
    if value is None or value == "":
        return True
    text = str(value).strip().lower()
    with suppress(ValueError):
        if (number := float(_FLAGS.get(text, text))) in (0, 1):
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
    return value.tolist() if getattr(value, "ndim", None) == 1 else value


def _message(given: Mapping[str, Any]) -> Message:
    message = {key: value for key, value in given.items() if value is not None}  # a data set fills gaps with None
    role = message.pop("role", None) or message.pop("from", None)
    content = message.pop("content") if "content" in message else message.pop("value", "")
    if not isinstance(role, str):
        raise WorkbenchError(f"It needs a 'role' and a 'content', or 'from' and 'value', but is {given!r:.80}.")
    calls = unpacked(message.pop("tool_calls", None)) or unpacked(message.pop("function_call", None))
    if role == "function_call":
        calls, content = unpacked(content), ""
    if calls:
        message["tool_calls"] = list(map(_call, calls if isinstance(calls, list) else [calls]))
    role = _ROLES.get(role.lower(), role.lower())
    if role == "assistant" and not all(read_flag(name, message.get(name)) for name in ("weight", "label")):
        message["weight"] = 0
    return {"role": role, "content": _text(content, role), **message}


def _text(content: Any, role: str) -> str:
    if isinstance(content, str):
        return content
    parts = unpacked(content)
    if isinstance(parts, list) and all(
        isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in parts
    ):
        return "".join(part["text"] for part in parts)
    if role == "tool":
        return json.dumps(parts, ensure_ascii=False, default=str)
    raise WorkbenchError(f"Its content must be text, or parts that are all text, not {content!r:.80}.")


def _function(given: Any) -> Any:
    """A tool or a call as OpenAI wraps it."""
    is_bare = isinstance(given, Mapping) and "function" not in given and "name" in given
    return {"type": "function", "function": dict(given)} if is_bare else given


def _call(given: Any) -> Message:
    """OpenAI writes the arguments as JSON text. Templates take an object, and would quote the text."""
    call = _function(given)
    if not isinstance(call, Mapping) or not isinstance(call.get("function"), Mapping) or "name" not in call["function"]:
        raise WorkbenchError(f"A tool call needs a function's name and arguments, but is {given!r:.80}.")
    return {**call, "function": {**call["function"], "arguments": unpacked(call["function"].get("arguments") or {})}}
