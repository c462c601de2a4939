"""The sliding windows of Qwen2, Qwen2-MoE and dense Qwen3."""

from moe.errors import ModelError
from moe.families.base import Family


class QwenWindows(Family):
    other_layer_types = ("sliding_attention",)

    use_sliding_window: bool = False
    sliding_window: int | None = 4096
    max_window_layers: int | None = 28

    def slides_by_default(self, layer: int) -> bool:
        return layer >= (self.max_window_layers or 0)

    def window(self, layer: int) -> int | None:
        window = self.sliding_window if self.use_sliding_window else None
        if not self.has_type(layer, "sliding_attention", default=window is not None and self.slides_by_default(layer)):
            return None
        if window is None:
            raise ModelError("layer_types has sliding_attention, which needs use_sliding_window and a sliding_window")
        return window
