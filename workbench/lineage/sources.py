"""A model under test. A checkpoint is read one tensor at a time, and loaded only if it has to run."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import torch
from accelerate.utils import align_module_device
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D
from transformers.utils import cached_file

from workbench.core.anatomy import Anatomy
from workbench.core.loading import Given, explained, load, located, read_config
from workbench.core.model import Model
from workbench.core.weights import weights_of
from workbench.errors import WorkbenchError
from workbench.inputs.files import parse_json, read_file

Part = Literal["gate", "up", "down"]

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_SLICE = 1 << 24  # the numbers that are checked at once


class Source:
    def __init__(self, given: Given, label: str | None = None) -> None:
        self.given = given
        if isinstance(given, Model):
            self.name, hf = given.name, given.hf
        elif isinstance(given, str | os.PathLike):
            self.name, config = located(given, None), read_config(given)
            with torch.device("meta"):
                hf = AutoModelForCausalLM.from_config(config, trust_remote_code=False)
        else:
            raise WorkbenchError(
                f"Cannot test a {type(given).__name__}. Give a hub id, a folder, or a model from wb.load."
            )
        if getattr(hf.config, "quantization_config", None):
            raise self._quantised()
        self.anatomy = Anatomy(hf)
        self._paths = {module: path for path, module in hf.named_modules()}
        self._prefix = f"{hf.base_model_prefix}."  # some checkpoints leave it out
        self._files = {} if isinstance(given, Model) else _stored(self.name)
        self._check(self._tensors())
        self.name = label or self.name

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
            weight = self._read(f"{self._paths[linear]}.weight", linear.weight.shape)
        weight = weight.to("cpu", torch.float32)
        return weight.T if isinstance(linear, Conv1D) else weight

    def _read(self, name: str, shape: torch.Size) -> Tensor:
        key = name if name in self._files else name.removeprefix(self._prefix)
        if key not in self._files:
            raise WorkbenchError(f"{self.name} lacks the weight {name}. Give a whole checkpoint.")
        with _opened(self._files[key]) as file:
            weight: Tensor = file.get_tensor(key)
        if weight.shape != shape:
            raise WorkbenchError(
                f"{name} in {self.name} has the shape {tuple(weight.shape)}, and its config says {tuple(shape)}. "
                "Give the config that was saved with these weights."
            )
        return weight

    def _tensors(self) -> Iterator[tuple[str, Tensor]]:
        if isinstance(self.given, Model):
            yield from ((name, weight) for name, _, weight in weights_of(self.given))
        for key, path in self._files.items():
            if key.endswith((".weight", ".bias")) and not key.endswith((".attn.bias", ".attention.bias")):  # masks
                with _opened(path) as file:
                    yield key, file.get_tensor(key)

    def _check(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        for name, weight in tensors:
            if not weight.is_floating_point() or weight.dtype.itemsize < 2:
                raise self._quantised()
            if not all(part.isfinite().all() for part in weight.flatten().split(_SLICE)):
                raise WorkbenchError(f"{name} in {self.name} holds NaN or infinity. Give an undamaged checkpoint.")

    def _quantised(self) -> WorkbenchError:
        return WorkbenchError(f"{self.name} is quantised. Give its weights in float32, bfloat16 or float16.")


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    """Each read maps the file afresh, so that pages which were read do not stay in memory."""
    try:
        with safe_open(path, "pt") as file:
            yield file
    except (OSError, SafetensorError) as error:
        raise WorkbenchError(f"{path} is truncated or damaged ({error}). Copy or download it again.") from error


def _stored(name: str) -> dict[str, Path]:
    """The file that holds each tensor."""
    shards = [_SINGLE]
    if not _fetched(name, _SINGLE):
        if not (index := _fetched(name, _INDEX)):
            raise WorkbenchError(
                f"{name} has no safetensors weights, and pickled ones are never read. If you trust them, load the "
                "model with transformers and pass wb.load(hf_model, tokenizer)."
            )
        listed = parse_json(read_file(index), str(index))
        places = listed.get("weight_map") if isinstance(listed, dict) else None
        if not isinstance(places, dict) or not all(isinstance(shard, str) for shard in places.values()):
            raise WorkbenchError(f"{index} has no weight_map of file names. Copy or download it again.")
        shards = sorted(set(places.values()))
    files: dict[str, Path] = {}
    for shard in shards:
        if not (path := _fetched(name, shard)):
            raise WorkbenchError(f"{name} lacks the shard {shard}. Copy or download it again.")
        with _opened(path) as file:
            files |= dict.fromkeys(file.keys(), path)
    return files


def _fetched(name: str, file: str) -> Path | None:
    with explained(name, None):
        found = cached_file(name, file, _raise_exceptions_for_missing_entries=False)
    return Path(found) if found else None
