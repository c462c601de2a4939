"""Runs a list of cases, each a model and its settings, on the ranks that torchrun started: `layout_runner FOLDER`."""

import json
import sys
from contextlib import closing
from pathlib import Path

import torch

from megatron_rl.algorithms.weighting import weigh
from megatron_rl.launch.torchrun import TorchrunGroup, serve, take_seat
from megatron_rl.launch.worker import Worker
from tests import tiny
from tests.harness import configure, snapshot, start_policy


def run_case(case, workers=None):
    config = configure(case["model"], case["settings"])
    policy = start_policy(config, workers)
    batches = [tiny.random_samples(seed, **case["samples"]) for seed in range(2)]
    outcome = {"weights": [snapshot(policy)], "metrics": []}
    outcome["logprobs"] = torch.cat([torch.tensor(each) for each in policy.log_probs(batches[0])])
    for samples in batches:
        outcome["metrics"].append(policy.update(weigh(samples, config.algorithm)))
        outcome["weights"].append(snapshot(policy))
    return outcome


def main(folder):
    cases = json.loads((folder / "cases.json").read_text())
    worker = Worker(configure("unused", {"parallel.timeout_seconds": 240}), take_seat())
    if worker.seat.rank > 0:
        serve(worker)
        return
    with closing(TorchrunGroup(worker)) as workers:
        for name, case in cases.items():
            print("running", name, flush=True)
            torch.save(run_case(case, workers), folder / f"{name}.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
