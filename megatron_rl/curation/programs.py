"""Runs each coding problem's reference programs against its tests. Tests that refuse a right program teach nothing."""

from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import replace
from itertools import batched

from megatron_rl.config import Config
from megatron_rl.curation.sieve import Verdict
from megatron_rl.data.fields import Fields, decoded
from megatron_rl.data.problems import Problem
from megatron_rl.rewards.graders import Graders
from megatron_rl.rewards.marking import Job, Mark

_FIELDS = ("canonical_solution", "solutions", "solution", "reference_solution", "code", "extra_info.solution")
_RUNNABLE = (2, 3)  # C++ and Python 3, as CodeContests numbers them.
_BATCH_ROWS = 256


def check_programs(
    problems: Iterator[Problem], config: Config, field: str | None, tries: int
) -> Iterator[tuple[Problem, Verdict | None]]:
    """A problem stays if one of its first `tries` references passes every test."""
    with Graders(config, ["code"]) as graders:
        for batch in batched(problems, _BATCH_ROWS):
            references = {problem: _references(problem, field)[:tries] for problem in batch}
            marks: dict[Problem, list[Mark]] = {problem: [] for problem in batch}
            for turn in range(tries):
                asked: dict[Problem, Future[Mark]] = {
                    problem: graders.ask(Job("code", programs[turn], replace(problem, row={})))
                    for problem, programs in references.items()
                    if turn < len(programs) and not any(mark.score for mark in marks[problem])
                }
                for problem, mark in asked.items():
                    marks[problem].append(mark.result())
            yield from ((problem, _verdict(problem, marks[problem])) for problem in batch)


def _references(problem: Problem, field: str | None) -> list[str]:
    if not (problem.tests and problem.tests.cases):
        return []
    value = Fields(problem.row).find([field] if field else _FIELDS)[1]
    value = decoded(value) if isinstance(value, str) and value.lstrip().startswith(('["', "['", '{"', "[]")) else value
    if isinstance(value, dict):
        pairs = zip(value.get("language", []), value.get("solution", []), strict=False)
        value = [program for language, program in pairs if language in _RUNNABLE]
    return [each for each in (value if isinstance(value, list) else [value]) if isinstance(each, str) and each.strip()]


def _verdict(problem: Problem, marks: list[Mark]) -> Verdict | None:
    if not problem.tests:
        return Verdict("not about code", keep=True)
    if not problem.tests.cases:
        return Verdict("no tests")
    if not marks:
        return Verdict("no reference program", keep=True)
    if any(mark.score for mark in marks):
        return None
    if any(mark.error for mark in marks):
        return Verdict("the grader failed", keep=True)
    return Verdict("reference fails", f"none of the {len(marks)} tried passes all {len(problem.tests.cases)} tests")
