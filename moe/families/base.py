"""What all families' configs have in common."""

import logging
from typing import Any, ClassVar, Literal

from pydantic import BaseModel, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from moe.architecture import Architecture, Experts, LayerSpec, Mlp, Norm
from moe.attention import Attention
from moe.grouped_query import GroupedQuery
from moe.rope import Rope

_log = logging.getLogger(__name__)
LAYER = "model.layers.{layer}."


def mlp_names(kind: str, module: str) -> dict[str, str]:
    """The tensor names of an MLP's three matrices, by role. `kind` is dense, shared or expert."""
    return {f"{kind}_{matrix}": f"{LAYER}{module}.{matrix}_proj.weight" for matrix in ("gate", "up", "down")}


def fused_expert_names(module: str) -> dict[str, str]:
    """The names of the two tensors in which transformers keeps all of a layer's experts, by role."""
    return {
        "expert_gate": f"{LAYER}{module}.gate_up_proj",
        "expert_up": f"{LAYER}{module}.gate_up_proj",
        "expert_down": f"{LAYER}{module}.down_proj",
    }


class Family(BaseModel):
    """The fields of a `config.json` that decide the maths, with the defaults of the family's config class.

    A field that we support at one value only is typed as that value, so any other is refused by name.
    `model_type` is such a field, because transformers chooses the model's class by it, and not by `architectures`.
    The layers are Llama's. A family overrides `attention` and `mlp` where its own differ.
    """

    class_name: ClassVar[str]
    weight_names: ClassVar[dict[str, str]] = {
        "embedding": "model.embed_tokens.weight",
        "final_norm": "model.norm.weight",
        "head": "lm_head.weight",
        "attention_norm": LAYER + "input_layernorm.weight",
        "mlp_norm": LAYER + "post_attention_layernorm.weight",
        **{role: f"{LAYER}self_attn.{role}_proj.weight" for role in "qkvo"},
        **mlp_names("dense", "mlp"),
    }
    fused_names: ClassVar[dict[str, str]] = {}
    """The names that differ when transformers saves the model with `save_original_format=False`."""

    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt | None
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: NonNegativeInt | None = None
    head_dim: PositiveInt | None = None
    max_position_embeddings: PositiveInt
    rms_norm_eps: PositiveFloat = 1e-6
    tie_word_embeddings: bool = False
    rope_theta: PositiveFloat = 10_000.0
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    original_max_position_embeddings: PositiveInt | None = None
    partial_rotary_factor: float = Field(default=1.0, ge=1, le=1)

    hidden_act: Literal["silu", "swish"] = "silu"
    attention_bias: Literal[False] = False
    mlp_bias: Literal[False] = False
    use_sliding_window: Literal[False] = False
    layer_types: list[Literal["full_attention"]] | None = None
    rope_interleaved: Literal[False] = False
    is_causal: Literal[True] = True
    per_layer_config: dict[str, Any] | None = Field(default=None, max_length=0)
    quantization_config: None = None

    @model_validator(mode="before")
    @classmethod
    def _lift_partial_rotary_factor(cls, config: dict[str, Any]) -> dict[str, Any]:
        nested = config.get("rope_scaling") or config.get("rope_parameters")
        factor = nested.get("partial_rotary_factor") if isinstance(nested, dict) else None
        return config if factor is None else config | {"partial_rotary_factor": factor}

    def architecture(self) -> Architecture:
        rope = self.rope()
        stated_theta = (self.rope_parameters or {}).get("rope_theta") or rope.rope_theta
        if stated_theta != rope.rope_theta:
            _log.warning(
                "In config.json, rope_scaling replaces all of rope_parameters, as it does in transformers. "
                "So rope_theta is %g, and not %s. To keep both, merge rope_scaling into rope_parameters.",
                rope.rope_theta,
                stated_theta,
            )
        stretched = rope.original_max_position_embeddings * (rope.factor or 1) if rope.rope_type == "yarn" else 0
        layers = range(self.num_hidden_layers)
        return Architecture(
            vocab_size=self.vocab_size,
            hidden_size=self.hidden_size,
            max_positions=max(self.max_position_embeddings, int(stretched)),
            layer_specs=tuple(LayerSpec(self.attention(layer), self.mlp(layer), self.norm) for layer in layers),
            final_norm=self.norm,
            tied_head=self.tie_word_embeddings,
        )

    def attention(self, layer: int) -> Attention:
        return self.grouped_query()

    def mlp(self, layer: int) -> Mlp | Experts:
        return Mlp(self.intermediate_size or 4 * self.hidden_size)

    def grouped_query(self, **options: Any) -> GroupedQuery:
        """Attention with this config's heads and RoPE. `options` are further fields of `GroupedQuery`."""
        return GroupedQuery(
            heads=self.num_attention_heads,
            kv_heads=self.num_key_value_heads or self.num_attention_heads,
            head_dim=self._head_dim,
            rope=self.rope(),
            scale=self._head_dim**-0.5,
            **options,
        )

    @property
    def norm(self) -> Norm:
        return Norm(self.rms_norm_eps)

    @property
    def _head_dim(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    def rope(self) -> Rope:
        # transformers 4 writes rope_theta and rope_scaling; transformers 5 writes rope_parameters.
        given = self.rope_scaling or self.rope_parameters or {}
        fields = {"rope_theta": self.rope_theta, "original_max_position_embeddings": self.max_position_embeddings}
        fields |= {key: value for key, value in given.items() if value is not None}
        if self.original_max_position_embeddings:  # In transformers, this field alone wins from the top level.
            fields["original_max_position_embeddings"] = self.original_max_position_embeddings
        if "rope_type" in fields:
            fields.pop("type", None)
        fields.pop("partial_rotary_factor", None)
        return Rope.model_validate(fields | {"dims": int(self._head_dim * self.partial_rotary_factor)})
