"""To and from TransformerLens. Both sides hold the same weights in memory, and neither changes the other's modules."""

from __future__ import annotations

import copy
import sys
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from accelerate import init_empty_weights
from transformers import AutoModelForCausalLM, AutoTokenizer

from workbench.hooks.layout import hooks_in
from workbench.support.errors import WorkbenchError

if TYPE_CHECKING:
    from workbench.model.model import Model

_OWN_TOKENIZER = "_workbench_tokenizer"


def to_bridge(model: Model) -> Any:
    """A TransformerBridge on the model's weights."""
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
    vars(bridge)["tokens_to_residual_directions"] = partial(_checked_directions, bridge)
    return bridge


def _checked_directions(bridge: Any, tokens: Any) -> Any:
    """The bridge's `tokens_to_residual_directions`, unless it would mislead. `cache.logit_attrs` calls this too."""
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
    for name in hf.state_dict():
        if name not in weights or weights[name].is_meta:
            raise WorkbenchError(f"The bridge does not hold the weight {name} in memory. Load the model by name.")
    hf.load_state_dict({name: weights[name] for name in hf.state_dict()}, assign=True)
    hf.tie_weights()
    hf.generation_config = copy.deepcopy(wired.generation_config)
    if hf.config.model_type == "gpt_neox":
        _check_split_attention(wired, hf)
    return hf.to(wired.device).eval()


def _check_split_attention(wired: Any, hf: Any) -> None:
    """For GPT-NeoX the bridge runs on split copies of the fused attention weights, which an edit may have changed."""
    for stock_layer, wired_layer in zip(hf.gpt_neox.layers, wired.gpt_neox.layers, strict=True):
        projections = (wired_layer.attention.q, wired_layer.attention.k, wired_layer.attention.v)
        for name, fused in stock_layer.attention.query_key_value.named_parameters():
            copies = [getattr(projection, name) for projection in projections]
            by_head = [weight.unflatten(0, (hf.config.num_attention_heads, -1)) for weight in copies]
            fused_again = torch.stack(by_head, 1).flatten(0, 2)  # from [head, q k or v, d_head, ...]
            if not torch.equal(fused_again, fused):
                raise WorkbenchError("The bridge's q, k or v weights were edited. Edit a model from wb.load instead.")
