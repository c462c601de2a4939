"""Saved rollouts, and the engine that trains from them. It separates sampling bugs from training bugs."""

import base64
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, Field, FiniteFloat, ValidationError

from moe.architecture import Architecture
from moe.durable import replacing
from moe.errors import InputError
from moe.routing import are_valid_routes, route_dtype
from rollout.textfile import read_json_rows
from rollout.types import Routes, Sample

type _TokenList = Annotated[list[Annotated[int, Field(ge=0)]], Field(min_length=1)]


class _Row(BaseModel):
    group: int | str
    prompt_ids: _TokenList
    response_ids: _TokenList
    reward: FiniteFloat
    logprobs: list[FiniteFloat] | None = None
    truncated: bool = False
    response: str | None = None
    routes: str | None = None
    outcome: FiniteFloat | None = None
    sampled: list[bool] | None = None
    token_rewards: list[FiniteFloat] | None = None


class ReplayEngine:
    """A file is the batch of every step. A folder holds one file per step, taken in the order of their numbers."""

    def __init__(self, path: Path, model: Architecture, steps: int, needed: Mapping[str, str]) -> None:
        """`needed` maps each optional field that rows must have to the setting that would do without it."""
        self._model = model
        self._needed = needed
        self._files = [path] * steps
        if path.is_dir():
            self._files = sorted([*path.glob("*.jsonl"), *path.glob("*.jsonl.gz")], key=_natural_order)
            if not self._files:
                raise InputError(f"{path} holds no .jsonl files to replay")
            if len(self._files) < steps:
                count = len(self._files)
                raise InputError(f"{path} holds rollouts for {count} steps, not {steps}. Set trainer.steps={count}")
        # A fault in the last file should not surface after hours of training.
        for file in dict.fromkeys(self._files[:steps]):
            read_samples(file, model, needed)

    def collect(self, step: int) -> list[Sample]:
        return read_samples(self._files[step - 1], self._model, self._needed)


def read_samples(path: Path, model: Architecture, needed: Mapping[str, str]) -> list[Sample]:
    samples = []
    groups: dict[int | str, tuple[int, list[int]]] = {}
    for place, fields in read_json_rows(path):
        row = _checked(fields, place, model)
        for field, remedy in needed.items():
            if getattr(row, field) is None:
                raise InputError(f"{place}: {field} is missing. To train without it, set {remedy}")
        group, prompt = groups.setdefault(row.group, (len(groups), row.prompt_ids))
        if prompt != row.prompt_ids:
            raise InputError(f"{place}: group {row.group!r} appeared earlier with different prompt_ids")
        logprobs = None if row.logprobs is None else np.array(row.logprobs, np.float32)
        prompt_ids = np.array(prompt, np.int32)
        response_ids = np.array(row.response_ids, np.int32)
        extras = logprobs, row.truncated, row.response, _routes(row, place, model)
        samples.append(Sample(group, prompt_ids, response_ids, row.reward, *extras, **_per_token(row, place)))
    if not samples:
        raise InputError(f"{path} holds no samples")
    return samples


def write_samples(path: Path, samples: Sequence[Sample], routes: bool) -> None:
    """Routes are many times the size of the rest, so they are written only on request."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        for sample in samples:
            row = {
                "group": sample.group,
                "prompt_ids": sample.prompt_ids.tolist(),
                "response_ids": sample.response_ids.tolist(),
                "reward": sample.reward,
                "outcome": None if sample.outcome == sample.reward else sample.outcome,
                "sampled": None if sample.sampled is None else sample.sampled.astype(int).tolist(),
                "token_rewards": None if sample.token_rewards is None else sample.token_rewards.tolist(),
                "parts": sample.parts or None,
                "grader_failed": sample.failed or None,
                "logprobs": None if sample.logprobs is None else sample.logprobs.tolist(),
                "truncated": sample.truncated,
                "response": sample.text,
                "versions": None if sample.versions is None else sample.versions.tolist(),
                "routes": _encoded(np.asarray(sample.routes)) if routes and sample.routes is not None else None,
            }
            file.write(json.dumps({key: value for key, value in row.items() if value is not None}).encode() + b"\n")


def _checked(fields: dict[str, Any], place: str, model: Architecture) -> _Row:
    try:
        row = _Row.model_validate(fields)
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(f"{place}: {problem['loc'][0]}: {problem['msg']}") from None
    if (largest := max(*row.prompt_ids, *row.response_ids)) >= model.vocab_size:
        raise InputError(f"{place}: token id {largest} is outside the model's vocabulary of {model.vocab_size}")
    if (length := len(row.prompt_ids) + len(row.response_ids)) > model.max_positions:
        raise InputError(f"{place}: {length} tokens are more than the model's {model.max_positions} positions")
    if row.logprobs is not None and len(row.logprobs) != len(row.response_ids):
        raise InputError(f"{place}: {len(row.logprobs)} logprobs for {len(row.response_ids)} response_ids")
    return row


def _per_token(row: _Row, place: str) -> dict[str, Any]:
    sampled = row.sampled if row.sampled is not None else [True] * len(row.response_ids)
    if len(sampled) != len(row.response_ids) or not sampled[-1]:
        raise InputError(f"{place}: sampled should have a 0 or 1 for each of response_ids, and end with a 1")
    if row.token_rewards is not None and len(row.token_rewards) != sum(sampled):
        raise InputError(f"{place}: {len(row.token_rewards)} token_rewards for {sum(sampled)} sampled tokens")
    rewards = None if row.token_rewards is None else np.array(row.token_rewards, np.float32)
    return {"outcome": row.outcome, "sampled": None if all(sampled) else np.array(sampled), "token_rewards": rewards}


def _encoded(routes: Routes) -> str:
    return base64.b64encode(routes.astype(routes.dtype.newbyteorder("<")).tobytes()).decode()


def _routes(row: _Row, place: str, model: Architecture) -> Routes | None:
    if row.routes is None or not (experts := model.experts):
        return None
    shape = (len(row.prompt_ids) + len(row.response_ids) - 1, len(experts.layers), experts.top_k)
    dtype = route_dtype(experts).newbyteorder("<")
    try:
        routes = np.frombuffer(base64.b64decode(row.routes, validate=True), dtype).reshape(shape)
    except ValueError:
        layout = "{} tokens x {} MoE layers x {} experts".format(*shape)
        raise InputError(f"{place}: routes should be base64 of {layout}, as {dtype.name}") from None
    if not are_valid_routes(routes, experts):
        raise InputError(f"{place}: routes repeat an expert, or name one outside the model's {experts.count}")
    return routes


def _natural_order(path: Path) -> list[int | str]:
    return [int(piece) if piece.isdecimal() else piece for piece in re.split(r"(\d+)", path.name)]
