"""Rehearses a list of cases in one process: `python -m tests.support.rehearsal_runner CASES.json RESULTS.json`."""

import json
import sys
import traceback
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

from benchmarks.rehearsal.driver import load_driver


def faults():
    """Each puts a known fault back, in every rank that is forked while it is in force."""
    import torch.distributed as dist

    from megatron_rl.actor import actor, model, network, router

    def close_update_unless_rank_1(routers, applied):
        router.finish_router_update(routers, applied and dist.get_rank() != 1)

    def wake_without_gradients(self, gradients, wake=network.Network._wake):
        wake(self, gradients=False)

    return {
        "offload leak": mock.patch.object(model, "forget_routing", lambda *_: None),
        "skipped collective": mock.patch.object(actor, "finish_router_update", close_update_unless_rank_1),
        "gradients stay offloaded": mock.patch.object(network.Network, "_wake", wake_without_gradients),
    }


def in_groups(prompt_tokens, size):
    """Makes every other pack one group, behind a prompt of this length. The rehearsal's own samples share nothing."""
    import numpy as np

    from benchmarks.rehearsal import rank

    def samples(job, packs, alone=rank._samples_of_one_teacher):
        made = alone(job, packs // 2)
        [like, *_] = alone(job, 1)
        prompt = np.zeros(prompt_tokens, np.int32)
        for number in range(packs - packs // 2):
            for fed in np.array_split(np.zeros(rank._pack_rows(job) - prompt_tokens, np.int32), size):
                response = np.append(fed, np.int32(0))
                fields = {"prompt_ids": prompt, "response_ids": response, "logprobs": response.astype(np.float32)}
                if like.routes is not None:
                    fields["routes"] = np.zeros((prompt_tokens + len(fed), *like.routes.shape[1:]), like.routes.dtype)
                made.append(replace(like, group=10**6 + number, **fields))
        return made

    return mock.patch.object(rank, "_samples_of_one_teacher", samples)


def with_kernels_and_syncs():
    """Adds two figures: the attention kernels that were logged, and our modules that waited for the GPU in a pass."""
    from benchmarks.rehearsal import rank
    from benchmarks.rehearsal.meter import METER

    def run_steps(job, policy, worker, group, run=rank._run_steps):
        modules = set()

        def sync(count=METER.sync):
            count()
            callers = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None)]
            # The first step also has what the libraries do once in a process.
            if group.phase == "second step" and "megatron_rl.actor.passes" in callers:
                modules.add(next(each for each in callers if each.startswith(("megatron_rl.", "moe."))))

        with mock.patch.object(METER, "sync", sync):
            figures = run(job, policy, worker, group)
        return figures | {"kernels": sorted(policy.actors._logged_kernels), "syncing_modules": sorted(modules)}

    return mock.patch.object(rank, "_run_steps", run_steps)


def patches_on_torch():
    """Those of the adaptations for CPUs that are in force while a model and its optimizer are built."""
    import torch

    from megatron_rl.actor.compat import cuda_means_cpu

    before = dict(vars(torch.Tensor))
    with cuda_means_cpu():
        return sorted(name for name, value in vars(torch.Tensor).items() if before.get(name) is not value)


def shape_of(configs, layers, source):
    """The model with the config.json that a case gives for it, or else with its published one."""
    from benchmarks.rehearsal.short_models import with_layers
    from megatron_rl.tools.plan.shapes import PUBLISHED
    from moe.families import read_config
    from moe.folder import ModelFolder

    fields = configs.get(source) or PUBLISHED[source]
    model = ModelFolder(source, Path(source), fields, *read_config(fields, source))
    return with_layers(model, layers) if layers else model


def run_cases(cases):
    from benchmarks.rehearsal.job import import_gpu_libraries, rehearse
    from megatron_rl.cli.arguments import NO_DATA
    from megatron_rl.config import load_config
    from megatron_rl.runtime.devices import known_device
    from megatron_rl.tools.plan.plan import plans_of
    from megatron_rl.utils.errors import ConfigError, TrainingError

    import_gpu_libraries(known_device("H100"))
    results = {"patches on torch": patches_on_torch()}
    for name, case in cases.items():
        config = load_config(case["recipe"], case["overrides"], NO_DATA)
        shapes = {config.model.path: case["model"]} | case["teachers"]
        open_shape = partial(shape_of, shapes, case["layers"])
        # Only the plan knows of another GPU, since Transformer Engine remembers the first.
        device = known_device(config.cluster.gpu or "H100")
        plan = plans_of(config, open_shape(config.model.path), device, open_teacher=open_shape)[case["stage"]]
        plan = replace(plan, hardware=replace(plan.hardware, fla=case["fla"]))
        with ExitStack() as stack:
            stack.enter_context(with_kernels_and_syncs())
            if case["group"]:
                stack.enter_context(in_groups(*case["group"]))
            if case["fault"]:
                stack.enter_context(faults()[case["fault"]])
            try:
                results[name] = rehearse(plan) | {"plan": plan.figures()}
            except (ConfigError, TrainingError) as error:
                results[name] = {"error": str(error)}
    return results


if __name__ == "__main__":
    load_driver()
    Path(sys.argv[2]).write_text(json.dumps(run_cases(json.loads(Path(sys.argv[1]).read_text()))))
