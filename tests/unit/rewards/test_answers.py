"""The math, choice and numeric rewards."""

import random
from fractions import Fraction

import pytest

from megatron_rl.rewards.math_equality import answer_key
from megatron_rl.rewards.scoring import choice_score, math_score
from tests.support.harness import problems_in, read_rows, scored


def math_reward(response, references):
    return math_score(response, references).value


def numeric_reward(response, references, tolerance):
    return math_score(response, references, tolerance).value


def final_choice(response, options):
    return choice_score(response, options, []).extracted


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
        ("\\boxed{12}", "\uff11\uff12", 1),
        ("The answer is:\n$$\n18\n$$", "18", 1),
        ("Answer: 70 \\sqrt{2}", "70", 0),
        ("Answer: 1+2\\sqrt{3}", "1", 0),
        ("Answer: sqrt(2)", "2", 0),
        ("Answer: sqrt(2)", "\\sqrt2", 1),
        ("Thus the area is 2\\pi.", "2", 0),
        ("Thus the area is 2\\pi.", "2\\pi", 1),
        ("<answer>3, 5, and 7</answer>", "3, 5, 7", 1),
        ("Answer: $1$ and $-2$", "1,-2", 1),
        ("Answer: 18 km/h", "18", 1),
        ("The answer is 18 cm^2.", "18", 1),
        ("So it falls at 9.8 m/s^2.", "9.8", 1),
        ("\\boxed{18 dollars}", "18", 1),
        ("Answer: 18\xb0", "18", 1),
        ("Answer: \u20ac18", "18", 1),
        ("The answer is $18$, $19$, $20$", "18", 0),
        ("\\boxed{18 \\text{ or 19}}", "18", 0),
        ("\\boxed{17} or maybe \\boxed{18}", "18", 0),
        ("<answer>17</answer> or <answer>18</answer>", "18", 0),
        ("$x=\\boxed{2}$ or $x=\\boxed{3}$", "3", 0),
        ("$x=\\boxed{2}$ or $x=\\boxed{3}$", "2, 3", 1),
        ("Answer: x = 2 or x = 3", "3", 0),
        ("The answer is 18.\nCheck that the answer is right: 18 / 2 = 9.", "18", 1),
        ("**Final Answer:** She makes **$18** from 9 eggs.", "18", 1),
        ("\\boxed{\\frac{1}{2006!}}", "\\frac{1}{2004!}", 0),
        ("\\boxed{2}", "2ab", 0),
        ("\\boxed{5t}", "5", 0),
        ("\\boxed{2 x}", "2", 0),
        ("\\boxed{18 \\text{ million}}", "18", 0),
        ("The result is \u20135", "5", 0),
        ("\\boxed{0.3}", "0.30000000000000004", 1),
        ("\\boxed{1234}", "1\xa0234", 1),
        ("\\boxed{864}", "864 \\mbox{ inches}^2", 1),
        ("It is 3 1/2", "3.5", 1),
        ("That is 2 million.", "2000000", 1),
        ("That is 2 million.", "2", 0),
        ("Answer: 1.5 x 10^3", "1500", 1),
        ("The answer is .5", "0.5", 1),
        ("It could be 1, 2, 3, 4", "4", 0),
        ("It is 3 or 4", "4", 0),
        ("\\boxed{3} or \\boxed{4}", "4", 0),
        ("\\boxed{2} \\boxed{3} \\boxed{4}", "4", 0),
        ("$\\boxed{4}$ and $\\boxed{4}$", "4", 1),
        ("\\boxed{1}, \\boxed{-2}", "-2,1", 1),
        ("\\boxed{3 \\text{ or } 4}", "4", 0),
        ("\\boxed{3 \\text{ or } 4}", "3", 0),
        ("\\boxed{x=3, x=4}", "4", 0),
        ("\\boxed{3+}", "3", 0),
        ("\\boxed{3 4}", "7", 0),
        ("\\boxed{3 4}", "12", 0),
        ("\\boxed{}", "0", 0),
        ("\\boxed 5", "5", 1),
        ("\\boxed{\\boxed{5}}", "5", 1),
        ("\\boxed{52_9}", "52_8", 0),
        ("\\boxed{52_{8}}", "52_8", 1),
        ("\\boxed{\\text{seat}}", "\\text{east}", 0),
        ("\\boxed{East}", "\\text{east}", 1),
        ("\\boxed{C}", "\\text{(C)}", 1),
        ("\\boxed{10080}", "10,\\!080", 1),
        ("\\boxed{1{,}000}", "1000", 1),
        ("\\boxed{18 \\text{ dollars}}", "18", 1),
        ("\\boxed{25\\%}", "25", 1),
        ("\\boxed{x = 5}", "5", 1),
        ("\\boxed{9/5}", "1\\frac{4}{5}", 1),
        ("\\boxed{(3,4)}", "(3,4]", 0),
        ("\\boxed{(1,-2)}", "(-2,1)", 0),
        ("Answer: $y = 2x + 3$", "y = 2x + 3", 1),
        ("Answer: x = 7", "7", 1),
        ("\\boxed{10^{-20}}", "0", 0),
        ("\\boxed{1000001}", "10^6", 0),
    ],
)
def test_math_reward(response, reference, reward):
    assert math_reward(response, [reference]) == reward


def test_a_comparison_ends_at_its_time_limit(monkeypatch):
    monkeypatch.setattr("megatron_rl.rewards.symbolic.CPU_SECONDS", 0.5)
    score = math_score("\\boxed{9^{9^{9^9}}}", ["5"])
    assert (score.value, score.reason) == (0, "the answer takes too long to compare")


def test_math_reward_agrees_with_the_gsm8k_authors_labels(public_data):
    agreed = [
        math_reward(entry["solution"], [row["ground_truth"].rpartition("A: ")[2]]) == entry["is_correct"]
        for row in read_rows(public_data / "gsm8k_model_solutions_200.jsonl")
        for entry in row.values()
        if isinstance(entry, dict)
    ]
    assert len(agreed) == 800
    assert sum(agreed) >= 796


# Pairs in these files that are spelt differently and mean the same.
def spelling(answer):
    for noise in ("\\text{ degrees}", "^\\circ", "\\!", "\\$", "x=", "\\mbox{ cm}^2", "\\mbox{ inches}^2", " "):
        answer = answer.replace(noise, "")
    try:
        return Fraction(answer.replace(",", "") if len(answer) > 4 else answer)
    except ValueError:
        return answer.replace("dfrac", "frac").replace("{", "").replace("}", "")


@pytest.mark.parametrize(
    ("name", "count"),
    [("math500.json", 500), ("gsm8k_test.jsonl", 1319), ("gsm8k_train_2000.jsonl", 2000)]
    + [(f"verl_aime{year}.parquet", 30) for year in (24, 25)],
)
def test_references_match_their_own_box_and_not_others(public_data, name, count):
    answers = [problem.answers[0] for problem in problems_in(public_data / name)]
    assert len(answers) == count
    assert [answer for answer in answers if not math_reward(f"So \\boxed{{{answer}}}.", [answer])] == []
    pairs = zip(answers, random.Random(0).sample(answers, count), strict=True)
    different = [(a, b) for a, b in pairs if spelling(a) != spelling(b)]
    assert len(different) > 0.9 * count
    assert [(a, b) for a, b in different if math_reward(f"\\boxed{{{b}}}", [a])] == []


@pytest.mark.parametrize(
    "form", ["Answer: {}", "<answer>{}</answer>", "The answer is:\n$$\n{}\n$$", "The answer is ${}$."]
)
def test_latex_needs_no_box(public_data, form):
    answers = [problem.answers[0] for problem in problems_in(public_data / "math500.json")]
    assert [answer for answer in answers if not math_reward(form.format(answer), [answer])] == []


def test_votes_count_alike_answers_together():
    alike = [
        ["0.5", "1/2", "\\frac12", "\\dfrac{2}{4}"],
        ["1,000", "1000.0", "10^3", "x = 1000"],
        ["x+1", "1 + x"],
        ["1e-9"],
        ["0"],
    ]
    keys = [{*map(answer_key, answers)} for answers in alike]
    assert [*map(len, keys)] == [1] * 5
    assert len(set().union(*keys)) == 5


@pytest.mark.parametrize(
    ("response", "letter"),
    [
        ("B", "B"),
        ("(c)", "C"),
        ("A cell divides, so the answer is (B).", "B"),
        ("The answer is A. No: the answer is **C**", "C"),
        ("Answer: B. Venus", "B"),
        ("Answer:\nD", "D"),
        ("The answer is Mars.", "A"),
        ("The answer is A because it is red", "A"),
        ("The answer is a planet", None),
        ("\\boxed{\\text{B}} and not C", "B"),
        ("<think>A?</think><answer>C</answer>", "C"),
        ("A is too cold.\nSo I pick option C", "C"),
        ("The correct option is D. A and B", "D"),
        ("The answer is A or B", None),
        ("The answer is (A), (B), (C)", None),
        ("\\boxed{A, B}", None),
        ("\\boxed{ABCD}", None),
        ("A B C D", None),
        ("A. Mars\nB. Venus\nC. Earth", None),
        ("It is not B", None),
        ("Answer: E", None),
        ("<think>The answer is B", None),
        ("", None),
        ("Answer: A (Mars)", "A"),
        ("\\boxed{A \\text{ Mars}}", "A"),
        ("The correct answer is:\n\n\\[\n\\text{B}\n\\]", "B"),
        ("Answer:\nA. Mars\nB. Venus\nC. Earth", None),
        ("Find the best answer:\n\nA. Mars - wrong\nB. Venus - correct\n\nSo B", "B"),
        ("Answer: B\nThis answer is based on orbits.", "B"),
        ("B. Venus\n\nIt is the hottest.", "B"),
        ("<answer>A</answer> or <answer>B</answer>", None),
    ],
)
def test_the_final_choice(response, letter):
    assert final_choice(response, ["Mars", "Venus", "Earth", "A and B"]) == letter


def test_mmlu_is_graded_by_its_indices(public_data, tmp_path):
    rows = read_rows(public_data / "mmlu_stem_test.jsonl")

    def answering(shift):
        picks = [(row, (row["answer"] + shift) % 4) for row in rows]
        return [row | {"response": f"The answer is {'ABCD'[n]}. {row['choices'][n]}"} for row, n in picks]

    assert sum(scored(tmp_path, answering(0))) == 3018
    picks = [("ABCD"[row["answer"]], row["choices"][row["answer"]], row["choices"]) for row in rows]
    assert [pick for pick in picks if final_choice("Answer: {} ({})".format(*pick), pick[2]) != pick[0]] == []
    assert sum(scored(tmp_path, answering(1), "--reward", "choice")) == 0


@pytest.mark.parametrize(
    ("response", "reference", "reward"),
    [
        ("\\boxed{9.8 \\text{ m/s}^2}", "9.81", 1),
        ("g is about 9.6", "9.81", 0),
        ("It is 101", "100 kg", 1),
        ("It is 101.1", "100", 0),
        ("The answer is 6.63 x 10^-34 J s", "6.626e-34", 1),
        ("\\boxed{6.63 \\times 10^{-33}}", "6.626e-34", 0),
        ("\\boxed{0}", "6.626e-34", 0),
        ("\\boxed{\\sqrt{2}}", "1.41", 1),
        ("\\boxed{9.8, 12}", "9.8", 0),
        ("no idea", "0", 0),
        ("The answer is approximately 9.8 m/s^2.", "9.8", 1),
        ("Answer: 25\xb0C", "25", 1),
        ("\\boxed{25 \\, \\mu\\text{F}}", "25", 1),
        ("\\boxed{25\\,\\Omega}", "25", 1),
        ("Answer: 9.8 g/cm3", "9.8", 1),
        ("Answer: \u2248 25 J", "25", 1),
        ("Answer: 3.0 \xd7 10\u2078 m/s", "3e8", 1),
        ("\\boxed{1.6e-19\\,\\mathrm{C}}", "1.6e-19", 1),
    ],
)
def test_numbers_within_one_percent(response, reference, reward):
    assert numeric_reward(response, [reference], 0.01) == reward
