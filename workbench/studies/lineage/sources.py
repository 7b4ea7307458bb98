"""A model under test. A checkpoint is read one tensor at a time, and loaded only if it has to run."""

import os
from collections.abc import Iterator
from typing import Any, Literal

import torch
from accelerate.utils import align_module_device
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from workbench import Model, WorkbenchError, load
from workbench.toolkit import Anatomy, ModelFiles, ModelSource, iter_weights

Projection = Literal["gate", "up", "down"]

_SLICE = 1 << 24  # how many weights are checked for NaN and infinity at once


class ComparedModel:
    """A model in memory or a checkpoint, whose weights have been checked. `name` is what results call it."""

    def __init__(self, source: ModelSource, name: str | None = None) -> None:
        self._source = _open(source)
        self.name = self._source.name  # errors in the weights name the real source
        hf = self._source.hf if isinstance(self._source, Model) else self._source.empty_model()
        if getattr(hf.config, "quantization_config", None):
            raise self._quantised()
        self.anatomy = Anatomy(hf)
        self._module_paths = {module: path for path, module in hf.named_modules()}
        self._is_known_to_run = False
        self._check_weights()
        if isinstance(self._source, ModelFiles):
            self._source.log_as_input()
        self.name = name or self.name

    def check_runs(self) -> None:
        """Fails now for most checkpoints that could not be loaded."""
        if isinstance(self._source, ModelFiles) and not self._is_known_to_run:
            self._source.check_loadable()
            self._is_known_to_run = True

    def loaded(self) -> Model:
        """The model, ready to run. A checkpoint is not kept, so that only one is in memory at a time."""
        return self._source if isinstance(self._source, Model) else load(self._source.name)

    def neurons(self, layer: int, projection: Projection) -> Tensor:
        """[neuron, d_model]: what each neuron reads or writes. Without a gate, "gate" is "up"."""
        _, _, ups, (down,) = self.anatomy.linears(layer)
        if projection == "down":
            return self._matrix(down).T
        # A fused projection holds the gate's rows, and then the others.
        if projection == "gate":
            return self._matrix(ups[0])[: self.anatomy.d_mlp]
        return self._matrix(ups[-1])[-self.anatomy.d_mlp :]

    def _matrix(self, linear: Any) -> Tensor:
        """[output, input], in float32 on the CPU."""
        if type(linear) not in (nn.Linear, Conv1D):
            raise WorkbenchError(f"{self.name} has adapters or custom layers. Merge them into the weights first.")
        if isinstance(self._source, Model):
            with align_module_device(linear):
                weight = linear.weight.detach()
        else:
            weight = self._source.read_weight(f"{self._module_paths[linear]}.weight")
        weight = weight.to("cpu", torch.float32)
        return weight.T if isinstance(linear, Conv1D) else weight

    def _check_weights(self) -> None:
        for name, weight in self._named_weights():
            if not weight.is_floating_point() or weight.dtype.itemsize < 2:
                raise self._quantised()
            if not all(part.isfinite().all() for part in weight.flatten().split(_SLICE)):
                raise WorkbenchError(f"{name} in {self.name} holds NaN or infinity. Give an undamaged checkpoint.")

    def _named_weights(self) -> Iterator[tuple[str, Tensor]]:
        """A checkpoint's output head is skipped: no test reads it, and its name varies."""
        if isinstance(self._source, Model):
            for name, _, weight in iter_weights(self._source):
                yield name, weight
            return
        for name, expected in self.anatomy.base.named_parameters(prefix=self.anatomy.spec.base):
            weight = self._source.read_weight(name)
            if weight.shape != expected.shape:
                raise WorkbenchError(
                    f"{name} in {self.name} has the shape {tuple(weight.shape)}, and its config says "
                    f"{tuple(expected.shape)}. Give the config that was saved with these weights."
                )
            yield name, weight

    def _quantised(self) -> WorkbenchError:
        return WorkbenchError(f"{self.name} is quantised. Give its weights in float32, bfloat16 or float16.")


def _open(source: ModelSource) -> Model | ModelFiles:
    if isinstance(source, Model):
        return source
    if not isinstance(source, str | os.PathLike):
        raise WorkbenchError(
            f"Cannot test a {type(source).__name__}. Give a hub id, a folder, or a model from wb.load."
        )
    files = ModelFiles(source)
    if files.is_adapter():  # its weights exist only once it is merged
        return load(source)
    return files
