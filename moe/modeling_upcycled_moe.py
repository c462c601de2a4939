"""An upcycled MoE, for transformers: the Ling-lite architecture with experts in every layer and a plain, untied head.

megatron-rl copies this file into the model folders that it writes, so it imports only torch and transformers:

    model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)

Modules are named after the tensors of a Ling-lite checkpoint, which therefore load and save without conversion.
"""

from dataclasses import fields
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache, DynamicCache, GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.masking_utils import create_causal_mask
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama.modeling_llama import (
    LlamaRMSNorm,
    LlamaRotaryEmbedding,
    apply_rotary_pos_emb,
    eager_attention_forward,
)
from transformers.utils.generic import can_return_tuple
from transformers.utils.output_capturing import capture_outputs

# Newer releases of transformers call the KV cache `cache`, and older ones `past_key_values`. The models take either.
_CACHE = "cache" if any(field.name == "cache" for field in fields(BaseModelOutputWithPast)) else "past_key_values"


class BailingMoeConfig(PreTrainedConfig):
    """The fields of `config.json`. The sizes, which every checkpoint states, default to Ling-lite's."""

    model_type = "bailing_moe"
    keys_to_ignore_at_inference: ClassVar[list[str]] = [_CACHE]

    vocab_size: int = 126_464
    hidden_size: int = 2048
    num_hidden_layers: int = 28
    num_attention_heads: int = 16
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    use_qkv_bias: bool = False
    max_position_embeddings: int = 32_768
    rope_parameters: dict[str, Any] | None = None
    rms_norm_eps: float = 1e-5
    num_experts: int = 64
    num_experts_per_tok: int = 6
    moe_intermediate_size: int = 1408
    num_shared_experts: int | None = 0
    moe_shared_expert_intermediate_size: int | None = None
    use_cache: bool = True

    def __post_init__(self, **kwargs: Any) -> None:
        self.num_key_value_heads = self.num_key_value_heads or self.num_attention_heads
        self.head_dim = self.head_dim or self.hidden_size // self.num_attention_heads
        super().__post_init__(**kwargs)


class SwiGLU(nn.Module):
    """One expert."""

    def __init__(self, hidden_size: int, width: int) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(hidden_size, width, bias=False)
        self.up_proj = nn.Linear(hidden_size, width, bias=False)
        self.down_proj = nn.Linear(width, hidden_size, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(tokens)) * self.up_proj(tokens))


class Router(nn.Linear):
    """Scores the experts. As in training, it computes in fp32, so that rounding seldom changes the choice."""

    def forward(self, tokens: Tensor) -> Tensor:
        return F.linear(tokens.float(), self.weight.float())


class MixtureOfExperts(nn.Module):
    """Each token's top experts, weighted by gates that sum to 1, plus the shared experts."""

    def __init__(self, config: BailingMoeConfig) -> None:
        super().__init__()
        hidden_size = config.hidden_size
        width = config.moe_intermediate_size
        shared_width = (config.moe_shared_expert_intermediate_size or width) * (config.num_shared_experts or 0)
        self.top_k = config.num_experts_per_tok
        self.gate = Router(hidden_size, config.num_experts, bias=False)
        self.experts = nn.ModuleList(SwiGLU(hidden_size, width) for _ in range(config.num_experts))
        self.shared_experts = SwiGLU(hidden_size, shared_width) if shared_width else None

    def forward(self, hidden: Tensor) -> Tensor:
        tokens = hidden.flatten(0, 1)
        logits, chosen = self.gate(tokens).topk(self.top_k)
        gates = logits.softmax(-1).to(tokens.dtype)
        output = torch.zeros_like(tokens)
        for number in chosen.unique().tolist():
            rows, ranks = torch.where(chosen == number)
            weighted = self.experts[number](tokens[rows]) * gates[rows, ranks, None]
            output.index_add_(0, rows, weighted.to(output.dtype))
        if self.shared_experts is not None:
            output = output + self.shared_experts(tokens)
        return output.view_as(hidden)


class Attention(nn.Module):
    """Rotary grouped-query attention, with queries, keys and values from one projection."""

    def __init__(self, config: Any, layer_idx: int) -> None:
        super().__init__()
        heads = config.num_attention_heads
        kv_heads = config.num_key_value_heads
        self.head_dim = config.head_dim
        self.head_counts = [heads, kv_heads, kv_heads]
        self.query_key_value = nn.Linear(config.hidden_size, sum(self.head_counts) * self.head_dim, config.use_qkv_bias)
        self.dense = nn.Linear(heads * self.head_dim, config.hidden_size, bias=False)
        # transformers' attention functions read these four.
        self.config = config
        self.layer_idx = layer_idx
        self.num_key_value_groups = heads // kv_heads
        self.is_causal = True

    def forward(
        self, hidden: Tensor, rotation: tuple[Tensor, Tensor], mask: Tensor | None, cache: Cache | None, **kwargs: Any
    ) -> tuple[Tensor, Tensor | None]:
        """The output, and the attention weights if the implementation forms them."""
        heads = self.query_key_value(hidden).unflatten(-1, (-1, self.head_dim)).transpose(1, 2)
        queries, keys, values = heads.split(self.head_counts, dim=1)
        queries, keys = apply_rotary_pos_emb(queries, keys, *rotation)
        if cache is not None:
            keys, values = cache.update(keys, values, self.layer_idx)
        attend = ALL_ATTENTION_FUNCTIONS.get_interface(self.config._attn_implementation, eager_attention_forward)
        mixed, weights = attend(self, queries, keys, values, mask, scaling=self.head_dim**-0.5, **kwargs)
        return self.dense(mixed.flatten(2)), weights


class DecoderLayer(GradientCheckpointingLayer):
    """Attention and then the experts, each on a normalised copy of the residual stream."""

    def __init__(self, config: BailingMoeConfig, layer_idx: int) -> None:
        super().__init__()
        self.input_layernorm = LlamaRMSNorm(config.hidden_size, config.rms_norm_eps)
        self.attention = Attention(config, layer_idx)
        self.post_attention_layernorm = LlamaRMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = MixtureOfExperts(config)

    def forward(
        self, hidden: Tensor, rotation: tuple[Tensor, Tensor], mask: Tensor | None, cache: Cache | None, **kwargs: Any
    ) -> Tensor:
        attended, _ = self.attention(self.input_layernorm(hidden), rotation, mask, cache, **kwargs)
        hidden = hidden + attended
        return hidden + self.mlp(self.post_attention_layernorm(hidden))


class BailingMoePreTrainedModel(PreTrainedModel):
    """What transformers may do with these models."""

    config_class = BailingMoeConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _supports_sdpa = True
    _input_embed_layer = "word_embeddings"
    _no_split_modules: ClassVar[list[str]] = ["DecoderLayer"]
    _skip_keys_device_placement: ClassVar[list[str]] = [_CACHE]
    _can_record_outputs: ClassVar[dict[str, type]] = {"hidden_states": DecoderLayer, "attentions": Attention}


class BailingMoeModel(BailingMoePreTrainedModel):
    """The decoder, without the output head."""

    def __init__(self, config: BailingMoeConfig) -> None:
        super().__init__(config)
        self.word_embeddings = nn.Embedding(config.vocab_size, config.hidden_size)
        self.rotary_emb = LlamaRotaryEmbedding(config)
        self.layers = nn.ModuleList(DecoderLayer(config, number) for number in range(config.num_hidden_layers))
        self.norm = LlamaRMSNorm(config.hidden_size, config.rms_norm_eps)
        self.gradient_checkpointing = False  # `gradient_checkpointing_enable` sets it.
        self.post_init()

    @capture_outputs
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        cache: Cache | None = None,
        **kwargs: Any,
    ) -> BaseModelOutputWithPast:
        if input_ids is not None and inputs_embeds is not None:
            raise ValueError("Give input_ids or inputs_embeds, not both")
        hidden = self.word_embeddings(input_ids) if inputs_embeds is None else inputs_embeds
        if cache is None:
            cache = past_key_values
        if use_cache is None:
            use_cache = self.config.use_cache
        if self.gradient_checkpointing and self.training and torch.is_grad_enabled():
            cache = None  # A recomputed layer would add its keys to the cache twice.
        elif cache is None and use_cache:
            cache = DynamicCache(config=self.config)
        if position_ids is None:
            cached = 0 if cache is None else cache.get_seq_length()
            position_ids = cached + torch.arange(hidden.shape[1], device=hidden.device)[None]
        mask = create_causal_mask(self.config, hidden, attention_mask, cache, position_ids=position_ids)
        rotation = self.rotary_emb(hidden, position_ids)
        for layer in self.layers:
            hidden = layer(hidden, rotation, mask, cache, **kwargs)
        return BaseModelOutputWithPast(last_hidden_state=self.norm(hidden), **{_CACHE: cache})


class BailingMoeForCausalLM(BailingMoePreTrainedModel, GenerationMixin):
    """The language model. `save_pretrained` records its class name, by which megatron-rl and SGLang know it."""

    def __init__(self, config: BailingMoeConfig) -> None:
        super().__init__(config)
        self.model = BailingMoeModel(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        cache: Cache | None = None,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast:
        """`logits_to_keep` is a number of final positions, with 0 for all, or a tensor of positions."""
        decoded = self.model(
            input_ids, attention_mask, position_ids, past_key_values, inputs_embeds, use_cache, cache, **kwargs
        )
        if isinstance(logits_to_keep, int):
            logits = self.lm_head(decoded.last_hidden_state[:, -logits_to_keep:])
        else:
            logits = self.lm_head(decoded.last_hidden_state[:, logits_to_keep])
        loss = None
        if labels is not None:
            loss = self.loss_function(logits, labels, self.config.vocab_size, **kwargs)
        return CausalLMOutputWithPast(
            loss=loss,
            logits=logits,
            hidden_states=decoded.hidden_states,
            attentions=decoded.attentions,
            **{_CACHE: decoded.get(_CACHE)},
        )
