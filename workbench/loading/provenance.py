"""The revision and weight hash of each model that a report loads."""

import hashlib
from pathlib import Path
from typing import Any

import torch
from accelerate.utils.modeling import get_state_dict_offloaded_model

from workbench.core.model import ModelBase
from workbench.core.templates import TEMPLATE_DATE
from workbench.loading.hub import weight_files
from workbench.support.runlog import is_input, log_read, model_key, run_folder

_LOCAL = ("*.safetensors", "config.json", "tokenizer*", "vocab.*", "merges.txt", "chat_template.*")


def log_checkpoint(name: str, revision: str | None) -> None:
    """The hash is of files, so it does not depend on the dtype. On the hub, the commit fixes all but the weights."""
    if Path(name).is_dir():
        log_files(name, revision, [file for kind in _LOCAL for file in Path(name).glob(kind)])
    elif run_folder():
        log_files(name, revision, weight_files(name, revision))


def log_files(name: str, revision: str | None, files: list[Path]) -> None:
    local = Path(name).is_dir()
    if is_input(Path(name)) if local else run_folder():
        digest = hashlib.sha256()
        for path in sorted(files):
            with path.open("rb") as file:
                hashlib.file_digest(file, lambda: digest)
        commit = None if local else next(each for each in files[0].parents if each.parent.name == "snapshots").name
        log_read("models", model_key(name, revision), {"revision": commit, "sha256": digest.hexdigest()})


def log_in_memory(hf: Any) -> None:
    if run_folder():
        digest = hashlib.sha256()
        offloaded = any(weight.is_meta for weight in hf.parameters())
        for weight in get_state_dict_offloaded_model(hf).values() if offloaded else hf.parameters():
            digest.update(weight.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
        log_read("models", f"{type(hf).__name__} in memory", {"revision": None, "sha256": digest.hexdigest()})


def log_template(model: ModelBase) -> None:
    """What the chat template is given besides the messages, if it is given anything."""
    dated = {"date": f"{TEMPLATE_DATE:%Y-%m-%d}"} if "strftime_now" in str(model.tokenizer.chat_template) else {}
    if facts := dated | {name: repr(value) for name, value in model.template_args.items()}:
        log_read("inputs", f"the chat template of {model_key(model.name, None)}", facts)
