"""A rank's memory, by part. Weights, gradients and optimizer state are exact, and the rest are estimates."""

import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, chain

from megatron_rl.blueprint import Blueprint
from megatron_rl.config.model import ParallelConfig
from megatron_rl.layout import stage_layers
from megatron_rl.sizing.activations import head_bytes, layer_bytes, stacked_expert_bytes
from moe.weights import Part, part_shapes

_FP32 = 4
_IN_BACKWARD = 0.25  # The gradients in one layer, next to what it has saved.


@dataclass(frozen=True)
class Footprint:
    blueprint: Blueprint
    ranks: int
    pack_tokens: int
    key_rows: float

    def of_ranks(self, parallel: ParallelConfig) -> list[dict[str, int]]:
        """Bytes, for each pipeline rank. A sharded optimizer's are the mean over its replicas."""
        counts = stage_layers(parallel, self.blueprint.model.architecture.layers)
        stages = [range(end - count, end) for end, count in zip(accumulate(counts), counts, strict=True)]
        held = [[*chain.from_iterable(stages[rank :: parallel.pp])] for rank in range(parallel.pp)]
        return [self._state(parallel, *pair) | self._workspace(parallel, *pair) for pair in enumerate(held)]

    @cached_property
    def _layers(self) -> dict[int | None, Counter[tuple[str, bool]]]:
        """Each layer's values, by how ranks split them and whether they train."""
        layers: dict[int | None, Counter[tuple[str, bool]]] = {}
        for part, shape in part_shapes(self.blueprint.model.architecture).items():
            kind = (
                "expert" if part.expert is not None else "whole" if part.role.endswith(("norm", "router")) else "tensor"
            )
            kind = part.role if part.role == "router_bias" or part.layer is None else kind
            layers.setdefault(part.layer, Counter())[kind, part not in self.blueprint.frozen] += math.prod(shape)
        return layers

    def _state(self, parallel: ParallelConfig, rank: int, layers: list[int]) -> dict[str, int]:
        blueprint, config = self.blueprint, self.blueprint.config
        values, size = self._values(parallel, rank, layers), blueprint.dtype.itemsize
        weights = sum(count * (_FP32 if kind == "router_bias" else size) for (kind, _), count in values.items())
        trained = {kind: count for (kind, trains), count in values.items() if trains and kind != "router_bias"}
        replicas = self.ranks // (parallel.tp * parallel.pp), self.ranks // (parallel.etp * parallel.ep * parallel.pp)
        is_sharded = config.optimizer.name == "adamw" and parallel.distributed_optimizer is not False
        optimized = sum(count / (replicas[kind == "expert"] if is_sharded else 1) for kind, count in trained.items())
        copies = (size < _FP32) + 2 * (config.optimizer.name == "adamw")  # Master weights, and Adam's moments.
        state = {"weights": weights, "gradients": _FP32 * sum(trained.values())}
        state["optimizer"] = round(_FP32 * copies * optimized)
        others = {"reference": weights * config.algorithm.needs_reference}
        return state | others | {"critic": sum(state.values()) * (config.method.advantage == "gae")}

    def _values(self, parallel: ParallelConfig, rank: int, layers: list[int]) -> Counter[tuple[str, bool]]:
        model, values = self.blueprint.model.architecture, Counter[tuple[str, bool]]()
        ways = {"tensor": parallel.tp, "expert": parallel.ep * parallel.etp}
        for layer in layers:
            values.update({key: count // ways.get(key[0], 1) for key, count in self._layers[layer].items()})
        ends = {"embedding"} if rank == 0 else set()
        ends |= {"final_norm", "embedding" if model.tied_head else "head"} if rank == parallel.pp - 1 else set()
        for role in ends:
            rows = 1 if role == "final_norm" else math.ceil(model.vocab_size / parallel.tp)
            values[role, Part(role) not in self.blueprint.frozen] += rows * model.hidden_size
        return values

    def _workspace(self, parallel: ParallelConfig, rank: int, layers: list[int]) -> dict[str, int]:
        blueprint, config = self.blueprint, self.blueprint.config
        model, tokens = blueprint.model.architecture, self.pack_tokens / parallel.cp
        each = [
            tokens * layer_bytes(blueprint, parallel, layer, self.key_rows)
            + stacked_expert_bytes(blueprint, parallel, layer)
            for layer in layers
        ]
        # A stage keeps the packs whose gradients have yet to come back.
        waiting = parallel.pp - rank if parallel.vpp == 1 else parallel.pp + (parallel.pp - 1 - 2 * rank) / parallel.vpp
        options, inputs = config.model.megatron, tokens / parallel.tp * model.hidden_size * blueprint.dtype.itemsize
        kept, remade, count = sum(each), 0.0, options.recompute_num_layers or 1
        if (options.recompute_granularity or "full" * config.trainer.recompute) == "full":
            if options.recompute_method == "block":  # Only a stage's first layers.
                count = min(len(each), count * parallel.vpp)
                kept, remade = count * inputs + sum(each[count:]), max(each) * (count == len(each))
            else:
                kept, remade = math.ceil(len(each) / count) * inputs, min(count, len(each)) * max(each)
        activations = waiting * kept + remade + _IN_BACKWARD * max(each)
        logits = head_bytes(blueprint, parallel, tokens) if rank == parallel.pp - 1 else 0
        return {"activations": round(activations), "output head": round(logits)}
