"""The `data` section."""

import re
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_serializer, model_validator

from megatron_rl.config.fields import Count, Positive, Section, absolute, as_list, typed
from megatron_rl.config.reward import Verifier

BUILT_IN, GYM, HUB = "builtin:", "reasoning-gym:", "hf://datasets/"
DATA_SUFFIXES = (".parquet", ".pq", ".arrow", ".jsonl", ".ndjson", ".json", ".csv", ".tsv")
_HUB_ID = re.compile(r"[A-Za-z0-9][\w.-]*/[\w.-]+(@[\w.-]+)?")


def _located(source: str) -> str:
    if source.startswith((BUILT_IN, GYM, HUB)):
        return source
    path = absolute(Path(source))
    is_a_file_name = source.lower().removesuffix(".gz").endswith(DATA_SUFFIXES)
    return HUB + source if _HUB_ID.fullmatch(source) and not is_a_file_name and not path.parent.exists() else str(path)


class Source(Section):
    """Written as its path alone where nothing else is set."""

    path: Annotated[str, Field(min_length=1), AfterValidator(_located)]
    name: str | None = None
    domain: str | None = None
    subset: str | None = None
    split: str | None = None
    reward: Verifier | None = None
    prompt_field: str | None = None
    answer_field: str | None = None
    response_field: str | None = None
    instruction: str | None = None
    options: Annotated[dict[str, Any] | None, BeforeValidator(typed)] = None

    @property
    def is_endless(self) -> bool:
        return self.path.startswith(GYM)

    @model_validator(mode="after")
    def _options_are_the_gyms(self) -> Self:
        if self.options and not self.is_endless:
            raise ValueError(f"{self.path}: options have no effect except on a {GYM} source")
        return self

    @model_validator(mode="before")
    @classmethod
    def _path_alone(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str) else value

    @model_serializer
    def _briefly(self) -> str | dict[str, Any]:
        fields = {key: value for key, value in self if value is not None}
        return fields if len(fields) > 1 else self.path


class TrainSource(Source):
    weight: Positive | None = None


class EvalSource(Source):
    samples: Count | None = None


class DataConfig(Section):
    train: Annotated[list[TrainSource], BeforeValidator(as_list)] = []
    eval: Annotated[list[EvalSource], BeforeValidator(as_list)] = []
    prompt_field: str | None = None
    answer_field: str | None = None
    response_field: str | None = None
    choices_field: str | None = None
    tests_field: str | None = None
    system_prompt: str | None = None
    drop_system: bool = False
    instruction: str | None = None
    chat_template: bool = True
    max_prompt_tokens: Count | None = None
    skip_bad_rows: bool = False
    shuffle: bool = True

    def instruction_for(self, source: Source) -> str | None:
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
