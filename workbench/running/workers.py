"""Dividing work among the processes that torchrun or `accelerate launch` started. With one process, nothing is sent.

Every process has the whole model, makes the same calls and ends with the whole result. A study only marks its function
with `@divisible`. Inside it, `add_up` and `in_parts` give each process a share of the items, and they end in an
exchange. Whatever could set the processes apart is settled there: all of them stop on one's error or Ctrl-C, or if
their inputs differ. So the study's own code reads as if there were one process.
"""

import atexit
import dataclasses
import functools
import hashlib
import json
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, NamedTuple, ParamSpec, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from accelerate import PartialState
from torch import Tensor
from torch.utils._pytree import tree_map, tree_map_only

from workbench.support import launch
from workbench.support.errors import WorkbenchError
from workbench.support.tensors import hash_tensors

Item = TypeVar("Item")
T = TypeVar("T")
Arguments = ParamSpec("Arguments")
_SAMPLED = 16  # entries of each weight that the processes compare

# While work is being divided, this holds the presses of Ctrl-C that wait for the next exchange. Otherwise it is None.
_presses: ContextVar[list[bool] | None] = ContextVar("presses", default=None)


def divisible(function: Callable[Arguments, T]) -> Callable[Arguments, T]:
    """Marks a function in which training, `add_up`, `in_parts`, `runner.total` and `runner.collect` are divided."""

    @functools.wraps(function)
    def dividing(*args: Arguments.args, **kwargs: Arguments.kwargs) -> T:
        if launch.world_size() == 1 or _presses.get() is not None:
            return function(*args, **kwargs)
        _join_the_others()
        with deferred_interrupts() as presses, _holding(presses):
            models = [value.hf for value in (*args, *kwargs.values()) if hasattr(value, "hf")]
            _exchange(json.dumps([args, sorted(kwargs.items())], default=_comparable), models, exactly=True)
            result = function(*args, **kwargs)
            _exchange("the end", [])  # so that files which the first process writes are there for the next call
            presses.clear()
        return result

    return dividing


def in_parts(model: Any, items: Sequence[Item], work: Callable[[Sequence[Item]], T]) -> list[T]:
    """What `work` gives for each of some parts of the items, which together hold each item once.

    With one process there is one part. With several, tensors come back on the CPU.
    """
    if _presses.get() is None:
        return [work(items)]
    own_items = items[launch.rank() :: launch.world_size()]
    own_results = _attempt(model, items, lambda part: [work(part)] if part else [], own_items)
    return [result for results in _gather(tree_map_only(Tensor, Tensor.cpu, own_results)) for result in results]


def add_up(model: Any, items: Sequence[Item], work: Callable[[Sequence[Item]], T]) -> T:
    """The sum of what `work` gives for those parts: a number, array or tensor, or tuples, lists and dicts of them.

    Every part must give the same keys and shapes.
    """
    if _presses.get() is None:
        return work(items)
    own_items = items[launch.rank() :: launch.world_size()]
    # A process with no items of its own runs the first one, to learn the shapes, and adds zeros.
    result = _attempt(model, items, work, own_items or items[:1])
    with _reporting_lost_processes():
        summed: T = tree_map(functools.partial(_sum_over_processes, counts=bool(own_items)), result)
    return summed


def check_same_tensors(tensors: Iterable[Tensor]) -> None:
    """While work is divided, fails unless these are the same in every process."""
    if _presses.get() is not None:
        _exchange(hash_tensors(tensors), [])


def own_gpu() -> torch.device:
    """The GPU that a launcher gave this process, which may see only that one. Without a launcher, the current one."""
    if "LOCAL_RANK" not in os.environ:
        return torch.device("cuda")
    return torch.device("cuda", int(os.environ["LOCAL_RANK"]) % max(torch.cuda.device_count(), 1))


def check_may_spread() -> None:
    """Fails if a model that is spread over the GPUs would meet other processes' copies there."""
    if launch.world_size() > 1 and torch.cuda.device_count() > 1:
        raise WorkbenchError(
            "With device='auto', every worker would fill the same GPUs. Leave it out, or start without a launcher."
        )


def writes_files() -> bool:
    """Whether this is the first process, which alone writes checkpoints."""
    return launch.rank() == 0


@contextmanager
def deferred_interrupts() -> Iterator[list[bool]]:
    """Ctrl-C adds to the list, and takes effect at the end of the block unless the list is emptied."""
    presses: list[bool] = []
    if threading.current_thread() is not threading.main_thread():  # only the main thread is ever interrupted
        yield presses
        return
    previous = signal.signal(signal.SIGINT, lambda *details: presses.append(True))
    try:
        yield presses
    finally:
        signal.signal(signal.SIGINT, previous)
    if presses:
        signal.raise_signal(signal.SIGINT)


@contextmanager
def _holding(presses: list[bool] | None) -> Iterator[None]:
    token = _presses.set(presses)
    try:
        yield
    finally:
        _presses.reset(token)


def _attempt(model: Any, items: Sequence[Item], work: Callable[[Sequence[Item]], T], part: Sequence[Item]) -> T:
    """Does this process's part, within which nothing is divided again, and then meets the others."""
    try:
        with _holding(None):
            result = work(part)
    except WorkbenchError as error:
        _exchange(repr(items), [model.hf], error)
        raise
    except Exception as error:  # it may not survive being sent, so the others get its words
        with suppress(WorkbenchError):
            _exchange(repr(items), [model.hf], WorkbenchError(f"Worker {launch.rank()} stopped with {error!r:.200}."))
        raise
    _exchange(repr(items), [model.hf])
    return result


class _Status(NamedTuple):
    """What a process tells the others at an exchange."""

    inputs: str  # a hash
    weights: np.ndarray  # a sample
    error: WorkbenchError | None
    interrupted: bool


def _exchange(inputs: str, models: list[Any], error: WorkbenchError | None = None, *, exactly: bool = False) -> None:
    """Waits for every process. If one of them must stop, all of them raise the same error.

    The models' weights must be the same: `exactly`, or up to the rounding of what each process has solved by itself.
    """
    tolerance: dict[str, Any] = {"rtol": 0.0, "atol": 0.0} if exactly else {"rtol": 0.02, "atol": 1e-3}
    presses = _presses.get()
    assert presses is not None
    digest = hashlib.sha256(inputs.encode(errors="replace")).hexdigest()
    statuses = _gather(_Status(digest, _sample_weights(models), error, bool(presses)))
    if any(status.interrupted for status in statuses):
        presses.clear()
        raise KeyboardInterrupt
    first = statuses[0]
    for status in statuses:
        if status.error is not None:
            raise status.error
        same_shape = status.weights.shape == first.weights.shape
        same_weights = same_shape and np.allclose(status.weights, first.weights, equal_nan=True, **tolerance)
        if status.inputs != first.inputs or not same_weights:
            raise WorkbenchError(
                "The workers have different models, inputs or checkpoints. Make the same call in each, on the same "
                "files and seeds: the work is divided for you. To let each process work by itself, set "
                f"{launch.ALONE}=1."
            )


def _comparable(value: Any) -> str:
    """A value that JSON lacks, as text that is the same in every process if the value is."""
    is_plain = dataclasses.is_dataclass(value) and type(value).__hash__ not in (None, object.__hash__)
    return repr(value) if is_plain else type(value).__name__


def _sample_weights(models: list[Any]) -> np.ndarray:
    samples = [torch.zeros(0)]
    for hf in models:
        for weight in hf.parameters():
            if not weight.is_meta:
                entries = weight.detach().flatten()
                samples.append(entries[:: max(len(entries) // _SAMPLED, 1)].float().cpu())
    return torch.cat(samples).numpy()


def _sum_over_processes(value: Any, counts: bool) -> Any:
    tensor = value.detach() if isinstance(value, Tensor) else torch.as_tensor(np.array(value))
    total = tensor.to(_join_the_others(), copy=True, memory_format=torch.contiguous_format)
    if not counts:
        total.zero_()
    dist.all_reduce(total)
    if isinstance(value, Tensor):
        return tensor.copy_(total) if tensor.is_contiguous() else total.to(tensor.device)  # gradients are large
    return total.cpu().numpy() if isinstance(value, np.ndarray) else total.item()


def _gather(value: T) -> list[T]:
    """Every process's value."""
    values: list[Any] = [None] * launch.world_size()
    with _reporting_lost_processes():
        dist.all_gather_object(values, value)
    return values


@functools.cache
def _join_the_others() -> torch.device:
    """Returns the device on which tensors are exchanged. A process group that the user has started is used as it is."""
    if not dist.is_initialized():
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    device: torch.device = PartialState(cpu=not torch.cuda.is_available()).device
    if not dist.is_initialized():  # accelerate was set up earlier, and saw only one process
        dist.init_process_group("gloo")
        return torch.device("cpu")
    return device


@contextmanager
def _reporting_lost_processes() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise WorkbenchError(
            f"Worker {launch.rank()} lost touch with another, which has stopped or did not make this call. "
            "See that one's error, and run the command again; it resumes from its last checkpoint, if it has one. "
            f"The cause given is: {str(error).strip():.200}"
        ) from error
