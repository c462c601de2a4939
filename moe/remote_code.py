"""Decides which model folders get our modeling file. transformers has no class of its own for an upcycled model."""

from pathlib import Path
from typing import Any

from moe.families.ling_lite import LingLite

MODELING_FILE = Path(__file__).with_name("modeling_upcycled_moe.py")
AUTO_MAP = {
    "AutoConfig": f"{MODELING_FILE.stem}.BailingMoeConfig",
    "AutoModel": f"{MODELING_FILE.stem}.BailingMoeModel",
    "AutoModelForCausalLM": f"{MODELING_FILE.stem}.{LingLite.class_name}",
}


def needs_modeling_file(config: dict[str, Any]) -> bool:
    """Whether this `config.json` names no code of its own, and describes a model that the modeling file computes."""
    if config.get("auto_map") or config.get("architectures") != [LingLite.class_name]:
        return False
    ling = LingLite.model_validate(config)
    rope = ling.rope()
    # We have defaults for these two, and transformers has none.
    if rope.rope_type == "llama3" and not {"low_freq_factor", "high_freq_factor"} <= rope.model_fields_set:
        return False
    return not (ling.first_k_dense_replace or ling.norm_head or ling.tie_word_embeddings) and ling.experts().normalize
