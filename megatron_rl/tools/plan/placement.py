"""Whether a job's engines fit its nodes, and which of its GPUs would sit idle."""

from collections.abc import Iterator

from megatron_rl.config import Config


def placement_problems(config: Config, ranks: int) -> Iterator[str]:
    rollout = config.rollout
    cluster = config.cluster
    if not (rollout.starts_servers and cluster.gpus_per_node):
        return
    if rollout.tp > cluster.gpus_per_node:
        yield (
            f"an engine with rollout.tp={rollout.tp} fits no node: its GPUs must share one, "
            f"and cluster.gpus_per_node is {cluster.gpus_per_node}"
        )
        return
    # torchrun starts the same number of ranks on each node, and Ray fills one node after another.
    usable = cluster.gpus_per_node
    if rollout.placement == "colocated" and config.launcher.name != "ray":
        usable = ranks // cluster.nodes
    room = cluster.nodes * (usable // rollout.tp)
    if rollout.placement == "colocated":
        room = min(room, ranks // rollout.tp)
    if rollout.engines > room:
        yield (
            f"rollout.engines={rollout.engines} with rollout.tp={rollout.tp} do not fit {ranks} trainer ranks on "
            f"nodes of {cluster.gpus_per_node} GPUs. There is room for {room}"
        )


def idle_gpus(config: Config, ranks: int, responses_an_update: int) -> Iterator[str]:
    rollout = config.rollout
    parallel = config.parallel
    gpus = config.cluster.nodes * config.cluster.gpus_per_node
    is_apart = rollout.starts_servers and rollout.placement == "disaggregated"
    engine_gpus = rollout.engines * rollout.tp
    if (unused := gpus - ranks - (engine_gpus if is_apart else 0)) > 0:
        yield f"{unused} of the {gpus} GPUs are idle throughout: neither the trainer nor an engine gets them"
    replicas = ranks // (parallel.tp * parallel.cp * parallel.pp)
    if responses_an_update < replicas:
        yield (
            f"{(replicas - responses_an_update) * ranks // replicas} GPUs are idle during training: an update has "
            f"{responses_an_update} responses for {replicas} data-parallel replicas"
        )
    if config.is_supervised or rollout.engine == "replay":
        if is_apart:
            yield f"the engines' {engine_gpus} GPUs are idle except during evaluation"
    elif rollout.engine == "embedded":
        if ranks > 1:
            yield f"{ranks - 1} GPUs are idle during generation: only rollout.engine=sglang uses several"
    elif is_apart or rollout.urls:
        if not rollout.runs_ahead:
            yield "the trainer's and the engines' GPUs are idle in turn. rollout.mode=async keeps both busy"
    elif (more := (ranks - engine_gpus) // rollout.tp) > 0:
        yield (
            f"{ranks - engine_gpus} GPUs are idle during generation, since they have no engine. "
            f"Set rollout.engines={rollout.engines + more}"
        )
