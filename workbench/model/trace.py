"""One forward pass as a graph: which modules ran, and which tensor was made from which."""

from collections.abc import Iterator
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

from workbench.support.tensors import first_key

# A node's `op` is the name of a torch function, or one of these. The first three stand for a whole module.
LINEAR = "linear map"
NORM = "norm layer"
EXPERTS = "expert layer"
ATTENTION = "attention"
_RESHAPES = {"view", "view_as", "reshape", "flatten", "squeeze", "unsqueeze", "getitem"}
_SAME_VALUES = {"to", "type", "type_as", "float", "clone", "detach", "contiguous", "dropout", *_RESHAPES}
_PRODUCTS = ("mul", "rmul", "imul")
_QUOTIENTS = ("div", "truediv", "itruediv")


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
        ancestors = set()
        waiting = [self]
        while waiting:
            node = waiting.pop()
            if node in ancestors:
                continue
            ancestors.add(node)
            if node.op not in (LINEAR, EXPERTS, "linear") and node.time >= since:
                waiting.extend(node.inputs)
        return ancestors


@dataclass(eq=False, repr=False)
class Port:
    """A module's first input or output."""

    value: Tensor
    node: Node
    version: int  # torch's count of the tensor's changes in place, at that time

    @property
    def overwritten(self) -> bool:
        """Whether the model went on to change the tensor in place."""
        return self.value._version != self.version


@dataclass(eq=False, repr=False)
class Call:
    """One run of a module. It made the nodes whose times lie from `start` up to `end`."""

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


def _whole_module_op(module: nn.Module) -> str | None:
    """The op of a module that counts as one node."""
    if isinstance(module, Conv1D) or hasattr(module, "in_features"):  # adapters and quantised layers have it too
        return LINEAR
    if hasattr(module, "has_gate") and hasattr(module, "num_experts"):
        return EXPERTS
    return NORM if "Norm" in type(module).__name__ else None


def head_marks(heads: int, tokens: int) -> Tensor:
    """[head, token]. A trace zeroes each head at one token, which shows where its output goes."""
    marked_token = 1 + torch.arange(heads) % (tokens - 1)
    return marked_token[:, None] == torch.arange(tokens)


class Trace(TorchFunctionMode):
    """The graph of a pass on `ids`. It keeps the inputs and outputs of modules, but no other tensor."""

    def __init__(self, ids: Tensor) -> None:
        super().__init__()
        self.n_tokens = ids.shape[1]
        self.nodes = [Node(op="tokens", inputs=[], shape=tuple(ids.shape), path="", time=0)]
        self.calls: dict[str, list[Call]] = {}  # by the module's path, in the order of their first calls
        self._node_of_tensor: Any = WeakIdKeyDictionary({ids: self.nodes[0]})
        self._running: list[Call] = []
        self._time = 1

    def once(self, path: str) -> Call | None:
        """A module's call, if it had exactly one."""
        calls = self.calls.get(path, [])
        return calls[0] if len(calls) == 1 else None

    def node(self, value: Any) -> Node | None:
        """A tensor's node, if it depends on the tokens."""
        return self._node_of_tensor.get(value) if isinstance(value, Tensor) else None

    @contextmanager
    def watching(self, hf: nn.Module) -> Iterator[None]:
        """Traces what the model does in the block."""
        with ExitStack() as stack:
            for path, module in hf.named_modules():
                stack.enter_context(module.register_forward_pre_hook(partial(self._enter, path), with_kwargs=True))
                stack.enter_context(module.register_forward_hook(self._leave))
            with self:
                yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        result = func(*args, **kwargs or {})
        op = getattr(func, "__name__", "").strip("_")
        only_first_counts = op in _SAME_VALUES and op != "getitem"  # `view_as` takes no values from its second tensor
        inputs = self._nodes_in(args[:1] if only_first_counts else (args, kwargs))
        did_nothing = op in _SAME_VALUES and args and result is args[0]
        if not inputs or did_nothing:
            return result

        if op == "scaled_dot_product_attention" or (op == "softmax" and self._is_causal(result)):
            op = ATTENTION
        if op == ATTENTION and result.shape[-2] == self.n_tokens:
            marks = head_marks(result.shape[:-2].numel(), self.n_tokens)
            result = result.masked_fill(marks.to(result.device).view(*result.shape[:-1], 1), 0)

        outputs = args[:1] if op == "setitem" else tree_leaves(result)
        for output in outputs:
            if isinstance(output, Tensor):
                factor = self._factor(op, args, output) if len(inputs) == 1 else None
                self._add(op, inputs, output, factor)
        return result

    def _is_causal(self, weights: Tensor) -> bool:
        """Whether these are attention probabilities. A few families add a column for a sink."""
        n = self.n_tokens
        is_square = weights.ndim in (3, 4) and weights.shape[-2] == n and weights.shape[-1] in (n, n + 1)
        return is_square and not bool((weights[..., 0, 1] > 0).any())

    def _factor(self, op: str, args: Any, result: Tensor) -> float | None:
        """The number by which an op multiplies its one traced input, if it does no more than that and reshaping."""
        if op in _SAME_VALUES:
            return 1.0 if self.node(args[0]) and args[0].numel() == result.numel() else None
        if op not in _PRODUCTS + _QUOTIENTS or len(args) != 2:
            return None
        if self.node(args[0]):
            constant = args[1]
        elif op in _PRODUCTS:
            constant = args[0]
        else:  # it divides by the traced tensor
            return None
        is_number = isinstance(constant, int | float) or (isinstance(constant, Tensor) and constant.numel() == 1)
        if not is_number or not constant:
            return None
        return float(constant) if op in _PRODUCTS else float(constant) ** -1

    def _nodes_in(self, values: Any) -> list[Node]:
        nodes = map(self.node, tree_leaves(values))
        return [node for node in nodes if node]

    def _add(self, op: str, inputs: list[Node], value: Tensor, factor: float | None = None) -> None:
        path = self._running[-1].path if self._running else ""
        node = Node(op=op, inputs=inputs, shape=tuple(value.shape), path=path, time=self._time, factor=factor)
        for input_node in set(inputs):
            input_node.users.append(node)
        self._node_of_tensor[value] = node
        self.nodes.append(node)
        self._time += 1

    def _port(self, carrier: Any) -> Port | None:
        """For a module's arguments or its result, the first tensor, if that is traced."""
        key = first_key(carrier)
        value = carrier if key is None else carrier[key]
        node = self.node(value)
        return Port(value, node, value._version) if node else None

    def _enter(self, path: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        call = Call(path, module, args, kwargs, input=self._port(args or kwargs), start=self._time)
        self._running.append(call)
        self.calls.setdefault(path, []).append(call)

    def _leave(self, module: nn.Module, args: Any, result: Any) -> None:
        call = self._running[-1]
        op = _whole_module_op(module)
        if op and isinstance(result, Tensor) and call.input:  # one node replaces all that the module did
            self._forget_since(call.start)
            arguments = [node for node in self._nodes_in((call.args, call.kwargs)) if node.time < call.start]
            self._add(op, list(dict.fromkeys([call.input.node, *arguments])), result)
        call.output = self._port(result)
        call.result = result
        call.end = self._time
        self._running.pop()

    def _forget_since(self, time: int) -> None:
        while self.nodes[-1].time >= time:
            node = self.nodes.pop()
            for input_node in set(node.inputs):
                input_node.users.remove(node)
