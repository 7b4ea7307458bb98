"""The backward pass of RelP (Rezaei Jafari et al., 2025). Forward values stay as they are.

1. A norm's denominator counts as a constant.
2. So does act(x) / x, which makes the activation function a line through zero.
3. The two branches of gate × up each get half of the gradient.
4. On request, attention probabilities count as constants.

A model without biases is then linear in each residual stream, and attributions there sum to the output.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from workbench.loading.model import Model


def _rerouted(value: Tensor, path: Tensor) -> Tensor:
    """`value`, with the gradient of `path`."""
    return value.detach() + (path - path.detach()).to(value.dtype)


class _Constants(TorchFunctionMode):
    """Rules 1 and 4. They act on torch functions, which are the same in every family."""

    def __init__(self, freeze_attention: bool) -> None:
        super().__init__()
        self.freeze_attention = freeze_attention

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if self.freeze_attention and func is F.scaled_dot_product_attention:
            args = (args[0].detach(), args[1].detach(), *args[2:])
        result = func(*args, **kwargs)
        if func is torch.rsqrt or (self.freeze_attention and func is F.softmax):  # RMS norms; eager attention
            return result.detach()
        if func is F.layer_norm:
            centred = args[0].float() - args[0].float().mean(-1, keepdim=True)
            linear = centred * torch.rsqrt(centred.detach().square().mean(-1, keepdim=True) + kwargs["eps"])
            return _rerouted(result, linear if kwargs["weight"] is None else linear * kwargs["weight"].detach())
        return result


def _linear_activation(module: nn.Module, args: tuple[Tensor], output: Tensor) -> Tensor:
    x = args[0]
    return _rerouted(output, x * torch.where(x == 0, 0.0, output / x).detach())


def _halved(module: nn.Module, args: tuple[Tensor]) -> tuple[Tensor]:
    return (_rerouted(args[0], args[0] / 2),)


@contextmanager
def relp_rules(model: Model, freeze_attention: bool) -> Iterator[None]:
    anatomy = model.anatomy
    with ExitStack() as stack:
        for act, down in zip(anatomy.acts, anatomy.down, strict=True):
            stack.enter_context(act.register_forward_hook(_linear_activation))
            if anatomy.spec.gated:  # before the hooks that read a neuron, so that its own gradient is whole
                stack.enter_context(down.register_forward_pre_hook(_halved, prepend=True))
        stack.enter_context(_Constants(freeze_attention))
        yield
