"""Prints a plan."""

from collections.abc import Iterator
from typing import Any

_GIB = 2**30
_SHOWN_LAYOUTS = 8
_NAME_WIDTH = 12


def describe(plan: dict[str, Any]) -> Iterator[str]:
    """The lines that show one plan's figures."""
    yield f"Parameters: {plan['parameters']:,}, with {plan['active_parameters']:,} active"
    if adapter := plan.get("adapter_parameters"):
        yield f"LoRA's adapter: {adapter:,} parameters"
    if "ranks" in plan:
        yield from _describe_job(plan)
    yield from (f"Warning: {warning}" for warning in plan["warnings"])
    yield from (f"It does not fit: {problem}" for problem in plan["problems"])
    if plan["fits"]:
        yield "It fits."


def _describe_job(plan: dict[str, Any]) -> Iterator[str]:
    size = "1 rank" if plan["ranks"] == 1 else f"{plan['ranks']} ranks"
    yield f"Trainer: {size}, {_layout(plan['layout'])}, packs of {plan['pack_tokens']:,} tokens"
    if ranks := plan["bytes_by_pipeline_rank"]:
        yield "Memory of a rank, in GiB, by pipeline stage:" if len(ranks) > 1 else "Memory of a rank, in GiB:"
        uses = dict.fromkeys(part for rank in ranks for part in rank)
        width = max(_NAME_WIDTH, *map(len, uses))
        for part in uses:
            yield f"  {part:{width}}" + "".join(f"{rank.get(part, 0) / _GIB:8.2f}" for rank in ranks)
        yield f"  {'total':{width}}" + "".join(f"{sum(rank.values()) / _GIB:8.2f}" for rank in ranks)
    if host := plan["host_bytes_a_node"]:
        parts = ", ".join(f"{part} {size / _GIB:.0f}" for part, size in host.items())
        yield f"Host memory of a node: {sum(host.values()) / _GIB:.0f} GiB ({parts})"
    if engine := plan["engine"]:
        states = f" and {_gib(engine['state_bytes'])} of linear attention's states" if engine["state_bytes"] else ""
        replicas = f" in each of {engine['replicas']} replicas" if engine["replicas"] > 1 else ""
        yield (
            f"An engine: {_gib(engine['weight_bytes'])} of weights{states} on each GPU. Its KV cache holds "
            f"{engine['cache_tokens']:,} tokens{replicas}, and it has room for {engine['sequences']:,} whole sequences"
        )
    step = plan["step"]
    routes = f", and their routes {_gib(step['route_bytes'])}" if step["route_bytes"] else ""
    yield (
        f"A step's samples: {step['responses']:,} responses of {step['response_tokens']:,} tokens "
        f"take {_gib(step['sample_bytes'])}{routes}"
    )
    seconds = step["training_seconds_at_peak"]
    at_peak = f", or {seconds:.3g} s at the GPUs' peak" if seconds else ""
    yield f"A step's training: {step['trained_tokens']:,} tokens, {step['training_flops']:.3g} FLOPs{at_peak}"
    if step["other_flops"]:
        yield f"Recomputation and the other models' passes: {step['other_flops']:.3g} FLOPs more"
    yield f"A checkpoint: {_gib(plan['checkpoint_bytes'])}"
    layouts = plan["layouts_that_fit"]
    yield f"Layouts that fit: {len(layouts)}. These split the least:" if layouts else "Layouts that fit: 0"
    yield from (f"  {_layout(layout):32}{_gib(layout['bytes'])}" for layout in layouts[:_SHOWN_LAYOUTS])


def _layout(sizes: dict[str, int]) -> str:
    return " ".join(f"{name}={sizes[name]}" for name in ("tp", "pp", "cp", "ep"))


def _gib(size: int) -> str:
    return f"{size / _GIB:.2f} GiB"
