"""The lines that open a run's log: its model, ranks, engines and data, and warnings about its config."""

import logging

from megatron_rl.tracking.health import config_warnings
from megatron_rl.trainer.inputs import Inputs

_log = logging.getLogger(__name__)


def log_run_summary(inputs: Inputs, ranks: int) -> None:
    run_spec = inputs.run_spec
    config = run_spec.config
    rollout = config.rollout
    name = f"{config.model.source} upcycled" if inputs.upcycles else config.model.source
    millions = sum(stored.size for stored in run_spec.model.table.values()) / 1e6
    experts = run_spec.model.architecture.experts
    kind = f"{experts.count} experts, top {experts.top_k}" if experts else "dense"
    _log.info("Model: %s, %.0fM parameters, %s", name, millions, kind)
    for teacher in config.teacher:
        _log.info(
            "Teacher: %s%s", teacher.url or teacher.path, "" if teacher.match == "*" else f", for {teacher.match}"
        )
    threads = "1 thread" if run_spec.hardware.threads == 1 else f"{run_spec.hardware.threads} threads"
    place = "CUDA" if run_spec.hardware.on_gpu else f"CPU, {threads}"
    backend = "te" if run_spec.use_te else "torch"
    sharing = "on" if run_spec.packing.share_prompts else "off"
    if run_spec.packing.share_prompts and (saving := run_spec.packing.least_saving):
        sharing += f" where it saves {saving / (1 + saving):.1%} of the tokens"
    _log.info("Ranks: %d on %s, %s, %s backend, prompt sharing %s", ranks, place, run_spec.dtype_name, backend, sharing)
    if rollout.engine == "sglang" and inputs.needs_engine:
        servers = f"{len(rollout.urls)} attached" if rollout.urls else f"{rollout.engines} {rollout.placement}"
        if run_spec.offload:
            servers += ", with offload"
        _log.info("SGLang engines: %s, weight sync by %s", servers, run_spec.sync_transport)
    if inputs.task:
        rows = "Pairs" if config.algorithm.trains_on_pairs else "Prompts"
        _log.info("%s: %d to train on, %d held out", rows, len(inputs.task.train), len(inputs.task.held_out))
    _log.info("Training with %s into %s", config.algorithm.name.upper(), config.trainer.output_dir)
    for warning in config_warnings(config):
        _log.warning(warning)
