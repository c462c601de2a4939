"""Counts the tokens and FLOPs that `trainer.share_prompts=auto` saves a recipe, from the packs of made-up groups.

    python benchmarks/prompt_sharing.py ring-lite parallel.cp=2 --prompt 2048 --response 4096

Response lengths are log-normal around `--response`, and cut at `rollout.max_new_tokens`. Nothing is run or timed.
"""

import argparse
from dataclasses import replace

import numpy as np
from more_itertools import flatten

from megatron_rl.batching.planning import PackingRules, SequenceLengths, plan_packs
from megatron_rl.cli.arguments import NO_DATA
from megatron_rl.config import load_config
from megatron_rl.runtime.devices import known_device
from megatron_rl.runtime.flops import Costs
from megatron_rl.tools.plan.plan import plans_of
from megatron_rl.tools.plan.shapes import published_shape

GROUPS_PER_RANK = 8
SPREAD = 0.5  # The standard deviation of a length's logarithm.


def count(sequences: list[SequenceLengths], rules: PackingRules, costs: Costs) -> tuple[int, float]:
    """The tokens of all the packs, and the FLOPs of training on them. Each run computes its own copy of its prompt."""
    runs = list(flatten(flatten(plan_packs(sequences, rules))))
    by_run = [sequences[member]._replace(prompt=number) for number, run in enumerate(runs) for member in run.members]
    return sum(run.tokens for run in runs), costs.training(by_run, share_prompts=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("config")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--stage", default="run")
    parser.add_argument("--prompt", type=int, required=True, help="each prompt's tokens")
    parser.add_argument("--response", type=int, required=True, help="the median response's tokens")
    arguments = parser.parse_args()
    config = load_config(arguments.config, arguments.overrides, NO_DATA)
    model = published_shape(config.model.source)
    plan = plans_of(config, model, known_device(config.cluster.gpu or "H100"))[arguments.stage]
    rules = plan.resolve(plan.config, plan.ranks).packing
    shape = (GROUPS_PER_RANK * rules.ranks, plan.config.trained_group_size)
    drawn = np.random.default_rng(0).lognormal(np.log(arguments.response), SPREAD, shape)
    lengths = drawn.clip(1, plan.config.rollout.max_new_tokens).astype(int).tolist()
    sequences = [SequenceLengths(group, arguments.prompt, each) for group, own in enumerate(lengths) for each in own]
    costs = Costs.of(model.architecture)
    shared = count(sequences, rules, costs)
    unshared = count(sequences, replace(rules, share_prompts=False), costs)
    print(f"Sharing must save {1 - 1 / (1 + rules.least_saving):.1%} of the tokens.")
    for name, before, after in zip(("Tokens", "FLOPs"), unshared, shared, strict=True):
        print(f"{name}: {before:.4g} unshared and {after:.4g} as configured, which saves {1 - after / before:.1%}")


if __name__ == "__main__":
    main()
