"""A run's prompts and tokenizer, loaded and checked against the model and the rewards."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

from megatron_rl.config import Config
from megatron_rl.config.data import DataSource
from megatron_rl.config.rollout import RolloutConfig
from megatron_rl.data.dataset import Dataset, findings, require_usable
from megatron_rl.data.problems import EndlessSource
from megatron_rl.data.prompts import PromptOrder, PromptStream
from megatron_rl.data.tokenizer import Tokenizer
from megatron_rl.environments.tool_schemas import tool_schemas
from megatron_rl.experience.datasets import open_dataset
from megatron_rl.rewards.scoring import PYTHON_TOOL
from megatron_rl.utils.errors import ConfigError
from moe.folder import ModelFolder
from rollout.stop_strings import StopStrings
from rollout.types import Sampling

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Task:
    config: Config
    tokenizer: Tokenizer
    train: Dataset
    held_out: Dataset
    train_sampling: Sampling
    held_out_sampling: Sampling
    model: ModelFolder

    @property
    def max_positions(self) -> int:
        return self.model.architecture.max_positions

    @property
    def call_seconds(self) -> float:
        """The deadline of one call of a tool, an environment or an agent."""
        return self.config.environment.timeout_seconds or self.config.reward.timeout_seconds

    @property
    def graders(self) -> set[str]:
        """The names of the graders that the prompts need."""
        names = {*self.train.stats.graders, *self.held_out.stats.graders}
        return names | {PYTHON_TOOL} if self.config.environment.name == "python" else names

    @property
    def holds_out_pairs(self) -> bool:
        """Whether the evaluation scores preference pairs, and so generates nothing."""
        return bool(self.held_out.stats.pairs)

    @property
    def _weights(self) -> list[float]:
        return [source.weight for source in self.config.data.train if source.weight]

    def fingerprint(self) -> str:
        """A digest of all that decides which prompt a draw gets."""
        mix = [f"{len(span)}x{weight}" for span, weight in zip(self.train.spans, self._weights, strict=False)]
        return " ".join([self.train.fingerprint(), *mix])

    def stream(self) -> PromptStream:
        data = self.config.data
        seed = self.config.trainer.seed
        endless = {number: EndlessSource(source, data) for number, source in enumerate(data.train) if source.is_endless}
        weights = self._weights or [1.0] * len(endless)
        order = PromptOrder(self.train.spans, weights, seed, data.shuffle)
        return PromptStream(self.train, order, self.tokenizer, endless, seed, self.longest_prompt(self.train_sampling))

    def longest_prompt(self, sampling: Sampling) -> int:
        room = self.max_positions - sampling.max_new_tokens
        return min(room, self.config.data.max_prompt_tokens or room)


def stop_conditions(
    rollout: RolloutConfig, tokenizer: Tokenizer, vocabulary: int
) -> tuple[frozenset[int], StopStrings | None]:
    """The tokens and the strings that end a turn."""
    stops = tokenizer.stop_token_ids if rollout.stop_token_ids is None else frozenset(rollout.stop_token_ids)
    largest = max(rollout.stop_token_ids or [0])
    if largest >= vocabulary:
        raise ConfigError(f"rollout.stop_token_ids has {largest}, outside the model's vocabulary of {vocabulary}")
    if not rollout.stop:
        return stops, None
    own_spellings = map(tokenizer.thinking.with_own_markers, rollout.stop)
    return stops, StopStrings([*rollout.stop, *own_spellings], tokenizer.token_bytes())


def load_task(config: Config, model: ModelFolder, routes: bool) -> Task:
    """`routes` says whether training samples record theirs."""
    data = config.data
    rollout = config.rollout
    evaluation = config.evaluation
    tools = tool_schemas(config.environment)
    tokenizer = Tokenizer.of(model, config, tools)
    if tools:
        tokenizer.require_tool_calls("environment.tools")
    stops, stop_strings = stop_conditions(rollout, tokenizer, model.architecture.vocab_size)
    if config.environment.name and not config.environment.has_agent:
        tokenizer.between_turns(stops)  # Refuses a template that it cannot follow.
    training = Sampling(
        max_new_tokens=rollout.max_new_tokens,
        temperature=rollout.temperature,
        stop_token_ids=stops,
        top_p=rollout.top_p,
        top_k=rollout.top_k,
        routes=routes,
        stop_strings=stop_strings,
        for_training=config.needs_sampling_mask,
    )
    held_out_tokens = evaluation.max_new_tokens or rollout.max_new_tokens
    testing = Sampling(
        held_out_tokens, evaluation.temperature, stops, evaluation.top_p, evaluation.top_k, stop_strings=stop_strings
    )

    def load(key: str, sources: Sequence[DataSource], max_rows: int | None) -> Dataset:
        dataset = open_dataset(
            config, sources, key == "eval", (tokenizer, model.architecture) if sources else None, max_rows
        )
        require_usable(dataset, sources, data)
        for finding in findings(dataset, data):
            _log.warning("data.%s: %s", key, finding)
        return dataset

    trains = rollout.engine != "replay" and not config.trainer.val_only
    train = load("train", data.train if trains else [], None)
    held_out = load("eval", data.eval, evaluation.max_prompts)
    if rollout.stop_token_ids is None and (train.stats.with_tools or held_out.stats.with_tools):
        training = replace(training, stop_token_ids=stops | tokenizer.call_ends)
        testing = replace(testing, stop_token_ids=stops | tokenizer.call_ends)
    if shared := held_out.shared_with(train):
        _log.warning("%d of the %d held-out prompts are also trained on.", shared, len(held_out))
    return Task(config, tokenizer, train, held_out, training, testing, model)
