"""A tiny random model of any type in transformers, made by shrinking the type's default config."""

import copy
import importlib.util
import re
from pathlib import Path

import torch
import transformers
from transformers.models.auto import modeling_auto

VOCABULARY = 160
WORDS = (10, 100)  # the range of ordinary tokens; special ones lie outside it
_MOST_PARAMETERS = 30_000_000

# The first pattern that matches the whole name of a setting caps its value.
_CAPS = {
    r".*vocab_size.*|encoder_hash_byte_group_vocab": VOCABULARY,
    r"(.*_)?(kv_lora|q_lora|o_lora)_rank|index_head_dim": 16,
    r"(.*_)?qk_(rope|nope)_head_dim|rotary_dim": 8,
    r"(mamba_)?(n_groups|ngroups)|n_group|num_(expert_)?groups|topk_group|o_groups": 1,
    r"(moe_)?num_shared_experts": 1,
    r"n_shared_experts|first_k_dense_replace|num_dense_layers|index_local_blocks": 1,
    r"mamba_(n|num)_heads|n_mamba_heads": 8,
    r".*(head_dim|head_size|d_head|dim_head)|d_kv|kv_channels": 16,
    r"(?!..coder_).*(key_value_heads|kv_heads)|num_query_groups": 2,
    r".*(heads?|heads_.*)": 4,
    r".*(experts_per_tok(en)?|moe_topk|moe_k|top_k_experts|selected_experts)|top_k": 2,
    r".*experts": 4,
    r"index_topk_blocks|index_block_size|index_kpool|index_group_size": 2,
    r"index_topk|index_budget|indexer_budget|keep_window_size": 8,
    r"sliding_window(_size)?|attention_chunk_size|local_attention|attention_window_size": 6,
    r"mamba_d_ssm": 128,
    r"(mamba_)?(d_state|state_size|chunk_size)|ssm_state_size": 8,
    r".*(intermediate|ffn|ff|inner|mlp|feedforward)(_hidden)?(_size|_dim)?(_mlp)?|dff": 64,
    r".*(hidden_size|hidden_dim|embed_dim|embedding_size|embedding_dim|d_model).*": 64,
    r"n_embd|dim|d_embed|emb_dim|.*proj(ection)?_dim|lru_width|output_dim|projection_size": 64,
    r"num_nextn_predict_layers|num_mtp_layers|num_kv_shared_layers": 0,
    r"max_source_positions": 64,
    r"mm_tokens_per_image|num_frames": 4,
    r"max_position_embeddings|n_positions|max_seq_len": 2048,
}
_DEPTH = r"(.*_)?(num_hidden_layers|n_layers?|num_layers|(en|de)coder_layers)|depth"

# What no rule gives: chiefly, that one of two layers attends.
_SETTINGS = {
    "bailing_hybrid": {"num_expert_group": 1},
    "bamba": {"attn_layer_indices": [1]},
    "chameleon": {"vocabulary_map": {"<image>": 150}},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 64, "hidden_size": 64},
    },
    "falcon_h1": {"mamba_d_head": 16},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "mamba2": {"num_heads": 8},
    "mimi": {"upsample_groups": 64, "num_filters": 4, "codebook_dim": 16},
    "minimax_m3_vl_text": {
        "index_n_heads": 2,
        "layer_types": None,
        "sparse_attention_config": {"sparse_attention_freq": [1, 0]},
    },
    "mobilebert": {"intra_bottleneck_size": 64, "true_hidden_size": 64},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "sam_vision_model": {"output_channels": 64, "num_pos_feats": 32, "window_size": 2},
    "xmod": {"default_language": "en_XX"},
    "zamba2": {
        "mamba_headdim": 16,
        "attention_hidden_size": 128,
        "attention_head_dim": 32,
        "hybrid_layer_ids": [1],
    },
}
# For settings that a default config leaves empty, though its model needs them.
_INDEXER = {"n_heads": 2, "kv_heads": 1, "head_dim": 16, "budget": 8, "compress_ratio": 2}
_IF_UNSET = {
    "head_dim": 16,
    "num_key_value_heads": 4,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "vocab_size": VOCABULARY,
    "image_token_index": WORDS[1],
    "pad_token_id": 0,
    "index_topk": 8,
    "index_group_size": 2,
    **{f"{of}_{name}": each for of in ("index", "indexer") for name, each in _INDEXER.items()},
}

_KINDS = (
    "MODEL_FOR_IMAGE_TEXT_TO_TEXT",
    "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM",
    "MODEL_FOR_SPEECH_SEQ_2_SEQ",
    "MODEL_FOR_MASKED_LM",
    "MODEL_FOR_CAUSAL_LM",
    "MODEL",
)
_CLASS_NAMES = [getattr(modeling_auto, f"{kind}_MAPPING_NAMES") for kind in _KINDS]
TYPES = sorted({name for names in _CLASS_NAMES for name in names})


def tiny_config(name, **changes):
    default = transformers.CONFIG_MAPPING[name]()
    return type(default)(**_shrink(default) | changes)


def tiny_model(name, implementation, device="cpu", config=None):
    """Its weights depend only on the type."""
    found = next(names[name] for names in _CLASS_NAMES if name in names)
    kind = getattr(transformers, found if isinstance(found, str) else found[0])
    config = config or tiny_config(name)
    if kind.config_class is type(config.get_text_config()):
        config = config.get_text_config()

    def build():
        torch.manual_seed(0)
        choices = {"attn_implementation": implementation, "experts_implementation": "eager"}
        return kind._from_config(copy.deepcopy(config), dtype=torch.float32, **choices)

    with torch.device("meta"):
        if (size := build().num_parameters()) > _MOST_PARAMETERS:
            raise MemoryError(f"{name} still has {size} parameters")
    model = build()
    with torch.no_grad():
        # Attention must matter: many models start with it nearly uniform, or gated off.
        for parameter in model.parameters():
            if parameter.is_floating_point():
                parameter.add_(torch.randn_like(parameter), alpha=0.05)
    return model.to(device).eval()


def _shrink(config):
    settings = config.to_dict()
    # A model in stages has widths that depend on each other, and is small enough when shallow.
    staged = "depths" in settings
    small = {name: each if staged else _capped(name, each) for name, each in settings.items()}
    for name in config.sub_configs:
        if isinstance(part := getattr(config, name, None), transformers.PreTrainedConfig):
            small[name] = _shrink(part)
    _keep_one_layer_of_each_kind(settings, small)

    heads = settings.get("num_attention_heads")
    if isinstance(heads, int) and settings.get("num_key_value_heads") == heads:
        small["num_key_value_heads"] = small["num_attention_heads"]
    if "image_embedding_size" in small:
        small["image_embedding_size"] = 4
    if settings.get("qk_rope_head_dim") and "head_dim" in small:
        small["head_dim"] = 8 if settings["head_dim"] == settings["qk_rope_head_dim"] else 16
    if isinstance(small.get("image_size"), int):
        patch = small.get("patch_size")
        small["image_size"] = 4 * patch if isinstance(patch, int) and not staged else 64
    elif small.get("image_size"):
        small["image_size"] = [64, 64]
    small |= {name: each for name, each in _IF_UNSET.items() if small.get(name, each) is None}
    small.pop("per_layer_config", None)
    _fit_rotary_sections(config, small)
    return small | _SETTINGS.get(config.model_type, {})


def _capped(name, value):
    if type(value) is not int:
        return value
    if name == "vocab_size":
        return VOCABULARY
    if re.fullmatch(r".*(token_id|token_index|_index|_idx)", name) and value >= WORDS[0]:
        return WORDS[1] + value % (VOCABULARY - WORDS[1])
    caps = (cap for pattern, cap in _CAPS.items() if re.fullmatch(pattern, name))
    return min(value, next(caps, value))


def _keep_one_layer_of_each_kind(settings, small):
    for name, depth in ({} if "depths" in settings else settings).items():
        if not (re.fullmatch(_DEPTH, name) and type(depth) is int and depth > 2):
            continue
        lists = {key: each for key, each in settings.items() if _has_length(each, depth)}
        kinds = [
            str([each[i] for each in lists.values() if isinstance(each[i], str)])
            for i in range(depth)
        ]
        kept = sorted({kinds.index(kind) for kind in kinds})
        kept = kept if len(kept) > 1 else [0, 1]
        small[name] = len(kept)
        small |= {key: [_capped(key, each[i]) for i in kept] for key, each in lists.items()}
    if "stage_names" in small and "depths" not in small:
        for name in ("stage_names", "out_features", "out_indices", "_out_features", "_out_indices"):
            small.pop(name, None)
    if isinstance(small.get("depths"), list):
        small["depths"] = [min(each, 2) for each in small["depths"]]


def _has_length(value, length):
    return isinstance(value, (list, tuple)) and len(value) == length


def _fit_rotary_sections(config, small):
    """Rotary positions with three axes share out each head's features."""
    rope = small.get("rope_parameters")
    if isinstance(rope, dict) and "rope_type" in rope and "mrope_section" in _modeling_code(config):
        features = small.get("qk_rope_head_dim") or 16 * rope.get("partial_rotary_factor", 1)
        pairs = int(features) // 2
        if "vocab_size" in small:
            rope["mrope_section"] = [pairs // 3, pairs // 3, pairs - 2 * (pairs // 3)]


def _modeling_code(config):
    module = importlib.util.find_spec(
        type(config).__module__.replace("configuration_", "modeling_")
    )
    return Path(module.origin).read_text() if module else ""
