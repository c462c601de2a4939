"""Gets responses marked in the background, so that grading overlaps generation."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, wait
from typing import TYPE_CHECKING, Self

from megatron_rl.config import Config
from megatron_rl.config.reward import SHAPING
from megatron_rl.data.problems import Problem
from megatron_rl.rewards.rubric import Response, Reward, Rubric, Scores
from megatron_rl.rewards.scoring import GraderJob, Score
from megatron_rl.rewards.workers import GraderPool, LocalGraderPool
from megatron_rl.utils.errors import ConfigError, TrainingError
from rollout.background import BackgroundLoop

if TYPE_CHECKING:
    from megatron_rl.rewards.judge import Judge

_log = logging.getLogger(__name__)
_POLL_INTERRUPTS_SECONDS = 0.1
_RECENT = 1000
_FEWEST = 100
_WARNINGS = 5


class Graders:
    def __init__(self, config: Config, needed: Collection[str], workers: GraderPool | None = None) -> None:
        """`needed` names every grader that the run's problems get."""
        self._config = config
        self._needed = sorted(needed)
        self._workers = workers or LocalGraderPool(config)
        self._judge = _open_judge(config, "judge" in needed) if "judge" in needed or config.evaluation.judge else None
        self._recent: deque[bool] = deque()
        self._failures = 0

    def __enter__(self) -> Self:
        """Refuses graders that cannot work."""
        self._loop = BackgroundLoop("graders")
        try:
            self._loop.start(self._prepare()).result()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self._loop.close(self._close())

    def start(self, rubric: Rubric, problem: Problem, responses: Sequence[Response]) -> Future[list[Scores]]:
        async def score_all() -> list[Scores]:
            return await asyncio.gather(*(self._scores(rubric, problem, response) for response in responses))

        return self._loop.start(score_all())

    def ask(self, job: GraderJob) -> Future[Score]:
        return self._loop.start(self._workers.score(job))

    def tally(self, grades: Sequence[Reward], among: int) -> None:
        """Stops the run when failures are frequent. `among` counts the responses being graded together."""
        errors = [grade.error for grade in grades if grade.error]
        if errors and self._failures < _WARNINGS:
            self._failures += 1
            _log.warning("%s%s", errors[0], ". Later failures are only counted." * (self._failures == _WARNINGS))
        self._recent += (bool(grade.error) for grade in grades)
        while len(self._recent) > max(_RECENT, among):
            self._recent.popleft()
        limit = self._config.reward.max_failures
        if errors and (failed := sum(self._recent)) > limit * max(len(self._recent), among, _FEWEST):
            raise TrainingError(
                f"graders failed on {failed} of the last {len(self._recent)} responses, which is more than "
                f"reward.max_failures={limit:g} allows. The latest: {errors[-1]}"
            )

    async def _prepare(self) -> None:
        in_workers = [name for name in self._needed if name not in ("judge", "rlpr", *SHAPING)]
        if faults := await self._workers.prepare(in_workers):
            raise ConfigError("\n".join(faults))
        if self._judge:
            await self._judge.prepare()

    async def _close(self) -> None:
        await self._workers.close()
        if self._judge:
            await self._judge.close()

    async def _scores(self, rubric: Rubric, problem: Problem, response: Response) -> Scores:
        names = [] if rubric.is_fixed(response) else [name for name in rubric.weights(problem) if name != "rlpr"]
        return {name: await self._score(name, rubric, problem, response) for name in names}

    async def _score(self, grader: str, rubric: Rubric, problem: Problem, response: Response) -> Score:
        judge = self._judge
        if grader in SHAPING:
            return Score(rubric.shape(grader, response))
        if grader == "environment":
            return response.earned
        if grader == "judge":
            assert judge
            return await judge.score(response.text, problem)
        score = await self._workers.score(
            GraderJob(grader, response.text, problem, rubric.evaluating, response.pieces if ":" in grader else None)
        )
        if not (judge and rubric.evaluating and self._config.evaluation.judge and problem.answers):
            return score
        if score.value >= 1 and not judge.endpoint.sees_all:
            return score
        second = await judge.score(response.text, problem)  # It can turn wrong into right, and never the reverse.
        return score if score.value >= 1 else second._replace(answer=second.answer or score.answer)


def _open_judge(config: Config, is_a_reward: bool) -> "Judge | None":
    from megatron_rl.rewards.judge import Endpoint, Judge

    endpoint = Endpoint.find(config.judge)
    if endpoint is None and is_a_reward:
        raise ConfigError("USED_MODEL=no_api turns the judge off, but it is a reward here. Set judge.model")
    return Judge(config.judge, endpoint) if endpoint else None


def outcome[T](future: Future[T], poll_interrupts: Callable[[], None]) -> T:
    """`poll_interrupts` is called often while it waits, and may raise."""
    while wait([future], _POLL_INTERRUPTS_SECONDS).not_done:
        poll_interrupts()
    return future.result()
