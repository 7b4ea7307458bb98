"""A checkpoint's files, checked and read without loading the model."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from transformers.utils import cached_file

from workbench.loading import memory
from workbench.loading.load import (
    chosen_device,
    chosen_dtype,
    read_config,
    read_tokenizer,
    resolve_source,
    translate_errors,
)
from workbench.support.errors import WorkbenchError
from workbench.support.files import parse_json, read_file
from workbench.support.runlog import pinned_revision

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"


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
    shards = [_SINGLE]
    if not _fetch(name, _SINGLE):
        if not (index := _fetch(name, _INDEX)):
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
        if not (path := _fetch(name, shard)):
            raise WorkbenchError(f"{name} lacks the shard {shard}. Copy or download it again.")
        with open_shard(path) as file:
            files |= dict.fromkeys(file.keys(), path)
    return files


def _fetch(name: str, file: str) -> Path | None:
    with translate_errors(name, None):
        found = cached_file(
            name, file, revision=pinned_revision(name, None), _raise_exceptions_for_missing_entries=False
        )
    return Path(found) if found else None
