"""Llama 2 and 3, and models that reuse their class, such as SmolLM2."""

from typing import Literal, Self

from pydantic import model_validator

from moe.families.base import Family


class Llama(Family):
    class_name = "LlamaForCausalLM"

    model_type: Literal["llama", "mistral"] = "llama"
    sliding_window: int | None = 4096

    @model_validator(mode="after")
    def _mistral_has_no_window(self) -> Self:
        """Mistral is Llama with a sliding window, and some converted models carry both names."""
        window = self.sliding_window
        if self.model_type == "mistral" and window is not None and window < self.max_position_embeddings:
            raise ValueError(f"model_type is 'mistral', and its sliding_window of {window} is not implemented")
        return self
