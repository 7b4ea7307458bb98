"""Dividing work among a launcher's processes, and adding up what they find. With one process, nothing is sent.

Every worker has the whole model, makes the same calls and ends with the whole result. Only tensors pass between them.
Code that carries on after Ctrl-C runs under `synchronised_interrupts`, or workers would fall out of step.
"""

import atexit
import hashlib
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import TypeVar

import numpy as np
import torch
import torch.distributed as dist
from accelerate import PartialState
from torch import Tensor

from workbench.core.model import ModelBase
from workbench.support import launch
from workbench.support.errors import WorkbenchError

Values = TypeVar("Values", Tensor, np.ndarray)
Item = TypeVar("Item")
_SAMPLED = 16  # entries of each weight that workers compare


@cache
def _process_group_device() -> torch.device:
    """Where tensors are exchanged. A process group that the user has started is used as it is."""
    if not dist.is_initialized():
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    device: torch.device = PartialState(cpu=not torch.cuda.is_available()).device
    if not dist.is_initialized():  # accelerate was set up earlier, and saw only one process
        dist.init_process_group("gloo")
        return torch.device("cpu")
    return device


def all_reduce(values: Values) -> Values:
    """The sum over all workers."""
    if launch.world_size() == 1:
        return values
    own = torch.as_tensor(values).detach()
    total = own.to(_process_group_device(), copy=True, memory_format=torch.contiguous_format)
    try:
        dist.all_reduce(total)
        total = total.to(own.device)
    except RuntimeError as error:
        raise WorkbenchError(
            f"Worker {launch.rank()} lost touch with another, which has stopped or did not make this call. "
            "See that one's error, and run the command again; it resumes from its last checkpoint, if it has one. "
            f"The cause given is: {str(error).strip():.200}"
        ) from error
    return total.numpy() if isinstance(values, np.ndarray) else total


def broadcast(values: Values, by: int = 0) -> Values:
    """The values of the worker `by`. Base every shared decision on these, since rounding and clocks differ."""
    return all_reduce(values if launch.rank() == by else _zeros(values))


def _zeros(values: Values) -> Values:
    return np.zeros_like(values) if isinstance(values, np.ndarray) else torch.zeros_like(values)


def count_true(flag: bool) -> int:
    """How many workers passed True. It is also a barrier: each waits here for the others."""
    return int(all_reduce(torch.tensor([int(flag)])))


def check_same_inputs(model: ModelBase, *inputs: object) -> None:
    """Sums would be meaningless if workers had different models or inputs. Those are compared by their repr."""
    if launch.world_size() == 1:
        return
    present = [weight.detach().flatten() for weight in model.hf.parameters() if not weight.is_meta]
    sample = [weight[:: max(len(weight) // _SAMPLED, 1)].tolist() for weight in present]
    digest = torch.tensor(list(hashlib.sha256(repr((sample, inputs)).encode()).digest()))
    if count_true(not torch.equal(digest, broadcast(digest))):
        raise WorkbenchError(
            "The workers have different models, inputs or checkpoints. Make the same call in each, on the same files: "
            f"the work is divided for you. To let each process work by itself, set {launch.ALONE}=1."
        )


class Partition:
    """This worker's rows among `size`.

    A worker with no rows of its own runs row 0 and discards the result, so that every worker joins each all-reduce.
    """

    def __init__(self, size: int) -> None:
        own = range(launch.rank(), size, launch.world_size())
        self.rows, self.counts, self._size = list(own or range(size)[:1]), bool(own), size

    def of(self, items: Sequence[Item]) -> list[Item]:
        return [items[row] for row in self.rows]

    def all_reduce(self, values: Values) -> Values:
        """The sum over all rows, given the sum over this worker's."""
        return all_reduce(values if self.counts else _zeros(values))

    def all_gather(self, values: Values) -> Values:
        """[row, ...] for all rows, given those of this worker."""
        if launch.world_size() == 1:
            return values
        own = torch.as_tensor(values)
        whole = own.new_zeros(self._size, *own.shape[1:])
        if self.counts:
            whole[self.rows] = own
        return all_reduce(whole.numpy()) if isinstance(values, np.ndarray) else all_reduce(whole)


@contextmanager
def deferred_interrupts() -> Iterator[list[bool]]:
    """Ctrl-C adds to the list, and takes effect at the end of the block unless the list is emptied."""
    pressed: list[bool] = []
    if threading.current_thread() is not threading.main_thread():  # only the main thread is ever interrupted
        yield pressed
        return
    previous = signal.signal(signal.SIGINT, lambda *details: pressed.append(True))
    try:
        yield pressed
    finally:
        signal.signal(signal.SIGINT, previous)
    if pressed:
        signal.raise_signal(signal.SIGINT)


@contextmanager
def synchronised_interrupts() -> Iterator[Callable[[], None]]:
    """Ctrl-C at any worker interrupts all, when they next call the function. A lone process is interrupted at once."""
    if launch.world_size() == 1:
        yield lambda: None
        return
    with deferred_interrupts() as pressed:

        def check() -> None:
            if count_true(bool(pressed)):
                raise KeyboardInterrupt

        yield check
        check()
        pressed.clear()
