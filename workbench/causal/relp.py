"""The backward pass of RelP (Rezaei Jafari et al., 2025). Forward values stay as they are.

1. A norm's denominator counts as a constant.
2. So does act(x) / x, which makes the activation function a line through zero.
3. The two branches of gate × up each get half of the gradient.
4. On request, attention probabilities count as constants.

A model without biases is then linear in each residual stream, and attributions there sum to the output.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from workbench.model.families import Anatomy
from workbench.model.model import Model
from workbench.support.tensors import Intercept


def _rerouted(value: Tensor, path: Tensor) -> Tensor:
    """`value`, with the gradient of `path`."""
    return value.detach() + (path - path.detach()).to(value.dtype)


def _layer_norm(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    centred = x.float() - x.float().mean(-1, keepdim=True)
    linear = centred * torch.rsqrt(centred.detach().square().mean(-1, keepdim=True) + kwargs["eps"])
    gain = 1 if kwargs["weight"] is None else kwargs["weight"].detach()
    return _rerouted(F.layer_norm(x, *args, **kwargs), linear * gain)


def _rsqrt(x: Tensor) -> Tensor:
    return torch.rsqrt(x).detach()


def _power(x: Tensor, exponent: Any) -> Tensor:
    if isinstance(exponent, float) and exponent == -0.5:
        return torch.pow(x, exponent).detach()
    return x**exponent


def _softmax(*args: Any, **kwargs: Any) -> Tensor:
    return F.softmax(*args, **kwargs).detach()


def _attention(queries: Tensor, keys: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return F.scaled_dot_product_attention(queries.detach(), keys.detach(), *args, **kwargs)


# Rules 1 and 4 act on torch functions, which are the same in every family. RMS norms call rsqrt, or pow.
_FROZEN_NORMS: dict[Any, Any] = {F.layer_norm: _layer_norm, torch.rsqrt: _rsqrt, torch.pow: _power}
_FROZEN_ATTENTION: dict[Any, Any] = {F.softmax: _softmax, F.scaled_dot_product_attention: _attention}


def frozen_norms() -> Intercept:
    """Rule 1 alone, which needs no knowledge of the family."""
    return Intercept(_FROZEN_NORMS)


def _linear_activation(module: nn.Module, args: tuple[Tensor], output: Tensor) -> Tensor:
    """Rule 2."""
    x = args[0]
    slope = torch.where(x == 0, 0.0, output / x).detach()
    return _rerouted(output, x * slope)


def _halved(module: nn.Module, args: tuple[Tensor]) -> tuple[Tensor]:
    """Rule 3."""
    return (_rerouted(args[0], args[0] / 2),)


@contextmanager
def relp_rules(model: Model, freeze_attention: bool) -> Iterator[None]:
    """A pass that runs inside the block gets RelP's gradients."""
    anatomy = Anatomy(model.hf)
    replacements = _FROZEN_NORMS | _FROZEN_ATTENTION if freeze_attention else _FROZEN_NORMS
    with ExitStack() as stack:
        for act, down in zip(anatomy.acts, anatomy.down, strict=True):
            stack.enter_context(act.register_forward_hook(_linear_activation))
            if anatomy.spec.gated:  # halve before any hook reads a neuron, so the neuron's own gradient is not halved
                stack.enter_context(down.register_forward_pre_hook(_halved, prepend=True))
        stack.enter_context(Intercept(replacements))
        yield
