"""Helpers on torch: checks on tensors, and the two ways to change what a model does for one `with` block."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from accelerate.utils.memory import should_reduce_batch_size
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from workbench.support.errors import WorkbenchError


class Intercept(TorchFunctionMode):
    """Within its `with` block, and in this thread only, a call of each torch function goes to its replacement.

    A replacement can call the function itself, as the interception is off while it runs.
    """

    def __init__(self, replacements: Mapping[Any, Callable[..., Any]]) -> None:
        super().__init__()
        self.replacements = replacements

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        return self.replacements.get(func, func)(*args, **kwargs or {})


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """For the block, one object has another attribute, such as a module another `forward`. Its class is untouched."""
    attributes = vars(owner)
    had_one, before = name in attributes, attributes.get(name)
    attributes[name] = value
    try:
        yield
    finally:
        if had_one:
            attributes[name] = before
        else:
            del attributes[name]


def first_key(carrier: Any) -> Any:
    """Where a module's arguments or results hold their first tensor. None if they are a tensor, or hold none."""
    if isinstance(carrier, Mapping):
        entries = list(carrier.items())
    elif isinstance(carrier, tuple | list):
        entries = list(enumerate(carrier))
    else:
        return None
    for key, value in entries:
        if isinstance(value, Tensor):
            return key
    return None


def check_gradients(hf: nn.Module) -> None:
    """Fails where no gradient can be taken."""
    if torch.is_inference_mode_enabled():
        raise WorkbenchError("This study needs gradients. Call it outside torch.inference_mode(); no_grad is fine.")
    if any(weight.is_inference() for weight in hf.parameters()):
        raise WorkbenchError(
            "The model was built under torch.inference_mode(), so it gives no gradients. Load it outside."
        )


class NotFinite(WorkbenchError):
    """The model gave NaN or infinity."""


def check_finite(values: Tensor) -> Tensor:
    """The values, unless one is NaN or infinite."""
    # A sum is finite only if all its terms are, and it is several times quicker to take.
    if not values.detach().sum().isfinite() and not values.isfinite().all():
        raise NotFinite(
            "The model gave NaN or infinity. Check its weights, use a gentler edit, or load it in bfloat16 or float32."
        )
    return values


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an error says that memory ran out, on any device."""
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and bool(should_reduce_batch_size(error))


def differ(one: Tensor, other: Tensor, dtype: torch.dtype | None = None) -> bool:
    """Whether two results differ by more than rounding in `dtype` explains. NaN differs from nothing."""
    if one.shape != other.shape:
        return True
    backend: Any = torch.backends.cuda if other.is_cuda else torch.backends.mkldnn
    is_exact = (dtype or other.dtype).itemsize >= 4 and backend.matmul.fp32_precision in ("ieee", "none")
    tolerance = 1e-3 if is_exact else 0.1
    one, other = one.detach().float().cpu(), other.detach().float().cpu()
    return bool((one - other).norm() > tolerance * other.norm())


def to_numpy(values: Tensor) -> np.ndarray:
    """As a float32 array."""
    return values.detach().float().cpu().numpy()


def in_float64(values: Tensor) -> Tensor:
    """On the same device if that has float64, and otherwise, as for Apple's MPS, on the CPU."""
    if values.device.type not in ("cpu", "cuda"):
        values = values.cpu()
    return values.double()


def hash_tensors(tensors: Iterable[Tensor | np.ndarray]) -> str:
    """The SHA-256 of their bytes, one tensor after another. Stored files hold such hashes, so it must not change."""
    digest = hashlib.sha256()
    for tensor in tensors:
        entries = torch.as_tensor(tensor).detach().cpu().contiguous().flatten()
        digest.update(entries.view(torch.uint8).numpy().data)
    return digest.hexdigest()
