"""A fine-tuning run that can be walked backwards, from states that it saved on the disk.

The walk needs the weights before each step, which are read back. It computes Adam's earlier moments from the later
ones. That multiplies their rounding errors by 1 / β at each step, so they are saved too after each stretch of steps.
If all the weights would fill the disk, only one stretch's are kept, and each is trained again when its turn comes.
"""

import math
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from workbench.toolkit import FinetuningRun, check_space

_STRETCH = 16  # steps
_DISK_BYTES = 2**33  # the most for the weights of all steps


class Trajectory:
    """Trains the run for some steps, and saves its states in a folder."""

    def __init__(self, run: FinetuningRun, steps: int, folder: Path) -> None:
        self.run = run
        self.steps = steps
        self.folder = folder
        weight_bytes = 4 * sum(weight.numel() for weight in run.weights.values())
        self.keeps_all = weight_bytes * steps <= _DISK_BYTES
        n_stretches = math.ceil(steps / _STRETCH)
        n_kept = steps if self.keeps_all else _STRETCH
        check_space(self._file(0), weight_bytes * (3 * n_stretches + n_kept))

        self._save_weights(0)
        for step in run.replay(steps, "Repeating the run"):
            if step % _STRETCH == 0 or step == steps:
                self._save(step, run.trainer.state())
            elif self.keeps_all:
                self._save_weights(step)

    def backwards(self) -> Iterator[tuple[int, list[int]]]:
        """Each step and its batch, from the last to the first.

        The run is in its state after that step, and the caller must leave it in its state before it.
        """
        recipe = self.run.recipe
        batches = dict(enumerate(islice(recipe.batches(), self.steps), 1))
        for start in reversed(range(0, self.steps, _STRETCH)):
            end = min(start + _STRETCH, self.steps)
            unsaved_steps = range(0) if self.keeps_all else range(start + 1, end)
            if unsaved_steps:
                self._restore_state(start)
            for step in unsaved_steps:
                self.run.trainer.step(batches[step], recipe.rate(step))
                self._save_weights(step)
            self._restore_state(end)
            for step in range(end, start, -1):
                yield step, batches[step]
            for step in unsaved_steps:
                self._file(step).unlink()

    def restore_weights(self, step: int) -> None:
        """Puts back those after a step, and leaves Adam's state."""
        self._read_into(step, "weights", self.run.weights)

    def _restore_state(self, step: int) -> None:
        for part, tensors in self.run.trainer.state().items():
            if step > 0 or part == "weights":
                self._read_into(step, part, tensors)
            else:  # Adam starts from zeros
                for tensor in tensors.values():
                    tensor.zero_()

    def _read_into(self, step: int, part: str, tensors: dict[str, Tensor]) -> None:
        with safe_open(self._file(step), "pt") as file:
            for name, tensor in tensors.items():
                tensor.detach().copy_(file.get_tensor(f"{part}/{name}"))

    def _save_weights(self, step: int) -> None:
        self._save(step, {"weights": self.run.weights})

    def _save(self, step: int, state: dict[str, dict[str, Tensor]]) -> None:
        by_key = {}
        for part, tensors in state.items():
            for name, tensor in tensors.items():
                by_key[f"{part}/{name}"] = tensor.detach().contiguous()
        save_file(by_key, self._file(step))

    def _file(self, step: int) -> Path:
        return self.folder / str(step)
