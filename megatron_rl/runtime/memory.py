"""A rank's memory, by use. Weights, gradients and optimizer state are exact, and the rest are estimates."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, chain, pairwise
from typing import NamedTuple

from megatron_rl.config.model import ParallelConfig
from megatron_rl.runtime.activations import Activations, PackShape
from megatron_rl.runtime.layout import stage_layers
from megatron_rl.runtime.run_spec import RunSpec
from moe.weights import Part

BUCKET_BYTES = 256 << 20
"""The size of a bucket of the weight stream. A larger tensor goes alone."""
OFFLOAD_SLICE_VALUES = 1 << 25
"""With `optimizer.offload`, the values that are on the GPU at once."""
_FP32 = 4
_CUBLAS_BYTES = 160 << 20  # Transformer Engine's workspaces.
_UNGROUPED_CUBLAS_BYTES = 32 << 20  # In a dense model or with model.freeze, it has none for grouped products.
_SMALL_TENSORS_FRACTION = 0.02  # Indices, rotary tables, the terms of the loss, and padding.
_BUCKETS_IN_FLIGHT = 5  # Two that the engine may still be loading, and one as pieces, assembled and flattened.

type _Values = Counter[tuple[str, bool]]
"""Counts of values, by how ranks split them and whether they train."""


class _State(NamedTuple):
    """Bytes of one model in training."""

    weights: int
    gradients: int
    masters: int
    moments: int


@dataclass(frozen=True)
class Footprint:
    """A run's memory, under any layout of its ranks."""

    run_spec: RunSpec
    ranks: int
    pack: PackShape

    def of_ranks(self, parallel: ParallelConfig) -> list["RankFootprint"]:
        """One footprint for each pipeline rank."""
        return [RankFootprint(self, parallel, rank) for rank in range(parallel.pp)]

    @property
    def weight_stream_bytes(self) -> int:
        largest = max(stored.size for stored in self.run_spec.model.table.values()) * self.run_spec.dtype.itemsize
        return _BUCKETS_IN_FLIGHT * max(BUCKET_BYTES, largest)

    @cached_property
    def layer_values(self) -> dict[int | None, _Values]:
        """The values in each whole layer."""
        layers = defaultdict[int | None, _Values](Counter)
        for parameter in self.run_spec.model.architecture.parameters():
            for part, shape in parameter.parts.items():
                kind = "tensor" if parameter.split else part.role
                if part.expert is not None:
                    kind = "expert"
                layers[part.layer][kind, part not in self.run_spec.frozen] += math.prod(shape)
        return layers


class RankFootprint:
    """The memory of one pipeline rank. A sharded optimizer's is the mean over replicas."""

    def __init__(self, run: Footprint, parallel: ParallelConfig, rank: int) -> None:
        self._run = run
        self._run_spec = run.run_spec
        self._config = run.run_spec.config
        self._model = run.run_spec.model.architecture
        self._parallel = parallel
        self._rank = rank
        ends = accumulate(stage_layers(parallel, self._model.layers), initial=0)
        stages = [range(*bounds) for bounds in pairwise(ends)]
        self._layers = list(chain(*stages[rank :: parallel.pp]))
        self._values: _Values = Counter()
        ways = {"tensor": parallel.tp, "expert": parallel.ep * parallel.etp}
        for layer in self._layers:
            self._values.update({key: count // ways.get(key[0], 1) for key, count in run.layer_values[layer].items()})
        self._actor = self._state(with_head=True)
        self._critic = self._state(with_head=False) if self._config.method.advantage == "gae" else _State(0, 0, 0, 0)
        self._reference = self._actor.weights if self._config.algorithm.needs_reference else 0

    def host_bytes(self) -> int:
        """What the rank keeps in host memory: an offloaded optimizer, and all the rest while its engine runs."""
        size = 0
        if self._run_spec.offload or self._config.optimizer.offload:
            size += sum(state.masters + state.moments for state in (self._actor, self._critic))
        if self._run_spec.offload:
            size += self._actor.weights + self._reference + self._critic.weights
        return size

    def peak(self) -> dict[str, int]:
        """The peak of the device's tensors, by use."""
        run_spec = self._run_spec
        actor = self._actor
        critic = self._critic
        is_offloaded = self._config.optimizer.offload
        sizes = {
            "weights": actor.weights,
            "gradients": actor.gradients,
            "optimizer": 0 if is_offloaded else actor.masters + actor.moments,
            "reference": self._reference,
            "critic": critic.weights + critic.gradients if is_offloaded else sum(critic),
        }
        activations, head = map(round, self._activations_and_head())
        if run_spec.hardware.on_gpu and run_spec.offload:
            # The critic's state returns to the GPU only for its own update, which has no output head.
            head = max(0, head - (sizes["critic"] - critic.weights))
        sizes |= {"activations": activations, "output head": head}
        if not run_spec.hardware.on_gpu:
            return sizes
        # None of these runs beside a pack, so only what it needs beyond a pack counts.
        transients = [0 if run_spec.offload else self._run.weight_stream_bytes]
        if is_offloaded:  # Megatron makes the master weights on the GPU, and they then move.
            built_later = 0 if critic.weights else self._reference
            transients += [max(actor.masters, critic.masters) - built_later, 3 * _FP32 * OFFLOAD_SLICE_VALUES]
        other = max(0, max(transients) - activations - head)
        if run_spec.use_te:
            is_grouped = self._config.model.megatron.moe_grouped_gemm or not self._config.model.freeze
            other += _CUBLAS_BYTES if is_grouped and self._model.experts else _UNGROUPED_CUBLAS_BYTES
        return sizes | {"other": other + round(_SMALL_TENSORS_FRACTION * (sum(sizes.values()) + other))}

    def _state(self, with_head: bool) -> _State:
        """The actor's state, or without an output head the critic's."""
        parallel = self._parallel
        values = self._values.copy()
        roles = {"embedding"} if self._rank == 0 else set()
        if self._rank == parallel.pp - 1:
            roles.add("final_norm")
            if with_head:
                roles.add("embedding" if self._model.tied_head else "head")
        for role in roles:
            rows = 1 if role == "final_norm" else math.ceil(self._model.vocab_size / parallel.tp)
            values[role, Part(role) not in self._run_spec.frozen] += rows * self._model.hidden_size
        size = self._run_spec.dtype.itemsize
        weights = sum(count * (_FP32 if kind == "router_bias" else size) for (kind, _), count in values.items())
        trained = {kind: count for (kind, trains), count in values.items() if trains and kind != "router_bias"}
        trained_values = sum(trained.values())
        optimized: float = trained_values
        is_adam = self._config.optimizer.name == "adamw"
        is_sharded = parallel.distributed_optimizer
        if is_sharded == "auto":
            is_sharded = self._run.ranks > parallel.tp * parallel.pp
        if is_adam and is_sharded:
            in_experts = trained.get("expert", 0)
            in_replica = (trained_values - in_experts) * parallel.tp + in_experts * parallel.etp * parallel.ep
            optimized = in_replica * parallel.pp / self._run.ranks
        masters = round(_FP32 * optimized) if size < _FP32 else 0
        hardware = self._run_spec.hardware
        moments = 0
        if is_adam:
            moments = 2
        elif hardware.transformer_engine or hardware.apex:
            moments = 1  # Megatron prefers these libraries' SGD, which makes its buffer even for a momentum of 0.
        return _State(weights, _FP32 * trained_values, masters, round(moments * _FP32 * optimized))

    def _activations_and_head(self) -> tuple[float, float]:
        parallel = self._parallel
        rank = self._rank
        pack = Activations(self._run_spec, parallel, self._run.pack, experts_train=self._values["expert", True] > 0)
        specs = [self._model.layer_specs[layer] for layer in self._layers]
        saved = [pack.saved(spec) for spec in specs]
        kept, recomputed = self._kept_and_recomputed(saved, pack.hidden_states)
        # A stage keeps the packs whose gradients have yet to come back.
        waiting = parallel.pp - rank if parallel.vpp == 1 else parallel.pp + (parallel.pp - 1 - 2 * rank) / parallel.vpp
        in_layers = max(map(pack.scratch, specs))
        if recomputed:  # One layer may save the most, and another need the most scratch memory.
            in_layers = recomputed - max(saved) + max(pack.saved(spec) + pack.scratch(spec) for spec in specs)
        head = pack.head() if rank == parallel.pp - 1 else 0
        if not self._run_spec.hardware.on_gpu:
            return waiting * kept + in_layers, head
        kept += 2 * parallel.vpp * pack.hidden_states  # A stage's output, and that of its last norm or its gradient.
        if rank == 0:
            in_layers = max(in_layers, pack.embedding_gradient + 2 * parallel.tp * pack.hidden_states)
        if parallel.pp == 1 and self._model.tied_head:
            # The head's gradient waits for the embedding's, to which autograd adds it.
            in_layers = max(in_layers + pack.embedding_gradient, 3 * pack.embedding_gradient)
        # During a pass each matrix has two FP8 copies, by rows and by columns.
        fp8 = 2 * self._values.total() if self._config.model.megatron.fp8 else 0
        # The head's scratch tensors are gone before the layers' are made.
        return waiting * kept + in_layers + fp8, max(0, head - in_layers)

    def _kept_and_recomputed(self, saved: list[float], inputs: float) -> tuple[float, float]:
        """What a pack's forward pass keeps of these layers, and the most that recomputation then makes at once."""
        options = self._config.model.megatron
        granularity = options.recompute_granularity
        count = options.recompute_num_layers or 1
        if granularity == "selective" or not (granularity or self._config.trainer.recompute):
            return sum(saved), 0
        if options.recompute_method == "block":  # Only a stage's first layers.
            count = min(len(saved), count * self._parallel.vpp)
            return count * inputs + sum(saved[count:]), max(saved) if count == len(saved) else 0
        return math.ceil(len(saved) / count) * inputs, min(count, len(saved)) * max(saved)
