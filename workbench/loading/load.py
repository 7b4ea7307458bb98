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

from workbench.core.attention_rules import text_config
from workbench.core.discovery import PARTS
from workbench.loading import memory
from workbench.loading.bridge import bridge_tokenizer, from_bridge, is_bridge
from workbench.loading.hub import is_causal, model_class, read_tokenizer, resolve_source, translate_errors, weight_files
from workbench.loading.model import Model
from workbench.loading.peft_models import CONFIG, Adapter, find_file, is_adapter, is_peft_model, merge
from workbench.loading.provenance import log_checkpoint, log_files, log_in_memory, log_template
from workbench.loading.saving import named_dtype, read_history
from workbench.support import launch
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
    """A causal language model from a hub id, a folder, a transformers model and its tokenizer, or a TransformerBridge.

        model = wb.load("HuggingFaceTB/SmolLM2-135M-Instruct")

    By default it goes on a CUDA GPU in bfloat16 (float16 on older ones), or else on the CPU in float32. `device="auto"`
    spreads it over the GPUs, then the CPU and the disk. A model that is already in memory is used as it is. Only
    safetensors weights are read, and a checkpoint's own code is never run. `template_args` are variables of
    the chat template, such as {"enable_thinking": True}.

    A peft adapter's hub id or folder gives its base model with the adapter merged in; `base` names that model if the
    adapter does not. A PeftModel is merged into a copy.

    A traced pass finds the model's blocks, heads and MLPs; print the model to see what works. `parts` names those that
    it misses, as in {"neurons": "mlp.down_proj"}. `pass_tokens` is the most tokens of one forward pass.
    """
    if not isinstance(parts or {}, Mapping) or not all(isinstance(path, str) for path in (parts or {}).values()):
        raise WorkbenchError(f"parts must give module paths, as in {{'neurons': 'mlp.down_proj'}}, not {parts!r:.80}.")
    for part in parts or {}:
        check_choice("Each key of parts", part, PARTS)
    pass_tokens = None if pass_tokens is None else check_count("pass_tokens", pass_tokens)
    if tokenizer is not None and not isinstance(tokenizer, PreTrainedTokenizerBase):
        raise WorkbenchError(f"tokenizer must be a transformers tokenizer, not {tokenizer!r:.80}.")
    if not isinstance(template_args or {}, Mapping) or not all(isinstance(name, str) for name in template_args or {}):
        raise WorkbenchError(
            f"template_args must be a dict such as {{'enable_thinking': True}}, not {template_args!r:.80}."
        )
    if is_bridge(source):
        source, tokenizer = from_bridge(source), bridge_tokenizer(source) if tokenizer is None else tokenizer
    adapter = isinstance(source, str | os.PathLike) and is_adapter(os.fspath(source), revision)
    if base is not None and not (adapter and isinstance(base, str | os.PathLike)):
        raise WorkbenchError("base is the hub id or folder of the model under an adapter's hub id or folder.")
    if is_peft_model(source):
        with torch.inference_mode(False):
            source = merge(copy.deepcopy(source), "this PeftModel")
    if adapter:
        model = _from_adapter(source, base, tokenizer, revision, device, dtype)
    elif isinstance(source, str | os.PathLike):
        model = _from_name(source, tokenizer, revision, device, dtype)
    elif not isinstance(source, PreTrainedModel):
        raise WorkbenchError(f"Cannot load a {type(source).__name__}. Give a hub id, a folder or a transformers model.")
    elif tokenizer is None:
        raise WorkbenchError("A model in memory needs its tokenizer: wb.load(hf_model, tokenizer).")
    elif (revision, device, dtype) != (None, None, None):
        raise WorkbenchError(
            "A model in memory is used as it is. Leave out revision, device and dtype; use .to() on it."
        )
    else:
        hf: Any = source
        if hf.config.is_encoder_decoder or not hf.can_generate() or hf.get_output_embeddings() is None:
            raise _not_causal(type(hf).__name__)
        model = Model(hf, tokenizer, hf.name_or_path or type(hf).__name__, None)
        log_in_memory(hf)
    if getattr(text_config(model.hf.config), "use_bidirectional_attention", False) in (True, "all"):
        raise WorkbenchError("This model attends in both directions. Give a causal language model.")
    model.template_args, model.parts, model.pass_tokens = dict(template_args or {}), dict(parts or {}), pass_tokens
    log_template(model)
    model.structure  # noqa: B018 (runs the checks)
    return model


def by_name(models: Sequence[ModelSource] | Mapping[str, ModelSource], fewest: int) -> dict[str, ModelSource]:
    """Models, hub ids or folders under the names that results show. Nothing is loaded."""
    if not isinstance(models, Mapping | list | tuple) or len(models) < fewest:
        raise WorkbenchError(f"Give a list or dict of at least {fewest} models, hub ids or folders.")
    values = list(models.values() if isinstance(models, Mapping) else models)
    for value in values:
        if not isinstance(value, Model | str | os.PathLike):
            raise WorkbenchError(f"A {type(value).__name__} is not a hub id, a folder, or a model from wb.load.")
    names = [each.name if isinstance(each, Model) else str(each) for each in models]
    if not isinstance(models, Mapping):
        names = shareable_names(names)
    if len(set(names)) < len(names):
        twice = max(names, key=names.count)
        raise WorkbenchError(f"Two models are called {twice!r}. Give each once, or name them in a dict.")
    return dict(zip(names, values, strict=True))


@torch.inference_mode(False)
def _from_name(source: str | os.PathLike[str], tokenizer: Any, revision: str | None, where: Any, dtype: Any) -> Model:
    spread = where == "auto"
    if spread and launch.world_size() > 1 and torch.cuda.device_count() > 1:
        raise WorkbenchError(
            "With device='auto', every worker would fill the same GPUs. Leave it out, or start without a launcher."
        )
    device = chosen_device(None if spread else where)
    name, dtype = resolve_source(source, revision), chosen_dtype(dtype, device)
    folder, asked, revision = Path(name), revision, pinned_revision(name, revision)
    options = {"revision": revision, "trust_remote_code": False}
    with translate_errors(name, revision):
        config = AutoConfig.from_pretrained(name, **options)
        commit = None if folder.is_dir() else Path(cached_file(name, "config.json", revision=revision)).parent.name
        if not is_causal(config):
            raise _not_causal(f"{name} ({config.model_type})")
        if not spread:
            fix = "Choose a smaller model or dtype, or spread it with device='auto' (--device auto)."
            memory.check_fits(name, copy.deepcopy(config), device, dtype, fix)
        tokenizer = read_tokenizer(name, revision, tokenizer)
        weight_files(name, asked)
        hf, report = model_class(config).from_pretrained(
            name,
            dtype=dtype,
            device_map="auto" if spread else None if device.type == "cpu" else device,
            use_safetensors=True,
            output_loading_info=True,
            **options,
        )
    if missing := sorted(report["missing_keys"]):
        raise WorkbenchError(
            f"{name} lacks {len(missing)} weights, such as {missing[0]}, which would be random. "
            "Give a whole checkpoint of a causal language model."
        )
    log_checkpoint(name, asked)
    model = Model(hf, tokenizer, name, commit or revision)
    if folder.is_dir():
        model.history = read_history(folder)
    return model


@torch.inference_mode(False)
def _from_adapter(source: Any, base: Any, tokenizer: Any, revision: str | None, where: Any, dtype: Any) -> Model:
    """`revision` is the adapter's."""
    name = resolve_source(source, revision, CONFIG)
    adapter = Adapter(name, revision)
    if tokenizer is None and find_file(name, "tokenizer_config.json", revision):
        with translate_errors(name, revision):
            tokenizer = read_tokenizer(name, revision)
    under = adapter.base(base and os.fspath(base))
    with naming(f"The base model of {name}, which base= can replace"):
        model = _from_name(under, tokenizer, None if base else adapter.base_revision, where, dtype)
    log_files(name, revision, adapter.files)
    commit = None if Path(name).is_dir() else adapter.files[0].parent.name
    return Model(adapter.merged_into(model.hf), model.tokenizer, name, commit)


def _not_causal(what: str) -> WorkbenchError:
    return WorkbenchError(
        f"The architecture of {what} is not supported: it is not a causal language model with an output head. "
        "Any decoder-only model in transformers works, but an encoder (BERT) or an encoder-decoder (T5) does not."
    )


def chosen_device(device: str | torch.device | None) -> torch.device:
    if device is None and torch.cuda.device_count() and not torch.cuda.is_available():
        warnings.warn("There is a GPU, but this build of torch cannot use its driver. Using the CPU.", stacklevel=1)
    if device is None and torch.backends.mps.is_available():
        warnings.warn("Using the CPU. To try this Mac's GPU, pass device='mps' (--device mps).", stacklevel=1)
    try:
        chosen = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        if chosen == torch.device("cuda") and (own := launch.local_rank()) is not None:
            chosen = torch.device("cuda", own % max(torch.cuda.device_count(), 1))  # it may see only its own
        torch.empty(1, device=chosen)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise WorkbenchError(
            f"The device {str(device)!r} is not available here. Use 'cpu', or leave it out."
        ) from error
    return chosen


def chosen_dtype(dtype: str | torch.dtype | None, device: torch.device) -> torch.dtype:
    if dtype is not None:
        return named_dtype(dtype)
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    return torch.float32  # most CPUs emulate bfloat16, hundreds of times more slowly
