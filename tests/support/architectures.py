"""Tiny configs of the architectures that are more than a plain stack of layers."""

import copy

from transformers import AutoConfig

from support import tiny

TEXT = tiny.CONFIGS["llama"] | {"num_key_value_heads": 2, "head_dim": 16}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_SIGLIP = _VISION | {"image_size": 8, "patch_size": 4}
_ROUTED = TEXT | {"num_experts_per_tok": 2}
_LOCAL = _ROUTED | {"num_local_experts": 4}
_QWEN = _ROUTED | {"num_experts": 4, "moe_intermediate_size": 16}
_LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
_GEMMA3 = {"text_config": TEXT, "vision_config": _SIGLIP, "mm_tokens_per_image": 4}
CONFIGS = tiny.CONFIGS | {
    "mixtral": _LOCAL,
    "granitemoe": _LOCAL,
    "gpt_oss": _LOCAL,
    "olmoe": _ROUTED | {"num_experts": 4},
    "qwen2_moe": _QWEN | {"shared_expert_intermediate_size": 16},
    "qwen3_moe": _QWEN,
    "deepseek_v3": _ROUTED
    | _LATENT
    | {"head_dim": 8, "n_routed_experts": 4, "moe_intermediate_size": 16, "n_group": 1, "topk_group": 1}
    | {"num_hidden_layers": 2, "first_k_dense_replace": 1},
    "switch_transformers": tiny.CONFIGS["t5"]
    | {"num_experts": 4, "num_layers": 2, "num_decoder_layers": 2}
    | {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1},
    "gemma3": _GEMMA3,
    "llama4": {
        "text_config": _LOCAL | {"intermediate_size_mlp": 32},
        "vision_config": _SIGLIP | {"vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16},
    },
    "qwen3_5": {
        "text_config": TEXT | {"layer_types": ["full_attention"]},
        "vision_config": {
            "depth": 1,
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_heads": 2,
            "out_hidden_size": 32,
        },
    },
    "mistral3": {"text_config": TEXT | {"model_type": "mistral"}, "vision_config": _SIGLIP | {"head_dim": 8}},
    "t5gemma": {"encoder": TEXT, "decoder": TEXT, "vocab_size": TEXT["vocab_size"]},
    "t5gemma2": {"encoder": _GEMMA3, "decoder": TEXT},
}


def config(kind, **more):
    return AutoConfig.for_model(kind, **copy.deepcopy(CONFIGS[kind]) | more)
