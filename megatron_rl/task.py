"""A run's prompts, tokenizer and grader, loaded and checked against the model."""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from megatron_rl.config import Config
from megatron_rl.data.problems import Problem, read_problems
from megatron_rl.data.prompts import Prompt, fit_prompts
from megatron_rl.data.tokenizer import Tokenizer
from megatron_rl.errors import ConfigError
from megatron_rl.rewards.grader import Grader
from moe.folder import ModelFolder
from rollout.types import Completion, Ids, Sample, Sampling

type Grade = Callable[[int, Prompt, Completion, Ids | None], Sample]


@dataclass(frozen=True)
class Task:
    tokenizer: Tokenizer
    grader: Grader
    train: list[Prompt]
    held_out: list[Prompt]
    train_sampling: Sampling
    held_out_sampling: Sampling

    def fingerprint(self) -> str:
        """Of the training prompts' messages, in order. Not of their tokens, since a template may print today's date."""
        digest = hashlib.sha256()
        for prompt in self.train:
            digest.update(json.dumps(prompt.problem.messages, sort_keys=True).encode())
        return digest.hexdigest()

    def grade(self, group: int, prompt: Prompt, response: Completion, versions: Ids | None) -> Sample:
        ids, truncated = response.ids, response.truncated
        text = self.tokenizer.decode(ids if truncated else ids[:-1])
        reward = self.grader.grade(text, prompt.problem, truncated)
        return Sample(group, prompt.ids, ids, reward, response.logprobs, truncated, text, response.routes, versions)


def load_task(config: Config, model: ModelFolder, routes: bool) -> Task:
    """`routes` says whether training samples record theirs."""
    data, rollout, evaluation = config.data, config.rollout, config.evaluation
    train_problems = read_problems([] if rollout.engine == "replay" else data.train, data)
    held_out_problems = read_problems(data.eval, data)[: evaluation.max_prompts]
    grader = Grader(config.reward)
    grader.check([*train_problems, *held_out_problems])
    tokenizer = Tokenizer(model, data.chat_template, config.model.trust_remote_code)
    stops = tokenizer.stop_token_ids if rollout.stop_token_ids is None else frozenset(rollout.stop_token_ids)
    if (largest := max(rollout.stop_token_ids or [0])) >= (vocabulary := model.architecture.vocab_size):
        raise ConfigError(f"rollout.stop_token_ids has {largest}, outside the model's vocabulary of {vocabulary}")
    training = Sampling(rollout.max_new_tokens, rollout.temperature, stops, rollout.top_p, rollout.top_k, routes)
    held_out_tokens = evaluation.max_new_tokens or rollout.max_new_tokens
    held_out = Sampling(held_out_tokens, evaluation.temperature, stops, evaluation.top_p, evaluation.top_k)

    def fit(problems: Sequence[Problem], sampling: Sampling) -> list[Prompt]:
        return fit_prompts(problems, tokenizer, model.architecture, sampling.max_new_tokens, data.max_prompt_tokens)

    return Task(tokenizer, grader, fit(train_problems, training), fit(held_out_problems, held_out), training, held_out)
