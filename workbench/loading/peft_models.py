"""peft's own models and adapter checkpoints, which `wb.load` turns into stock models by merging."""

import warnings
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from transformers import PreTrainedModel
from transformers.utils import cached_file

from workbench.loading.hub import translate_errors
from workbench.support.errors import WorkbenchError
from workbench.support.files import parse_json, read_file
from workbench.support.runlog import pinned_revision
from workbench.support.storage import as_path

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_CHANGE_WEIGHTS = "Only adapters that change weights, such as LoRA, DoRA and IA3, can be merged and studied."


def is_peft_model(source: Any) -> bool:
    return (
        isinstance(source, torch.nn.Module)
        and not isinstance(source, PreTrainedModel)
        and hasattr(source, "peft_config")
    )


def find_file(name: str, file: str, revision: str | None) -> Path | None:
    if (folder := as_path(name)).exists() or name.startswith((".", "/", "~")):
        return folder / file if (folder / file).is_file() else None
    with translate_errors(name, revision):
        at = pinned_revision(name, revision)
        found = cached_file(name, file, revision=at, _raise_exceptions_for_missing_entries=False)
    return Path(found) if found else None


def is_adapter(name: str, revision: str | None = None) -> bool:
    """A folder with a whole model is that model. One with only a copy of the base's config is still an adapter."""
    if not find_file(name, CONFIG, revision):
        return False
    has_weights = any(find_file(name, file, revision) for file in ("model.safetensors.index.json", "model.safetensors"))
    return not has_weights


class Adapter:
    """An adapter's files, in a folder or on the hub. They are checked before its base model is loaded."""

    def __init__(self, name: str, revision: str | None) -> None:
        self.name, config, weights = name, find_file(name, CONFIG, revision), find_file(name, WEIGHTS, revision)
        if not (config and weights):
            raise WorkbenchError(
                f"{name} has no {WEIGHTS}, and pickled weights are never read. If you trust them, load the adapter "
                "with peft and pass wb.load(peft_model, tokenizer)."
            )
        self.files, self._config = [config, weights], parse_json(read_file(config), str(config))
        if not isinstance(self._config, dict) or not isinstance(self._config.get("peft_type"), str):
            raise WorkbenchError(f"{config} names no peft_type. Give an adapter that peft's save_pretrained wrote.")
        # The last two would make peft fetch further adapters, or import a module that the file names.
        if any(self._config.get(key) for key in ("num_virtual_tokens", "adapters", "megatron_config")):
            raise WorkbenchError(f"{name} is not a plain adapter. {_CHANGE_WEIGHTS}")
        self.base_revision: str | None = self._config.get("revision")

    def base(self, given: str | None) -> str:
        """The hub id or folder of the model to apply it to."""
        own = str(self._config.get("base_model_name_or_path") or "")
        if given is None and not own:
            raise WorkbenchError(f"{self.name} does not name its base model. Give it: wb.load(adapter, base=...).")
        on_hub = all(each and not each.startswith("/") and not as_path(each).exists() for each in (own, given))
        if on_hub and Path(str(given)).name.lower() != Path(own).name.lower():
            warnings.warn(f"{self.name} was trained on {own}, and is being applied to {given}.", stacklevel=1)
        return given or own

    def merged_into(self, hf: Any) -> Any:
        from peft import PeftModel, get_peft_model_state_dict

        misfit = (
            f"{self.name} is an adapter of another model than {hf.name_or_path}: %s. Name the right one with base=, "
            "or if you resized its embeddings, load it with peft and pass wb.load(peft_model, tokenizer)."
        )
        with translate_errors(self.name, None):
            saved = load_file(self.files[1])
        try:
            with warnings.catch_warnings(action="ignore"):  # about missing weights, which are refused below
                adapted = PeftModel.from_pretrained(hf, str(self.files[0].parent), torch_device=str(hf.device))
        except (RuntimeError, ValueError, TypeError, KeyError) as error:
            raise WorkbenchError(misfit % str(error).strip().splitlines()[-1].strip(" \t.")[:200]) from error
        held = get_peft_model_state_dict(adapted, save_embedding_layers=False).keys()
        paths = {path for path, _ in adapted.named_modules()}
        lost = {key for key in saved.keys() - held if key.rpartition(".")[0] not in paths}
        if odd := sorted(lost | (held - saved.keys())):
            raise WorkbenchError(misfit % f"only one of them has a place for {odd[0]}")
        return merge(adapted, self.name)


@torch.no_grad()
def merge(adapted: Any, name: str) -> Any:
    """The stock model that computes what a PeftModel does. The PeftModel is used up."""
    hf = adapted.get_base_model()
    if not hasattr(adapted.base_model, "merge_and_unload"):
        raise WorkbenchError(f"{name} adds tokens or layers to the model. {_CHANGE_WEIGHTS}")
    if getattr(hf.config, "quantization_config", None):
        raise WorkbenchError(f"The base model of {name} is quantised, so merging would round it. Load it unquantised.")
    if hf.config.is_encoder_decoder or hf.get_output_embeddings() is None:
        return hf  # for wb.load to refuse
    ids = torch.arange(3, 11, device=hf.device)[None]
    theirs = adapted.eval()(input_ids=ids).logits.float().log_softmax(-1)
    try:
        hf = adapted.merge_and_unload()
    except (ValueError, NotImplementedError) as error:
        raise WorkbenchError(f"{name} cannot be merged: {error} {_CHANGE_WEIGHTS}") from error
    vars(hf).pop("peft_config", None)
    tolerance = 0.02 if hf.dtype == torch.float32 else 0.5
    if not (theirs - hf(ids).logits.float().log_softmax(-1)).abs().mean() < tolerance:
        raise WorkbenchError(
            f"Merging {name} changed what it computes, as happens if it is disabled, or adapts an embedding that is "
            "tied to the output head. Enable it, or load its base model with tie_word_embeddings=False."
        )
    return hf
