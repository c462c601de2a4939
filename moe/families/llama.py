"""Llama 2 and 3, and models that reuse their class, such as SmolLM2."""

from moe.families.base import Family


class Llama(Family):
    class_name = "LlamaForCausalLM"
