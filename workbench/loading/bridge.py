"""To and from TransformerLens. Both sides hold the same weights in memory, and neither changes the other's modules."""

import copy
import sys
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from accelerate import init_empty_weights
from transformers import AutoModelForCausalLM, AutoTokenizer

from workbench.core.hooks import hooks_in
from workbench.core.model import ModelBase
from workbench.support.errors import WorkbenchError

_OWN_TOKENIZER = "_workbench_tokenizer"


def to_bridge(model: ModelBase) -> Any:
    from transformer_lens.model_bridge import TransformerBridge

    hf = model.hf
    if hooks_in(hf):
        raise WorkbenchError(
            f"{model.name} has hooks, which a bridge would keep for good. Leave the `with` block first."
        )
    if any(weight.is_meta for weight in hf.parameters()):
        raise WorkbenchError("An offloaded model cannot be bridged. Load it whole, for instance with device='cpu'.")
    # The bridge rewires the modules and the tokenizer that it is given, so it gets copies of all but the storage.
    shared = {id(weight): torch.nn.Parameter(weight.detach(), weight.requires_grad) for weight in hf.parameters()}
    twin = copy.deepcopy(hf, shared)
    twin.config.architectures = [type(hf).__name__]
    tokenizer = copy.deepcopy(model.tokenizer)
    try:
        with torch.random.fork_rng(devices=[]):
            bridge = TransformerBridge.boot_transformers(model.name, hf_model=twin, tokenizer=tokenizer)
    except ValueError as error:
        raise WorkbenchError(f"TransformerLens cannot take {model.name}: {error}. Use model.record.") from error
    vars(bridge)[_OWN_TOKENIZER] = model.tokenizer
    vars(bridge)["tokens_to_residual_directions"] = partial(_directions, bridge)
    return bridge


def _directions(bridge: Any, tokens: Any) -> Any:
    """`cache.logit_attrs` calls this too."""
    if not bridge.compatibility_mode:
        raise WorkbenchError(
            "These directions would leave out the final norm's weights, and give wrong direct effects. "
            "Use wb.direct_effects, or call bridge.enable_compatibility_mode() first."
        )
    return type(bridge).tokens_to_residual_directions(bridge, tokens)


def is_bridge(source: object) -> bool:
    module = sys.modules.get("transformer_lens.model_bridge")  # whoever has a bridge has imported it
    return module is not None and isinstance(source, module.TransformerBridge)


def bridge_tokenizer(bridge: Any) -> Any:
    """TransformerLens makes a tokenizer add a BOS. The checkpoint's own gives the same ids as `wb.load(name)`."""
    if _OWN_TOKENIZER in vars(bridge):
        return vars(bridge)[_OWN_TOKENIZER]
    tokenizer = bridge.tokenizer
    if tokenizer is not None and tokenizer.name_or_path:
        with suppress(OSError, ValueError):
            stock = AutoTokenizer.from_pretrained(tokenizer.name_or_path, local_files_only=True)
            if stock.get_vocab() == tokenizer.get_vocab():
                stock.chat_template = tokenizer.chat_template
                return stock
    return tokenizer


def from_bridge(bridge: Any) -> Any:
    """A stock model on the bridge's weights."""
    if bridge.compatibility_mode or getattr(bridge, "_weights_processed", False):
        raise WorkbenchError(
            "This bridge is in compatibility mode or has processed weights, which no stock model can run. "
            "Boot it again without enable_compatibility_mode(), or load the model by name."
        )
    wired = bridge.original_model
    weights = {name.replace("._original_component", ""): value for name, value in wired.state_dict().items()}
    with init_empty_weights(include_buffers=False):
        hf = AutoModelForCausalLM.from_config(copy.deepcopy(wired.config), dtype=wired.dtype)
    if missing := [name for name in hf.state_dict() if name not in weights or weights[name].is_meta]:
        raise WorkbenchError(f"The bridge does not hold the weight {missing[0]} in memory. Load the model by name.")
    hf.load_state_dict({name: weights[name] for name in hf.state_dict()}, assign=True)
    hf.tie_weights()
    hf.generation_config = copy.deepcopy(wired.generation_config)
    _check_copies(wired, hf)
    return hf.to(wired.device).eval()


def _check_copies(wired: Any, hf: Any) -> None:
    """For GPT-NeoX the bridge runs on split copies of the fused attention weights, which an edit may have changed."""
    if hf.config.model_type == "gpt_neox":
        for ours, theirs in zip(hf.gpt_neox.layers, wired.gpt_neox.layers, strict=True):
            for kind, fused in ours.attention.query_key_value.named_parameters():
                parts = [getattr(getattr(theirs.attention, name), kind) for name in "qkv"]
                by_head = [part.unflatten(0, (hf.config.num_attention_heads, -1)) for part in parts]
                if not torch.equal(torch.stack(by_head, 1).flatten(0, 2), fused):
                    raise WorkbenchError(
                        "The bridge's q, k or v weights were edited. Edit a model from wb.load instead."
                    )
