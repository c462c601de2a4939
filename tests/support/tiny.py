"""Tiny random models of every family, with awkward sizes and distinct experts, and samples to train them on."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from rollout.types import Request, Sample

VOCABULARY, BOS, EOS = 1003, 1, 2
STOPS = frozenset(range(0, VOCABULARY, 25))
EPISODES = {
    "environment.name": f"{Path(__file__).with_name('toy_rewards.py')}:Tally",
    "reward.name": "auto",
    "router.replay": "rollout",
    "rollout": {"max_new_tokens": 30, "stop_token_ids": list(range(2, VOCABULARY, 5)), "save": True},
    "rollout.prompts": 6,
}
CODED_EXPERTS = {"num_experts": 48}
SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 48,
    "intermediate_size": 64,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
}
_MOE = {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 16}
_LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_SHORT_ORIGIN = {"rope_theta": 5000.0, "original_max_position_embeddings": 64}
_LING = {"model_type": "bailing_moe", "use_bias": False, "rope_theta": 600_000, "norm_topk_prob": True, **_MOE}
_WIDE_EXPERTS = {"num_local_experts": 12, "num_experts_per_tok": 3, "intermediate_size": 16}
_SHARED = {"shared_expert_intermediate_size": 24}
_DEEPSEEK = {
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 16,
    "n_shared_experts": 2,
    "first_k_dense_replace": 1,
    "n_group": 3,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
}
_LATENT = {
    "num_key_value_heads": 4,
    "head_dim": 8,
    "q_lora_rank": 20,
    "kv_lora_rank": 24,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 8,
    "v_head_dim": 10,
}
_DELTA = {
    "full_attention_interval": 2,
    # A first token's output is its value times query . key. Where that is near 0, a small epsilon magnifies rounding.
    "rms_norm_eps": 1e-2,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 6,
    "linear_value_head_dim": 10,
}
_MULTIMODAL_ROPE = {
    "rope_theta": 500.0,
    "partial_rotary_factor": 0.5,
    "mrope_section": [2, 1, 1],
    "mrope_interleaved": True,
}
# transformers gives the padding token's embedding no gradient, and we do.
_GEMMA = {"sliding_window": 5, "query_pre_attn_scalar": 24, "pad_token_id": None}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "patch_size": 4}
_QWEN_VISION = _VISION | {"depth": 1, "num_heads": 2, "out_hidden_size": 48, "num_position_embeddings": 16}
VISION_TOWERS = {
    "qwen3_5_text": ("qwen3_5", _QWEN_VISION),
    "qwen3_5_moe_text": ("qwen3_5_moe", _QWEN_VISION),
    "gemma3_text": ("gemma3", _VISION | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 64}),
}
"""For each text model that is published with a vision tower: the whole model's type, and a tower's config."""
FAMILIES = {
    "llama": {"model_type": "llama", "tie_word_embeddings": True, "rope_parameters": _LLAMA3_ROPE | _SHORT_ORIGIN},
    "llama_linear_rope": {"model_type": "llama", "rope_parameters": {"rope_type": "linear", "factor": 2.0}},
    "qwen2": {"model_type": "qwen2", "rope_parameters": {"rope_type": "yarn", "factor": 8.0} | _SHORT_ORIGIN},
    "qwen3": {"model_type": "qwen3", "tie_word_embeddings": True},
    "qwen3_moe": {"model_type": "qwen3_moe", "norm_topk_prob": True, "mlp_only_layers": [1], **_MOE},
    "qwen3_moe_all_routed": {"model_type": "qwen3_moe", "norm_topk_prob": True, **_MOE},
    "qwen3_moe_raw_gates": {"model_type": "qwen3_moe", "norm_topk_prob": False, "decoder_sparse_step": 2, **_MOE},
    "granite_moe": {
        "model_type": "granitemoe",
        "tie_word_embeddings": True,
        "num_local_experts": 12,
        "num_experts_per_tok": 3,
        "intermediate_size": 16,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.4,
        "attention_multiplier": 0.1,
        "logits_scaling": 1.5,
    },
    "ling_lite": {
        **_LING,
        "architectures": ["BailingMoeForCausalLM"],
        "num_shared_experts": 2,
        "first_k_dense_replace": 0,
        "norm_head": True,
        "use_qkv_bias": True,
    },
    "ling_2": {
        **_LING,
        "architectures": ["BailingMoeV2ForCausalLM"],
        "num_shared_experts": 1,
        "first_k_dense_replace": 1,
        "use_qk_norm": True,
        "partial_rotary_factor": 0.5,
        "n_group": 3,
        "topk_group": 2,
        "routed_scaling_factor": 2.5,
    },
    "mistral": {"model_type": "mistral", "sliding_window": 5},
    "mixtral": {"model_type": "mixtral", "sliding_window": 7, **_WIDE_EXPERTS},
    "qwen2_moe": {"model_type": "qwen2_moe", "use_sliding_window": True, "sliding_window": 5, **_MOE, **_SHARED},
    "olmoe": {
        "model_type": "olmoe",
        "num_experts": 12,
        "num_experts_per_tok": 3,
        "intermediate_size": 16,
        "head_dim": 12,
    },
    "deepseek_v2": {
        "model_type": "deepseek_v2",
        **_DEEPSEEK,
        **_LATENT,
        "q_lora_rank": None,
        "topk_method": "group_limited_greedy",
    },
    "deepseek_v3": {
        "model_type": "deepseek_v3",
        **_DEEPSEEK,
        **_LATENT,
        "rope_parameters": {"rope_type": "yarn", "factor": 8.0, "mscale": 1.3, "mscale_all_dim": 0.7} | _SHORT_ORIGIN,
    },
    "glm4_moe": {"model_type": "glm4_moe", "attention_bias": True, "use_qk_norm": True, **_DEEPSEEK},
    "glm4_moe_lite": {
        "model_type": "glm4_moe_lite",
        **_DEEPSEEK,
        **_LATENT,
        "v_head_dim": 24,
        "rope_interleave": False,
    },
    "qwen3_next": {"model_type": "qwen3_next", **_DELTA, **_MOE, **_SHARED},
    "qwen3_5": {
        "model_type": "qwen3_5_text",
        "tie_word_embeddings": True,
        "rope_parameters": _MULTIMODAL_ROPE,
        **_DELTA,
    },
    "qwen3_5_moe": {"model_type": "qwen3_5_moe_text", "rope_parameters": _MULTIMODAL_ROPE, **_DELTA, **_MOE, **_SHARED},
    "gpt_oss": {
        "model_type": "gpt_oss",
        "sliding_window": 5,
        "swiglu_limit": 1.0,
        "rope_parameters": {"rope_type": "yarn", "factor": 8.0, "truncate": False} | _SHORT_ORIGIN,
        **_WIDE_EXPERTS,
    },
    "gemma2": {"model_type": "gemma2", "attn_logit_softcapping": 2.0, "final_logit_softcapping": 4.0, **_GEMMA},
    "gemma3": {
        "model_type": "gemma3_text",
        "sliding_window_pattern": 2,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        **_GEMMA,
    },
}
"""Windows are shorter than most samples, and caps and limits are low enough to matter."""


def write_model(folder, family, vision=False, **changes):
    config = SHAPE | FAMILIES[family] | changes
    generator = torch.Generator().manual_seed(0)

    def draw(*shape):
        noise = torch.randn(shape, generator=generator)
        return 1 + 0.2 * noise if len(shape) == 1 else noise * max(shape[-1], 1) ** -0.5

    if config["model_type"] == "bailing_moe":
        save_file(_ling_tensors(config, draw), folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(config))
    else:
        model = _transformers_model(json.loads(json.dumps(config)), vision)
        biases = [each for each in model.named_buffers() if each[0].endswith("correction_bias")]
        for name, tensor in [*model.named_parameters(), *biases]:
            tensor.data = _adjusted(name, draw(*tensor.shape), model.config.get_text_config())
        model.save_pretrained(folder)
    write_tokenizer(folder)
    return folder


def _transformers_model(config, vision):
    if not vision:
        return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**config))
    model_type, tower = VISION_TOWERS[config["model_type"]]
    tied = config.get("tie_word_embeddings", model_type == "gemma3")
    whole = transformers.AutoConfig.for_model(
        model_type, text_config=config, vision_config=dict(tower), tie_word_embeddings=tied
    )
    return transformers.AutoModelForImageTextToText.from_config(whole)


def _adjusted(name, values, config):
    """Vectors are drawn around 1, which does not suit these."""
    if name.endswith("A_log"):  # Some heads must remember for long, or a state that crossed samples would not show.
        return 8 * (values - 1) - 3
    if name.endswith("correction_bias"):
        return values - 2
    zero_centered = config.model_type.startswith(("gemma", "qwen3_next", "qwen3_5"))
    return values - 1 if zero_centered and name.endswith("norm.weight") and "linear_attn" not in name else values


def _ling_tensors(config, draw):
    hidden, head, width = config["hidden_size"], config["head_dim"], config["moe_intermediate_size"]
    queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    shapes = {"model.word_embeddings.weight": (config["vocab_size"], hidden), "model.norm.weight": (hidden,)}
    shapes["lm_head.weight"] = (config["vocab_size"], hidden)
    for layer in range(config["num_hidden_layers"]):
        own = {"input_layernorm.weight": (hidden,), "post_attention_layernorm.weight": (hidden,)}
        own["attention.query_key_value.weight"] = (queries + 2 * keys, hidden)
        own["attention.dense.weight"] = (hidden, queries)
        if config.get("use_qkv_bias"):
            own["attention.query_key_value.bias"] = (queries + 2 * keys,)
        if config.get("use_qk_norm"):
            own["attention.query_layernorm.weight"] = own["attention.key_layernorm.weight"] = (head,)
        mlps = {"mlp": config["intermediate_size"]}
        if layer >= config["first_k_dense_replace"]:
            mlps = {f"mlp.experts.{expert}": width for expert in range(config["num_experts"])}
            mlps["mlp.shared_experts"] = width * config["num_shared_experts"]
            own["mlp.gate.weight"] = (config["num_experts"], hidden)
            if "n_group" in config:
                own["mlp.gate.expert_bias"] = (config["num_experts"],)
        for name, size in mlps.items():
            own[f"{name}.gate_proj.weight"] = own[f"{name}.up_proj.weight"] = (size, hidden)
            own[f"{name}.down_proj.weight"] = (hidden, size)
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in own.items()}
    # Negative selection biases tell masking a group with -inf from masking it with 0.
    return {name: draw(*shape) - 2 * name.endswith("expert_bias") for name, shape in shapes.items()}


def write_tokenizer(folder):
    """Whole words, the numbers to 899, and a start token. The model's last ids have no token."""
    words = ["<unk>", "<s>", "</s>", "system", "user", "assistant", "say", "plus", "briefly", *map(str, range(900))]
    backend = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", unk_token="<unk>"
    )
    tokenizer.chat_template = (
        "<s> {% for m in messages %}{{ m.role }} {{ m.content }} </s> {% endfor %}"
        "{% if add_generation_prompt %}assistant{% endif %}"
    )
    tokenizer.save_pretrained(folder)


def random_samples(seed=0, groups=3, group_size=4, longest=14):
    """Uneven lengths, with a one-token prompt, a one-token response and the vocabulary's last id among them."""
    rng, samples = np.random.default_rng(seed), []
    for group in range(groups):
        prompt = rng.integers(VOCABULARY, size=1 if group == 1 else rng.integers(3, longest), dtype=np.int32)
        for member in range(group_size):
            response = rng.integers(VOCABULARY, size=1 if member == 1 else rng.integers(2, longest), dtype=np.int32)
            response[0] = VOCABULARY - 1 if member == 2 else response[0]
            samples.append(Sample(group, prompt, response, float(rng.random())))
    return samples


def with_coded_routes(samples, moe_layers):
    """For a model of CODED_EXPERTS. A token's three experts spell its sample, its position and the layer."""

    def coded(number, sample):
        shape = (len(sample.prompt_ids) + len(sample.response_ids) - 1, moe_layers)
        position, layer = np.indices(shape)
        return np.stack([np.full(shape, number), 12 + position, 40 + layer], -1).astype(np.uint8)

    return [replace(sample, routes=coded(number, sample)) for number, sample in enumerate(samples)]


def interleaved_requests():
    samples = random_samples(groups=4, group_size=5, longest=40)
    return [Request(samples[index].prompt_ids, index) for index in np.random.default_rng(0).permutation(20).tolist()]


def with_observations(samples):
    """Every other sample becomes an episode, with part of its reward on its tokens."""

    def episode(number, sample):
        rng = np.random.default_rng(number)
        sampled = rng.random(len(sample.response_ids)) < 0.6
        sampled[[0, -1]] = True
        return replace(sample, sampled=sampled, token_rewards=rng.normal(0, 0.2, sampled.sum()).astype(np.float32))

    return [episode(number, sample) if number % 2 == 0 else sample for number, sample in enumerate(samples)]
