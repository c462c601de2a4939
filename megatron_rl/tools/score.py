"""Grades rows that already hold a response, as training would."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from more_itertools import map_reduce, stagger

from megatron_rl.config import Config
from megatron_rl.data.dataset import problem_key
from megatron_rl.data.fields import FieldError, Fields, as_text
from megatron_rl.data.problems import BadRow, Problem, read_problems
from megatron_rl.rewards.graders import Graders
from megatron_rl.rewards.rubric import Probability, Response, Reward, Rubric
from megatron_rl.utils.errors import ConfigError, DataError

if TYPE_CHECKING:
    from megatron_rl.data.tokenizer import Tokenizer
    from moe.folder import ModelFolder

_NEED_A_MODEL = {"rlpr", "length", "overlong", "cosine_length"}
_GROUPS_AHEAD = 256


class _Row(NamedTuple):
    problem: Problem
    response: Response


def score(config: Config, has_model: bool) -> Iterator[Reward]:
    """The rows of `data.train`, in order. Rows with the same prompt vote together."""
    rubric = Rubric(config)
    rows = list(_rows(config, rubric))
    needed = {grader for row in rows for grader in rubric.weights(row.problem)}
    chances: list[Probability] = []
    if (needy := sorted(needed & _NEED_A_MODEL)) and not has_model:
        raise ConfigError(f"the {needy[0]} reward needs a model. Add model.path=MODEL")
    if has_model and (needy or any(":" in name for name in needed)):
        from megatron_rl.data.tokenizer import Tokenizer
        from moe.opening import open_model

        model = open_model(config.model.path)
        tokenizer = Tokenizer.of(model, config)
        pieces = (tokenizer.pieces(tokenizer.encode_text(row.response.text)) for row in rows)
        rows = [_Row(p, r._replace(tokens=len(each), pieces=each)) for (p, r), each in zip(rows, pieces, strict=True)]
        chances = _probabilities(config, model, tokenizer, rows) if "rlpr" in needed else []
    # A majority vote is among the responses to one prompt. Otherwise each row stands alone.
    groups = map_reduce(range(len(rows)), lambda n: str(rows[n].problem.messages) if "majority" in needed else n)
    done = dict[int, Reward]()
    upcoming = 0
    with Graders(config, needed) as graders:
        started = (
            (members, graders.start(rubric, rows[members[0]].problem, [rows[member].response for member in members]))
            for members in groups.values()
        )
        # Looking ahead in `started` keeps the graders busy with later groups while we wait for this one.
        for (members, scores), _ in stagger(started, offsets=(0, _GROUPS_AHEAD), longest=True):  # type: ignore[misc]
            own = [chances[member] for member in members] if chances else []
            rewards = rubric.rewards(
                rows[members[0]].problem, [rows[m].response for m in members], scores.result(), own
            )
            done.update(zip(members, rewards, strict=True))
            while upcoming in done:
                yield done.pop(upcoming)
                upcoming += 1
            graders.check_failures(rewards, len(rows))


def _rows(config: Config, rubric: Rubric) -> Iterator[_Row]:
    need_prompts = bool({"rlpr", "majority"} & set(config.reward.names))
    for problem in (each for source in config.data.train for each in read_problems(source, config.data, need_prompts)):
        if isinstance(problem, BadRow):
            raise DataError(problem.message)
        fields = Fields(problem.row)
        try:
            rubric.check_row(problem)
            if not fields.has("response") or isinstance(text := fields.find(["response"])[1], list | dict):
                raise FieldError(f"no text in response. The row has {fields}")
        except FieldError as error:
            raise DataError(f"{problem.place}: {error}") from None
        yield _Row(problem, Response(as_text(text), truncated=fields.text("truncated").lower() in ("true", "1")))


def _probabilities(
    config: Config, model: "ModelFolder", tokenizer: "Tokenizer", rows: Sequence[_Row]
) -> list[Probability]:
    from megatron_rl.data.prompts import Prompt
    from megatron_rl.policy.policy import Policy
    from megatron_rl.rewards.probability import ProbabilityReward
    from megatron_rl.runtime.run_spec import resolve_run_spec
    from megatron_rl.workers.group import InProcess
    from megatron_rl.workers.worker import Worker

    problems = [row.problem for row in rows]
    with closing(InProcess(Worker(config))) as workers:
        policy = Policy(resolve_run_spec(config, model, workers.hardware()[0], 1), workers)
        reward = ProbabilityReward(config.reward, tokenizer, policy.log_probs, model.architecture.max_positions)
        reward.measure_baselines(problems, np.array([*map(problem_key, problems)], np.uint64))
        prompts = map(Prompt, problems, tokenizer.encode(problems))
        return reward.measure([(prompt, row.response.text) for prompt, row in zip(prompts, rows, strict=True)])
