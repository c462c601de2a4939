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
from itertools import pairwise
from typing import Protocol

import numpy as np
from more_itertools import constrained_batches

from megatron_rl.config.data import DataConfig, DataSource
from megatron_rl.data.fields import FieldError, Fields
from megatron_rl.data.problems import BadRow, Problem, read_problems
from megatron_rl.data.turns import MAX_PROMPT_CHARACTERS, Messages, characters_in
from megatron_rl.utils.errors import DataError

_BATCH_ROWS = 256
_MAX_NAMED_BAD_ROWS = 10

type RowCheck = Callable[[Problem], Iterable[str]]
"""Names the graders that a problem needs, or raises `FieldError`."""
type RowReader = Callable[[DataSource, DataConfig], Iterator[Problem | BadRow]]


class LengthCheck(Protocol):
    """Counts each problem's tokens. Problems with more than `limit` are left out."""

    limit: int | None

    def require_support(self, problem: Problem) -> None:
        """Raises `FieldError` if the problem cannot be measured, since the chat template would lose part of it."""

    def measure(self, problems: Sequence[Problem], digests: Sequence[int]) -> list[int]: ...

    def require_fit(self, tokens: int) -> None:
        """Raises `FieldError` if the model cannot take a problem of this length, though it is within `limit`."""


@dataclass
class DatasetStats:
    """Counts of the rows that were read, and of those left out."""

    rows: int = 0
    bad: int = 0
    bad_rows: list[str] = field(default_factory=list)
    """The error messages of the first few bad rows."""
    without_tests: int = 0
    overlong: int = 0
    limit: int | None = None
    longest: int = 0
    with_tools: int = 0
    pairs: int = 0
    graders: Counter[str] = field(default_factory=Counter)

    def error(self) -> DataError:
        """The error that refuses a data set for its bad rows."""
        advice = f"{self.bad} of {self.rows} rows cannot be used. data.skip_bad_rows=true leaves them out"
        lines = list(self.bad_rows)
        if self.bad > len(lines):
            lines.append(f"and {self.bad - len(lines)} more. {advice}")
        elif self.bad < self.rows:
            lines.append(advice)
        return DataError("\n".join(lines))


class Dataset:
    """The usable problems of some sources, by index. They lie in a temporary file."""

    def __init__(
        self,
        sources: Sequence[DataSource],
        config: DataConfig,
        check_row: RowCheck,
        length_check: LengthCheck | None,
        max_rows: int | None = None,
        read: RowReader = read_problems,
    ) -> None:
        """Takes at most `max_rows` rows of each benchmark in a source."""
        self.stats = DatasetStats(limit=length_check.limit if length_check else None)
        self._check_row = check_row
        self._length_check = length_check
        self._max_rows = max_rows
        self._file = tempfile.TemporaryFile(prefix="megatron-rl-")  # noqa: SIM115 - lives as long as we do
        weakref.finalize(self, self._file.close)
        self._offsets = array("Q", [0])
        self._prompt_digests = array("Q")
        self._keys = array("Q")
        # This hashes the messages and not their tokens, since a template may print today's date.
        self._digest = hashlib.sha256()
        self._answers_digest = hashlib.sha256()
        self._rows_digest = hashlib.sha256()
        ends = [0]
        try:
            for source in sources:
                for problems in _batches(self._good_rows(read(source, config))):
                    self._store(problems)
                ends.append(len(self))
            self._file.flush()
        except OSError as error:
            folder = tempfile.gettempdir()
            raise DataError(
                f"cannot keep the rows in {folder}: {error.strerror}. Name another folder in TMPDIR"
            ) from None
        self.spans = [range(*pair) for pair in pairwise(ends)]
        """The range of indices that each source's rows take."""

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, number: int) -> Problem:
        start = self._offsets[number]
        end = self._offsets[number + 1]
        return pickle.loads(os.pread(self._file.fileno(), end - start, start))

    def fingerprint(self) -> str:
        """A hash of all prompts in order, by which a resumed run notices changed data."""
        return self._digest.hexdigest()

    def answers_fingerprint(self) -> str:
        """A hash of all references and tests."""
        return self._answers_digest.hexdigest()

    def rows_fingerprint(self) -> str:
        """A hash of all fields of the rows, any of which a user's reward or environment may read."""
        return self._rows_digest.hexdigest()

    def keys(self) -> np.ndarray:
        """The `problem_key` of every row."""
        return np.frombuffer(self._keys, np.uint64)

    def duplicates(self) -> tuple[int, int]:
        """Counts the rows that repeat an earlier prompt, and those among them that have another answer."""
        prompts = len(np.unique(self._prompt_digests))
        # A key alone would not tell two rows without prompts apart, so it is combined with the row's digest.
        with_answers = len(np.unique(np.frombuffer(self._prompt_digests, np.uint64) ^ self.keys()))
        return len(self) - prompts, with_answers - prompts

    def shared_with(self, other: "Dataset") -> int:
        """Counts the rows whose prompt `other` has too."""
        return int(np.isin(self._prompt_digests, other._prompt_digests).sum())

    def _good_rows(self, problems: Iterable[Problem | BadRow]) -> Iterator[Problem]:
        taken = Counter[str]()
        for problem in problems:
            if isinstance(problem, BadRow):
                self.stats.rows += 1
                self._record_bad_row(problem.message)
            elif self._max_rows is None or taken[problem.benchmark] < self._max_rows:
                taken[problem.benchmark] += 1
                self.stats.rows += 1
                try:
                    if self._length_check:
                        self._length_check.require_support(problem)
                except FieldError as error:
                    self._record_bad_row(f"{problem.place}: {error}")
                else:
                    yield problem

    def _store(self, problems: Sequence[Problem]) -> None:
        stats = self.stats
        length_check = self._length_check
        texts = [_prompt_text(problem) for problem in problems]
        digests = [_digest(text) for text in texts]
        lengths = length_check.measure(problems, digests) if length_check else [0] * len(problems)
        for problem, text, digest, tokens in zip(problems, texts, digests, lengths, strict=True):
            try:
                graders = list(self._check_row(problem))
                if "code" in graders and problem.tests and not problem.tests.cases:
                    stats.without_tests += 1
                    continue
                if stats.limit is not None and tokens > stats.limit:
                    stats.overlong += 1
                    continue
                if length_check:
                    length_check.require_fit(tokens)
            except FieldError as error:
                self._record_bad_row(f"{problem.place}: {error}")
                continue
            stats.graders.update(graders)
            stats.with_tools += bool(problem.tools)
            stats.pairs += bool(problem.chosen)
            stats.longest = max(stats.longest, tokens)
            self._digest.update(text)
            # A reference that is not text, such as a mapping, is there for the user's own reward.
            answers = problem.answers or _sides(problem) or Fields(problem.row).find([problem.answer_field])[1]
            self._answers_digest.update(_as_json([answers, problem.tests and problem.tests.cases]))
            self._rows_digest.update(_as_json(problem.row))
            # An agent's row may have no prompt, and then only the whole row tells it from the others.
            self._prompt_digests.append(digest if _has_prompt(problem) else _digest(_as_json(problem.row)))
            self._keys.append(_key(text, problem))
            self._offsets.append(self._offsets[-1] + self._file.write(pickle.dumps(problem)))

    def _record_bad_row(self, message: str) -> None:
        self.stats.bad += 1
        if self.stats.bad <= _MAX_NAMED_BAD_ROWS:
            self.stats.bad_rows.append(message)


def _batches(problems: Iterable[Problem]) -> Iterator[Sequence[Problem]]:
    """Long prompts come a few at a time, since a tokenizer takes hundreds of bytes for each character."""
    return constrained_batches(problems, MAX_PROMPT_CHARACTERS, _BATCH_ROWS, _characters_of, strict=False)


def _characters_of(problem: Problem) -> int:
    return sum(map(characters_in, (problem.messages, problem.tools, problem.chosen, problem.rejected)))


def _has_prompt(problem: Problem) -> bool:
    """A row without a prompt is read as one empty message from the user."""
    return any(turn["role"] != "system" and turn.get("content") for turn in problem.messages)


def _sides(problem: Problem) -> list[Messages]:
    """A preference pair's replies take the place of its answers."""
    return [problem.chosen, problem.rejected] if problem.chosen else []


def problem_key(problem: Problem) -> int:
    """A 64-bit hash that is equal for problems with the same messages and answers."""
    return _key(_prompt_text(problem), problem)


def _key(prompt_text: bytes, problem: Problem) -> int:
    return _digest(prompt_text + repr(problem.answers or _sides(problem)).encode())


def _prompt_text(problem: Problem) -> bytes:
    """Stored runs hold hashes of this, so it must stay the same for a row that has only roles, names and text."""
    messages = [{key: value for key, value in turn.items() if key != "name"} for turn in problem.messages]
    extras = [problem.tools, problem.template_variables]
    return json.dumps([messages, *extras] if any(extras) else messages, sort_keys=True).encode()


def _as_json(value: object) -> bytes:
    try:
        return json.dumps(value, default=str).encode()
    except (TypeError, ValueError):  # Tests may hold tuples as keys, or integers with too many digits to print.
        return pickle.dumps(value, protocol=5)


def _digest(text: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest())


def require_usable(dataset: Dataset, sources: Sequence[DataSource], config: DataConfig) -> None:
    """Raises if there are bad rows that may not be skipped, or if a source has no usable row."""
    stats = dataset.stats
    if stats.bad and not config.skip_bad_rows:
        raise stats.error()
    for source, span in zip(sources, dataset.spans, strict=True):
        if not span:
            raise DataError("\n".join([f"{source.path} has no row that can be used.", *findings(dataset, config)]))


def findings(dataset: Dataset, config: DataConfig) -> Iterator[str]:
    """Yields a warning for each kind of row that was left out or repeated."""
    stats = dataset.stats
    repeats, conflicts = dataset.duplicates()
    if stats.bad and config.skip_bad_rows:
        yield f"Left out {stats.bad} of {stats.rows} rows as bad. The first: {stats.bad_rows[0]}"
    if stats.without_tests:
        yield f"Left out {stats.without_tests} of {stats.rows} rows for having no tests."
    if stats.overlong:
        kind = "pairs" if stats.pairs else "prompts"
        yield f"Left out {stats.overlong} of {stats.rows} {kind} for having over {stats.limit} tokens."
    if repeats:
        others = f" {conflicts} of them give it another answer." if conflicts else ""
        yield f"{repeats} of {len(dataset)} rows are duplicates of an earlier prompt, and are kept.{others}"
