"""A checkpoint's config, tokenizer and weight files, on the hub or in a folder, and why fetching them failed."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import errors as hub
from huggingface_hub.utils import httpx
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer
from transformers.models.auto import modeling_auto
from transformers.utils import cached_file

from workbench.model.families import FAMILIES
from workbench.support.errors import WorkbenchError
from workbench.support.files import parse_json, read_file
from workbench.support.runlog import pinned_revision
from workbench.support.storage import as_path
from workbench.support.tensors import is_out_of_memory

SINGLE_FILE = "model.safetensors"
SHARD_INDEX = "model.safetensors.index.json"
_CAUSAL_CLASSES = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
_MULTIMODAL_CLASSES = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES


def resolve_source(source: str | os.PathLike[str], revision: str | None, config: str = "config.json") -> str:
    """A hub id as it is, or the path of a folder that has a config."""
    name = os.fspath(source)
    if isinstance(source, str) and not _is_local(name):
        return name
    folder = as_path(name)
    if not (folder / config).is_file():
        raise WorkbenchError(f"{name} is not a folder with a config.json. Give one that save_pretrained wrote.")
    if revision is not None:
        raise WorkbenchError(f"{name} is a folder, and only hub models have revisions. Leave revision out.")
    return str(folder)


def _is_local(name: str) -> bool:
    return as_path(name).exists() or name.startswith((".", "/", "~"))


def find_file(name: str, file: str, revision: str | None) -> Path | None:
    """One of a checkpoint's files, fetched if need be. None if it has no such file."""
    if _is_local(name):
        path = as_path(name) / file
        return path if path.is_file() else None
    with translate_errors(name, revision):
        pinned = pinned_revision(name, revision)
        cached = cached_file(name, file, revision=pinned, _raise_exceptions_for_missing_entries=False)
    return Path(cached) if cached else None


def weight_files(name: str, revision: str | None) -> list[Path]:
    """The checkpoint's own safetensors files, fetched if need be.

    Call it before `from_pretrained`. Where there are none, that would ask a service on the hub to convert the model,
    and then load the weights of an unmerged pull request.
    """
    single = find_file(name, SINGLE_FILE, revision)
    if single:
        return [single]
    index = find_file(name, SHARD_INDEX, revision)
    if not index:
        raise WorkbenchError(
            f"{name} has no safetensors weights, and pickled ones are never read. If you trust them, load the "
            "model with transformers and pass wb.load(hf_model, tokenizer)."
        )
    files = []
    for shard in _shard_names(index):
        path = find_file(name, shard, revision)
        if not path:
            raise WorkbenchError(f"{name} lacks the shard {shard}. Copy or download it again.")
        files.append(path)
    return files


def _shard_names(index: Path) -> list[str]:
    contents = parse_json(read_file(index), str(index))
    weight_map = contents.get("weight_map") if isinstance(contents, dict) else None
    if not isinstance(weight_map, dict) or not all(isinstance(shard, str) for shard in weight_map.values()):
        raise WorkbenchError(f"{index} has no weight_map of file names. Copy or download it again.")
    return sorted(set(weight_map.values()))


def read_config(source: str | os.PathLike[str]) -> Any:
    name = resolve_source(source, None)
    with translate_errors(name, None):
        return AutoConfig.from_pretrained(name, revision=pinned_revision(name, None), trust_remote_code=False)


def read_tokenizer(name: str, revision: str | None, tokenizer: Any = None) -> Any:
    """The checkpoint's own, unless one is given. Either must be able to encode."""
    if tokenizer is None:
        pinned = pinned_revision(name, revision)
        tokenizer = AutoTokenizer.from_pretrained(name, revision=pinned, trust_remote_code=False)
    if not tokenizer.encode("a", add_special_tokens=False):  # with no files, transformers builds an empty one
        raise WorkbenchError(f"{name} has no tokenizer files. Save one there, or call wb.load(folder, tokenizer).")
    return tokenizer


def model_class(config: Any) -> Any:
    """The class that loads a checkpoint. Some multimodal ones have none for their text model alone, and load whole."""
    if config.model_type not in _CAUSAL_CLASSES and config.model_type in _MULTIMODAL_CLASSES:
        return AutoModelForImageTextToText
    return AutoModelForCausalLM


def is_causal(config: Any) -> bool:
    """Whether a checkpoint holds a causal language model. BERT and BART have causal classes, but other checkpoints."""
    family = config.model_type
    if family in FAMILIES:
        return True
    if family in _CAUSAL_CLASSES and (not config.architectures or _CAUSAL_CLASSES[family] in config.architectures):
        return True
    text_config = getattr(config, "text_config", None)
    if family not in _MULTIMODAL_CLASSES or text_config is None:
        return False
    return not (config.is_encoder_decoder or text_config.is_encoder_decoder)


_GATED = "{name} is gated. Accept its terms at https://huggingface.co/{name}, then run `hf auth login`."
_NO_REVISION = "{name} has no revision {revision!r}. Give a branch, tag or commit of that model."
_UNKNOWN = (
    "Unknown model {name!r}{at_revision}: it is not a folder, and the hub does not serve it. Check the spelling "
    "(owner/name); for a private model, run `hf auth login`."
)
_UNREACHABLE = "Cannot reach the hub, and {name} is not cached. Check the network and HF_HUB_OFFLINE."
_BROKE_OFF = "The download of {name} broke off. Check the network, and try again."
# The first class that is among an error's causes decides, so a subclass stands before its parent.
_HUB_MESSAGES: dict[type[BaseException], str] = {
    hub.GatedRepoError: _GATED,
    hub.RevisionNotFoundError: _NO_REVISION,
    hub.RepositoryNotFoundError: _UNKNOWN,
    hub.HFValidationError: _UNKNOWN,
    hub.LocalEntryNotFoundError: _UNREACHABLE,
    hub.HfHubHTTPError: _UNREACHABLE,
    ConnectionError: _UNREACHABLE,  # which the hub's offline mode raises too
    httpx.TransportError: _BROKE_OFF,
}
_REFUSALS = (401, 403, 404)  # a mirror of the hub may send these without the header that names the error
_BAD_CHECKPOINT = (OSError, ValueError, RuntimeError, SafetensorError, hub.StrictDataclassError)


@contextmanager
def translate_errors(name: str, revision: str | None) -> Iterator[None]:
    """Turns the many ways in which loading fails into one sentence each."""
    try:
        yield
    except WorkbenchError:
        raise
    except Exception as error:
        message = _explain_fetching(error, name, revision) or _explain_checkpoint(error, name)
        if message is None:
            raise
        raise WorkbenchError(message) from error


def _causes(error: BaseException) -> list[BaseException]:
    """The error and all that led to it. transformers wraps the hub's errors in its own."""
    causes: list[BaseException] = []
    cause: BaseException | None = error
    while cause is not None and cause not in causes:
        causes.append(cause)
        cause = cause.__cause__ or cause.__context__
    return causes


def _explain_fetching(error: Exception, name: str, revision: str | None) -> str | None:
    """The message for a failure of the memory, the network or the hub."""
    causes = _causes(error)
    if any(map(is_out_of_memory, causes)):
        return f"Memory ran out while {name} was loading. Free some, or use a smaller dtype or device='auto'."
    was_refused = any(
        isinstance(cause, hub.HfHubHTTPError | httpx.HTTPStatusError) and cause.response.status_code in _REFUSALS
        for cause in causes
    )
    classes = [type(cause) for cause in causes]
    if was_refused:
        classes.append(hub.RepositoryNotFoundError)
    at_revision = f" at revision {revision!r}" if revision else ""
    for known_class, message in _HUB_MESSAGES.items():
        if any(issubclass(error_class, known_class) for error_class in classes):
            return message.format(name=name, revision=revision, at_revision=at_revision)
    if any("Consistency check failed" in str(cause) for cause in causes):  # a short file gives a plain OSError
        return _BROKE_OFF.format(name=name)
    return None


def _explain_checkpoint(error: Exception, name: str) -> str | None:
    """The message for files that transformers cannot load. It has no error classes of its own."""
    if isinstance(error, ImportError):
        return f"{name} is quantised or asks for a special kernel, and a package is missing: {error}"
    if not isinstance(error, _BAD_CHECKPOINT):
        return None
    if "trust_remote_code" in str(error) or "does not recognize this architecture" in str(error):
        return (
            f"The architecture of {name} is not supported: transformers lacks it, and a checkpoint's own code is "
            "never run. Any causal model that is built into transformers works, and a newer release may have it."
        )
    reason = (str(error).strip() or type(error).__name__).splitlines()[0]
    return (
        f"Cannot load {name}: {reason} It needs a config, a tokenizer and whole safetensors weights. "
        "Load any other kind with transformers, and call wb.load(hf_model, tokenizer)."
    )
