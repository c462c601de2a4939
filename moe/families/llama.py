"""Llama 2 and 3, models that reuse their class, such as SmolLM2, and Mistral, which adds a sliding window."""

from moe.families.base import Family


class Llama(Family):
    class_name = "LlamaForCausalLM"
    model_types = ("llama", "mistral", "ministral")  # Some converted models carry both families' names.
    other_layer_types = ("sliding_attention",)

    model_type: str | None = "llama"
    sliding_window: int | None = 4096

    def window(self, layer: int) -> int | None:
        is_mistral = self.model_type in ("mistral", "ministral")
        return self.sliding_window if is_mistral and self.has_type(layer, "sliding_attention", default=True) else None


class Mistral(Llama):
    class_name = "MistralForCausalLM"

    model_type: str | None = "mistral"
