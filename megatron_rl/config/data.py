"""The `data` section."""

import re
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, PrivateAttr, model_serializer, model_validator

from megatron_rl.config.environment import VERIFIERS_PREFIX, EnvironmentConfig, verifiers_reference
from megatron_rl.config.fields import Count, OneOrList, Positive, Section, ShortSection, absolute, typed
from megatron_rl.config.reward import Verifier

BUILT_IN = "builtin:"
GYM = "reasoning-gym:"
HUB = "hf://datasets/"
DATA_SUFFIXES = (".parquet", ".pq", ".arrow", ".jsonl", ".ndjson", ".json", ".csv", ".tsv")
PAIR_KEYS = ("chosen_field", "rejected_field")
_HUB_ID = re.compile(r"[A-Za-z0-9][\w.-]*/[\w.-]+(@[\w.-]+)?")


def _resolve_source(source: str) -> str:
    """Make a local path absolute, and give a hub id its prefix. `a/b` is local if the folder `a` exists."""
    if source.startswith((BUILT_IN, GYM, HUB)):
        return source
    if source.startswith(VERIFIERS_PREFIX):
        return verifiers_reference(source)
    path = absolute(Path(source))
    is_a_file_name = source.lower().removesuffix(".gz").endswith(DATA_SUFFIXES)
    if _HUB_ID.fullmatch(source) and not is_a_file_name and not path.parent.exists():
        return HUB + source
    return str(path)


class DataSource(ShortSection):
    """One source of rows. Write its path alone, or a mapping of these keys."""

    short_form = "path"
    path: Annotated[str, Field(min_length=1), AfterValidator(_resolve_source)]
    """Where the source's rows are: a file, a glob, a folder or a hub data set."""
    name: str | None = None
    """The benchmark name under which this source is reported. Unset, it is the rows' `data_source`, or the file's
    name."""
    domain: str | None = None
    """The name under which this source gets metrics of its own, as `domain/NAME/...`."""
    subset: str | None = None
    """The subset to read, if the source is a folder, a hub data set or a taskset."""
    split: str | None = None
    """The split to read, if the source is a folder, a hub data set or a taskset."""
    reward: Verifier | None = None
    """The grader of this source's rows. It wins over `reward.by_source` and `reward.name`."""
    prompt_field: str | list[str] | None = None
    """The field that holds the prompt in this source, or a list of fields to join. It wins over `data.prompt_field`."""
    answer_field: str | None = None
    """The field that holds the reference answer in this source. It wins over `data.answer_field`."""
    response_field: str | None = None
    """The field that holds the SFT response in this source. It wins over `data.response_field`."""
    chosen_field: str | None = None
    """The field that holds a pair's chosen reply in this source. It wins over `data.chosen_field`."""
    rejected_field: str | None = None
    """The field that holds a pair's rejected reply in this source. It wins over `data.rejected_field`."""
    choices_field: str | None = None
    """The field that holds the options of a multiple-choice question in this source. It wins over
    `data.choices_field`."""
    tests_field: str | None = None
    """The field that holds the tests of a coding problem in this source. It wins over `data.tests_field`."""
    instruction: str | None = None
    """Text to append to this source's prompts, in place of `data.instruction`. An empty string appends nothing."""
    prefill: str | None = None
    """Text that starts the assistant's turn in this source, in place of `data.prefill`. An empty string starts it
    with nothing."""
    options: Annotated[dict[str, Any] | None, BeforeValidator(typed)] = None
    """Options for the task of a `reasoning-gym:` source, or for the taskset of a `verifiers:` source. The latter win
    over `environment.options.taskset`."""
    max_tasks: Count | None = None
    """The most tasks to take from a `verifiers:` source. Unset, an endless taskset gives 10,000 for training and 200
    for evaluation."""
    _environments_taskset: dict[str, Any] = PrivateAttr(default={})

    @property
    def is_endless(self) -> bool:
        return self.path.startswith(GYM)

    @property
    def verifiers_id(self) -> str | None:
        return self.path.removeprefix(VERIFIERS_PREFIX) if self.path.startswith(VERIFIERS_PREFIX) else None

    @property
    def taskset_options(self) -> dict[str, Any]:
        """The config of a `verifiers:` source's taskset."""
        chosen = {key: value for key in ("split", "subset") if (value := getattr(self, key))}
        return self._environments_taskset | (self.options or {}) | chosen

    def share_taskset_with(self, environment: EnvironmentConfig) -> None:
        """The environment's options are kept apart from ours, so that the saved config has them only once."""
        if not self.verifiers_id:
            return
        if self.path != environment.name:
            raise ValueError(
                f"environment.name={environment.name} cannot play the tasks of {self.path}. "
                "Name the same environment in data.train and data.eval, or leave those keys out"
            )
        taskset = environment.options.get("taskset", {})
        if not isinstance(taskset, dict):
            raise ValueError("environment.options.taskset should be a mapping of the taskset's keys")
        self._environments_taskset = taskset

    @model_validator(mode="after")
    def _options_have_an_effect(self) -> Self:
        if self.options and not (self.is_endless or self.verifiers_id):
            raise ValueError(f"{self.path}: options have no effect except on a {GYM} or {VERIFIERS_PREFIX} source")
        if self.max_tasks and not self.verifiers_id:
            raise ValueError(f"{self.path}: max_tasks has no effect except on a {VERIFIERS_PREFIX} source")
        if self.verifiers_id and "task" in (self.options or {}):
            raise ValueError(f"{self.path}: options.task has no effect. Set environment.options.taskset.task")
        return self

    @model_serializer
    def _dump_briefly(self) -> str | dict[str, Any]:
        fields = {key: value for key, value in self if value is not None}
        return fields if len(fields) > 1 else self.path


class TrainSource(DataSource):
    """One source of training rows. Write its path alone, or a mapping of these keys."""

    weight: Positive | None = None
    """This source's relative share of the prompts that are drawn. Give a weight to every source, or to none."""


class EvalSource(DataSource):
    """One source of held-out rows. It takes the keys of a `data.train` source except `weight`, and the key below."""

    samples: Count | None = None
    """The number of responses to each problem of this source. It wins over `evaluation.samples`."""


class DataConfig(Section):
    """The prompts to train and evaluate on, and how a row becomes a prompt. See docs/data.md."""

    train: OneOrList[TrainSource] = []
    """The training data: one source or a list of sources. It is required, except to replay rollouts, only to
    evaluate, or with a verifiers environment, whose own tasks are the default."""
    eval: OneOrList[EvalSource] = []
    """The held-out data to evaluate on: one source or a list of sources."""
    prompt_field: str | list[str] | None = None
    """The field of a row that holds the prompt, or a list of fields to join with blank lines. Dots reach into nested
    fields. Unset, the field is detected."""
    answer_field: str | None = None
    """The field of a row that holds the reference answer. Unset, the field is detected."""
    response_field: str | None = None
    """The field of a row that holds the response to learn in SFT. Unset, the field is detected."""
    chosen_field: str | None = None
    """The field of a row that holds the chosen reply in DPO. Unset, the field is detected."""
    rejected_field: str | None = None
    """The field of a row that holds the rejected reply in DPO. Unset, the field is detected."""
    choices_field: str | None = None
    """The field of a row that holds the options of a multiple-choice question. Unset, the field is detected."""
    tests_field: str | None = None
    """The field of a row that holds the tests of a coding problem. Unset, the field is detected."""
    system_prompt: str | None = None
    """A system message to add to each row that has none."""
    drop_system: bool = False
    """Remove each row's own system message, so that `data.system_prompt` can take its place."""
    instruction: str | None = None
    """Text to append to the last message of each prompt, before any prefilled assistant turn."""
    prefill: str | None = None
    """Text that starts the assistant's turn after each prompt, and that the model continues. SFT's training rows do
    not get it."""
    continue_final_message: bool = False
    """Let a prompt end with an assistant turn, which the model continues. That turn wins over `data.prefill`."""
    chat_template: bool = True
    """Apply the model's chat template to prompts. `false` feeds their text as it is."""
    chat_template_kwargs: Annotated[dict[str, Any] | None, BeforeValidator(typed)] = None
    """Values for the chat template's own variables, such as `{reasoning_effort: low}` or `{enable_thinking: false}`."""
    max_prompt_tokens: Count | None = None
    """Leave out prompts that have more tokens than this after templating."""
    skip_bad_rows: bool = False
    """Leave out and count the rows that cannot be used, instead of refusing the run."""
    keep_totals_and_headers: bool = False
    """Read a totals row at the end of a file, and a header that is repeated inside it, as problems instead of leaving
    them out."""
    plain_rows: bool = False
    """Read only the roles and the text of a row's messages, and ignore its tools, calls, masks, template variables,
    checker and limits. A run that began so resumes so, unless `data.may_change` is set."""
    may_change: bool = False
    """Let a run resume although its training prompts or answers have changed. The responses that were under way are
    dropped, and the order of the prompts no longer follows the earlier one, so some rows may come twice in an epoch."""
    shuffle: bool = True
    """Draw the training rows in a new seeded order in each epoch."""

    def instruction_for(self, source: DataSource) -> str | None:
        """The text to append to a source's prompts. A source's empty instruction turns `data.instruction` off."""
        return self.instruction if source.instruction is None else source.instruction

    def prefill_for(self, source: DataSource) -> str | None:
        """The text that starts the assistant's turn. A source's empty prefill turns `data.prefill` off."""
        return self.prefill if source.prefill is None else source.prefill

    def with_system_prompt(self, messages: list[dict[str, str]]) -> list[dict[str, str]]:
        """The messages after `drop_system` and `system_prompt` are applied."""
        if self.drop_system and messages[0]["role"] == "system" and len(messages) > 1:
            messages = messages[1:]
        if self.system_prompt and messages[0]["role"] != "system":
            return [{"role": "system", "content": self.system_prompt}, *messages]
        return messages

    @model_validator(mode="after")
    def _variables_need_a_template(self) -> Self:
        if self.chat_template_kwargs and not self.chat_template:
            raise ValueError("data.chat_template_kwargs has no effect with data.chat_template=false")
        return self

    @model_validator(mode="after")
    def _all_are_weighted_or_none(self) -> Self:
        if len({source.weight is None for source in self.train}) > 1:
            raise ValueError("data.train gives only some sources a weight. Give each one, or none")
        if len({source.is_endless for source in self.train if source.weight is None}) > 1:
            raise ValueError("data.train mixes endless sources with others, so each needs a weight")
        return self
