"""Responses that repeat one text to their end. At this length, quadratic time is minutes or hours."""

import pytest

from megatron_rl.rewards.judge import _last_word
from megatron_rl.rewards.math_equality import answer_key
from megatron_rl.rewards.scoring import choice_score, math_score
from megatron_rl.rewards.shaping import format_reward, repetition_penalty

CHARACTERS = 400_000
# Each is what opens a response, what then repeats, and what ends it.
LOOPS = [
    ("", "#### ", ""),
    ("", "2^{", ""),
    ("The answer is ", "\\(", "5"),
    ("It is 1, 2,", " ", "x 3"),
    ("\\boxed{", "1", " x}"),
    ("", "\\boxed{", ""),
    ("", "<answer>", ""),
    ("", '"answer": "', ""),
    ("Answer: ", "were ", ""),
    ("Answer: ", "\u0301\u0323", ""),
]


@pytest.mark.parametrize(("start", "repeated", "end"), LOOPS, ids=[ascii(loop[1]) for loop in LOOPS])
def test_a_loop_is_graded_and_earns_nothing(start, repeated, end):
    response = start + repeated * (CHARACTERS // len(repeated)) + end
    score = math_score(response, ["7"])
    answer_key(score.extracted or "7")
    assert (score.value, choice_score(response, ["this", "that"], ["B"]).value) == (0, 0)
    assert (format_reward(response, think=True), repetition_penalty(response) <= 0) == (0, True)
    assert _last_word(response) != "Y"


def test_an_answer_after_a_loop_still_counts():
    assert math_score("#### " * 8000 + "\nThe answer is 7.", ["7"]).value == 1
