"""From prompts to graded samples."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from megatron_rl.algorithms.budget import prompts_for
from megatron_rl.config import Config
from megatron_rl.data.prompts import Prompt, PromptStream
from megatron_rl.data.tokenizer import Tokenizer
from megatron_rl.rewards.grader import Grader
from rollout.types import Engine, Request, Sample, Sampling

_RECENT_DRAWS = 2


@dataclass(frozen=True)
class Sampler:
    engine: Engine
    tokenizer: Tokenizer
    grader: Grader
    sampling: Sampling
    seed: int

    def sample(self, prompts: Mapping[int, Prompt], group_size: int) -> list[Sample]:
        """A group for each numbered prompt, in the order given."""
        groups = [group for group in prompts for _ in range(group_size)]
        requests = [
            Request(prompt.ids, int(seed))
            for group, prompt in prompts.items()
            for seed in np.random.SeedSequence(self.seed, spawn_key=[group]).generate_state(group_size, np.uint64)
        ]
        samples = []
        for group, done in zip(groups, self.engine.generate(requests, self.sampling), strict=True):
            prompt, text = prompts[group], self.tokenizer.decode(done.ids if done.truncated else done.ids[:-1])
            reward = self.grader.grade(text, prompt.problem, done.truncated)
            samples.append(Sample(group, prompt.ids, done.ids, reward, done.logprobs, done.truncated, text))
        return samples


class Collector:
    """Gathers one step's samples. With a token budget it draws until the budget is covered."""

    def __init__(self, sampler: Sampler, prompts: PromptStream, config: Config) -> None:
        self._sampler, self._prompts = sampler, prompts
        self._rollout, self._budget = config.rollout, config.algorithm.token_budget or 0
        self._recent_lengths: deque[float] = deque(maxlen=_RECENT_DRAWS)

    def collect(self, step: int) -> list[Sample]:
        samples = self._draw(max(self._rollout.prompts, self._prompts_for(self._budget)))
        while (missing := self._budget - sum(len(sample.response_ids) for sample in samples)) > 0:
            samples += self._draw(self._prompts_for(missing))
        return samples

    def _prompts_for(self, tokens: int) -> int:
        length = fmean(self._recent_lengths or [self._rollout.max_new_tokens])
        return prompts_for(tokens, self._rollout.group_size, length)

    def _draw(self, count: int) -> list[Sample]:
        samples = self._sampler.sample(self._prompts.draw(count), self._rollout.group_size)
        self._recent_lengths.append(fmean(len(sample.response_ids) for sample in samples))
        return samples
