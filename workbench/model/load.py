"""`wb.load`: from a name, a folder or an object to a checked model."""

import copy
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import cached_file

from workbench.model import memory
from workbench.model.adapter_files import ADAPTER_CONFIG, Adapter, is_adapter
from workbench.model.adapters import is_peft_model, unwrapped
from workbench.model.bridge import bridge_tokenizer, from_bridge, is_bridge
from workbench.model.discovery import PARTS
from workbench.model.hub import (
    find_file,
    is_causal,
    model_class,
    read_tokenizer,
    resolve_source,
    translate_errors,
    weight_files,
)
from workbench.model.model import Model
from workbench.model.provenance import log_checkpoint, log_files, log_in_memory, log_template
from workbench.model.saving import named_dtype, read_history
from workbench.running.packing import text_config
from workbench.running.workers import check_may_spread, own_gpu
from workbench.support.errors import WorkbenchError, check_choice, check_count, naming
from workbench.support.runlog import pinned_revision
from workbench.support.storage import shareable_names

ModelSource = Model | str | os.PathLike[str]  # where a study takes a model, a hub id or a folder


def load(
    source: str | os.PathLike[str] | torch.nn.Module,
    tokenizer: Any = None,
    *,
    revision: str | None = None,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    template_args: Mapping[str, Any] | None = None,
    base: str | os.PathLike[str] | None = None,
    parts: Mapping[str, str] | None = None,
    pass_tokens: int | None = None,
) -> Model:
    """Load a causal language model, and return it as a `Model`. The source is a hub id, a folder, a transformers model
    with its tokenizer, a peft adapter, or a TransformerBridge.

        model = wb.load("HuggingFaceTB/SmolLM2-135M-Instruct")

    By default it goes on a CUDA GPU in bfloat16 (float16 on older ones), or else on the CPU in float32. `device="auto"`
    spreads it over the GPUs, then the CPU and the disk. A model that is already in memory is used as it is. Only
    safetensors weights are read, and a checkpoint's own code is never run. `template_args` are variables of
    the chat template, such as {"enable_thinking": True}.

    A peft adapter's hub id or folder gives its base model with the adapter merged in; `base` names that model if the
    adapter does not. A PeftModel is merged into a copy.

    A traced pass finds the model's blocks, heads and MLPs; print the model to see what works. `parts` names those that
    it misses, as in {"neurons": "mlp.down_proj"}. `pass_tokens` is the most tokens of one forward pass.

    A PeftModel's copy needs the memory twice. `model.history` is read from a folder, but not from the hub.
    """
    _check_options(tokenizer, template_args, parts)
    if pass_tokens is not None:
        pass_tokens = check_count("pass_tokens", pass_tokens)
    names_adapter = isinstance(source, str | os.PathLike) and is_adapter(os.fspath(source), revision)
    if base is not None and not (names_adapter and isinstance(base, str | os.PathLike)):
        raise WorkbenchError("base is the hub id or folder of the model under an adapter's hub id or folder.")

    if not isinstance(source, str | os.PathLike):
        hf, tokenizer = _as_stock(source, tokenizer)
        if (revision, device, dtype) != (None, None, None):
            raise WorkbenchError(
                "A model in memory is used as it is. Leave out revision, device and dtype; use .to() on it."
            )
        model = _from_memory(hf, tokenizer)
    elif names_adapter:
        model = _from_adapter(source, base, tokenizer, revision, device, dtype)
    else:
        model = _from_checkpoint(source, tokenizer, revision, device, dtype)
    if getattr(text_config(model.hf.config), "use_bidirectional_attention", False) in (True, "all"):
        raise WorkbenchError("This model attends in both directions. Give a causal language model.")

    model.template_args = dict(template_args or {})
    model.parts = dict(parts or {})
    model.pass_tokens = pass_tokens
    log_template(model)
    model.structure  # noqa: B018 (runs the checks)
    return model


def _check_options(tokenizer: Any, template_args: Any, parts: Any) -> None:
    if parts:
        if not isinstance(parts, Mapping) or not all(isinstance(path, str) for path in parts.values()):
            raise WorkbenchError(
                f"parts must give module paths, as in {{'neurons': 'mlp.down_proj'}}, not {parts!r:.80}."
            )
        for part in parts:
            check_choice("Each key of parts", part, PARTS)
    if tokenizer is not None and not isinstance(tokenizer, PreTrainedTokenizerBase):
        raise WorkbenchError(f"tokenizer must be a transformers tokenizer, not {tokenizer!r:.80}.")
    if template_args and not (
        isinstance(template_args, Mapping) and all(isinstance(key, str) for key in template_args)
    ):
        raise WorkbenchError(
            f"template_args must be a dict such as {{'enable_thinking': True}}, not {template_args!r:.80}."
        )


def _as_stock(source: Any, tokenizer: Any) -> tuple[Any, Any]:
    """The transformers model and the tokenizer for an object in memory."""
    hf = source
    if is_bridge(source):
        hf = from_bridge(source)
        if tokenizer is None:
            tokenizer = bridge_tokenizer(source)
    elif is_peft_model(source):
        with torch.inference_mode(False):
            hf = unwrapped(copy.deepcopy(source), "this PeftModel")
    if not isinstance(hf, PreTrainedModel):
        raise WorkbenchError(f"Cannot load a {type(hf).__name__}. Give a hub id, a folder or a transformers model.")
    if tokenizer is None:
        raise WorkbenchError("A model in memory needs its tokenizer: wb.load(hf_model, tokenizer).")
    return hf, tokenizer


def _from_memory(hf: Any, tokenizer: Any) -> Model:
    if hf.config.is_encoder_decoder or not hf.can_generate() or hf.get_output_embeddings() is None:
        raise _not_causal(type(hf).__name__)
    log_in_memory(hf)
    return Model(hf, tokenizer, hf.name_or_path or type(hf).__name__, None)


@torch.inference_mode(False)
def _from_checkpoint(
    source: str | os.PathLike[str], tokenizer: Any, revision: str | None, device: Any, dtype: Any
) -> Model:
    is_spread = device == "auto"
    if is_spread:
        check_may_spread()
        device = chosen_device(None)
        device_map: Any = "auto"
    else:
        device = chosen_device(device)
        device_map = None if device.type == "cpu" else device
    name = resolve_source(source, revision)
    dtype = chosen_dtype(dtype, device)
    is_folder = Path(name).is_dir()
    pinned = pinned_revision(name, revision)  # a report that is run again reads the commit that it read before

    with translate_errors(name, pinned):
        config = AutoConfig.from_pretrained(name, revision=pinned, trust_remote_code=False)
        commit = None if is_folder else Path(cached_file(name, "config.json", revision=pinned)).parent.name
        if not is_causal(config):
            raise _not_causal(f"{name} ({config.model_type})")
        if not is_spread:
            fix = "Choose a smaller model or dtype, or spread it with device='auto' (--device auto)."
            memory.check_fits(name, copy.deepcopy(config), device, dtype, fix)
        tokenizer = read_tokenizer(name, pinned, tokenizer)
        weight_files(name, revision)  # refuses a checkpoint that has only pickled weights
        hf, loading_info = model_class(config).from_pretrained(
            name,
            revision=pinned,
            dtype=dtype,
            device_map=device_map,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
    missing = loading_info["missing_keys"]
    if missing:
        raise WorkbenchError(
            f"{name} lacks {len(missing)} weights, such as {min(missing)}, which would be random. "
            "Give a whole checkpoint of a causal language model."
        )

    log_checkpoint(name, revision)
    model = Model(hf, tokenizer, name, commit or pinned)
    if is_folder:
        model.history = read_history(Path(name))
    return model


@torch.inference_mode(False)
def _from_adapter(source: Any, base: Any, tokenizer: Any, revision: str | None, device: Any, dtype: Any) -> Model:
    """`revision` is the adapter's."""
    name = resolve_source(source, revision, ADAPTER_CONFIG)
    adapter = Adapter(name, revision)
    if tokenizer is None and find_file(name, "tokenizer_config.json", revision):
        with translate_errors(name, revision):
            tokenizer = read_tokenizer(name, revision)
    base_name = adapter.choose_base(None if base is None else os.fspath(base))
    base_revision = None if base else adapter.base_revision
    with naming(f"The base model of {name}, which base= can replace"):
        base_model = _from_checkpoint(base_name, tokenizer, base_revision, device, dtype)
    log_files(name, revision, [adapter.config_file, adapter.weights_file])
    commit = None if Path(name).is_dir() else adapter.config_file.parent.name
    return Model(adapter.merged_into(base_model.hf), base_model.tokenizer, name, commit)


def _not_causal(what: str) -> WorkbenchError:
    return WorkbenchError(
        f"The architecture of {what} is not supported: it is not a causal language model with an output head. "
        "Any decoder-only model in transformers works, but an encoder (BERT) or an encoder-decoder (T5) does not."
    )


def chosen_device(device: str | torch.device | None) -> torch.device:
    """The device that was asked for, or by default a CUDA GPU or else the CPU. It must be usable."""
    if device is None and torch.cuda.device_count() and not torch.cuda.is_available():
        warnings.warn("There is a GPU, but this build of torch cannot use its driver. Using the CPU.", stacklevel=1)
    if device is None and torch.backends.mps.is_available():
        warnings.warn("Using the CPU. To try this Mac's GPU, pass device='mps' (--device mps).", stacklevel=1)
    try:
        chosen = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        if chosen == torch.device("cuda"):
            chosen = own_gpu()
        torch.empty(1, device=chosen)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise WorkbenchError(
            f"The device {str(device)!r} is not available here. Use 'cpu', or leave it out."
        ) from error
    return chosen


def chosen_dtype(dtype: str | torch.dtype | None, device: torch.device) -> torch.dtype:
    """The dtype that was asked for, or the default for the device."""
    if dtype is not None:
        return named_dtype(dtype)
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    return torch.float32  # most CPUs emulate bfloat16, hundreds of times more slowly


def as_model(name: str, source: ModelSource) -> Model:
    """The argument of this name, loaded if it is a hub id or a folder."""
    if isinstance(source, Model):
        return source
    if not isinstance(source, str | os.PathLike):
        raise WorkbenchError(
            f"{name} must be a hub id, a folder or a model from wb.load, not a {type(source).__name__}. "
            "For a transformers or peft model, call wb.load(model, tokenizer) first."
        )
    with naming(f"The model {name}"):
        return load(source)


def by_name(models: Sequence[ModelSource] | Mapping[str, ModelSource], fewest: int) -> dict[str, ModelSource]:
    """Models, hub ids or folders under the names that results show. Nothing is loaded."""
    if not isinstance(models, Mapping | list | tuple) or len(models) < fewest:
        raise WorkbenchError(f"Give a list or dict of at least {fewest} models, hub ids or folders.")
    sources = list(models.values() if isinstance(models, Mapping) else models)
    for source in sources:
        if not isinstance(source, Model | str | os.PathLike):
            raise WorkbenchError(f"A {type(source).__name__} is not a hub id, a folder, or a model from wb.load.")
    if isinstance(models, Mapping):
        names = [_name_of(key) for key in models]
    else:
        names = shareable_names([_name_of(source) for source in sources])
    if len(set(names)) < len(names):
        repeated = max(names, key=names.count)
        raise WorkbenchError(f"Two models are called {repeated!r}. Give each once, or name them in a dict.")
    return dict(zip(names, sources, strict=True))


def _name_of(source: ModelSource) -> str:
    return source.name if isinstance(source, Model) else str(source)
