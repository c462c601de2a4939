"""Samples and grades the held-out prompts."""

import json
import logging
import re
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from megatron_rl.data.problems import Problem
from megatron_rl.environments.director import Director
from megatron_rl.evaluation.scores import figures, is_right
from megatron_rl.rewards.graders import Graders, outcome
from megatron_rl.rewards.rubric import Grade, Marks, Response, Rubric
from megatron_rl.task import Task, as_response
from moe.durable import replacing
from rollout.engine import Engine
from rollout.pool import response_seeds
from rollout.types import Request

_log = logging.getLogger(__name__)
_SAMPLES_IN_NAME = re.compile(r"Avg([1-9]\d{0,3})(?!\d)")


@dataclass(eq=False)
class _Item:
    problem: Problem
    samples: int
    responses: dict[int, Response] = field(default_factory=dict)
    """By member, as they end."""
    marks: dict[int, Future[list[Marks]]] = field(default_factory=dict)
    grades: list[Grade] = field(default_factory=list)


@dataclass(frozen=True)
class Results:
    metrics: dict[str, float]
    benchmarks: dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Evaluator:
    engine: Engine
    task: Task
    graders: Graders

    def evaluate(self, attend: Callable[[], None], folder: Path) -> Results:
        """With the same seeds each time. `folder` gets the responses, also those of an evaluation that is cut short."""
        items, results = list(self._items()), None
        try:
            self._assess(dict(enumerate(items)), attend)
            results = _results(items)
        finally:
            if any(item.responses for item in items):
                _save(folder, items if self.task.config.evaluation.save else [], results)
        return results

    def grades(self, rows: range, samples: int, attend: Callable[[], None]) -> list[list[Grade]]:
        """Of so many responses to each of these held-out rows."""
        items = {row: _Item(self.task.held_out[row], samples) for row in rows}
        self._assess(items, attend)
        return [item.grades for item in items.values()]

    def _assess(self, items: Mapping[int, _Item], attend: Callable[[], None]) -> None:
        rubric, among = Rubric(self.task.config, evaluating=True), sum(item.samples for item in items.values())
        try:
            self._generate(items, rubric, attend)
            for item in items.values():
                members = range(item.samples)
                marks = [outcome(item.marks[member], attend)[0] for member in members]
                item.grades = rubric.grades(item.problem, [item.responses[member] for member in members], marks)
                self.graders.tally(item.grades, among)
        finally:
            for future in (future for item in items.values() for future in item.marks.values()):
                future.cancel()

    def _items(self) -> Iterator[_Item]:
        settings, dataset = self.task.config.evaluation, self.task.held_out
        for source, span in zip(self.task.config.data.eval, dataset.spans, strict=True):
            for problem in map(dataset.__getitem__, span):
                # RLPR's benchmarks carry their number of samples in their names.
                named = settings.temperature and _SAMPLES_IN_NAME.search(
                    f"{problem.benchmark} {Path(problem.place).name}"
                )
                yield _Item(problem, source.samples or settings.samples or (int(named[1]) if named else 1))

    def _generate(self, items: Mapping[int, _Item], rubric: Rubric, attend: Callable[[], None]) -> None:
        task = self.task
        director = Director(task, self.graders, task.held_out.__getitem__, attend, held_out=True)
        prompts = dict(zip(items, director.prompts(list(items)), strict=True))
        owners = {
            Request(prompts[number], seed, number=number): (item, member)
            for number, item in items.items()
            for member, seed in enumerate(response_seeds(task.config.trainer.seed, number, item.samples))
        }
        for request, completion in director.around(self.engine).completed(list(owners), task.held_out_sampling, attend):
            item, member = owners[request]
            item.responses[member] = as_response(completion, task)
            item.marks[member] = self.graders.start(rubric, item.problem, [item.responses[member]])


def _results(items: list[_Item]) -> Results:
    by_name: dict[str, list[_Item]] = {}
    for item in items:
        by_name.setdefault(item.problem.benchmark, []).append(item)
    metrics, benchmarks = {f"eval/{name}": value for name, value in _means(items).items()}, {}
    for name, own in by_name.items():
        estimates = figures([item.grades for item in own])
        metrics |= {f"eval/{name}/{figure}": each.value for figure, each in estimates.items()}
        intervals = {figure: each._asdict() for figure, each in estimates.items()}
        benchmarks[name] = {"problems": len(own), **_means(own), "figures": intervals}
    for domain in dict.fromkeys(item.problem.domain for item in items):
        means = _means([item for item in items if item.problem.domain == domain])
        metrics |= {f"eval/domain/{domain}/{name}": means[name] for name in ("accuracy", "length")}
    return Results(metrics, benchmarks)


def _means(items: list[_Item]) -> dict[str, float]:
    """Each problem counts the same, however many samples it has."""
    of_grades: dict[str, Callable[[Grade], float]] = {
        "accuracy": is_right,
        "reward": lambda grade: grade.reward,
        "failed": lambda grade: bool(grade.error),
    }
    means = {name: fmean(fmean(map(read, item.grades)) for item in items) for name, read in of_grades.items()}
    means["length"] = fmean(fmean(each.tokens for each in item.responses.values()) for item in items)
    return means | {"truncated": fmean(fmean(each.truncated for each in item.responses.values()) for item in items)}


def _save(folder: Path, items: list[_Item], results: Results | None) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "results.json").unlink(missing_ok=True)
        if items:
            with replacing(folder / "responses.jsonl") as file:
                file.writelines(json.dumps(row).encode() + b"\n" for item in items for row in _rows(item))
        if results:
            with replacing(folder / "results.json") as file:
                file.write(json.dumps(results.benchmarks, indent=1).encode())
    except OSError as error:
        _log.warning("The evaluation could not be saved to %s: %s", folder, error.strerror)


def _rows(item: _Item) -> Iterator[dict[str, Any]]:
    problem = item.problem
    known: dict[str, Any] = {"benchmark": problem.benchmark, "place": problem.place, "messages": problem.messages}
    for member, response in sorted(item.responses.items()):
        row = known | {"answer": problem.answer, "sample": member, "response": response.text}
        row |= {"tokens": response.tokens, "truncated": response.truncated}
        row |= {"transcript": response.transcript} if response.transcript else {}
        if item.grades:
            grade = item.grades[member]
            row |= {"reward": grade.reward, "vote": grade.answer, "error": grade.error}
        yield row
