"""reasoning-gym's tasks, which make as many problems as are asked for."""

import json
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from megatron_rl.config.data import GYM, DataSource, EvalSource
from megatron_rl.data.files import PlacedRow
from megatron_rl.data.markup import answer_tags, boxes
from megatron_rl.utils.errors import DataError
from megatron_rl.utils.extras import require
from moe.errors import nearest

_ROWS = 200
# A problem follows from its number. Those below this one are held out.
_FIRST_TRAINED = 1_000_000
_NUMBERS = 2_000_000_000
_REQUEST = "Put the final answer between <answer> and </answer>."


class GymTask:
    def __init__(self, source: DataSource) -> None:
        self.name = source.path.removeprefix(GYM)
        self._source = source
        gym = _library()
        if self.name not in gym.factory.DATASETS:
            raise DataError(f"{source.path} is no task. The nearest is {nearest(self.name, gym.factory.DATASETS)}")

    def first_rows(self) -> Iterator[PlacedRow]:
        """A held-out set, or a sample of the training problems to check."""
        return map(self._row if isinstance(self._source, EvalSource) else self.trained_row, range(_ROWS))

    def trained_row(self, draw: int) -> PlacedRow:
        return self._row(_FIRST_TRAINED + draw % (_NUMBERS - _FIRST_TRAINED))

    def _row(self, number: int) -> PlacedRow:
        window, place = divmod(number, _ROWS)
        entry = _problems(self.name, json.dumps(self._source.options), window)[place]
        row = {"prompt": f"{entry['question'].rstrip()}\n\n{_REQUEST}", "answer": entry["answer"], "entry": entry}
        return f"{self._source.path}, problem {number}", row | {
            "grader": "gym",
            "data_source": self.name,
            "task_options": self._source.options,
        }


def gym_reward(response: str, row: dict[str, Any]) -> float:
    """By the task's own scorer, which may give partial credit. `response` is what follows any thinking."""
    marked = answer_tags(response) or boxes(response)
    answer = marked[-1].content if marked else response.strip().rpartition("\n")[2]
    task = _problems(row["data_source"], json.dumps(row.get("task_options")), 0)
    return float(task.score_answer(answer.strip(), row["entry"])) if answer and answer.strip() else 0.0


@lru_cache(maxsize=256)
def _problems(task: str, options: str, window: int) -> Any:
    """A few at a time, since some tasks make all of theirs at once. `options` is JSON, for the cache."""
    try:
        return _library().create_dataset(task, **json.loads(options) or {}, seed=window * _ROWS, size=_ROWS)
    except (AssertionError, TypeError, ValueError) as error:
        raise DataError(f"{GYM}{task} refuses its options: {error}") from None


def _library() -> Any:
    require("gym", f"a {GYM} source")
    import reasoning_gym

    return reasoning_gym
