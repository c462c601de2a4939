"""One rank's share of a LoRA adapter, attached to the frozen base in its stages."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from more_itertools import map_reduce
from torch import Tensor, nn
from torch.nn.utils.parametrize import register_parametrization

from megatron_rl.actor.low_rank import ExpertsLowRank, Factor, LinearLowRank, LowRank, MergedLowRank
from megatron_rl.actor.placement import VALUE_HEAD
from megatron_rl.actor.weights import ParameterSlice
from megatron_rl.runtime.run_spec import RunSpec
from moe.lora import Adapter, FactorReader, with_update
from moe.merge_error import MergeMeter
from moe.peft_reader import PeftReader
from moe.weights import Parameter

_ROUTERS = {"router": ("router", "weight"), "shared_experts.gate_weight": ("shared_experts", "gate_weight")}
"""The module and the attribute of each parameter that the target `router` covers."""


class RankAdapter:
    def __init__(self, stages: Sequence[GPTModel], base: Sequence[ParameterSlice], run_spec: RunSpec) -> None:
        """Attach the adapter, with its starting values. `base` are the slices that the stages hold."""
        assert run_spec.adapter
        self._adapter = run_spec.adapter
        layers = {layer.layer_number - 1: layer for stage in stages for layer in stage.decoder.layers}
        parameters = {part: each for each in run_spec.model.architecture.parameters() for part in each.parts}
        in_layers = [each for each in base if each.piece.part != VALUE_HEAD and each.piece.part.layer is not None]
        by_name = map_reduce(in_layers, lambda each: (each.piece.part.layer, parameters[each.piece.part].name))
        self._factors: list[Factor] = []
        for (number, _), held in by_name.items():
            parameter = parameters[held[0].piece.part]
            if not self._adapter.factors.keys().isdisjoint(parameter.parts):
                low_rank = _attach(layers[number], parameter, held, self._adapter)
                self._factors += [module for module in low_rank.modules() if isinstance(module, Factor)]
        self.slices = [each for factor in self._factors for each in factor.slices]
        self._by_start = {(each.piece.part, each.piece.rows.start): each for each in self.slices}
        read_factor = _starting_factors(self._adapter, run_spec)
        for each in self.slices:
            part, rows, columns, _ = each.piece
            each.values.copy_(read_factor(part)[rows, columns or slice(None)])

    def merged(self, base: ParameterSlice, meter: MergeMeter | None = None) -> Tensor:
        """A slice of the base with the adapter's update. The sum is made in fp32, and rounded once."""
        factors = self._adapter.factors.get(base.piece.part)
        if factors is None:
            return base.values
        weight = base.values
        a = self._by_start[factors.a, 0].values
        b = self._by_start[factors.b, base.piece.rows.start].values
        update = factors.update(a, b)
        merged = with_update(weight, update).to(weight.dtype)
        if meter:
            meter.add(weight, merged, update)
        return merged

    def copy_to_reference(self) -> None:
        """Make the reference model the base with the adapter as it is now."""
        for factor in self._factors:
            factor.reference = factor.weight.detach().clone()

    def clear_reference(self) -> None:
        """Make the reference model the base alone."""
        for factor in self._factors:
            factor.reference = None

    def reference_slices(self) -> list[ParameterSlice]:
        return [
            replace(each, parameter=factor.reference)
            for factor in self._factors
            if factor.reference is not None
            for each in factor.slices
        ]


def _attach(layer: nn.Module, parameter: Parameter, held: Sequence[ParameterSlice], adapter: Adapter) -> LowRank:
    name = parameter.name
    tensor_group = parallel_state.get_tensor_model_parallel_group()
    if name in _ROUTERS:
        module, attribute = _ROUTERS[name]
        merged = MergedLowRank(parameter, held, adapter, tensor_group)
        register_parametrization(layer.get_submodule(f"mlp.{module}"), attribute, merged, unsafe=True)
        return merged
    linear = layer.get_submodule(f"mlp.{name}" if "linear_fc" in name else f"self_attention.{name}")
    low_rank: LinearLowRank | ExpertsLowRank
    if parameter.expert is None:
        # A shared expert that overlaps the routed ones' all-to-all makes its exchanges outside its linear layers.
        overlaps = name.startswith("shared_experts.") and layer.get_submodule("mlp").shared_expert_overlap
        low_rank = LinearLowRank(parameter, held, adapter, tensor_group)
        linear.register_forward_hook(partial(low_rank.add_to, not overlaps))
    else:
        low_rank = ExpertsLowRank(parameter, held, adapter, parallel_state.get_expert_tensor_parallel_group())
        linear.register_forward_hook(low_rank.add_to)
    # Not in the linear layer, where Transformer Engine expects all parameters to have one type.
    layer.add_module("lora_" + name.replace(".", "_"), low_rank)
    return low_rank


def _starting_factors(adapter: Adapter, run_spec: RunSpec) -> FactorReader:
    if adapter.source:
        return PeftReader(adapter.source, run_spec.model).read_factor
    return partial(adapter.initial_factor, run_spec.config.trainer.seed)
