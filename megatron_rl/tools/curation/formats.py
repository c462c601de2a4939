"""Finds problems that a guess can get right. RL would reward the guess, whatever the reasoning."""

import re

from megatron_rl.data.choices import listed_choices
from megatron_rl.data.fields import Fields
from megatron_rl.data.names import ANSWER_FIELDS
from megatron_rl.data.problems import Problem
from megatron_rl.tools.curation.filtering import FilterResult

_DECORATION = re.compile(r"\\(?:boxed|text\w*|math\w+)|[\s${}()*.!。]")
_EITHER_OR = {"yes", "no", "true", "false", "是", "否", "对", "错", "正确", "错误"}


def guessable(problem: Problem) -> FilterResult | None:
    given = problem.answers or [Fields(problem.row).text(*ANSWER_FIELDS)]  # An SFT row may have an answer field too.
    answers = {_DECORATION.sub("", answer).casefold() for answer in given} - {""}
    question = next((turn["content"] for turn in reversed(problem.messages) if turn["role"] == "user"), "")
    options = problem.choices
    if not (options or problem.tests) and all(re.fullmatch("[a-j]", answer) for answer in answers):
        options = listed_choices(re.sub(r"\\(?:text\w*|math\w+|q?quad)|[${}\\]", " ", question))
    if options:
        return FilterResult("multiple choice", f"{len(options)} options")
    if answers & _EITHER_OR:
        return FilterResult("yes or no", f"the answer is {given[0]}")
    return None if answers or problem.tests else FilterResult("no answer", keep=True)
