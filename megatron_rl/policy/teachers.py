"""The driver's side of distillation: which teacher each sample gets, and how much its KL counts."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from megatron_rl.batching.examples import Example
from megatron_rl.config.algorithm import AlgorithmConfig
from megatron_rl.config.teacher import TeacherConfig, teacher_number
from megatron_rl.policy.served_teacher import ServedTeacher
from megatron_rl.utils.errors import TrainingError
from rollout.engine import PollInterrupts
from rollout.types import Sample


class Teachers:
    def __init__(self, teachers: Sequence[TeacherConfig], algorithm: AlgorithmConfig) -> None:
        self._teachers = teachers
        self._algorithm = algorithm
        self._served = {number: ServedTeacher(each) for number, each in enumerate(teachers) if each.url}

    def with_served_scores(self, samples: Sequence[Sample], poll_interrupts: PollInterrupts) -> Sequence[Sample]:
        """Adds the field `teacher_logprob`, if any teacher is served. It is 0 where a teacher on the ranks scores."""
        if not self._served:
            return samples
        scores = [np.zeros(len(sample.response_ids), np.float32) for sample in samples]
        for number, teacher in self._served.items():
            own = [index for index, sample in enumerate(samples) if self._number_of(sample) == number]
            examples = [Example(samples[index], samples[index].size) for index in own]
            scored = teacher.log_probs(examples, poll_interrupts)
            for index, example, logprobs in zip(own, examples, scored, strict=True):
                scores[index][example.trained] = logprobs
        return [
            replace(sample, target_fields={**sample.target_fields, "teacher_logprob": logprobs})
            for sample, logprobs in zip(samples, scores, strict=True)
        ]

    def assign(self, mini_batch: Sequence[Example]) -> list[Example]:
        """Gives each example its teacher, and its weight in the teacher's term."""
        algorithm = self._algorithm
        tokens = sum(example.length for example in mini_batch)
        assigned = []
        for example in mini_batch:
            # Beside another algorithm the term is a mean over tokens, however that one normalises its own loss.
            weight = example.weight if algorithm.name == "distill" else algorithm.distill_coef / tokens
            fields = {**example.fields, "distill_weight": np.full(example.length, weight)}
            assigned.append(replace(example, teacher=self._number_of(example.sample), fields=fields))
        return assigned

    def close(self) -> None:
        for teacher in self._served.values():
            teacher.close()

    def _number_of(self, sample: Sample) -> int:
        number = teacher_number(self._teachers, sample.data_source)
        if number is None:
            raise TrainingError(f"no teacher matches the data_source {sample.data_source!r}")
        return number
