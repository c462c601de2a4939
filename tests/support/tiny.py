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
}


def write_model(folder, family, **changes):
    config = SHAPE | FAMILIES[family] | changes
    generator = torch.Generator().manual_seed(0)

    def draw(*shape):
        noise = torch.randn(shape, generator=generator)
        return 1 + 0.2 * noise if len(shape) == 1 else noise * shape[-1] ** -0.5

    if config["model_type"] == "bailing_moe":
        save_file(_ling_tensors(config, draw), folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(config))
    else:
        hf_config = transformers.AutoConfig.for_model(**json.loads(json.dumps(config)))
        model = transformers.AutoModelForCausalLM.from_config(hf_config)
        for parameter in model.parameters():
            parameter.data = draw(*parameter.shape)
        model.save_pretrained(folder)
    write_tokenizer(folder)
    return folder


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
