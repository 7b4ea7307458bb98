"""A checkpoint's files, checked and read without loading the model."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import AutoModelForCausalLM

from workbench.model import adapter_files, memory
from workbench.model.families import FAMILIES, unsupported
from workbench.model.hub import read_config, read_tokenizer, resolve_source, translate_errors, weight_files
from workbench.model.load import chosen_device, chosen_dtype
from workbench.model.provenance import log_checkpoint
from workbench.support.errors import WorkbenchError


class ModelFiles:
    """A checkpoint in a folder or on the hub, which is read without loading the model. Files are fetched as needed.

    Attributes:
        name: Its hub id, or its folder's path.
        is_adapter: Whether it holds only an adapter, which needs `wb.load`.
        check_loadable: Fails now for most checkpoints that `wb.load` would refuse.
        empty_model: The transformers model on the meta device, if its family is in the table.
        read_weight: One weight on the CPU, by its name in that model.
        log_as_input: Records its revision and hash, if a report is running.
    """

    def __init__(self, source: str | os.PathLike[str]) -> None:
        self._source = source

    @cached_property
    def name(self) -> str:
        return resolve_source(self._source, None)

    def is_adapter(self) -> bool:
        return adapter_files.is_adapter(os.fspath(self._source))

    def check_loadable(self) -> None:
        """Fails now for most checkpoints that `wb.load` would refuse, so that long work need not come first."""
        config = read_config(self._source)
        device = chosen_device(None)
        with translate_errors(self.name, None):
            memory.check_fits(self.name, config, device, chosen_dtype(None, device))
            read_tokenizer(self.name, None)
        _find_tensors(self.name)

    def empty_model(self) -> Any:
        config = read_config(self._source)
        if config.model_type not in FAMILIES:
            raise unsupported(config.model_type)
        with translate_errors(self.name, None), torch.device("meta"):
            return AutoModelForCausalLM.from_config(config, trust_remote_code=False, attn_implementation="eager")

    def read_weight(self, name: str) -> Tensor:
        stored_name = name
        if name not in self._shard_of:  # some checkpoints leave out the base model's prefix, such as "transformer."
            stored_name = name.partition(".")[2]
        if stored_name not in self._shard_of:
            raise WorkbenchError(f"{self.name} lacks the weight {name}. Give a whole checkpoint.")
        with _open_shard(self._shard_of[stored_name]) as shard:
            weight: Tensor = shard.get_tensor(stored_name)
        return weight

    def log_as_input(self) -> None:
        log_checkpoint(self.name, None)

    @cached_property
    def _shard_of(self) -> dict[str, Path]:
        return _find_tensors(self.name)


def _find_tensors(name: str) -> dict[str, Path]:
    """The file that holds each tensor. It fails if one is missing or damaged."""
    shard_of: dict[str, Path] = {}
    for path in weight_files(name, None):
        with _open_shard(path) as shard:
            shard_of |= dict.fromkeys(shard.keys(), path)
    return shard_of


@contextmanager
def _open_shard(path: Path) -> Iterator[Any]:
    """Each read maps the file afresh, so that pages which were read do not stay in memory."""
    try:
        with safe_open(path, "pt") as shard:
            yield shard
    except (OSError, SafetensorError) as error:
        raise WorkbenchError(f"{path} is truncated or damaged ({error}). Copy or download it again.") from error
