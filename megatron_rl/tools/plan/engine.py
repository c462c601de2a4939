"""What an engine keeps on each of its GPUs: its weights, its KV cache, and the states of its linear attention."""

import math
from dataclasses import dataclass

from megatron_rl.runtime.memory import Footprint
from megatron_rl.runtime.run_spec import RunSpec
from megatron_rl.trainer.engines import slot_plan
from moe.attention import Attention
from moe.fp8 import MODULE_OF_ROLE
from moe.grouped_query import GroupedQuery
from moe.weights import scales_shape

_FP32 = 4
_SWA_FULL_TOKENS_RATIO = 0.8
_MAMBA_FULL_MEMORY_RATIO = 0.9
"""These two are SGLang's defaults for the arguments of the same names."""
_STATES_WITH_PREFIX_CACHE = 5
"""SGLang sets up to this many states aside for each running request, so that it can cache those of prefixes."""


@dataclass(frozen=True, kw_only=True)
class EngineMemory:
    """Bytes are those on one of the engine's GPUs."""

    weight_bytes: int
    cache_bytes_a_token: int
    cache_tokens: int
    """Those of one attention replica."""
    state_bytes: int
    """The states of linear attention, for all sequences."""
    longest: int
    """The most tokens in a sequence."""
    sequences: int
    """How many such sequences it has room for, in all its replicas."""
    replicas: int = 1
    graph_bytes: int = 0
    """What the embedded engine's CUDA graphs keep for a step's intermediate results."""

    @property
    def total_bytes(self) -> int:
        return self.weight_bytes + self.cache_tokens * self.cache_bytes_a_token + self.state_bytes + self.graph_bytes


def embedded_memory(footprint: Footprint, prompt: int, longest: int, on_gpu: bool) -> EngineMemory:
    """The embedded engine's cache grows with its batch, and keeps the tokens that have left a window."""
    run_spec = footprint.run_spec
    rollout = run_spec.config.rollout
    layers = _attention_layers(run_spec)
    rows = min(rollout.max_batch, rollout.prompts * rollout.group_size)
    tokens = rows * rollout.max_new_tokens + math.ceil(rows / rollout.group_size) * prompt
    graph_bytes = 0
    if on_gpu and rollout.cuda_graphs:
        rows, tokens = slot_plan(run_spec.config)
        a_logit = max(_sampling_bytes(each.top_p, each.top_k) for each in (rollout, run_spec.config.evaluation))
        graph_bytes = rows * run_spec.model.architecture.vocab_size * a_logit
    return EngineMemory(
        weight_bytes=_weight_bytes(footprint),
        cache_bytes_a_token=run_spec.engine_dtype.itemsize * sum(layer.cached_values(1) for layer in layers),
        cache_tokens=tokens,
        state_bytes=rows * _FP32 * sum(layer.state_values(1) for layer in layers),
        longest=longest,
        sequences=rows,
        graph_bytes=graph_bytes,
    )


def _sampling_bytes(top_p: float, top_k: int | None) -> int:
    """What a decode step holds for each logit as it samples, which is its peak.

    The rehearsal sees 12, 18 and 35 bytes. The rest allows for the graphs of smaller batches, and for a sort's scratch.
    """
    if top_k is not None:
        return 28
    return 72 if top_p < 1 else 20


def server_memory(footprint: Footprint, static_bytes: float, longest: int) -> EngineMemory:
    """A server divides what its weights leave of `static_bytes` between the states and the cache."""
    run_spec = footprint.run_spec
    dp = run_spec.config.rollout.dp
    tp = run_spec.config.rollout.tp // dp
    layers = _attention_layers(run_spec)
    weights = _weight_bytes(footprint)
    free = max(0, static_bytes - weights)
    per_state = _FP32 * sum(layer.state_values(tp) for layer in layers)
    states, requests = _states_and_requests(run_spec, free, per_state) if per_state else (0, math.inf)
    cached = sum(_cached_share(run_spec, layer) * layer.cached_values(tp) for layer in layers)
    per_token = round(run_spec.engine_dtype.itemsize * cached)
    free -= states * per_state
    if free < 0:
        tokens = 0
    elif per_token:
        tokens = int(free / per_token)
    else:  # With only linear attention, tokens take no room.
        tokens = int(requests) * longest
    return EngineMemory(
        weight_bytes=weights,
        cache_bytes_a_token=per_token,
        cache_tokens=tokens,
        state_bytes=states * per_state,
        longest=longest,
        sequences=dp * int(min(tokens // longest, requests)),
        replicas=dp,
    )


def _attention_layers(run_spec: RunSpec) -> list[Attention]:
    return [spec.attention for spec in run_spec.model.architecture.layer_specs]


def _weight_bytes(footprint: Footprint) -> int:
    """Each GPU has all of what tensor parallelism does not split, such as routers and latent projections."""
    run_spec = footprint.run_spec
    rollout = run_spec.config.rollout
    values = sum(
        count / (rollout.tp if kind.is_split or kind.in_expert else 1)
        for layer in footprint.policy.weights.values()
        for kind, count in layer.items()
    )
    values += _values_in_each_replica(run_spec) * (rollout.dp - 1) / rollout.tp
    return math.ceil(run_spec.engine_dtype.itemsize * values - _saved_by_fp8(run_spec))


def _saved_by_fp8(run_spec: RunSpec) -> float:
    """The bytes that a server's GPU saves. The embedded engine only rounds its weights, and saves none."""
    if not run_spec.fp8_layout:
        return 0
    rollout = run_spec.config.rollout
    quantized = {part for name in run_spec.quantized for part in run_spec.model.table[name].parts}
    saved = 0.0
    for parameter in run_spec.model.architecture.parameters():
        for part, shape in parameter.parts.items():
            if part in quantized:
                in_replica = MODULE_OF_ROLE[part.role] in ("attention", "delta")
                ways = rollout.tp // rollout.dp if in_replica else rollout.tp
                whole = (run_spec.engine_dtype.itemsize - 1) * math.prod(shape) - _FP32 * math.prod(scales_shape(shape))
                saved += whole / ways if parameter.split else whole
    return saved


def _values_in_each_replica(run_spec: RunSpec) -> int:
    """What is split over a replica's GPUs, and not over all the server's: the attention and the embedding."""
    model = run_spec.model.architecture
    parameters = [each for layer in _attention_layers(run_spec) for each in layer.parameters(model.hidden_size)]
    attention = sum(math.prod(shape) for each in parameters if each.split for shape in each.shapes.values())
    has_own_head = run_spec.config.rollout.server_setting("enable_dp_lm_head") and not model.tied_head
    return attention + (2 if has_own_head else 1) * model.vocab_size * model.hidden_size


def _states_and_requests(run_spec: RunSpec, free: float, per_state: int) -> tuple[int, int]:
    """How many states SGLang makes room for, and how many requests can then run at once."""
    rollout = run_spec.config.rollout
    caches_prefixes = not rollout.server_setting("disable_radix_cache")
    if stated := rollout.server_number("max_mamba_cache_size"):
        states = int(stated) // rollout.dp
    elif caches_prefixes:
        ratio = rollout.server_number("mamba_full_memory_ratio") or _MAMBA_FULL_MEMORY_RATIO
        states = int(free * ratio / (1 + ratio) / per_state)
    else:
        states = int(rollout.server_number("max_running_requests") or rollout.max_batch) // rollout.dp
    return states, states // _STATES_WITH_PREFIX_CACHE if caches_prefixes else states


def _cached_share(run_spec: RunSpec, attention: Attention) -> float:
    """The share of the cache's tokens that a layer has room for. Only for gpt-oss does SGLang exploit a window."""
    has_own_pool = isinstance(attention, GroupedQuery) and attention.window and attention.sinks
    if not has_own_pool or run_spec.config.rollout.server_setting("disable_hybrid_swa_memory"):
        return 1
    return run_spec.config.rollout.server_number("swa_full_tokens_ratio") or _SWA_FULL_TOKENS_RATIO
