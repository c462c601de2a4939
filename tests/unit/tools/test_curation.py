"""The filters of `megatron-rl data`."""

import gzip
import json
import random
from itertools import islice

import pyarrow.parquet
import pytest

from megatron_rl.tools.curation import pass_rate
from megatron_rl.trainer.evaluation.evaluator import Evaluator
from tests.support.harness import BASE_CONFIG, REWARDS, command, read_rows, write_rows

TRAIN = "A train leaves the town at 9 in the morning and runs at 60 miles an hour along a straight track to the coast."
ASKED = "How far from the town is it at noon, if it never stops on its way and keeps the same speed all the time?"


@pytest.fixture
def filtered(tmp_path):
    """Gives the reason for each removed row, by its number, once it has seen that no row is lost or changed."""

    def run_filter(name, rows, *arguments):
        source, output = write_rows(tmp_path / "in.jsonl", rows), tmp_path / "out.jsonl"
        before = source.read_bytes()
        result = command("data", name, source, "--output", output, *arguments)
        assert result.returncode == 0, result.stderr
        removed = {int(row["place"].split()[-1]) - 1: row for row in read_rows(tmp_path / "out.jsonl.removed")}
        assert read_rows(output) == [row for number, row in enumerate(rows) if number not in removed]
        assert all(row["row"] == rows[number] for number, row in removed.items())
        assert source.read_bytes() == before
        assert f"Kept {len(rows) - len(removed)} of {len(rows)} rows" in result.stdout
        output.unlink()
        return {number: row["reason"] for number, row in removed.items()}

    return run_filter


def test_duplicates_go_and_variations_stay(filtered):
    text = f"{TRAIN} {ASKED}"
    rows = [
        {"question": text, "answer": 180},
        {"question": text.replace(" ", "  "), "answer": "180"},
        {"question": text.upper().replace(",", ""), "answer": 180},
        {"question": text.replace("coast", "sea"), "answer": 180},
        {"question": text.replace("60", "70")},
        {"question": text.replace("noon", "midnight"), "answer": 900},
        {"question": "What is 2 + 3?"},
        {"question": "What is 2 - 3?"},
        {"prompt": "Hi", "response": "Hello"},
        {"prompt": "Hi", "response": "Good day"},
        {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]},
        {"question": "What is (2 + 3)!"},
        {"question": "Pick", "choices": ["a", "b"], "response": "A"},
        {"question": "Pick", "choices": ["c", "d"], "response": "A"},
        {"problem": "Why?", "solution": "Because"},
        {"problem": "Why?", "solution": "It is so"},
    ]
    assert filtered("dedupe", rows, "algorithm.name=sft", "data.skip_bad_rows=true").keys().isdisjoint(range(12, 16))
    exact = dict.fromkeys((1, 10, 15), "duplicate")
    assert filtered("dedupe", rows) == exact | {2: "near duplicate", 3: "near duplicate"}
    assert filtered("dedupe", rows, "--exact") == exact


@pytest.mark.parametrize("threshold", [0.5, 0.8])
def test_near_duplicates_are_those_that_comparing_all_pairs_finds(filtered, threshold):
    rng, texts = random.Random(0), []
    vocabulary = ["".join(rng.choices("abcdefgh", k=6)) for _ in range(500)]
    for _ in range(100):
        words = rng.choices(vocabulary, k=60)
        texts += [
            [rng.choice(vocabulary) if rng.random() < rate else each for each in words] for rate in (0, 0.03, 0.1)
        ]
    kept, expected = [], set()
    for number, words in enumerate(texts):
        own = set(zip(words, words[1:], words[2:], strict=False))
        if any(len(own & other) / len(own | other) >= threshold for other in kept):
            expected.add(number)
        else:
            kept.append(own)
    found = set(filtered("dedupe", [{"prompt": " ".join(words)} for words in texts], "--threshold", threshold))
    assert len(expected) > 50
    assert found <= expected
    assert len(found) >= 0.98 * len(expected)


def test_overlap_with_a_benchmark_goes_and_its_template_does_not_count(filtered, tmp_path):
    template = "Solve the following problem step by step, and make sure to write the answer on a line of its own.\n\n"
    problems = [TRAIN, "What is 2 + 3?", "一列火车早上九点从城里出发沿着笔直的轨道开往海边", "Name a prime."]
    held_out = write_rows(tmp_path / "held.jsonl", [{"prompt": template + each} for each in problems])
    rows = [
        {"prompt": f"Consider this. {TRAIN.upper()[:-20]} and so on"},
        {"prompt": "what is 2+3? Put it in a box."},
        {"prompt": "请问一列火车早上九点从城里出发沿着笔直的轨道"},
        {"prompt": "Make up a problem", "response": f"Here is one. {TRAIN}"},
        {"prompt": template + ASKED},
        {"prompt": "What is 2 + 3 + 4?"},
        {"prompt": " ".join(TRAIN.split()[:12])},
    ]
    removed = {0: "overlap", 1: "held-out prompt", 2: "overlap", 3: "held-out prompt"}
    assert filtered("decontaminate", rows, "--against", held_out) == removed
    assert filtered("decontaminate", rows, f"data.eval={held_out}", "--ngram", 12) == removed | {6: "overlap"}


def test_planted_aime_problems_are_found_among_gsm8k(filtered, public_data):
    aime = public_data / "verl_aime24.parquet"
    planted = [{"prompt": row["prompt"]} for row in pyarrow.parquet.read_table(aime).to_pylist()[:5]]
    rows = read_rows(public_data / "gsm8k_train_2000.jsonl")[:500] + planted
    assert set(filtered("decontaminate", rows, "--against", aime)) == set(range(500, 505))


def test_every_mmlu_question_is_found_without_its_options(filtered, public_data):
    rows = [{"question": row["question"]} for row in read_rows(public_data / "mmlu_stem_test.jsonl")]
    assert len(filtered("decontaminate", rows, "--against", public_data / "mmlu_stem_test.jsonl")) == len(rows)


def test_guessable_formats_go(filtered):
    rows = [
        {"question": "Which is prime?", "choices": ["4", "5"], "answer": 1},
        {"question": r"Which? $\textbf{(A)}\ 4 \qquad\textbf{(B)}\ 5$", "answer": r"\text{(B)}"},
        {"question": "Is 5 prime?", "answer": r"\text{Yes}"},
        {"question": "5 is prime.", "answer": True},
        {"question": "Find (A) the sum, (B) its half.", "answer": "4, 2"},
        {"question": "What is the base of the natural logarithm?", "answer": "e"},
        {
            "messages": [{"role": "user", "content": "Is it?"}, {"role": "assistant", "content": "It is"}],
            "answer": "yes",
        },
    ]
    assert filtered("drop-guessable", rows) == {
        0: "multiple choice",
        1: "multiple choice",
        2: "yes or no",
        3: "yes or no",
        6: "yes or no",
    }


def test_problems_whose_references_fail_go(filtered, public_data):
    with gzip.open(public_data / "HumanEval.jsonl.gz") as file:
        right, wrong = map(json.loads, islice(file, 2))
    double = {"question": "Double it", "input_output": {"inputs": ["2"], "outputs": ["4"]}}
    cpp = "#include <iostream>\nint main() { int n; std::cin >> n; std::cout << 2 * n; }"
    rows = [
        right,
        wrong | {"canonical_solution": "    return []\n"},
        double | {"solutions": json.dumps(["print(5)", "print(2 * int(input()))"])},
        double | {"solutions": {"language": [4, 4, 4, 2], "solution": ["class A {}"] * 3 + [cpp]}},
        double | {"solutions": ["raise SystemExit(1)"]},
        double,
        double | {"input_output": {"inputs": [], "outputs": []}},
        {"question": "What is 2 + 3?", "answer": 5},
    ]
    assert filtered("check-programs", rows, "reward.workers=1") == {
        1: "reference fails",
        4: "reference fails",
        6: "no tests",
    }


def test_problems_that_are_always_or_never_solved_go_and_a_cut_run_goes_on(filtered, tiny_model, tmp_path, monkeypatch):
    rows = [{"prompt": f"say {n}", "chance": chance} for n, chance in enumerate([0, 0.5, 1, 0.5, 0.9])]
    rows.insert(2, {"prompt": "say " * 50, "chance": 0.5})
    settings = ["--config", BASE_CONFIG, f"model.path={tiny_model('qwen3')}", f"reward.name={REWARDS}:by_chance"]
    settings += ["rollout.group_size=64", "data.max_prompt_tokens=20"]
    grades, asked = Evaluator.rewards, []

    def cut_short(self, rows, *arguments):
        asked.append(rows)
        if len(asked) == 2:
            raise OSError(5, "cut short")
        return grades(self, rows, *arguments)

    monkeypatch.setitem(pass_rate._RESPONSES_AT_ONCE, "embedded", 128)
    monkeypatch.setattr(Evaluator, "rewards", cut_short)
    with pytest.raises(AssertionError, match="cut short"):
        filtered("pass-rate", rows, *settings)
    assert not (tmp_path / "out.jsonl").exists()
    removed = {0: "too hard", 2: "unusable", 3: "too easy"}
    assert filtered("pass-rate", rows, *settings) == removed
    assert asked == [range(2), range(2, 4), range(2, 4), range(4, 5)]
    assert filtered("pass-rate", rows, *settings, "--max", 0.75) == removed | {5: "too easy"}


def test_no_file_is_overwritten_and_a_bad_row_leaves_none(filtered, tmp_path):
    rows = [{"prompt": "a"}, {"text": "b"}]
    source = write_rows(tmp_path / "in.jsonl", rows)
    assert "will not be overwritten" in command("data", "dedupe", source, "-o", source).stderr
    result = command("data", "dedupe", source, "-o", tmp_path / "out.jsonl")
    assert (result.returncode, list(tmp_path.iterdir())) == (2, [source])
    assert "in.jsonl, line 2: no prompt" in result.stderr
    assert filtered("dedupe", rows, "data.skip_bad_rows=true") == {1: "bad row"}


def test_parquet_comes_out_as_it_went_in(public_data, tmp_path):
    source = public_data / "verl_aime24.parquet"
    assert command("data", "drop-guessable", source, "-o", tmp_path / "out.parquet").returncode == 0
    kept, original = (pyarrow.parquet.read_table(each).to_pylist() for each in (tmp_path / "out.parquet", source))
    assert kept == original
