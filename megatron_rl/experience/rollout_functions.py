"""The rollout functions. Each is an async function that takes a problem and an episode, and makes one response.

rollout/episodes.py runs them. The rollout buffer, the token budget, evaluation and resume are the same for all.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import lru_cache

import numpy as np

from megatron_rl.data.problems import Problem
from megatron_rl.data.prompts import Prompt
from megatron_rl.environments.stepping import Turns
from megatron_rl.experience.task import Task, turn_texts
from megatron_rl.rewards.graders import Graders, wait_for
from megatron_rl.rewards.scoring import GraderJob, Score
from rollout.buffer import response_seeds
from rollout.engine import Engine, PollInterrupts
from rollout.episodes import Episode, EpisodeSampler
from rollout.types import NO_TOKENS, Ending, Ids

type RolloutFunction = Callable[[Problem, Episode], Awaitable[Ending]]


async def single_turn(problem: Problem, episode: Episode) -> Ending:
    """The model answers once. The graders score the answer when its group is complete."""
    return await episode.generate()


@dataclass(frozen=True)
class EnvironmentRunner:
    """Plays episodes of `environment.name`, whose `reset` and `step` run in the graders' processes."""

    task: Task
    graders: Graders
    held_out: bool
    _reset_errors: dict[int, str] = field(default_factory=dict)
    """By prompt number. An episode that is cut off in its first turn never steps, and would hide the failure."""

    async def play(self, problem: Problem, episode: Episode) -> Ending:
        """The model and the environment take turns."""
        tokenizer = self.task.tokenizer
        settings = self.task.config.environment
        state = None
        while await episode.generate() == "stop":
            current = episode.current
            turns = turn_texts(Prompt(problem, current.prompt_ids), current.so_far, current.sampled, self.task)
            pending = self._step(problem, episode.request.number, turns, state)
            # If the episode is cancelled, the user's `step` still runs to its end.
            score = await asyncio.shield(asyncio.wrap_future(pending))
            step = score.environment_step
            if step and step.opening and not self._was_shown(problem, step.opening, episode.request.prompt_ids):
                episode.observe(
                    NO_TOKENS.ids, 0.0, "its prompt is too long, or reset gave another one for the same seed"
                )
                return "stop"
            if not step or step.text is None or len(turns) >= settings.max_turns:
                episode.observe(NO_TOKENS.ids, score.value, score.error)
                return "stop"
            stops = self._stops_sampled(int(current.so_far[-1]))
            observation = tokenizer.encode_observation(problem, stops, step.text, settings.max_observation_tokens)
            if len(observation) >= episode.tokens_left:
                episode.observe(NO_TOKENS.ids, score.value)
                return "length"
            episode.observe(observation, score.value)
            state = step.state
        if len(episode.turns) == 1 and (error := self._reset_errors.get(episode.request.number)):
            episode.observe(NO_TOKENS.ids, 0.0, error)
        return "length"

    def prompts(self, problems: dict[int, Problem], poll_interrupts: PollInterrupts) -> list[Ids]:
        """The prompts, with the text that `reset` gives in place of each row's last message."""
        task = self.task
        longest = task.longest_prompt(task.held_out_sampling if self.held_out else task.train_sampling)
        resets = [self._step(problem, number, [], None) for number, problem in problems.items()]
        prompts = []
        for (number, problem), reset in zip(problems.items(), resets, strict=True):
            score = wait_for(reset, poll_interrupts)
            ids = self._encode(problem, score.environment_step.text if score.environment_step else None)
            if score.error or len(ids) > longest:
                # The row's own prompt stands in, and its episodes fail. To stop here would bar the run from going on.
                self._reset_errors[number] = score.error or "its prompt is too long"
                ids = self._encode(problem, None)
            prompts.append(ids)
        return prompts

    def _step(self, problem: Problem, number: int, turns: list[str], state: bytes | None) -> Future[Score]:
        """Without a state, the environment is reset and plays all the turns. A group's episodes share a seed."""
        train_seed, held_out_seed = response_seeds(self.task.config.trainer.seed, number, 2)
        seed = (held_out_seed if self.held_out else train_seed) % 2**31
        return self.graders.submit(GraderJob("environment", "", problem, turns=Turns(seed, turns, state)))

    def _stops_sampled(self, last_token: int) -> frozenset[int]:
        """The stop tokens that a turn's last token stands for. A turn that ended at a stop string has none."""
        tokenizer = self.task.tokenizer
        stops = self.task.train_sampling.stop_token_ids
        if last_token not in stops:
            stops = tokenizer.stop_token_ids & {last_token}
        elif last_token != tokenizer.next_turn_token:  # No other stop token stands in for that one.
            stops -= {tokenizer.next_turn_token}
        return stops

    def _encode(self, problem: Problem, opening: str | None) -> Ids:
        if opening is not None:
            problem = replace(problem, messages=[*problem.messages[:-1], {"role": "user", "content": opening}])
        return self.task.tokenizer.encode([problem])[0]

    def _was_shown(self, problem: Problem, opening: str, prompt_ids: Ids) -> bool:
        """Whether the prompt has this opening. Only its end is compared, since a template may print today's date."""
        tokenizer = self.task.tokenizer
        _, after = tokenizer.between_turns((), problem)
        tail = len(tokenizer.encode_text(opening)) + len(after)
        return np.array_equal(self._encode(problem, opening)[-tail:], prompt_ids[-tail:])


class RolloutRunner:
    """Chooses a run's rollout function, and gives it the problems that the prompts' numbers stand for."""

    def __init__(self, task: Task, graders: Graders, poll_interrupts: PollInterrupts, held_out: bool) -> None:
        self._task = task
        self._poll_interrupts = poll_interrupts
        # A group's episodes start one after another.
        self.problem_of = lru_cache(1)(task.held_out.__getitem__ if held_out else task.stream().problem)
        self._environment = EnvironmentRunner(task, graders, held_out) if task.config.environment.name else None

    def prompts(self, numbers: Sequence[int]) -> list[Ids]:
        problems = {number: self.problem_of(number) for number in numbers}
        if self._environment:
            return self._environment.prompts(problems, self._poll_interrupts)
        return self._task.tokenizer.encode(list(problems.values()))

    def sampler(self, engine: Engine) -> EpisodeSampler:
        """The caller must close it."""
        function: RolloutFunction = self._environment.play if self._environment else single_turn
        return EpisodeSampler(engine, lambda episode: function(self.problem_of(episode.request.number), episode))
