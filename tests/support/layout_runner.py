"""Runs a list of cases, each a model and its settings, on one rank or on several."""

import os
from contextlib import closing
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import torch

from megatron_rl.checkpoints.tensors import TensorReader
from megatron_rl.workers.group import InProcess
from megatron_rl.workers.torchrun import TorchrunGroup, placement_from_torchrun, serve
from megatron_rl.workers.worker import Worker
from tests.support import tiny
from tests.support.forked import exit_codes, forked
from tests.support.harness import configure, planned, snapshot, start_policy, wait_until
from tests.support.plain_te import PlainTeSwitch
from tests.support.trees import as_from_an_engine, branching_samples


class RouterSpy:
    """Notes each call of a router on this rank: its layer, its logits and the experts that it used."""

    def start(self):
        self._calls, self._hook = [], torch.nn.modules.module.register_module_forward_hook(self._note)

    def stop(self):
        self._hook.remove()
        return self._calls

    def _note(self, module, inputs, output):
        if type(module).__name__ == "Router" and module.training:
            logits = inputs[0].flatten(0, -2) @ module.weight.T
            self._calls.append((module.layer_number - 1, logits.detach(), output[1]))


def held_bytes(actor):
    """This rank's place in the pipeline, and the sizes of its real tensors."""
    from megatron.core import parallel_state

    weights = {id(held_slice.parameter): held_slice.parameter for held_slice in actor._slices}.values()
    own = {each.untyped_storage().data_ptr() for each in weights}
    state = [each for each in actor._optimizer.state() if each.dim() and each.untyped_storage().data_ptr() not in own]
    sizes = [sum(each.nbytes for each in tensors) for tensors in (weights, state)]
    return parallel_state.get_pipeline_model_parallel_rank(), *sizes


def values_read(actor, checkpoint):
    """The reference model's values that this rank asks the files for, as it loads a checkpoint."""
    counts = []

    def count(_, target, key, *place):
        if key.startswith("reference/"):
            counts.append(target.numel())

    with mock.patch.object(TensorReader, "read_into", count):
        actor.load(checkpoint, 1, 1)
    return sum(counts)


def samples_of(case, seed):
    if case["samples"].get("branching"):
        return as_from_an_engine(branching_samples(seed))
    rng = np.random.default_rng(seed)
    sizes = dict(case["samples"])
    tied_groups = sizes.pop("tied_groups", ())
    samples = [
        replace(
            sample,
            logprobs=rng.normal(-8, 1, len(sample.response_ids)).astype(np.float32),
            data_source=str(sample.group),
            reward=1.0 if sample.group in tied_groups else sample.reward,
        )
        for sample in tiny.random_samples(seed, **sizes)
    ]
    samples = tiny.with_observations(samples) if "environment.name" in case["settings"] else samples
    return tiny.with_coded_routes(samples, case["coded_layers"]) if case["coded_layers"] else samples


def save(workers, checkpoint):
    (checkpoint / "tensors").mkdir(parents=True)
    workers.on_ranks("actor.begin_save", checkpoint)
    wait_until(lambda: all(workers.on_ranks("actor.has_saved")))
    assert not any(isinstance(result, str) for result in workers.on_ranks("actor.end_save"))


def trained_values(policy):
    """What a checkpoint holds. Merged weights differ in their last bit, as each layout multiplies other blocks."""
    return policy.actors.adapter_factors() if policy._run_spec.adapter else snapshot(policy)


def second_step_from(checkpoint, case, workers=None):
    """On a new actor, which has nothing but the checkpoint."""
    config = configure(case["model"], case["settings"])
    workers = workers or InProcess(Worker(config))
    policy = start_policy(config, workers)
    workers.on_ranks("actor.load", Path(checkpoint), 1, 1)
    loaded = trained_values(policy)
    policy.train(policy.compute_advantages(samples_of(case, 1))[0])
    return loaded, trained_values(policy)


def run_case(case, workers=None):
    config = configure(case["model"], case["settings"])
    workers = workers or InProcess(Worker(config))
    policy = start_policy(config, workers)
    outcome = {"weights": [snapshot(policy)], "metrics": []}
    outcome["logprobs"] = torch.cat([torch.tensor(each) for each in policy.log_probs(samples_of(case, 0))])
    for seed in range(2):
        if spying := workers.ranks > 1 and case["coded_layers"] and seed == 0:
            workers.on_ranks("spy.start")
        outcome["metrics"].append(policy.train(policy.compute_advantages(samples_of(case, seed))[0]).metrics)
        outcome["weights"].append(snapshot(policy))
        if config.model.lora:
            outcome.setdefault("adapters", []).append(trained_values(policy))
        if spying:
            outcome["router_calls"] = [call for rank in workers.on_ranks("spy.stop") for call in rank]
        if "save_to" in case and seed == 0:
            save(workers, Path(case["save_to"]))
    outcome["shares_prompts"] = policy._run_spec.packing.share_prompts
    outcome["kernels"] = policy.actors._logged_kernels
    if workers.ranks > 1:
        outcome["bytes"], outcome["planned"] = workers.on_ranks("held_bytes"), planned(config, workers.ranks)
        outcome["threads"] = max(workers.on_ranks("thread_count"))
    if "load_from" in case:
        outcome["resumed"] = second_step_from(case["load_from"], case, workers)
        outcome["values_read"] = sum(workers.on_ranks("values_read", Path(case["load_from"])))
        outcome["saved_to"] = case["save_to"]
    return outcome


def run_cases(cases, folder, rank):
    """The job of each rank. Outcomes go into the folder."""
    worker = Worker(configure("unused", {"parallel.timeout_seconds": 240}), placement_from_torchrun())
    worker.thread_count = psutil.Process().num_threads
    worker.spy, worker.held_bytes = RouterSpy(), lambda: held_bytes(worker.actor)
    worker.values_read = lambda checkpoint: values_read(worker.actor, checkpoint)
    worker.plain_te = PlainTeSwitch(worker)
    if rank > 0:
        serve(worker)
        return
    with closing(TorchrunGroup(worker)) as workers:
        for name, case in cases.items():
            workers.on_ranks("plain_te.turn", case.get("plain_te", False))
            torch.save(run_case(case, workers), folder / f"{name}.pt")


def selected_names(request):
    """The `name` of each test that is going to run with the requesting fixture, in its module."""
    in_module = (item for item in request.session.items if item.module is request.module)
    return {item.callspec.params["name"] for item in in_module if request.fixturename in item.fixturenames}


def launcher(ranks_by_name, describe, job, tmp_path_factory):
    """A function from a case's name to its outcome. One launch for each number of ranks runs all of its cases.

    `describe(name, folder)` gives a case as the ranks take it. Each rank calls `job(cases, folder, rank)`, which saves
    each case's outcome as NAME.pt in the folder.
    """

    @cache
    def launch(ranks):
        folder = tmp_path_factory.mktemp(f"ranks{ranks}")
        cases = {name: describe(name, folder) for name, own in ranks_by_name.items() if own == ranks}
        return folder, exit_codes(forked(partial(_keeping_errors, job, cases, folder), ranks), 900)

    def outcome(name):
        folder, codes = launch(ranks_by_name[name])
        assert (folder / f"{name}.pt").exists(), f"exit codes {codes}: " + (folder / "errors").read_text()[:9000]
        return torch.load(folder / f"{name}.pt")

    return outcome


def _keeping_errors(job, cases, folder, rank):
    with (folder / "errors").open("a") as errors:
        os.dup2(errors.fileno(), 2)
    job(cases, folder, rank)
