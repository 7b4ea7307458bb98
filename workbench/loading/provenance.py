"""The revision and weight hash of each model that a report loads."""

import hashlib
from pathlib import Path
from typing import Any

import torch
from transformers.utils import cached_file

from workbench.support.runlog import is_input, log_read, model_key, pinned_revision, run_folder

_LOCAL = ("*.safetensors", "config.json", "tokenizer*", "vocab.*", "merges.txt", "chat_template.*")


def log_checkpoint(name: str, revision: str | None) -> None:
    """The hash is of files, so it does not depend on the dtype. On the hub, the commit fixes all but the weights."""
    local = Path(name).is_dir()
    if is_input(Path(name)) if local else run_folder():
        folder = Path(cached_file(name, "config.json", revision=pinned_revision(name, revision))).parent
        digest = hashlib.sha256()
        for path in sorted(file for kind in (_LOCAL if local else _LOCAL[:1]) for file in folder.glob(kind)):
            with path.open("rb") as file:
                hashlib.file_digest(file, lambda: digest)
        log_read(
            "models",
            model_key(name, revision),
            {"revision": None if local else folder.name, "sha256": digest.hexdigest()},
        )


def log_in_memory(hf: Any) -> None:
    if run_folder():
        digest = hashlib.sha256()
        for weight in hf.parameters():
            if not weight.is_meta:
                digest.update(weight.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
        log_read("models", f"{type(hf).__name__} in memory", {"revision": None, "sha256": digest.hexdigest()})
