"""The names of the tensors that many families share. Each function gives name templates by role."""

type Names = dict[str, str]

LAYER = "model.layers.{layer}."


def mlp_names(kind: str, module: str) -> Names:
    """An MLP's three matrices. `kind` is dense, shared or expert."""
    return {f"{kind}_{matrix}": f"{LAYER}{module}.{matrix}_proj.weight" for matrix in ("gate", "up", "down")}


def fused_expert_names(module: str) -> Names:
    """The two tensors in which transformers keeps all of a layer's experts."""
    return {
        "expert_gate": f"{LAYER}{module}.gate_up_proj",
        "expert_up": f"{LAYER}{module}.gate_up_proj",
        "expert_down": f"{LAYER}{module}.down_proj",
    }


def moved(names: Names, module: str) -> Names:
    """The same names for a model that lies in `module`, and not in `model`."""
    return {role: module + name[len("model") :] if name.startswith("model.") else name for role, name in names.items()}


LLAMA_NAMES = {
    "embedding": "model.embed_tokens.weight",
    "final_norm": "model.norm.weight",
    "head": "lm_head.weight",
    "attention_norm": LAYER + "input_layernorm.weight",
    "mlp_norm": LAYER + "post_attention_layernorm.weight",
    **{role: f"{LAYER}self_attn.{role}_proj.weight" for role in "qkvo"},
    **{f"{role}_bias": f"{LAYER}self_attn.{role}_proj.bias" for role in "qkvo"},
    **{f"{role}_norm": f"{LAYER}self_attn.{role}_norm.weight" for role in "qk"},
    **mlp_names("dense", "mlp"),
}
"""Llama's names, and those that its relatives give to their biases and to their norms of queries and keys."""
EXPERT_NAMES = {"router": LAYER + "mlp.gate.weight"} | mlp_names("expert", "mlp.experts.{expert}")
FUSED_EXPERT_NAMES = fused_expert_names("mlp.experts")
