"""A peft adapter's checkpoint, in a folder or on the hub: recognising it, checking it, and applying it to a model."""

import warnings
from pathlib import Path
from typing import Any

from safetensors.torch import load_file

from workbench.model.adapters import WHAT_MERGES, unwrapped
from workbench.model.hub import SHARD_INDEX, SINGLE_FILE, find_file, translate_errors
from workbench.support.errors import WorkbenchError
from workbench.support.files import parse_json, read_file
from workbench.support.storage import as_path

ADAPTER_CONFIG = "adapter_config.json"
_WEIGHTS = "adapter_model.safetensors"
# The last two would make peft fetch further adapters, or import a module that the file names.
_REFUSED_SETTINGS = ("num_virtual_tokens", "adapters", "megatron_config")


def is_adapter(name: str, revision: str | None = None) -> bool:
    """A folder with a whole model is that model. One with only a copy of the base's config is still an adapter."""
    if not find_file(name, ADAPTER_CONFIG, revision):
        return False
    return not any(find_file(name, file, revision) for file in (SHARD_INDEX, SINGLE_FILE))


class Adapter:
    """An adapter's files. They are checked before its base model is loaded."""

    def __init__(self, name: str, revision: str | None) -> None:
        config_file = find_file(name, ADAPTER_CONFIG, revision)
        weights_file = find_file(name, _WEIGHTS, revision)
        if not (config_file and weights_file):
            raise WorkbenchError(
                f"{name} has no {_WEIGHTS}, and pickled weights are never read. If you trust them, load the adapter "
                "with peft and pass wb.load(peft_model, tokenizer)."
            )
        config = parse_json(read_file(config_file), str(config_file))
        if not isinstance(config, dict) or not isinstance(config.get("peft_type"), str):
            raise WorkbenchError(
                f"{config_file} names no peft_type. Give an adapter that peft's save_pretrained wrote."
            )
        if any(config.get(setting) for setting in _REFUSED_SETTINGS):
            raise WorkbenchError(f"{name} is not a plain adapter. {WHAT_MERGES}")
        self.name = name
        self.config_file = config_file
        self.weights_file = weights_file
        self.trained_on = str(config.get("base_model_name_or_path") or "")
        self.base_revision: str | None = config.get("revision")

    def choose_base(self, requested: str | None) -> str:
        """The hub id or folder of the model to apply it to."""
        if requested is None and not self.trained_on:
            raise WorkbenchError(f"{self.name} does not name its base model. Give it: wb.load(adapter, base=...).")
        if not requested:
            return self.trained_on
        both_on_hub = _is_hub_id(requested) and _is_hub_id(self.trained_on)
        if both_on_hub and Path(requested).name.lower() != Path(self.trained_on).name.lower():
            message = f"{self.name} was trained on {self.trained_on}, and is being applied to {requested}."
            warnings.warn(message, stacklevel=1)
        return requested

    def merged_into(self, hf: Any) -> Any:
        """The transformers model, with this adapter merged into its weights."""
        from peft import PeftModel

        with translate_errors(self.name, None):
            saved_names = set(load_file(self.weights_file))
        try:
            with warnings.catch_warnings(action="ignore"):  # about missing weights, which are refused below
                peft_model = PeftModel.from_pretrained(hf, str(self.config_file.parent), torch_device=str(hf.device))
        except (RuntimeError, ValueError, TypeError, KeyError) as error:
            last_line = str(error).strip().splitlines()[-1].strip(" \t.")
            raise self._misfit(hf, last_line[:200]) from error
        unmatched = _unmatched_weights(peft_model, saved_names)
        if unmatched:
            raise self._misfit(hf, f"only one of them has a place for {min(unmatched)}")
        return unwrapped(peft_model, self.name)

    def _misfit(self, hf: Any, reason: str) -> WorkbenchError:
        return WorkbenchError(
            f"{self.name} is an adapter of another model than {hf.name_or_path}: {reason}. Name the right one with "
            "base=, or if you resized its embeddings, load it with peft and pass wb.load(peft_model, tokenizer)."
        )


def _is_hub_id(name: str) -> bool:
    return bool(name) and not name.startswith("/") and not as_path(name).exists()


def _unmatched_weights(peft_model: Any, saved_names: set[str]) -> set[str]:
    """The names of saved weights that the model has no module for, and of the model's adapters that were not saved."""
    from peft import get_peft_model_state_dict

    held_names = set(get_peft_model_state_dict(peft_model, save_embedding_layers=False))
    paths = {path for path, _ in peft_model.named_modules()}
    without_module = {name for name in saved_names - held_names if name.rpartition(".")[0] not in paths}
    return without_module | (held_names - saved_names)
