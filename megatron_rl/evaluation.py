"""Held-out evaluation."""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean

from megatron_rl.task import Grade, Task
from rollout.engine import Engine
from rollout.pool import response_seeds
from rollout.types import Request


@dataclass(frozen=True)
class Evaluator:
    engine: Engine
    task: Task
    grade: Grade
    seed: int

    def evaluate(self, attend: Callable[[], None]) -> dict[str, float]:
        """One response a prompt, with the same seeds each time. A reward of 1 or more counts as right."""
        prompts = list(enumerate(self.task.held_out))
        requests = [Request(prompt.ids, response_seeds(self.seed, number, 1)[0]) for number, prompt in prompts]
        responses = self.engine.generate(requests, self.task.held_out_sampling, attend)
        samples = [self.grade(number, prompt, responses[number], None) for number, prompt in prompts]
        return {
            "eval/accuracy": fmean(sample.reward >= 1 for sample in samples),
            "eval/reward": fmean(sample.reward for sample in samples),
            "eval/length": fmean(len(sample.response_ids) for sample in samples),
            "eval/truncated": fmean(sample.truncated for sample in samples),
        }
