"""reasoning-gym's tasks, which make as many problems as are asked for."""

import json
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from megatron_rl.config.data import GYM, DataSource, EvalSource
from megatron_rl.data.files import PlacedRow, Row
from megatron_rl.data.markup import tagged_answer
from megatron_rl.utils.errors import DataError
from megatron_rl.utils.extras import require
from moe.errors import nearest

_ROWS = 200
# A problem follows from its number. Those below this one are held out.
_FIRST_TRAINED = 1_000_000
_NUMBERS = 2_000_000_000
_INSTRUCTION = "Put the final answer between <answer> and </answer>."


class GymTask:
    """One reasoning-gym task, as a source of rows."""

    def __init__(self, source: DataSource) -> None:
        self.name = source.path.removeprefix(GYM)
        self._source = source
        gym = _import_gym()
        if self.name not in gym.factory.DATASETS:
            raise DataError(f"{source.path} is no task. The nearest is {nearest(self.name, gym.factory.DATASETS)}")

    def first_rows(self) -> Iterator[PlacedRow]:
        """The held-out set of an evaluation source, or else a sample of the training problems to check."""
        return map(self._row if isinstance(self._source, EvalSource) else self.trained_row, range(_ROWS))

    def trained_row(self, draw: int) -> PlacedRow:
        return self._row(_FIRST_TRAINED + draw % (_NUMBERS - _FIRST_TRAINED))

    def _row(self, number: int) -> PlacedRow:
        window, offset = divmod(number, _ROWS)
        entry = _problems(self.name, json.dumps(self._source.options), window)[offset]
        row = {"prompt": f"{entry['question'].rstrip()}\n\n{_INSTRUCTION}", "answer": entry["answer"], "entry": entry}
        return f"{self._source.path}, problem {number}", row | {
            "grader": "gym",
            "data_source": self.name,
            "task_options": self._source.options,
        }


def gym_reward(response: str, row: Row) -> float:
    """Scores with the task's own scorer, which may give partial credit. `response` is what follows any thinking."""
    answer = tagged_answer(response)
    task = _problems(row["data_source"], json.dumps(row.get("task_options")), 0)
    return float(task.score_answer(answer, row["entry"])) if answer else 0.0


@lru_cache(maxsize=256)
def _problems(task: str, options: str, window: int) -> Any:
    """One window of a task's problems, since some tasks make all at once. `options` is JSON, for the cache."""
    try:
        return _import_gym().create_dataset(task, **json.loads(options) or {}, seed=window * _ROWS, size=_ROWS)
    except (AssertionError, TypeError, ValueError) as error:
        raise DataError(f"{GYM}{task} refuses its options: {error}") from None


def _import_gym() -> Any:
    require("gym", f"a {GYM} source")
    import reasoning_gym

    return reasoning_gym
