"""Finds rows that repeat an earlier one. MinHash proposes the pairs, and their exact similarity decides."""

import hashlib
import os
import pickle
import tempfile
import zlib
from collections.abc import Iterator
from typing import IO, NamedTuple

import numpy as np

from megatron_rl.data.problems import Problem
from megatron_rl.tools.curation.filtering import FilterResult
from megatron_rl.tools.curation.wording import ngrams, whole_text, words_of

_SHINGLE_WORDS = 3
_BANDS = 16
_BUCKET_ROWS = 32
_MISS_RATE = 0.01


class _Kept(NamedTuple):
    place: str
    answers: list[str]
    shingles: np.ndarray


def find_duplicates(
    problems: Iterator[Problem], threshold: float | None
) -> Iterator[tuple[Problem, FilterResult | None]]:
    """Without a threshold, only exact ones."""
    with tempfile.TemporaryFile(prefix="megatron-rl-", buffering=0) as spill:
        seen = _Seen(spill, threshold)
        yield from ((problem, seen.judge(problem)) for problem in problems)


class _Seen:
    """Kept rows lie on disk. A row goes by the offset of its record there."""

    def __init__(self, spill: IO[bytes], threshold: float | None) -> None:
        self._spill = spill
        self._threshold = threshold
        self._exact: dict[bytes, int] = {}
        self._buckets: dict[int, int | tuple[int, ...]] = {}
        # The most hashes in a band with which a pair at the threshold is still found.
        fits = (n for n in range(16, 0, -1) if (1 - (threshold or 1) ** n) ** _BANDS <= _MISS_RATE)
        shape = (2, _BANDS * next(fits, 1), 1)
        self._factors, self._shifts = np.random.default_rng(0).integers(2**64, size=shape, dtype=np.uint64) | 1

    def judge(self, problem: Problem) -> FilterResult | None:
        spaced = "\n".join(" ".join(turn["content"].split()) for turn in problem.messages)
        digest = hashlib.blake2b(spaced.encode(), digest_size=12).digest()
        if digest in self._exact:
            first = self._read(self._exact[digest])
            return FilterResult("duplicate", f"of {first.place}" + ", with another answer" * _disagree(first, problem))
        words = words_of(whole_text(problem)) if self._threshold else []
        pieces = ngrams(words, max(1, min(_SHINGLE_WORDS, len(words))))
        shingles = np.unique(np.array([zlib.crc32(piece.encode()) for piece in pieces], np.uint32))
        keys = self._keys(words, shingles) if words else []
        for earlier in map(self._read, sorted({row for key in keys for row in self._bucket(key)})):
            shared = len(np.intersect1d(shingles, earlier.shingles, assume_unique=True))
            similarity = shared / (len(shingles) + len(earlier.shingles) - shared)
            if similarity >= (self._threshold or 1) and not _disagree(earlier, problem):
                return FilterResult("near duplicate", f"of {earlier.place}, with a similarity of {similarity:.2f}")
        self._exact[digest] = row = self._write(_Kept(problem.place, problem.answers, shingles))
        for key in keys:
            self._buckets[key] = (*bucket[-_BUCKET_ROWS:], row) if (bucket := self._bucket(key)) else row
        return None

    def _keys(self, words: list[str], shingles: np.ndarray) -> list[int]:
        """With other numbers or signs it is another problem, however alike the wording."""
        figures = zlib.crc32(" ".join(sorted(word for word in words if not word[0].isalpha())).encode())
        signature = (self._factors * shingles + self._shifts).min(1).reshape(_BANDS, -1)
        return [hash((figures, *band)) for band in signature.tolist()]

    def _bucket(self, key: int) -> tuple[int, ...]:
        rows = self._buckets.get(key, ())
        return (rows,) if isinstance(rows, int) else rows

    def _write(self, kept: _Kept) -> int:
        offset = self._spill.tell()
        record = pickle.dumps(kept)
        self._spill.write(len(record).to_bytes(8) + record)
        return offset

    def _read(self, offset: int) -> _Kept:
        size = int.from_bytes(os.pread(self._spill.fileno(), 8, offset))
        kept: _Kept = pickle.loads(os.pread(self._spill.fileno(), size, offset + 8))
        return kept


def _disagree(earlier: _Kept, problem: Problem) -> bool:
    ours, theirs = ({"".join(answer.split()) for answer in each.answers} for each in (earlier, problem))
    return bool(ours and theirs and not ours & theirs)
