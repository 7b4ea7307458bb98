"""One forward pass as a graph: which modules ran, and which tensor was made from which."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary
from transformers.pytorch_utils import Conv1D

# A node's `op` is the name of a torch function, or one of these. The first three stand for a whole module.
LINEAR, NORM, EXPERTS, ATTENTION = "linear map", "norm layer", "expert layer", "attention"
_RESHAPES = {"view", "view_as", "reshape", "flatten", "squeeze", "unsqueeze", "getitem"}
_SAME_VALUES = {"to", "type", "type_as", "float", "clone", "detach", "contiguous", "dropout", *_RESHAPES}


@dataclass(eq=False, repr=False)
class Node:
    """A tensor that depends on the input tokens."""

    op: str
    inputs: list["Node"]
    shape: tuple[int, ...]
    path: str  # of the innermost module that was running
    time: int
    factor: float | None = None  # set if it is only its input, reshaped or multiplied by this number
    users: list["Node"] = field(default_factory=list)

    @property
    def source(self) -> "Node":
        """The node that this one is a reshaped or scaled copy of."""
        return self if self.factor is None else self.inputs[0].source

    def follow(self) -> tuple["Node | None", float]:
        """The only node that computes something from this one, if there is just one, and the scaling on the way."""
        if len(self.users) != 1:
            return None, 1.0
        (user,) = self.users
        if user.factor is None:
            return user, 1.0
        end, factor = user.follow()
        return end, factor * user.factor

    def ancestors(self, since: int) -> set["Node"]:
        """Itself and what it was made from, as far back as linear maps, or the first nodes before a time."""
        found, waiting = set(), [self]
        while waiting:
            if (node := waiting.pop()) not in found:
                found.add(node)
                waiting += [] if node.op in (LINEAR, EXPERTS, "linear") or node.time < since else node.inputs
        return found


@dataclass(eq=False, repr=False)
class Port:
    """A module's first input or output."""

    value: Tensor
    node: Node
    version: int

    @property
    def overwritten(self) -> bool:
        """Whether the model went on to change the tensor in place."""
        return self.value._version != self.version


@dataclass(eq=False, repr=False)
class Call:
    path: str
    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    input: Port | None
    start: int
    end: int = 0
    output: Port | None = None
    result: Any = None

    def holds(self, node: Node) -> bool:
        return self.start <= node.time < self.end


def first_key(carrier: Any) -> Any:
    """Where a module's arguments or results hold their first tensor. None if they are a tensor, or hold none."""
    entries = carrier.items() if isinstance(carrier, Mapping) else enumerate(carrier) if _is_list(carrier) else ()
    return next((key for key, value in entries if isinstance(value, Tensor)), None)


def first_tensor(carrier: Any) -> Any:
    return carrier if (key := first_key(carrier)) is None else carrier[key]


def _is_list(value: Any) -> bool:
    return isinstance(value, tuple | list)


def _whole_module_op(module: nn.Module) -> str | None:
    if isinstance(module, Conv1D) or hasattr(module, "in_features"):  # adapters and quantised layers have it too
        return LINEAR
    if hasattr(module, "has_gate") and hasattr(module, "num_experts"):
        return EXPERTS
    return NORM if "Norm" in type(module).__name__ else None


def head_marks(heads: int, tokens: int) -> Tensor:
    """[head, token]. A trace zeroes each head at one token, which shows where its output goes."""
    return (1 + torch.arange(heads) % (tokens - 1))[:, None] == torch.arange(tokens)


class Trace(TorchFunctionMode):
    """It keeps the inputs and outputs of modules, but no other tensor."""

    def __init__(self, ids: Tensor) -> None:
        super().__init__()
        self.n_tokens = ids.shape[1]
        self.nodes = [Node("tokens", [], tuple(ids.shape), "", 0)]
        self.calls: dict[str, list[Call]] = {}  # by the module's path, in the order of their first calls
        self._nodes: Any = WeakIdKeyDictionary({ids: self.nodes[0]})
        self._running: list[Call] = []
        self._time = 1

    def once(self, path: str) -> Call | None:
        """A module's call, if it had exactly one."""
        calls = self.calls.get(path, [])
        return calls[0] if len(calls) == 1 else None

    def node(self, value: Any) -> Node | None:
        return self._nodes.get(value) if isinstance(value, Tensor) else None

    @contextmanager
    def watching(self, hf: nn.Module) -> Iterator[None]:
        with ExitStack() as stack:
            for path, module in hf.named_modules():
                stack.enter_context(module.register_forward_pre_hook(partial(self._enter, path), with_kwargs=True))
                stack.enter_context(module.register_forward_hook(self._leave))
            with self:
                yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        result, name = func(*args, **kwargs or {}), getattr(func, "__name__", "")
        op = name.strip("_")
        inputs = self._traced(args[:1] if op in _SAME_VALUES - {"getitem"} else (args, kwargs))
        if not inputs or (args and result is args[0] and op in _SAME_VALUES):
            return result
        if op == "scaled_dot_product_attention" or (op == "softmax" and self._is_causal(result)):
            op = ATTENTION
        if op == ATTENTION and result.shape[-2] == self.n_tokens:
            marks = head_marks(result.shape[:-2].numel(), self.n_tokens)
            result = result.masked_fill(marks.to(result.device).view(*result.shape[:-1], 1), 0)
        for value in args[:1] if op == "setitem" else tree_leaves(result):
            if isinstance(value, Tensor):
                self._add(op, inputs, value).factor = self._factor(op, args, value) if len(inputs) == 1 else None
        return result

    def _is_causal(self, weights: Tensor) -> bool:
        """Whether these are attention probabilities. A few families add a column for a sink."""
        n = self.n_tokens
        square = weights.ndim in (3, 4) and weights.shape[-2] == n and weights.shape[-1] in (n, n + 1)
        return square and not bool((weights[..., 0, 1] > 0).any())

    def _factor(self, op: str, args: Any, result: Tensor) -> float | None:
        if op in _SAME_VALUES:
            return 1.0 if self.node(args[0]) and args[0].numel() == result.numel() else None
        if op in ("mul", "rmul", "imul", "div", "truediv", "itruediv") and len(args) == 2:
            by = args[1] if self.node(args[0]) else args[0] if "mul" in op else None
            if isinstance(by, int | float) or (isinstance(by, Tensor) and by.numel() == 1):
                return float(by) ** (1 if "mul" in op else -1) if by else None
        return None

    def _traced(self, values: Any) -> list[Node]:
        return [node for value in tree_leaves(values) if (node := self.node(value))]

    def _add(self, op: str, inputs: list[Node], value: Tensor) -> Node:
        node = Node(op, inputs, tuple(value.shape), self._running[-1].path if self._running else "", self._time)
        for each in set(inputs):
            each.users.append(node)
        self._nodes[value], self._time = node, self._time + 1
        self.nodes.append(node)
        return node

    def _port(self, carrier: Any) -> Port | None:
        node = self.node(value := first_tensor(carrier))
        return Port(value, node, value._version) if node else None

    def _enter(self, path: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._running.append(call := Call(path, module, args, kwargs, self._port(args or kwargs), self._time))
        self.calls.setdefault(path, []).append(call)

    def _leave(self, module: nn.Module, args: Any, result: Any) -> None:
        call = self._running[-1]
        if (op := _whole_module_op(module)) and isinstance(result, Tensor) and call.input:
            while self.nodes[-1].time >= call.start:  # one node replaces all that the module did
                for each in set((inner := self.nodes.pop()).inputs):
                    each.users.remove(inner)
            others = [node for node in self._traced((call.args, call.kwargs)) if node.time < call.start]
            self._add(op, list(dict.fromkeys([call.input.node, *others])), result)
        call.output, call.result, call.end = self._port(result), result, self._time
        self._running.pop()
