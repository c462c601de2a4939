"""A rank's memory, by part. Weights, gradients and optimizer state are exact, and the rest are estimates."""

import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, chain
from typing import NamedTuple

from megatron_rl.config.model import ParallelConfig
from megatron_rl.runtime.activations import Activations
from megatron_rl.runtime.layout import stage_layers
from megatron_rl.runtime.run_spec import RunSpec
from moe.weights import Part, part_shapes

BUCKET_BYTES = 256 << 20
"""Of the weight stream. A larger tensor travels alone."""
OFFLOAD_SLICE_VALUES = 1 << 25
"""With `optimizer.offload`, the values that are on the GPU at once."""
_FP32 = 4
_CUBLAS_BYTES = 160 << 20  # Transformer Engine's workspaces.
_SMALL_TENSORS_SHARE = 0.02  # Indices, rotary tables, the terms of the loss, and padding.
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
    run_spec: RunSpec
    ranks: int
    pack_tokens: int
    key_rows: float

    def of_ranks(self, parallel: ParallelConfig) -> list[dict[str, int]]:
        """The peak of the device's tensors, for each pipeline rank. A sharded optimizer's is the mean over replicas."""
        return [self._peak(parallel, rank, layers) for rank, layers in enumerate(self._layers_of_ranks(parallel))]

    def in_host_memory(self, parallel: ParallelConfig) -> list[int]:
        """What each pipeline rank keeps there: an offloaded optimizer, and all the rest while its engine runs."""
        sizes = []
        for rank, layers in enumerate(self._layers_of_ranks(parallel)):
            actor, critic = self._states(parallel, rank, layers)
            size = 0
            if self.run_spec.offload or self.run_spec.config.optimizer.offload:
                size += actor.masters + actor.moments + critic.masters + critic.moments
            if self.run_spec.offload:
                size += actor.weights + self._reference(actor) + critic.weights
            sizes.append(size)
        return sizes

    @property
    def weight_stream_bytes(self) -> int:
        largest = max(stored.size for stored in self.run_spec.model.table.values()) * self.run_spec.dtype.itemsize
        return _BUCKETS_IN_FLIGHT * max(BUCKET_BYTES, largest)

    def _layers_of_ranks(self, parallel: ParallelConfig) -> list[list[int]]:
        counts = stage_layers(parallel, self.run_spec.model.architecture.layers)
        stages = [range(end - count, end) for end, count in zip(accumulate(counts), counts, strict=True)]
        return [[*chain.from_iterable(stages[rank :: parallel.pp])] for rank in range(parallel.pp)]

    def _peak(self, parallel: ParallelConfig, rank: int, layers: list[int]) -> dict[str, int]:
        actor, critic = self._states(parallel, rank, layers)
        is_offloaded = self.run_spec.config.optimizer.offload
        parts = {
            "weights": actor.weights,
            "gradients": actor.gradients,
            "optimizer": 0 if is_offloaded else actor.masters + actor.moments,
            "reference": self._reference(actor),
            "critic": critic.weights + critic.gradients if is_offloaded else sum(critic),
        }
        workspace = self._workspace(parallel, rank, layers)
        if not self.run_spec.hardware.on_gpu:
            return parts | workspace
        if self.run_spec.offload:  # The critic's state wakes only for its own update, which has no output head.
            workspace["output head"] = max(0, workspace["output head"] - (parts["critic"] - critic.weights))
        # Each of these has the GPU to itself, so only what it needs beyond a pack counts.
        apart = [0 if self.run_spec.offload else self.weight_stream_bytes]
        if is_offloaded:  # Megatron makes the master weights on the GPU, and they then move.
            later = 0 if critic.weights else parts["reference"]
            apart += [max(actor.masters, critic.masters) - later, 3 * _FP32 * OFFLOAD_SLICE_VALUES]
        other = max(0, max(apart) - sum(workspace.values()))
        if self.run_spec.use_te:
            other += _CUBLAS_BYTES
        other += round(_SMALL_TENSORS_SHARE * (sum(parts.values()) + sum(workspace.values()) + other))
        return parts | workspace | {"other": other}

    def _reference(self, actor: _State) -> int:
        return actor.weights if self.run_spec.config.algorithm.needs_reference else 0

    def _states(self, parallel: ParallelConfig, rank: int, layers: list[int]) -> tuple[_State, _State]:
        """The actor's and the critic's. A critic has no output head."""
        actor = self._state(parallel, self._values(parallel, rank, layers, with_head=True))
        if self.run_spec.config.method.advantage != "gae":
            return actor, _State(0, 0, 0, 0)
        return actor, self._state(parallel, self._values(parallel, rank, layers, with_head=False))

    def _state(self, parallel: ParallelConfig, values: _Values) -> _State:
        size = self.run_spec.dtype.itemsize
        is_adam = self.run_spec.config.optimizer.name == "adamw"
        weights = sum(count * (_FP32 if kind == "router_bias" else size) for (kind, _), count in values.items())
        trained = {kind: count for (kind, trains), count in values.items() if trains and kind != "router_bias"}
        replicas = self.ranks // (parallel.tp * parallel.pp), self.ranks // (parallel.etp * parallel.ep * parallel.pp)
        is_sharded = is_adam and parallel.distributed_optimizer is not False
        optimized = sum(count / (replicas[kind == "expert"] if is_sharded else 1) for kind, count in trained.items())
        masters = round(_FP32 * optimized) if size < _FP32 else 0
        moments = round(2 * _FP32 * optimized) if is_adam else 0
        return _State(weights, _FP32 * sum(trained.values()), masters, moments)

    @cached_property
    def _layers(self) -> dict[int | None, _Values]:
        layers: dict[int | None, _Values] = {}
        for part, shape in part_shapes(self.run_spec.model.architecture).items():
            kind = (
                "expert" if part.expert is not None else "whole" if part.role.endswith(("norm", "router")) else "tensor"
            )
            kind = part.role if part.role == "router_bias" or part.layer is None else kind
            layers.setdefault(part.layer, Counter())[kind, part not in self.run_spec.frozen] += math.prod(shape)
        return layers

    def _layer_values(self, parallel: ParallelConfig, layers: list[int]) -> _Values:
        values: _Values = Counter()
        ways = {"tensor": parallel.tp, "expert": parallel.ep * parallel.etp}
        for layer in layers:
            values.update({key: count // ways.get(key[0], 1) for key, count in self._layers[layer].items()})
        return values

    def _values(self, parallel: ParallelConfig, rank: int, layers: list[int], with_head: bool) -> _Values:
        model = self.run_spec.model.architecture
        values = self._layer_values(parallel, layers)
        ends = {"embedding"} if rank == 0 else set()
        if rank == parallel.pp - 1:
            ends.add("final_norm")
            if with_head:
                ends.add("embedding" if model.tied_head else "head")
        for role in ends:
            rows = 1 if role == "final_norm" else math.ceil(model.vocab_size / parallel.tp)
            values[role, Part(role) not in self.run_spec.frozen] += rows * model.hidden_size
        return values

    def _workspace(self, parallel: ParallelConfig, rank: int, layers: list[int]) -> dict[str, int]:
        pack = Activations(self.run_spec, parallel, self.pack_tokens, self.key_rows)
        kept, remade = self._kept_and_remade(parallel, [pack.saved(layer) for layer in layers], pack.hidden_states)
        # A stage keeps the packs whose gradients have yet to come back.
        waiting = parallel.pp - rank if parallel.vpp == 1 else parallel.pp + (parallel.pp - 1 - 2 * rank) / parallel.vpp
        in_layers = remade + max(map(pack.scratch, layers))
        head = pack.head() if rank == parallel.pp - 1 else 0
        if not self.run_spec.hardware.on_gpu:
            return {"activations": round(waiting * kept + in_layers), "output head": round(head)}
        kept += 2 * parallel.vpp * pack.hidden_states  # A stage's output, and that of its last norm or its gradient.
        if rank == 0:
            in_layers = max(in_layers, pack.embedding_gradient + 2 * parallel.tp * pack.hidden_states)
        if parallel.pp == 1 and self.run_spec.model.architecture.tied_head:
            # The head's gradient waits for the embedding's, to which autograd adds it.
            in_layers = max(in_layers + pack.embedding_gradient, 3 * pack.embedding_gradient)
        fp8 = self._fp8_weights(parallel, layers)
        # The head's scratch tensors are gone before the layers' are made.
        return {"activations": round(waiting * kept + in_layers + fp8), "output head": round(max(0, head - in_layers))}

    def _kept_and_remade(self, parallel: ParallelConfig, saved: list[float], inputs: float) -> tuple[float, float]:
        """What a pack's forward pass keeps of these layers, and the most that recomputation then makes at once."""
        config = self.run_spec.config
        options = config.model.megatron
        count = config.model.megatron.recompute_num_layers or 1
        if options.recompute_granularity == "selective" or not (
            options.recompute_granularity or config.trainer.recompute
        ):
            return sum(saved), 0
        if options.recompute_method == "block":  # Only a stage's first layers.
            count = min(len(saved), count * parallel.vpp)
            return count * inputs + sum(saved[count:]), max(saved) if count == len(saved) else 0
        return math.ceil(len(saved) / count) * inputs, min(count, len(saved)) * max(saved)

    def _fp8_weights(self, parallel: ParallelConfig, layers: list[int]) -> int:
        """During a pass each matrix has two FP8 copies, by rows and by columns."""
        return 2 * self._layer_values(parallel, layers).total() if self.run_spec.config.model.megatron.fp8 else 0
