"""FP8 rollouts on SGLang: which tensors a server holds in FP8, the arguments that say so, and what cannot work."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from moe.architecture import Experts
from moe.errors import InputError, ModelError
from moe.folder import ModelFolder
from moe.fp8 import MODULE_OF_ROLE, projections
from moe.grouped_query import GroupedQuery
from moe.weights import BLOCK
from rollout.sglang.fp8_corrections import FP8_FIELD
from rollout.sglang.model import RANDOM_WEIGHTS
from rollout.sglang.overrides import family_name

type Capability = tuple[int, int]

_KEY = "rollout.quantization=fp8"
_WITHOUT = "Set rollout.quantization=null, or try FP8's rounding with rollout.engine=embedded"
_FIRST_WITH_FP8 = (8, 9)
_HOPPER = 9
# SGLang leaves a layer unquantised if its path has one of these in it. Some families name a module in their own way.
_PATHS = {
    "attention": ("self_attn", "attention"),
    "delta": ("linear_attn",),
    "shared": ("shared_expert", "shared_experts"),
}
_NEVER_QUANTIZED = ("kv_b_proj", "in_proj_ba", "in_proj_b", "in_proj_a", "mlp.gate", "lm_head", "vision_tower")


@dataclass(frozen=True)
class Fp8Layout:
    """A model on a server of `tp` GPUs. A GPU's slice of an FP8 matrix must be made of whole blocks."""

    model: ModelFolder
    tp: int = 1
    ep: int = 1
    dp: int = 1

    @cached_property
    def unquantized_modules(self) -> frozenset[str]:
        """The kinds of module whose slices would cut through blocks. They keep the server's own type."""
        model = self.model.architecture
        modules = set()
        for spec in set(model.layer_specs):
            for parameter in spec.parameters(model.hidden_size):
                for role, shape in parameter.shapes.items():
                    if role not in MODULE_OF_ROLE:
                        continue
                    ways = self._ways(role, spec.attention)
                    rows = BLOCK * (ways if parameter.split == "rows" else 1)
                    columns = BLOCK * (ways if parameter.split == "columns" else 1)
                    # `kv_down` is never split, and comes last in SGLang's fused matrix. So its last block may be short.
                    if shape[1] % columns or (shape[0] % rows and role != "kv_down"):
                        modules.add(MODULE_OF_ROLE[role])
        return frozenset(modules)

    @cached_property
    def quantized(self) -> frozenset[str]:
        """The names of the tensors that the server takes in FP8."""
        return projections(self.model.table, without=self.unquantized_modules)

    def require_servable(self) -> None:
        """Refuse a model or a layout in which the bulk of the weights could not be FP8."""
        source = self.model.source
        model = self.model.architecture
        family = family_name(self.model)
        if family == "GptOss":
            raise ModelError(f"{_KEY} cannot serve {source}: SGLang's {family} loads no FP8 experts. {_WITHOUT}")
        width = model.experts.width if model.experts else model.layer_specs[0].mlp.width
        matrices = "experts" if model.experts else "MLPs"
        for size, what in ((model.hidden_size, "hidden size"), (width, f"{matrices}' width")):
            if size % BLOCK:
                raise ModelError(
                    f"{_KEY} cannot serve {source}: its {what} of {size} is no multiple of FP8's blocks of {BLOCK}. "
                    + _WITHOUT
                )
        ways = self.tp // self.ep if model.experts else self.tp
        if width % (BLOCK * ways):
            remedy = f"Choose a rollout.tp that divides {width // BLOCK}"
            if model.experts:
                remedy = f"Set rollout.ep={self.tp}, or so that rollout.tp / rollout.ep divides {width // BLOCK}"
            raise ModelError(
                f"{_KEY} needs each GPU's slice of the {matrices} to be a multiple of {BLOCK} wide, and this layout "
                f"cuts their width of {width} into {ways}. {remedy}"
            )

    def quantization_config(self) -> dict[str, Any]:
        """The section with which an FP8 checkpoint of these tensors would describe itself."""
        modules = self.unquantized_modules
        ignored = [*_NEVER_QUANTIZED, *(path for module in sorted(modules) for path in _PATHS.get(module, ()))]
        if "dense" in modules:
            specs = enumerate(self.model.architecture.layer_specs)
            ignored += [f"layers.{layer}.mlp" for layer, spec in specs if not isinstance(spec.mlp, Experts)]
        return {
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            "weight_block_size": [BLOCK, BLOCK],
            "ignored_layers": ignored,
        }

    def settings(self, unquantized: dict[str, Any]) -> dict[str, Any]:
        """A server's fixed arguments, given those that it would have without FP8. Only a sync can fill it."""
        overrides = unquantized.get("json_model_override_args", {})
        overrides = overrides | {"quantization_config": self.quantization_config(), FP8_FIELD: True}
        settings = unquantized | RANDOM_WEIGHTS | {"quantization": "fp8", "json_model_override_args": overrides}
        if "shared" in self.unquantized_modules:  # Fused, it would be one more of the FP8 experts.
            settings["disable_shared_experts_fusion"] = True
        return settings

    def _ways(self, role: str, attention: Any) -> int:
        """Into how many slices SGLang cuts a part, if it cuts it at all."""
        if MODULE_OF_ROLE[role] == "expert":
            return self.tp // self.ep
        if MODULE_OF_ROLE[role] in ("dense", "shared"):
            return self.tp
        if isinstance(attention, GroupedQuery) and role in ("k", "v"):  # With too few heads, GPUs share them.
            return min(self.tp // self.dp, attention.kv_heads)
        return self.tp // self.dp


def kernel_defaults(capability: Capability | None) -> dict[str, Any]:
    """Kernels that use the weights as a sync leaves them. The capability is None for an unknown GPU.

    After Hopper, SGLang would choose kernels for which it requantises or rearranges the weights once they are loaded.
    """
    if capability and capability[0] == _HOPPER:
        return {}
    return {"fp8_gemm_backend": "triton", "moe_runner_backend": "triton"}


def require_fp8_gpu(name: str, capability: Capability, server_setting: Callable[[str], Any]) -> None:
    """Refuse a GPU, or the user's choice of kernels on it, with which a server could not take a sync."""
    if capability < _FIRST_WITH_FP8:
        raise InputError(
            f"{_KEY} needs a GPU with FP8 arithmetic, such as an L40S, H100 or B200, and the {name} has none. "
            + _WITHOUT
        )
    if capability[0] <= _HOPPER:
        return
    for key, refused in (("fp8_gemm_backend", ("auto", "deep_gemm")), ("moe_runner_backend", ("deep_gemm",))):
        if server_setting(key) in refused:
            raise InputError(
                f"rollout.server_args: with {key}={server_setting(key)} on a {name}, SGLang requantises the weights "
                f"to scales that are powers of two, and can then take no sync of {_KEY}. Leave {key} unset"
            )
