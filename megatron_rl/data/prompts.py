"""Tokenised prompts that fit the model, and the order in which they are drawn."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from megatron_rl.data.problems import Problem
from megatron_rl.data.tokenizer import Tokenizer
from megatron_rl.errors import ConfigError, DataError
from moe.architecture import Architecture
from rollout.types import Ids

_log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Prompt:
    problem: Problem
    ids: Ids


def fit_prompts(
    problems: Sequence[Problem], tokenizer: Tokenizer, model: Architecture, new_tokens: int, max_tokens: int | None
) -> list[Prompt]:
    """Prompts over `max_tokens` are left out and counted. One that overruns the model's positions is an error."""
    room = model.max_positions - new_tokens
    if room < 1:
        raise ConfigError(
            f"max_new_tokens={new_tokens} leaves no room for a prompt in the model's {model.max_positions} positions"
        )
    prompts = [*map(Prompt, problems, tokenizer.encode(problems))]
    kept = [prompt for prompt in prompts if max_tokens is None or len(prompt.ids) <= max_tokens]
    if prompts and not kept:
        shortest = min(len(prompt.ids) for prompt in prompts)
        raise DataError(f"data.max_prompt_tokens is {max_tokens}, but the shortest prompt has {shortest} tokens")
    if len(kept) < len(prompts):
        _log.warning(
            "Left out %d of %d prompts for having over %s tokens.", len(prompts) - len(kept), len(prompts), max_tokens
        )
    for prompt in kept:
        if len(prompt.ids) > room:
            raise DataError(
                f"{prompt.problem.place}: {len(prompt.ids)} prompt tokens and {new_tokens} new ones are more than the "
                f"model's {model.max_positions} positions. Set data.max_prompt_tokens={room} to leave such rows out, "
                "or lower max_new_tokens"
            )
        if not len(prompt.ids) or prompt.ids.max() >= model.vocab_size:
            raise DataError(f"{prompt.problem.place}: the tokenizer gives no tokens, or ones that the model lacks")
    return kept


class PromptStream:
    """Endless epochs over the prompts. A prompt's number in the run tells apart two draws of it."""

    def __init__(self, prompts: Sequence[Prompt], seed: int, shuffle: bool) -> None:
        self._prompts, self._seed, self._shuffle = prompts, seed, shuffle
        self._epoch, self._order = -1, np.arange(len(prompts))

    def __getitem__(self, number: int) -> Prompt:
        epoch, offset = divmod(number, len(self._prompts))
        if self._shuffle and epoch != self._epoch:
            self._epoch, self._order = epoch, np.random.default_rng([self._seed, epoch]).permutation(len(self._prompts))
        return self._prompts[self._order[offset]]
