"""The `data` section."""

import re
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_serializer, model_validator

from megatron_rl.config.fields import Count, Positive, Section, ShortSection, absolute, as_list, typed
from megatron_rl.config.reward import Verifier

BUILT_IN = "builtin:"
GYM = "reasoning-gym:"
HUB = "hf://datasets/"
DATA_SUFFIXES = (".parquet", ".pq", ".arrow", ".jsonl", ".ndjson", ".json", ".csv", ".tsv")
_HUB_ID = re.compile(r"[A-Za-z0-9][\w.-]*/[\w.-]+(@[\w.-]+)?")


def _located(source: str) -> str:
    if source.startswith((BUILT_IN, GYM, HUB)):
        return source
    path = absolute(Path(source))
    is_a_file_name = source.lower().removesuffix(".gz").endswith(DATA_SUFFIXES)
    return HUB + source if _HUB_ID.fullmatch(source) and not is_a_file_name and not path.parent.exists() else str(path)


class DataSource(ShortSection):
    """A source is its path alone, or a mapping of these keys."""

    short_form = "path"
    path: Annotated[str, Field(min_length=1), AfterValidator(_located)]
    """A file, glob, folder or hub data set."""
    name: str | None = None
    """The benchmark's name."""
    domain: str | None = None
    """The name under which its metrics are split off."""
    subset: str | None = None
    """Of a folder or a hub data set."""
    split: str | None = None
    """Of a folder or a hub data set."""
    reward: Verifier | None = None
    """Its rows' grader."""
    prompt_field: str | None = None
    """In place of `data.prompt_field`."""
    answer_field: str | None = None
    """In place of `data.answer_field`."""
    response_field: str | None = None
    """In place of `data.response_field`."""
    instruction: str | None = None
    """In place of `data.instruction`. An empty one is none."""
    options: Annotated[dict[str, Any] | None, BeforeValidator(typed)] = None
    """Of a `reasoning-gym:` task."""

    @property
    def is_endless(self) -> bool:
        return self.path.startswith(GYM)

    @model_validator(mode="after")
    def _options_are_the_gyms(self) -> Self:
        if self.options and not self.is_endless:
            raise ValueError(f"{self.path}: options have no effect except on a {GYM} source")
        return self

    @model_serializer
    def _briefly(self) -> str | dict[str, Any]:
        fields = {key: value for key, value in self if value is not None}
        return fields if len(fields) > 1 else self.path


class TrainSource(DataSource):
    """A source is its path alone, or a mapping of these keys."""

    weight: Positive | None = None
    """Its share of the draws. Give one to every source, or to none."""


class EvalSource(DataSource):
    """As a source of `data.train`, without `weight`."""

    samples: Count | None = None
    """Responses to each of its problems."""


class DataConfig(Section):
    """See docs/data.md."""

    train: Annotated[list[TrainSource], BeforeValidator(as_list)] = []
    """A source or a list of them. Required, except to replay or to evaluate."""
    eval: Annotated[list[EvalSource], BeforeValidator(as_list)] = []
    """Held-out sources."""
    prompt_field: str | None = None
    """Unset, it is detected, as are the other fields. Dots reach into nested fields."""
    answer_field: str | None = None
    """The reference answer."""
    response_field: str | None = None
    """For SFT, the response to learn."""
    choices_field: str | None = None
    """A question's options."""
    tests_field: str | None = None
    """A coding problem's tests."""
    system_prompt: str | None = None
    """Added to rows that have no system message."""
    drop_system: bool = False
    """Drop the rows' own system message first."""
    instruction: str | None = None
    """Appended to the last message."""
    chat_template: bool = True
    """`false` feeds the text as it is."""
    max_prompt_tokens: Count | None = None
    """Leave out longer prompts, measured after templating."""
    skip_bad_rows: bool = False
    """Leave out rows that cannot be used, and count them."""
    shuffle: bool = True
    """A new seeded order each epoch."""

    def instruction_for(self, source: DataSource) -> str | None:
        """A source's empty one turns the section's off."""
        return self.instruction if source.instruction is None else source.instruction

    def with_system_prompt(self, messages: list[dict[str, str]]) -> list[dict[str, str]]:
        if self.drop_system and messages[0]["role"] == "system" and len(messages) > 1:
            messages = messages[1:]
        if self.system_prompt and messages[0]["role"] != "system":
            return [{"role": "system", "content": self.system_prompt}, *messages]
        return messages

    @model_validator(mode="after")
    def _all_are_weighted_or_none(self) -> Self:
        if len({source.weight is None for source in self.train}) > 1:
            raise ValueError("data.train gives only some sources a weight. Give each one, or none")
        if len({source.is_endless for source in self.train if source.weight is None}) > 1:
            raise ValueError("data.train mixes endless sources with others, so each needs a weight")
        return self
