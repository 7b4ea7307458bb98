"""Dividing work among a launcher's processes, and adding up what they find. With one process, nothing is sent.

Every worker has the whole model, makes the same calls and ends with the whole result. Only tensors pass between them.
Code that carries on after Ctrl-C runs under `interrupts.stopping_together`, or workers would fall out of step.
"""

import atexit
import hashlib
from collections.abc import Sequence
from functools import cache
from typing import TypeVar

import numpy as np
import torch
import torch.distributed as dist
from accelerate import PartialState
from torch import Tensor

from workbench.core import launch
from workbench.core.model import Model
from workbench.core.tokens import Tokens
from workbench.errors import WorkbenchError

Values = TypeVar("Values", Tensor, np.ndarray)
_SAMPLED = 16  # entries of each weight that workers compare


@cache
def _joined() -> torch.device:
    """Where tensors are exchanged. A process group that the user has started is used as it is."""
    if not dist.is_initialized():
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    device: torch.device = PartialState(cpu=not torch.cuda.is_available()).device
    if not dist.is_initialized():  # accelerate was set up earlier, and saw only one process
        dist.init_process_group("gloo")
        return torch.device("cpu")
    return device


def summed(values: Values) -> Values:
    """The sum over all workers."""
    if launch.count() == 1:
        return values
    own = torch.as_tensor(values).detach()
    total = own.to(_joined(), copy=True, memory_format=torch.contiguous_format)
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


def told(values: Values, by: int = 0) -> Values:
    """One worker's values. A choice that all must make alike rests on these, as rounding and clocks differ."""
    return summed(values if launch.rank() == by else _zeros(values))


def _zeros(values: Values) -> Values:
    return np.zeros_like(values) if isinstance(values, np.ndarray) else torch.zeros_like(values)


def votes(flag: bool) -> int:
    """At how many workers it holds. They all wait here for one another."""
    return int(summed(torch.tensor([int(flag)])))


def agree(model: Model, *inputs: object) -> None:
    """Sums would be meaningless if workers had different models or inputs. Those are compared by their repr."""
    if launch.count() == 1:
        return
    present = [weight.detach().flatten() for weight in model.hf.parameters() if not weight.is_meta]
    sample = [weight[:: max(len(weight) // _SAMPLED, 1)].tolist() for weight in present]
    digest = torch.tensor(list(hashlib.sha256(repr((sample, inputs)).encode()).digest()))
    if votes(not torch.equal(digest, told(digest))):
        raise WorkbenchError(
            "The workers have different models, inputs or checkpoints. Make the same call in each, on the same files: "
            f"the work is divided for you. To let each process work by itself, set {launch.ALONE}=1."
        )


class Share:
    """This worker's part of some sequences. If it would get none, it runs the first, and that counts for nothing."""

    def __init__(self, sequences: Sequence[Tokens]) -> None:
        own = range(launch.rank(), len(sequences), launch.count())
        self.rows, self._counts, self._size = list(own or range(len(sequences))[:1]), bool(own), len(sequences)
        self.sequences = [sequences[row] for row in self.rows]

    def summed(self, values: Values) -> Values:
        """Over all sequences, from the sum over this part."""
        return summed(values if self._counts else _zeros(values))

    def gathered(self, values: Values) -> Values:
        """[sequence, ...], from the rows of this part."""
        if launch.count() == 1:
            return values
        own = torch.as_tensor(values)
        whole = own.new_zeros(self._size, *own.shape[1:])
        if self._counts:
            whole[self.rows] = own
        return summed(whole.numpy()) if isinstance(values, np.ndarray) else summed(whole)
