"""A checkpoint's config, tokenizer and weight files, on the hub or in a folder, and why fetching them failed."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import errors as hub
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer
from transformers.models.auto import modeling_auto
from transformers.utils import cached_file

from workbench.core.anatomy import FAMILIES, unsupported
from workbench.support.errors import WorkbenchError, is_out_of_memory
from workbench.support.files import parse_json, read_file
from workbench.support.runlog import pinned_revision
from workbench.support.storage import as_path

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_CAUSAL = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
_MULTIMODAL = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES


def resolve_source(source: str | os.PathLike[str], revision: str | None, config: str = "config.json") -> str:
    """A hub id as it is, or the path of a folder that has a config."""
    name = os.fspath(source)
    folder = as_path(name)
    if isinstance(source, str) and not folder.exists() and not name.startswith((".", "/", "~")):
        return name
    if not (folder / config).is_file():
        raise WorkbenchError(f"{name} is not a folder with a config.json. Give one that save_pretrained wrote.")
    if revision is not None:
        raise WorkbenchError(f"{name} is a folder, and only hub models have revisions. Leave revision out.")
    return str(folder)


def read_config(source: str | os.PathLike[str]) -> Any:
    """The config of a checkpoint in a supported family."""
    name = resolve_source(source, None)
    with translate_errors(name, None):
        config = AutoConfig.from_pretrained(name, revision=pinned_revision(name, None), trust_remote_code=False)
    if config.model_type not in FAMILIES:
        raise unsupported(config.model_type)
    return config


def model_class(config: Any) -> Any:
    """Some multimodal checkpoints have no class for their text model alone, and load whole."""
    whole = config.model_type not in _CAUSAL and config.model_type in _MULTIMODAL
    return AutoModelForImageTextToText if whole else AutoModelForCausalLM


def is_causal(config: Any) -> bool:
    """Whether a checkpoint holds a causal language model. BERT and BART have causal classes, but other checkpoints."""
    kind, classes = config.model_type, config.architectures
    if kind in FAMILIES or _CAUSAL.get(kind) in (classes or [_CAUSAL.get(kind, "")]):
        return True
    text = getattr(config, "text_config", None)
    return kind in _MULTIMODAL and text is not None and not (config.is_encoder_decoder or text.is_encoder_decoder)


def read_tokenizer(name: str, revision: str | None, tokenizer: Any = None) -> Any:
    """The checkpoint's own, unless one is given. Either must be able to encode."""
    if tokenizer is None:
        tokenizer = AutoTokenizer.from_pretrained(
            name, revision=pinned_revision(name, revision), trust_remote_code=False
        )
    if not tokenizer.encode("a", add_special_tokens=False):  # with no files, transformers builds an empty one
        raise WorkbenchError(f"{name} has no tokenizer files. Save one there, or call wb.load(folder, tokenizer).")
    return tokenizer


@contextmanager
def translate_errors(name: str, revision: str | None) -> Iterator[None]:
    """Turns the many ways in which loading fails into one sentence each."""
    try:
        yield
    except WorkbenchError:
        raise
    except Exception as error:
        causes: list[BaseException] = [error]
        while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
            causes.append(cause)
        statuses = {getattr(getattr(cause, "response", None), "status_code", None) for cause in causes}

        def caused_by(*kinds: type[BaseException]) -> bool:
            return any(isinstance(cause, kinds) for cause in causes)

        # The hub's HTTP client has changed between its releases, so its errors are known by name.
        dropped = any(kind.__name__ == "TransportError" for cause in causes for kind in type(cause).__mro__)
        if any(map(is_out_of_memory, causes)):
            text = f"Memory ran out while {name} was loading. Free some, or use a smaller dtype or device='auto'."
        elif caused_by(hub.GatedRepoError):
            text = f"{name} is gated. Accept its terms at https://huggingface.co/{name}, then run `hf auth login`."
        elif caused_by(hub.RevisionNotFoundError):
            text = f"{name} has no revision {revision!r}. Give a branch, tag or commit of that model."
        elif caused_by(hub.RepositoryNotFoundError, hub.HFValidationError) or statuses & {401, 403, 404}:
            at = f" at revision {revision!r}" if revision else ""
            text = (
                f"Unknown model {name!r}{at}: it is not a folder, and the hub does not serve it. Check the spelling "
                "(owner/name); for a private model, run `hf auth login`."
            )
        elif caused_by(hub.LocalEntryNotFoundError, hub.OfflineModeIsEnabled, hub.HfHubHTTPError, ConnectionError):
            text = f"Cannot reach the hub, and {name} is not cached. Check the network and HF_HUB_OFFLINE."
        elif dropped or any("Consistency check failed" in str(cause) for cause in causes):
            text = f"The download of {name} broke off. Check the network, and try again."
        elif not isinstance(
            error, OSError | ValueError | RuntimeError | ImportError | SafetensorError | hub.StrictDataclassError
        ):
            raise
        elif isinstance(error, ImportError):
            text = f"{name} is quantised or asks for a special kernel, and a package is missing: {error}"
        elif "trust_remote_code" in str(error) or "does not recognize this architecture" in str(error):
            text = (
                f"The architecture of {name} is not supported: transformers lacks it, and a checkpoint's own code is "
                "never run. Any causal model that is built into transformers works, and a newer release may have it."
            )
        else:
            reason = (str(error).strip() or type(error).__name__).splitlines()[0]
            text = f"Cannot load {name}: {reason} It needs a config, a tokenizer and whole safetensors weights. "
            text += "Load any other kind with transformers, and call wb.load(hf_model, tokenizer)."
        raise WorkbenchError(text) from error


def weight_files(name: str, revision: str | None) -> list[Path]:
    """The checkpoint's own safetensors files, fetched if need be.

    Call it before `from_pretrained`. Where there are none, that would ask a service on the hub to convert the model,
    and then load the weights of an unmerged pull request.
    """

    def fetch(file: str) -> Path | None:
        with translate_errors(name, revision):
            at = pinned_revision(name, revision)
            found = cached_file(name, file, revision=at, _raise_exceptions_for_missing_entries=False)
        return Path(found) if found else None

    if single := fetch(_SINGLE):
        return [single]
    if not (index := fetch(_INDEX)):
        raise WorkbenchError(
            f"{name} has no safetensors weights, and pickled ones are never read. If you trust them, load the "
            "model with transformers and pass wb.load(hf_model, tokenizer)."
        )
    listed = parse_json(read_file(index), str(index))
    places = listed.get("weight_map") if isinstance(listed, dict) else None
    if not isinstance(places, dict) or not all(isinstance(shard, str) for shard in places.values()):
        raise WorkbenchError(f"{index} has no weight_map of file names. Copy or download it again.")
    files = []
    for shard in sorted(set(places.values())):
        if not (path := fetch(shard)):
            raise WorkbenchError(f"{name} lacks the shard {shard}. Copy or download it again.")
        files.append(path)
    return files
