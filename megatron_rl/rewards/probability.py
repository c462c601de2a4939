"""RLPR's measurement: the actor's mean probability of the reference's tokens, after a response's reasoning."""

import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import batched

import numpy as np

from megatron_rl.checkpoints.state import State
from megatron_rl.config.reward import RewardConfig
from megatron_rl.data.dataset import Dataset, problem_key
from megatron_rl.data.problems import Problem
from megatron_rl.data.prompts import Prompt
from megatron_rl.data.tokenizer import Tokenizer
from megatron_rl.rewards.rubric import Probability
from megatron_rl.rewards.shaping import has_once_in_order, opening_tags
from rollout.types import Floats, Sample

_log = logging.getLogger(__name__)
_BASELINE_BATCH = 1024
_UP_TO_THE_ANSWER = re.compile(r".*<answer>(\s*)", re.DOTALL)

type LogProbs = Callable[[Sequence[Sample]], list[Floats]]


@dataclass
class ProbabilityReward:
    """Measures RLPR's probabilities, and stores each problem's baseline: its probability without any reasoning."""

    config: RewardConfig
    tokenizer: Tokenizer
    log_probs: LogProbs
    max_positions: int

    def __post_init__(self) -> None:
        self._keys = np.empty(0, np.uint64)
        self._baselines = np.empty(0, np.float32)

    def state(self) -> State:
        return {"keys": self._keys, "baselines": self._baselines}

    def restore(self, state: State) -> None:
        self._keys = state["keys"]
        self._baselines = state["baselines"]

    def measure_baselines(self, problems: Sequence[Problem] | Dataset, keys: np.ndarray) -> None:
        """Measures the baselines that are not known yet. Call it while the actor has its starting weights.

        `keys` has each problem's `problem_key`.
        """
        keys, rows = np.unique(keys, return_index=True)
        new = ~np.isin(keys, self._keys)
        if not (self.config.rlpr.debias and new.any()):
            return
        _log.info("Measuring RLPR's baseline for %d prompts", new.sum())
        measured = [self._baselines]
        for batch in batched(rows[new].tolist(), _BASELINE_BATCH):
            chosen = [problems[row] for row in batch]
            prompts = map(Prompt, chosen, self.tokenizer.encode(chosen))
            measured.append(self._mean_probabilities([(prompt, " ", "") for prompt in prompts]))
        keys = np.concatenate([self._keys, keys[new]])
        order = np.argsort(keys)
        self._keys = keys[order]
        self._baselines = np.concatenate(measured)[order]

    def measure(self, responses: Sequence[tuple[Prompt, str]]) -> list[Probability]:
        """Each response's probability under the actor's current weights, with its problem's baseline."""
        spliced = [(prompt, self._reasoning(prompt, text), " </answer>") for prompt, text in responses]
        means = self._mean_probabilities(spliced).tolist()
        baselines = [self._baseline(prompt.problem) for prompt, _ in responses]
        return list(map(Probability, means, baselines))

    def _baseline(self, problem: Problem) -> float:
        if not self.config.rlpr.debias:
            return 0.0
        return float(self._baselines[np.searchsorted(self._keys, np.uint64(problem_key(problem)))])

    def _reasoning(self, prompt: Prompt, response: str) -> str | None:
        """What the model wrote up to where its answer starts, or None if the response's tags are out of order."""
        found = _UP_TO_THE_ANSWER.match(response)
        if not found or not has_once_in_order(response, opening_tags(self.config.think_tags)):
            return None
        in_prompt = self.tokenizer.reply_start(prompt.problem, prompt.ids)
        written = found[0][len(in_prompt) :] if response.startswith(in_prompt) else found[0]
        return written + ("" if found[1] else " ")

    def _mean_probabilities(self, spliced: Sequence[tuple[Prompt, str | None, str]]) -> Floats:
        """The mean probability of each prompt's reference, spliced between the two texts that come with the prompt.

        It is 0 if the text before the reference is None, or if the whole is too long for the model.
        """
        samples = []
        for number, (prompt, before, after) in enumerate(spliced):
            if before is not None and prompt.problem.answers:
                before = self.tokenizer.as_sampled(prompt.ids, before)
                text = before + prompt.problem.answers[0]
                lead, reference = self.tokenizer.encode_span(text + after, len(before), len(text))
                # With the reasoning counted as prompt, the output head runs on the reference alone.
                sample = Sample(number, np.concatenate([prompt.ids, lead]), reference, 0.0)
                if len(reference) and len(sample.prompt_ids) + len(reference) <= self.max_positions:
                    samples.append(sample)
        means = np.zeros(len(spliced), np.float32)
        for sample, logprobs in zip(samples, self.log_probs(samples) if samples else [], strict=True):
            means[sample.group] = np.exp(logprobs).mean()
        return means
