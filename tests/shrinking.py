"""A tiny random model of any causal family in transformers, made by shrinking the family's default config."""

import re

import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

NAMES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
LAYERS, VOCABULARY, MOST_PARAMETERS = 4, 500, 30_000_000

_DEPTH = "num_hidden_layers|n_layers?|num_layers|(de|en)coder_layers|num_(de|en)coder_layers|num_blocks|depth"
# The first pattern that matches a key gives its value. Windows are shorter than the prompts that test them.
_SIZES = {
    _DEPTH: LAYERS,
    "(unpadded_|decoder_)?vocab_size(_per_layer_input)?": VOCABULARY,
    "hidden_size|d_model|n_embd|emb_dim|embedding_(dim|size)|word_embed_proj_dim|attention_hidden_size|lru_width": 32,
    "(moe|shared.*|moe_shared.*)_intermediate_size|expert_ffn_hidden_size": 24,
    "(dense_)?intermediate_size(_mlp)?|.*ffn_dim|ffn_hidden_size|d_ff|dff|d_inner|dim_ff|feed_forward_size|mlp_dim": 48,
    "(swa_)?num_key_value_heads|num_kv_heads|linear_num_key_heads": 2,
    ".*attention_heads|n_heads?|num_heads|linear_num(_value)?_heads|index_n_heads": 4,
    "(qk|index)_head_dim": 16,
    ".*head_dim|d_head|dim_head|kv_channels|d_kv|attention_head_size|mamba_d_head|query_pre_attn_scalar": 8,
    "mamba_(n|num)_heads": 8,
    ".*_rank|.*state_size|mamba_d_state|hidden_size_per_layer_input|router_hidden_size": 16,
    "(moe_)?num_(local_)?experts|n_routed_experts": 6,
    "num_experts_per_tok(en)?|moe_k|moe_topk|top_k_experts": 2,
    "n_groups?|topk_group|num_expert_group|first_k_dense_replace|num_dense_layers": 1,
    "sliding_window(_size)?|(attention_)?window_size|attention_chunk_size|local_attention": 5,
    "(mamba_)?chunk_size": 8,
    "rotary_dim": 4,
    "max_position_embeddings|n_positions|n_ctx|max_seq_len": 256,
    "initializer_range|init_std": 0.2,
}
_ALWAYS = {"is_decoder": True, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_EXPERTS = {"n_routed_experts": 6, "n_shared_experts": 1, "num_experts_per_tok": 2}
_GEMMA_4 = {"num_kv_shared_layers": 2, "per_layer_config": {1: {"head_dim": 16}, 3: {"head_dim": 16}}}
_INDEXED = {"indexer_budget": 64, "indexer_compress_ratio": 2, "indexer_head_dim": 8, "indexer_n_heads": 2}
# What a family needs beyond the rules above. For a multimodal one, it goes to the text model.
CHANGES = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "dots1": _EXPERTS,
    "falcon_h1": {"mamba_d_ssm": 64},
    "gemma3n_text": {"num_kv_shared_layers": 2, "intermediate_size": [48] * LAYERS},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "nemotron": {"num_key_value_heads": 2},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * LAYERS},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attention_hidden_size": 64},
    "zamba2": {"attention_hidden_size": 64, "mamba_headdim": 8, "hybrid_layer_ids": [1, 3]},
    "zaya": {"num_experts_per_tok": 1},
    "deepseek_v2": {"num_experts_per_tok": 2},
    **dict.fromkeys(["gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text"], _GEMMA_4),
    **{family: {"head_dim": 8} for family in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
    **dict.fromkeys(["qwen4_exp", "qwen4_exp_text"], _INDEXED | {"indexer_kv_heads": 1}),
}


def _shrunk(config, changes):
    given = config.to_dict()
    depth = next((value for key, value in given.items() if re.fullmatch(_DEPTH, key)), None)
    found = {}
    for key, value in given.items():
        size = next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, key)), None)
        if key in config.sub_configs and value:
            found[key] = _shrunk(getattr(config, key), changes if key == "text_config" else {})
        elif key in _ALWAYS:
            found[key] = _ALWAYS[key]
        elif size is not None and type(value) in (int, float) and value > 0:
            found[key] = size
        elif isinstance(value, list | tuple) and len(value) == depth:
            kinds = list({str(each): each for each in value}.values())  # every kind of layer stays
            found[key] = (kinds * LAYERS)[:LAYERS]
        elif key == "model_type" or not key.startswith("_"):
            found[key] = value
    if "kv_lora_rank" in found:  # latent attention has a key for every query
        found["num_key_value_heads"] = 4
    return found if "text_config" in found else found | changes


def config(family, **changes):
    changes = CHANGES.get(family, {}) | changes
    settings = _shrunk(AutoConfig.for_model(family), changes)
    settings.pop("model_type")
    return AutoConfig.for_model(family, **settings)


def stock(family, seed=0, **changes):
    with torch.device("meta"):
        size = AutoModelForCausalLM.from_config(config(family, **changes)).num_parameters()
    if size > MOST_PARAMETERS:
        raise ValueError(f"{family} did not shrink: it has {size:,} parameters.")
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(seed)
        hf = AutoModelForCausalLM.from_config(config(family, **changes), dtype=torch.float32)
        for weight in hf.parameters():
            if weight.ndim == 1 or not weight.any():  # gains of exactly 1, and zeros, would hide mistakes
                weight += 0.1 * torch.randn_like(weight)
    return hf.eval()
