"""Connects an engine's episodes to environments: text goes out to the graders' processes, and tokens come back."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace

import numpy as np

from megatron_rl.data.problems import Problem
from megatron_rl.environments.stepping import Turns
from megatron_rl.experience.task import Task
from megatron_rl.rewards.graders import Graders, outcome
from megatron_rl.rewards.scoring import GraderJob, Score
from rollout.buffer import response_seeds
from rollout.engine import Engine
from rollout.episodes import EpisodeEngine, Reaction
from rollout.types import Ids, Request


@dataclass(frozen=True)
class EnvironmentRunner:
    """Without an environment, it changes nothing."""

    task: Task
    graders: Graders
    problem_of: Callable[[int], Problem]
    poll_interrupts: Callable[[], None]
    held_out: bool = False

    def around(self, engine: Engine) -> Engine:
        settings = self.task.config.environment
        return EpisodeEngine(engine, self._react, settings.max_turns) if settings.name else engine

    def prompts(self, numbers: Sequence[int]) -> list[Ids]:
        task = self.task
        problems = [*map(self.problem_of, numbers)]
        if not task.config.environment.name:
            return task.tokenizer.encode(problems)
        openings = [self._advance(number, [], None) for number in numbers]
        prompts = []
        room = task.longest_prompt(task.held_out_sampling if self.held_out else task.train_sampling)
        for problem, opening in zip(problems, openings, strict=True):
            stepped = outcome(opening, self.poll_interrupts).stepped
            ids = self._encoded(problem, stepped.text if stepped else None)
            # The row's own prompt stands in, and its episodes fail. To stop here would bar the run from going on.
            prompts.append(ids if len(ids) <= room else self._encoded(problem, None))
        return prompts

    def _encoded(self, problem: Problem, opening: str | None) -> Ids:
        if opening is not None:
            problem = replace(problem, messages=[*problem.messages[:-1], {"role": "user", "content": opening}])
        return self.task.tokenizer.encode([problem])[0]

    def _was_shown(self, opening: str, request: Request) -> bool:
        """By the prompt's end, since a template may print today's date at its start."""
        tokenizer = self.task.tokenizer
        ids = self._encoded(self.problem_of(request.number), opening)
        tail = len(tokenizer.encode_text(opening)) + len(
            tokenizer.between_turns(self.task.train_sampling.stop_token_ids)[1]
        )
        return np.array_equal(ids[-tail:], request.prompt_ids[-tail:])

    def _advance(self, number: int, responses: list[str], state: bytes | None) -> Future[Score]:
        """A group's episodes share a seed, as they share a prompt."""
        seed = response_seeds(self.task.config.trainer.seed, number, 2)[self.held_out] % 2**31
        return self.graders.ask(
            GraderJob("environment", "", self.problem_of(number), turns=Turns(seed, responses, state))
        )

    def _react(self, request: Request, turns: list[Ids], state: bytes | None) -> Future[Reaction]:
        tokenizer = self.task.tokenizer
        asked = self._advance(
            request.number, [tokenizer.opening + tokenizer.decode(turn[:-1]) for turn in turns], state
        )
        return _Converted(asked, lambda score: self._reaction(score, request))

    def _reaction(self, score: Score, request: Request) -> Reaction:
        if score.stepped and score.stepped.opening and not self._was_shown(score.stepped.opening, request):
            return Reaction(None, error="its prompt is too long, or reset gave another one for the same seed")
        if not score.stepped or score.stepped.text is None:
            return Reaction(None, score.value, error=score.error)
        task = self.task
        before, after = task.tokenizer.between_turns(task.train_sampling.stop_token_ids)
        observation = task.tokenizer.encode_text(score.stepped.text)[: task.config.environment.max_observation_tokens]
        return Reaction(np.concatenate([before, observation, after]), score.value, score.stepped.state)


class _Converted(Future[Reaction]):
    """Converts in the thread that asks for the result, since a tokenizer must not be used by two."""

    def __init__(self, source: Future[Score], convert: Callable[[Score], Reaction]) -> None:
        super().__init__()
        self._source = source
        self._convert = convert
        self._reaction: Reaction | None = None
        source.add_done_callback(lambda _: self.set_result(Reaction(None)))

    def result(self, timeout: float | None = None) -> Reaction:
        self._reaction = self._reaction or self._convert(self._source.result(timeout))
        return self._reaction
