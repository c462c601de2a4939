import pytest

from megatron_rl.config.schema import DataConfig, RewardConfig
from megatron_rl.data.problems import Problem, read_problems
from megatron_rl.errors import TrainingError
from megatron_rl.rewards.grader import Grader
from megatron_rl.rewards.math_answers import math_reward
from moe.errors import InputError
from tests.harness import read_rows

PROBLEM = Problem("rows.jsonl, line 4", [], ["7"], {"answer": "7"})


@pytest.mark.parametrize(
    ("response", "reference", "reward"),
    [
        ("14 - 5 = 9.", "9", 1),
        ("14 - 5 = 9.", "5", 0),
        ("It is 14-5", "-5", 0),
        ("It falls to -5 degrees", "-5", 1),
        ("It costs $1,250.00 in all", "1250", 1),
        ("So 1250", "1,250", 1),
        ("The answer is 72 clips in 2 months.", "72", 1),
        ("The answer is 3 + 4 = 7", "7", 1),
        ("The answer is 7 or 8", "7", 0),
        ("**Answer:** $\\frac{1}{2}$", "0.5", 1),
        ("She has 3 left.\n#### 18", "18", 1),
        ("#### Step 1\nAdd to get 18", "18", 1),
        ("<answer>12</answer> in 3 ways", "12", 1),
        ("<think>\\boxed{4}</think> It is 5", "4", 0),
        ("\\boxed{3}, no, \\boxed{\\frac{\\sqrt{2}}{2}} after 4 tries", "\\frac{1}{\\sqrt2}", 1),
        ("\\boxed{3}, no, \\boxed{4}", "3", 0),
        ("\\boxed{3", "3", 0),
        ("\\boxed{3, 4}", "3", 0),
        ("\\boxed{25}", "025", 1),
        ("\\boxed{336}", "336^\\circ", 1),
        ("0.00000001", "0.00000002", 0),
        ("about 3/4", "0.75", 1),
        ("The answer is 5. Wait, that is wrong. The answer is 7.", "7", 1),
        ("The answer is 19. Check: 19 - 7 = 12.", "19", 1),
        ("The answer is 12 + 7, which is 19.", "19", 1),
        ("The answer is not 12 but 13", "13", 1),
        ("The answer is 12, 13, 14 and 15", "12", 0),
        ("The answer is 12, 13, 14 and 15", "15", 0),
        ("To find the answer: add 3 and 4.\nSo we get 7.", "7", 1),
        ("The answer is:\n1. Add 5 and 7\n2. We get 12", "12", 1),
        ("Answer:\n42\nThat took 3 steps", "42", 1),
        ("<answer>5</answer> no. Answer: 7", "7", 1),
        ("#### 5\nWait, that is wrong. The answer is 7", "7", 1),
        ("So the probability is $\\frac{1}{2}$.", "0.5", 1),
        ("So the probability is \\frac{1}{2}.", "2", 0),
        ("That makes $2^{10}$ for any $n$", "1024", 1),
        ("She paid $5 and then $7.", "7", 1),
        ("It is 1e-7", "0.0000001", 1),
        ("\\boxed{2\\times10^{-8}}", "0.00000001", 0),
        ("\\boxed{2\\times10^{-8}}", "0.00000002", 1),
        ("\\boxed{\\frac{1}{10000000}}", "0.0000002", 0),
        ("<think>maybe \\boxed{5} hmm", "5", 0),
        ("", "0", 0),
    ],
)
def test_math_reward(response, reference, reward):
    assert math_reward(response, [reference]) == reward


def test_math_reward_agrees_with_the_gsm8k_authors_labels(public_data):
    agreed = [
        math_reward(entry["solution"], [row["ground_truth"].rpartition("A: ")[2]]) == entry["is_correct"]
        for row in read_rows(public_data / "gsm8k_model_solutions_200.jsonl")
        for entry in row.values()
        if isinstance(entry, dict)
    ]
    assert len(agreed) == 800
    assert sum(agreed) >= 796


def test_every_math500_reference_matches_its_boxed_form(public_data):
    answers = [problem.answers[0] for problem in read_problems([str(public_data / "math500.json")], DataConfig())]
    assert [answer for answer in answers if not math_reward(f"So \\boxed{{{answer}}}.", [answer])] == []


def test_truncated_responses_get_the_configured_reward():
    assert Grader(RewardConfig(truncated=-1)).grade("7", PROBLEM, truncated=True) == -1
    assert Grader(RewardConfig()).grade("7", PROBLEM, truncated=True) == 1


@pytest.mark.parametrize(
    ("answers", "row", "message"), [([], {"prompt": "x"}, "no answer"), (["1"], {"choices": ["a"]}, "multiple-choice")]
)
def test_rows_that_math_cannot_grade_are_refused(answers, row, message):
    with pytest.raises(InputError, match=f"here: .*{message}"):
        Grader(RewardConfig()).check([Problem("here", [], answers, row)])


def user_grader(tmp_path, body, name="grade"):
    (tmp_path / "mine.py").write_text(f"def grade(response, row):\n    {body}\n")
    return Grader(RewardConfig(name=f"{tmp_path}/mine.py:{name}"))


def test_a_users_function_gets_the_text_and_its_own_copy_of_the_row(tmp_path):
    grader = user_grader(tmp_path, "return len(response) + int(row.pop('answer'))")
    assert [grader.grade("abc", PROBLEM, False) for _ in range(2)] == [10, 10]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return row['x']", r"raised KeyError: 'x' \(at .*mine.py, line 2\)"),
        ("raise SystemExit", "raised SystemExit"),
        ("return __import__('numpy').ones(2)", "returned array"),
        ("pass", "returned None"),
        ("return '1'", "returned '1'"),
        ("return float('nan')", "returned nan"),
    ],
)
def test_a_failing_function_is_not_taken_for_a_wrong_answer(tmp_path, body, message):
    with pytest.raises(TrainingError, match=f"rows.jsonl, line 4: .*{message}"):
        user_grader(tmp_path, body).grade("", PROBLEM, False)


def test_a_missing_function_is_named(tmp_path):
    with pytest.raises(InputError, match=r"no function score\. It defines: grade"):
        user_grader(tmp_path, "pass", name="score")
