"""Notes, in a report's log, the revision and the hash of each model that it loads."""

import hashlib
from pathlib import Path
from typing import Any

from accelerate.utils.modeling import get_state_dict_offloaded_model

from workbench.model.hub import weight_files
from workbench.model.model import Model
from workbench.model.templates import TEMPLATE_DATE
from workbench.support.runlog import is_input, log_read, model_key, run_folder
from workbench.support.tensors import hash_tensors

_FOLDER_FILES = ("*.safetensors", "config.json", "tokenizer*", "vocab.*", "merges.txt", "chat_template.*")


def log_checkpoint(name: str, revision: str | None) -> None:
    """The hash is of files, so it does not depend on the dtype. On the hub, the commit fixes all but the weights."""
    if Path(name).is_dir():
        files: list[Path] = []
        for pattern in _FOLDER_FILES:
            files.extend(Path(name).glob(pattern))
        log_files(name, revision, files)
    elif run_folder():
        log_files(name, revision, weight_files(name, revision))


def log_files(name: str, revision: str | None, files: list[Path]) -> None:
    """One hash for all the files of a folder or a hub repository."""
    is_folder = Path(name).is_dir()
    is_logged = is_input(Path(name)) if is_folder else run_folder()
    if not is_logged:
        return
    digest = hashlib.sha256()
    for path in sorted(files):
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    commit = None if is_folder else _commit_of(files[0])
    log_read("models", model_key(name, revision), {"revision": commit, "sha256": digest.hexdigest()})


def _commit_of(cached: Path) -> str:
    """The hub's cache keeps a commit's files under snapshots/<commit>."""
    return next(folder.name for folder in cached.parents if folder.parent.name == "snapshots")


def log_in_memory(hf: Any) -> None:
    """A model that was not loaded from files has the hash of its weights."""
    if not run_folder():
        return
    is_offloaded = any(weight.is_meta for weight in hf.parameters())
    weights = get_state_dict_offloaded_model(hf).values() if is_offloaded else hf.parameters()
    log_read("models", f"{type(hf).__name__} in memory", {"revision": None, "sha256": hash_tensors(weights)})


def log_template(model: Model) -> None:
    """What the chat template is given besides the messages, if it is given anything."""
    facts = {}
    if "strftime_now" in str(model.tokenizer.chat_template):
        facts["date"] = f"{TEMPLATE_DATE:%Y-%m-%d}"
    for name, value in model.template_args.items():
        facts[name] = repr(value)
    if facts:
        log_read("inputs", f"the chat template of {model_key(model.name, None)}", facts)
