"""Held-out evaluation."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from megatron_rl.data.prompts import Prompt
from megatron_rl.sampling import Sampler


@dataclass(frozen=True)
class Evaluator:
    sampler: Sampler
    prompts: Sequence[Prompt]

    def evaluate(self) -> dict[str, float]:
        """One response a prompt, with the same seeds each time. A reward of 1 or more counts as right."""
        samples = self.sampler.sample(dict(enumerate(self.prompts)), group_size=1)
        return {
            "eval/accuracy": fmean(sample.reward >= 1 for sample in samples),
            "eval/reward": fmean(sample.reward for sample in samples),
            "eval/length": fmean(len(sample.response_ids) for sample in samples),
            "eval/truncated": fmean(sample.truncated for sample in samples),
        }
