"""A model under test. A checkpoint is read one tensor at a time, and loaded only if it has to run."""

import os
from collections.abc import Iterable, Iterator
from typing import Any, Literal

import torch
from accelerate.utils import align_module_device
from torch import Tensor, nn
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from workbench.core.anatomy import Anatomy
from workbench.loading.hub import read_config, resolve_source, translate_errors
from workbench.loading.load import ModelSource, load
from workbench.loading.model import Model
from workbench.loading.peft_models import is_adapter
from workbench.loading.provenance import log_checkpoint
from workbench.loading.shards import check_loadable, open_shard, tensor_files
from workbench.loading.weights import iter_weights
from workbench.support.errors import WorkbenchError

Part = Literal["gate", "up", "down"]

_SLICE = 1 << 24  # how many weights are checked for NaN and infinity at once


class Source:
    def __init__(self, given: ModelSource, label: str | None = None) -> None:
        if isinstance(given, str | os.PathLike) and is_adapter(os.fspath(given)):
            given = load(given)  # its weights exist only once it is merged
        self.given, self._runs = given, False
        if isinstance(given, Model):
            self.name, hf = given.name, given.hf
        elif isinstance(given, str | os.PathLike):
            self.name, config = resolve_source(given, None), read_config(given)
            with translate_errors(self.name, None), torch.device("meta"):
                hf = AutoModelForCausalLM.from_config(config, trust_remote_code=False, attn_implementation="eager")
        else:
            raise WorkbenchError(
                f"Cannot test a {type(given).__name__}. Give a hub id, a folder, or a model from wb.load."
            )
        if getattr(hf.config, "quantization_config", None):
            raise self._quantised()
        self.anatomy = Anatomy(hf)
        self._paths = {module: path for path, module in hf.named_modules()}
        self._prefix = f"{hf.base_model_prefix}."  # some checkpoints leave it out
        self._files = {} if isinstance(given, Model) else tensor_files(self.name)
        self._check(self._tensors())
        if self._files:
            log_checkpoint(self.name, None)
        self.name = label or self.name

    def check_runs(self) -> None:
        if not (isinstance(self.given, Model) or self._runs):
            check_loadable(self.given)
            self._runs = True

    def model(self) -> Model:
        return self.given if isinstance(self.given, Model) else load(self.given)

    def neurons(self, layer: int, part: Part) -> Tensor:
        """[neuron, d_model]: what each neuron reads or writes. Without a gate, "gate" is "up"."""
        _, _, ups, (down,) = self.anatomy.linears(layer)
        if part == "down":
            return self._matrix(down).T
        if part == "gate":
            return self._matrix(ups[0])[: self.anatomy.d_mlp]
        return self._matrix(ups[-1])[-self.anatomy.d_mlp :]

    def _matrix(self, linear: Any) -> Tensor:
        if type(linear) not in (nn.Linear, Conv1D):
            raise WorkbenchError(f"{self.name} has adapters or custom layers. Merge them into the weights first.")
        if isinstance(self.given, Model):
            with align_module_device(linear):
                weight = linear.weight.detach()
        else:
            weight = self._read(f"{self._paths[linear]}.weight")
        weight = weight.to("cpu", torch.float32)
        return weight.T if isinstance(linear, Conv1D) else weight

    def _read(self, name: str) -> Tensor:
        key = name if name in self._files else name.removeprefix(self._prefix)
        if key not in self._files:
            raise WorkbenchError(f"{self.name} lacks the weight {name}. Give a whole checkpoint.")
        with open_shard(self._files[key]) as file:
            weight: Tensor = file.get_tensor(key)
        return weight

    def _tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Yield the named weights. A checkpoint's output head is skipped: no test reads it, and its name varies."""
        if isinstance(self.given, Model):
            yield from ((name, weight) for name, _, weight in iter_weights(self.given))
            return
        for name, wanted in self.anatomy.base.named_parameters(self.anatomy.spec.base):
            if (weight := self._read(name)).shape != wanted.shape:
                raise WorkbenchError(
                    f"{name} in {self.name} has the shape {tuple(weight.shape)}, and its config says "
                    f"{tuple(wanted.shape)}. Give the config that was saved with these weights."
                )
            yield name, weight

    def _check(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        for name, weight in tensors:
            if not weight.is_floating_point() or weight.dtype.itemsize < 2:
                raise self._quantised()
            if not all(part.isfinite().all() for part in weight.flatten().split(_SLICE)):
                raise WorkbenchError(f"{name} in {self.name} holds NaN or infinity. Give an undamaged checkpoint.")

    def _quantised(self) -> WorkbenchError:
        return WorkbenchError(f"{self.name} is quantised. Give its weights in float32, bfloat16 or float16.")
