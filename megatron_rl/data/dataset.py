"""Reads every row once, checks and counts it, and keeps it on disk. Memory holds only a few numbers a row."""

import hashlib
import json
import os
import pickle
import tempfile
import weakref
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import batched, pairwise
from typing import Protocol

import numpy as np

from megatron_rl.config.data import DataConfig, DataSource
from megatron_rl.data.fields import FieldError
from megatron_rl.data.problems import BadRow, Problem, read_problems
from megatron_rl.utils.errors import DataError

_BATCH_ROWS = 256
_NAMED_BAD_ROWS = 10

type RowCheck = Callable[[Problem], Iterable[str]]
"""Names the graders that a problem needs, or raises `FieldError`."""
type Read = Callable[[DataSource, DataConfig], Iterator[Problem | BadRow]]


class LengthCheck(Protocol):
    limit: int | None

    def measure(self, problems: Sequence[Problem], digests: Sequence[int]) -> list[int]: ...

    def is_overlong(self, tokens: int) -> bool:
        """Whether to leave such a prompt out. Raises `FieldError` if it can be neither used nor left out."""


@dataclass
class DatasetStats:
    rows: int = 0
    bad: int = 0
    bad_rows: list[str] = field(default_factory=list)
    """What is wrong with the first few."""
    without_tests: int = 0
    overlong: int = 0
    limit: int | None = None
    longest: int = 0
    graders: Counter[str] = field(default_factory=Counter)

    def refusal(self) -> DataError:
        more = f"and {self.bad - len(self.bad_rows)} more. " * (self.bad > len(self.bad_rows))
        advice = f"{self.bad} of {self.rows} rows cannot be used. data.skip_bad_rows=true leaves them out"
        return DataError("\n".join([*self.bad_rows, *[more + advice] * (self.bad < self.rows or bool(more))]))


class Dataset:
    def __init__(
        self,
        sources: Sequence[DataSource],
        config: DataConfig,
        check_row: RowCheck,
        ruler: LengthCheck | None,
        most: int | None = None,
        read: Read = read_problems,
    ) -> None:
        """Takes at most `most` rows of each benchmark in a source."""
        self.stats = DatasetStats(limit=ruler.limit if ruler else None)
        self._check_row = check_row
        self._ruler = ruler
        self._most = most
        self._file = tempfile.TemporaryFile(prefix="megatron-rl-")  # noqa: SIM115 - lives as long as we do
        weakref.finalize(self, self._file.close)
        self._offsets = array("Q", [0])
        self._prompts = array("Q")
        self._answered = array("Q")
        # Of messages, and not of their tokens, since a template may print today's date.
        self._digest = hashlib.sha256()
        ends = [0]
        try:
            for source in sources:
                for problems in batched(self._usable(read(source, config)), _BATCH_ROWS):
                    self._keep(problems)
                ends.append(len(self))
            self._file.flush()
        except OSError as error:
            folder = tempfile.gettempdir()
            raise DataError(
                f"cannot keep the rows in {folder}: {error.strerror}. Name another folder in TMPDIR"
            ) from None
        self.spans = [range(*pair) for pair in pairwise(ends)]
        """Each source's rows."""

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, number: int) -> Problem:
        start = self._offsets[number]
        end = self._offsets[number + 1]
        problem: Problem = pickle.loads(os.pread(self._file.fileno(), end - start, start))
        return problem

    def fingerprint(self) -> str:
        return self._digest.hexdigest()

    def keys(self) -> np.ndarray:
        """For each row, `problem_key`."""
        return np.frombuffer(self._answered, np.uint64)

    def duplicates(self) -> tuple[int, int]:
        """Rows that repeat an earlier prompt, and how many of those bring it another answer."""
        prompts = len(np.unique(self._prompts))
        return len(self) - prompts, len(np.unique(self._answered)) - prompts

    def shared_with(self, other: "Dataset") -> int:
        return int(np.isin(self._prompts, other._prompts).sum())

    def _usable(self, problems: Iterable[Problem | BadRow]) -> Iterator[Problem]:
        taken = Counter[str]()
        for problem in problems:
            if isinstance(problem, BadRow):
                self.stats.rows += 1
                self._note_bad(problem.message)
            elif self._most is None or taken[problem.benchmark] < self._most:
                taken[problem.benchmark] += 1
                self.stats.rows += 1
                yield problem

    def _keep(self, problems: Sequence[Problem]) -> None:
        stats = self.stats
        ruler = self._ruler
        texts = [*map(_prompt_text, problems)]
        digests = [*map(_digest, texts)]
        lengths = ruler.measure(problems, digests) if ruler else [0] * len(problems)
        for problem, text, digest, tokens in zip(problems, texts, digests, lengths, strict=True):
            try:
                graders = list(self._check_row(problem))
                if "code" in graders and problem.tests and not problem.tests.cases:
                    stats.without_tests += 1
                    continue
                if ruler and ruler.is_overlong(tokens):
                    stats.overlong += 1
                    continue
            except FieldError as error:
                self._note_bad(f"{problem.place}: {error}")
                continue
            stats.graders.update(graders)
            stats.longest = max(stats.longest, tokens)
            self._digest.update(text)
            self._prompts.append(digest)
            self._answered.append(_with_answers(text, problem))
            self._offsets.append(self._offsets[-1] + self._file.write(pickle.dumps(problem)))

    def _note_bad(self, message: str) -> None:
        self.stats.bad += 1
        self.stats.bad_rows += [message][: _NAMED_BAD_ROWS - len(self.stats.bad_rows)]


def problem_key(problem: Problem) -> int:
    """Equal for problems with the same messages and answers."""
    return _with_answers(_prompt_text(problem), problem)


def _with_answers(prompt_text: bytes, problem: Problem) -> int:
    return _digest(prompt_text + repr(problem.answers).encode())


def _prompt_text(problem: Problem) -> bytes:
    return json.dumps(problem.messages, sort_keys=True).encode()


def _digest(text: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest())


def require_usable(dataset: Dataset, sources: Sequence[DataSource], config: DataConfig) -> None:
    stats = dataset.stats
    if stats.bad and not config.skip_bad_rows:
        raise stats.refusal()
    for source, span in zip(sources, dataset.spans, strict=True):
        if not span:
            raise DataError("\n".join([f"{source.path} has no row that can be used.", *findings(dataset, config)]))


def findings(dataset: Dataset, config: DataConfig) -> Iterator[str]:
    """What a user should know before training on it."""
    stats = dataset.stats
    (repeats, conflicts) = dataset.duplicates()
    if stats.bad and config.skip_bad_rows:
        yield f"Left out {stats.bad} of {stats.rows} rows as bad. The first: {stats.bad_rows[0]}"
    if stats.without_tests:
        yield f"Left out {stats.without_tests} of {stats.rows} rows for having no tests."
    if stats.overlong:
        yield f"Left out {stats.overlong} of {stats.rows} prompts for having over {stats.limit} tokens."
    if repeats:
        others = f" {conflicts} of them give it another answer." * bool(conflicts)
        yield f"{repeats} of {len(dataset)} rows are duplicates of an earlier prompt, and are kept.{others}"
