"""A checkpoint's files, checked and read without loading the model."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from workbench.loading import memory
from workbench.loading.hub import read_config, read_tokenizer, resolve_source, translate_errors, weight_files
from workbench.loading.load import chosen_device, chosen_dtype
from workbench.support.errors import WorkbenchError


def check_loadable(source: str | os.PathLike[str]) -> None:
    """Fails now for most checkpoints that `wb.load` would refuse, so that long work need not come first."""
    name, config, device = resolve_source(source, None), read_config(source), chosen_device(None)
    with translate_errors(name, None):
        memory.check_fits(name, config, device, chosen_dtype(None, device))
        read_tokenizer(name, None)
    tensor_files(name)


@contextmanager
def open_shard(path: Path) -> Iterator[Any]:
    """Each read maps the file afresh, so that pages which were read do not stay in memory."""
    try:
        with safe_open(path, "pt") as file:
            yield file
    except (OSError, SafetensorError) as error:
        raise WorkbenchError(f"{path} is truncated or damaged ({error}). Copy or download it again.") from error


def tensor_files(name: str) -> dict[str, Path]:
    """The file that holds each tensor."""
    files: dict[str, Path] = {}
    for path in weight_files(name, None):
        with open_shard(path) as file:
            files |= dict.fromkeys(file.keys(), path)
    return files
