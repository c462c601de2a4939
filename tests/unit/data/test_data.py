import csv
import gzip
import io
import json
import re
import sys
from collections import Counter

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_rl.data.arithmetic import arithmetic_rows
from megatron_rl.data.code_tests import CodeTests
from megatron_rl.data.prompts import PromptOrder
from megatron_rl.data.tokenizer import Tokenizer
from megatron_rl.experience.task import load_task
from moe.errors import InputError
from moe.opening import open_model
from rollout import textfile
from tests.support.harness import ROOT, cli, command, configure, problems_in, run, write_rows

USER = [{"role": "user", "content": "say 7"}]


@pytest.fixture
def read(tmp_path):
    def read_written(*rows, **settings):
        return problems_in(write_rows(tmp_path / "rows.jsonl", rows), **settings)

    return read_written


@pytest.fixture
def model(tiny_model):
    return open_model(tiny_model("ling_lite"))


def test_options_and_tests_come_from_the_fields_that_are_named(read):
    [quiz] = read({"question": "Q", "picks": ["x", "y"], "choices": ["z"], "answer": "y"}, choices_field="picks")
    [task] = read({"question": "Q", "checks": [{"input": "1", "output": "2"}]}, tests_field="checks")
    assert (quiz.choices, quiz.answers, task.tests) == (["x", "y"], ["B"], CodeTests("stdin", [("1", "2")]))


def test_a_rows_system_message_stays_unless_it_is_dropped(read):
    row = {"prompt": [{"role": "system", "content": "theirs"}, *USER]}
    for drop, text in ((False, "theirs"), (True, "ours")):
        [problem] = read(row, system_prompt="ours", drop_system=drop)
        assert problem.messages == [{"role": "system", "content": text}, *USER]


@pytest.mark.parametrize(
    ("row", "answers"),
    [
        ({"question": "say 7", "answer": "3 + 4 = <<3+4=7>>7\n#### 7"}, ["7"]),
        ({"problem": "say 7", "answer": 7, "solution": "..."}, ["7"]),
        ({"prompt": "say 7", "label": 0}, ["0"]),
        ({"Question ": "say 7", "ANSWER": 1e-7}, ["0.0000001"]),
        ({"messages": USER, "answer": "[1, 2]"}, ["[1, 2]"]),
        ({"prompt": USER, "reward_model": {"ground_truth": '["7", "seven"]'}}, ["7", "seven"]),
        ({"question": "say 7", "ground_truth": "3 + 4 = 7\nA: 7"}, ["7"]),
        ({"problem": "say 7", "solution": "So $\\boxed{\\frac{7}{1}}$."}, ["\\frac{7}{1}"]),
        ({"prompt": json.dumps(USER), "reward_model": "{'ground_truth': 7.0}"}, ["7"]),
        ({"question": "say 7", "answer": 7, "starter_code": None, "test_list": []}, ["7"]),
        ({"question": "say 7", "answer": 7, "a": 1, "b": 2, "c": 4}, ["7"]),
        ({"question": "say 7", "answer": 0.10000000149011612}, ["0.1"]),
        ({"question": "say 7", "answer": "#DIV/0!"}, []),
        ({"prompt": None, "question": "say 7"}, []),
    ],
)
def test_common_schemas(read, row, answers):
    [problem] = read(row)
    assert (problem.messages, problem.answers, problem.row) == (USER, answers, row)


def test_named_fields_and_added_text(read):
    settings = {"prompt_field": "in.text", "answer_field": "gold", "system_prompt": "S", "instruction": "I"}
    [problem] = read({"in": {"text": "Q"}, "gold": "1", "answer": "2"}, **settings)
    assert problem.messages == [{"role": "system", "content": "S"}, {"role": "user", "content": "Q\n\nI"}]
    assert problem.answers == ["1"]


ROWS = [{"question": "caf\xe9\u2028?", "answer": "1"}, {"question": "b", "answer": "2"}]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]


@pytest.mark.parametrize(
    "content",
    [
        "\r\n\r\n".join(LINES).encode("utf-8-sig"),
        "\n".join(LINES).encode("utf-16"),
        "\n".join(LINES).encode("utf-16-le"),
        "\n".join(LINES).encode("utf-32"),
        gzip.compress("\n".join(LINES).encode(), mtime=0),
        json.dumps(ROWS, indent=2).encode(),
        "\n".join(json.dumps(row, indent=1) for row in ROWS).encode(),
    ],
    ids=["windows", "utf-16", "utf-16 without a byte-order mark", "utf-32", "gzip", "array", "indented"],
)
def test_ways_to_save_json(tmp_path, content):
    (tmp_path / "rows").write_bytes(content)
    assert [problem.row for problem in problems_in(tmp_path / "rows")] == ROWS


def test_parquet(tmp_path):
    rows = [{"prompt": USER, "reward_model": {"ground_truth": "7", "style": "rule"}}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows.parquet")
    [problem] = problems_in(tmp_path / "rows.parquet")
    assert (problem.messages, problem.answers) == (USER, ["7"])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"question": "a"}\n\n{"question": ', "a.jsonl, line 3: not valid JSON"),
        ("a.jsonl", b'{"question": "a"}\n{"text": "b"}', "line 2: no prompt in prompt or messages"),
        ("a.jsonl", b'{"question": 5}', "line 1: question must be text"),
        ("a.jsonl", b'{"question": " "}', "line 1: question is empty"),
        ("a.jsonl", b'{"messages": [{"role": "assistant", "content": "7"}]}', "ends with the assistant's reply"),
        ("a.jsonl", b'"text"', "expected a JSON object"),
        ("a.jsonl", b'{"question": "caf\xe9"}', "line 1: the text is not UTF-8"),
        ("a.jsonl", b"\n", "has no rows"),
        ("a.json", b'[{"question": "a"}\n{"question": "b"}]', "line 2: not valid JSON (no comma"),
        ("a.jsonl.gz", gzip.compress(b'{"question": "a"}' * 99, mtime=0)[:-9], "cannot read"),
        ("a.csv", b"question,answer\n\nb,1,000", "line 3: 3 cells, but the header has 2"),
        ("a.csv", b'question,answer\n"a,1\nb,2', "line 2: unexpected end of data"),
        ("a.csv", b"question,Question\na,b", "names question twice"),
        ("a.csv", b"question,choices,answer\nq,a;b,0", "choices should be a JSON list"),
        ("a.csv", b"question,answer\n,1", "line 2: question is empty"),
        ("a.jsonl", b'{"question": "q", "choices": ["T", "A"], "answer": "A"}', "may be a letter or an option's text"),
        ("a.jsonl", b'{"question": "q", "test_list": ["assert f(1"]}', "not valid Python"),
        (
            "a.jsonl",
            b'{"question": "q", "choices": ["a", "b"], "answer": 2}',
            "line 1: answer is 2, which is no letter",
        ),
        ("a.jsonl", b'{"question": "q", "choices": ["1", "2"], "answer": "1"}', "may be an index or an option's text"),
        ("a.jsonl", b'{"question": "q", "tests": {"inputs": ["1"], "outputs": []}}', "line 1: tests holds no tests"),
        ("a.xlsx", b"PK", "Save it as parquet, JSON or CSV"),
        ("a.parquet", b"junk", "as parquet"),
    ],
)
def test_bad_files_are_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=re.escape(message)):
        problems_in(tmp_path / name)


@pytest.mark.parametrize(
    ("text", "template", "ids"),
    [("say 7", True, [1, 4, 6, 16, 2, 5]), ("say 7", False, [1, 6, 16]), ("<s> say 7", False, [1, 6, 16])],
)
def test_prompts_have_exactly_one_start_token(read, model, text, template, ids):
    assert Tokenizer(model, template, False).encode(read({"prompt": text}))[0].tolist() == ids


@given(st.lists(st.dictionaries(st.text(), st.text() | st.integers() | st.lists(st.booleans()))), st.integers(1, 9))
def test_json_reads_the_same_wherever_a_chunk_ends(tmp_path_factory, rows, chunk):
    path = tmp_path_factory.getbasetemp() / "chunks.json"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(textfile, "_CHUNK", chunk)
        for text in (json.dumps(rows), json.dumps(rows, indent=1), "\n".join(map(json.dumps, rows))):
            path.write_text(text)
            assert [row for _, row in textfile.read_json_rows(path)] == rows


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(("name", "separator"), [("a.csv", ","), ("a.csv", ";"), ("a.CSV.gz", "|"), ("a.tsv", "\t")])
def test_ways_to_save_a_table(tmp_path, caplog, encoding, name, separator):
    question, text = 'caf\xe9, "b";\tc\n\nd|', io.StringIO()
    cells = [[], ["", "Question ", "CHOICES", "Answer"], [0, question, "", "1,250"], [], [1, "q", '["x", "y"]', "1.0"]]
    csv.writer(text, delimiter=separator).writerows([*cells, [""] * 4])
    (tmp_path / name).write_bytes((gzip.compress if "gz" in name else bytes)(text.getvalue().encode(encoding)))
    first, second = problems_in(tmp_path / name)
    assert (first.messages[0]["content"], first.answers, second.answers) == (question, ["1,250"], ["B"])
    assert second.place.endswith("line 7")
    assert ("If that is a decimal comma" in caplog.text) == (separator != ",")


@pytest.mark.parametrize(
    "row",
    [
        {"question": "q", "choices": ["x", "y", "z"], "answer": 1},
        {"question": "q", "options": ["A. x", "B. y", "C. z"], "answer": "b"},
        {"question": "q", "choices": ["x", "y", "z"], "answer": "y"},
        {"question": "q", "choices": {"text": ["x", "y", "z"], "label": ["1", "2", "3"]}, "answerKey": "2"},
        {
            "question": "q",
            "choices": [{"label": a, "text": b} for a, b in zip("PQR", "xyz", strict=True)],
            "answer": "Q",
        },
        {"question": "q", "choices": "['x' 'y' 'z']", "answer": "1"},
        {"question": "q", "option_a": "x", "option_b": "y", "option_c": "z", "answer": "B"},
        {"question": "q", "A": "x", "B": "y", "C": "z", "answer": "B"},
        {"prompt": "q\nA. x\nB. y\nC. z\n", "reward_model": {"ground_truth": "B"}},
    ],
)
def test_multiple_choice_schemas(read, row):
    [problem] = read(row)
    assert (problem.choices, problem.answers) == (["x", "y", "z"], ["B"])
    assert problem.messages[0]["content"].count("\nA. x\nB. y\nC. z\n") == 1


def write_splits(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write_rows(folder / name, [{"question": name, "answer": 1}])


def questions(source):
    return [problem.messages[0]["content"] for problem in problems_in(source)]


def test_globs_and_folders_never_mix_splits(tmp_path):
    write_splits(
        tmp_path, "a/train-1.jsonl", "a/train-0.jsonl", "a/test.jsonl", "a/.cache/x.json", "b/x.json", "b/y.json"
    )
    assert questions(tmp_path / "a") == questions(tmp_path / "*/tr*") == ["a/train-0.jsonl", "a/train-1.jsonl"]
    assert questions({"path": f"{tmp_path}/a", "split": "test"}) == ["a/test.jsonl"]
    assert questions(tmp_path / "b") == ["b/x.json", "b/y.json"]
    with pytest.raises(InputError, match="has the splits test, train, unnamed"):
        questions(tmp_path)
    write_splits(tmp_path, "c/sums_test.jsonl")
    with pytest.raises(InputError, match=r"has the splits test\."):
        questions(tmp_path / "c")
    with pytest.raises(InputError, match="no file matches"):
        questions(tmp_path / "*.csv")


def test_hub_data_sets_follow_their_card(tmp_path):
    """Through the hub's own client, from its cache."""
    repository, commit = tmp_path / "datasets--someone--sums", "0" * 40
    write_splits(repository / "snapshots" / commit, "one/a.jsonl", "one/b.jsonl", "two/c.jsonl")
    files = [{"split": "train", "path": "one/a*"}, {"split": "test", "path": "one/b*"}]
    card = {"configs": [{"config_name": "main", "data_files": files}, {"config_name": "more", "data_files": "two/*"}]}
    (repository / "snapshots" / commit / "README.md").write_text(f"---\n{json.dumps(card)}\n---\n")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    options = {"env": {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}, "cwd": tmp_path}
    sources = "{path: someone/sums, subset: main}, {path: someone/sums, subset: main, split: test}"
    result = cli("data", "show", f"data.train=[{sources}, hf://datasets/someone/sums/two, someone/sums]", **options)
    assert re.findall(r"\w+/\w.jsonl", result.stdout) == ["one/a.jsonl", "one/b.jsonl", "two/c.jsonl"]
    assert (result.returncode, "has the subsets main, more" in result.stderr) == (2, True)


def test_an_agents_rows_without_prompts_are_duplicates_only_if_they_are_equal(tmp_path, model, caplog):
    settings = {
        "environment.agent": f"{ROOT}/examples/agent/agent.py:play",
        "data.system_prompt": "Play.",
        "data.train": write_rows(tmp_path / "train.jsonl", [{"secret": secret} for secret in (1, 2, 3, 3)]),
        "data.eval": write_rows(tmp_path / "eval.jsonl", [{"secret": secret} for secret in (3, 4, 5)]),
    }
    load_task(configure(model.path, settings), model, False)
    assert "1 of 4 rows are duplicates of an earlier prompt, and are kept.\n" in caplog.text
    assert "1 of the 3 held-out prompts are also trained on" in caplog.text


def test_what_is_left_out_or_repeated_is_counted_before_training(tmp_path, model, caplog):
    rows = [{"prompt": "7", "answer": 1}] * 2 + [{"prompt": "7", "answer": 2}, {"prompt": "7 " * 20, "answer": 1}]
    rows += [{"question": "q", "input_output": ""}, {"prompt": "no answer"}]
    path = write_rows(tmp_path / "rows.jsonl", rows)
    settings = {"data.train": path, "data.eval": path, "rollout.max_new_tokens": 500}
    with pytest.raises(InputError, match=r"(?s)line 4: 24 prompt tokens .*max_prompt_tokens=12.*line 6: .*no answer"):
        load_task(configure(model.path, settings), model, False)
    task = load_task(
        configure(model.path, settings | {"data": {"max_prompt_tokens": 12, "skip_bad_rows": True}}), model, False
    )
    assert len(task.train) == 3
    for finding in (
        "1 of 6 rows as bad",
        "1 of 6 rows for having no tests",
        "1 of 6 prompts for having over 12 tokens",
    ):
        assert f"data.train: Left out {finding}" in caplog.text
    assert "2 of 3 rows are duplicates of an earlier prompt, and are kept. 1 of them" in caplog.text
    assert "3 of the 3 held-out prompts are also trained on" in caplog.text
    checked = command("data", "check", path, f"model.path={model.path}", "data.max_prompt_tokens=12")
    assert (checked.returncode, "6 rows, 3 usable" in checked.stdout, "line 6" in checked.stderr) == (2, True, True)


def test_show_prints_each_row_with_its_grader(tmp_path):
    rows = [
        {"question": "a", "answer": 7},
        {"question": "b", "answer": "9.8", "grader": "numeric"},
        {"question": "c", "answer": "x", "data_source": "essays/v1.0"},
        {"text": "d", "test_list": ["assert f()"]},
    ]
    result = command(
        "data", "show", write_rows(tmp_path / "a=1.jsonl", rows), "reward.by_source={match: es*, name: judge}"
    )
    shown = [*map(json.loads, result.stdout.splitlines())]
    assert shown[0] == {"messages": [{"role": "user", "content": "a"}], "answer": "7", "grader": "math"}
    assert [row["grader"] for row in shown] == ["math", "numeric", "judge", "code"]
    assert shown[3]["messages"][0]["content"].endswith("assert f()")


@pytest.mark.parametrize("name", [pytest.param("rows.json", marks=pytest.mark.slow), "rows.parquet"])
@pytest.mark.long
def test_memory_does_not_grow_with_the_rows(tmp_path, name):
    def peak_megabytes(count):
        rows = [{"question": f"{number} {'x' * 5000}", "answer": "1"} for number in range(count)]
        if "json" in name:
            (tmp_path / name).write_text(json.dumps(rows))
        else:
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / name, compression="none")
        report = "import atexit; atexit.register(lambda: print(open('/proc/self/status').read()))"
        result = run(
            [
                sys.executable,
                "-c",
                f"{report}; import megatron_rl.__main__ as m; m.main()",
                "data",
                "check",
                tmp_path / name,
            ]
        )
        assert f"{count} usable" in result.stdout
        return int(re.search(r"VmHWM:\s+(\d+)", result.stdout)[1]) / 1000

    assert peak_megabytes(32_000) - peak_megabytes(2_000) < 50  # The rows take 150.


def test_each_epoch_draws_every_prompt_once_in_a_new_order():
    order = PromptOrder([range(4), range(4, 10)], [], seed=3, shuffle=True)
    first, second = ([order[number] for number in range(start, start + 10)] for start in (0, 10))
    assert [order[number] for number in (3, 14, 5)] == [first[3], second[4], first[5]]
    assert sorted(first) == sorted(second) == list(range(10))
    assert first != second


@given(st.lists(st.tuples(st.integers(1, 5), st.integers(1, 6)), min_size=1, max_size=3))
def test_weighted_sources_get_their_exact_share_and_whole_epochs(sources):
    spans = [range(10 * number, 10 * number + size) for number, (size, _) in enumerate(sources)]
    order, total = PromptOrder(spans, [weight / 10 for _, weight in sources], 0, True), sum(w for _, w in sources)
    drawn = [order[number] for number in range(3 * total)]
    for span, (_, weight) in zip(spans, sources, strict=True):
        counts = Counter(row for row in drawn if row in span)
        assert counts.total() == 3 * weight
        assert max(counts.values()) - min(counts[row] for row in span) <= 1


def test_arithmetic_is_right_and_no_held_out_fact_is_trained_on():
    def facts(held_out):
        for row in arithmetic_rows(held_out):
            a, sign, b = re.fullmatch(r"What is (\d+) ([+-]) (\d+)\?", row["question"]).groups()
            assert int(row["answer"]) == int(a) + int(sign + b)
            yield sign, frozenset([a, b])

    assert not set(facts(False)) & set(facts(True))
    assert len(arithmetic_rows(True)) >= 200


@pytest.mark.parametrize(
    ("name", "count", "first"),
    [("gsm8k_train_2000.jsonl", 2000, "72"), ("math500.json", 500, None), ("verl_aime24.parquet", 30, None)],
)
def test_public_files_read_as_they_are(public_data, name, count, first):
    problems = problems_in(public_data / name)
    assert len(problems) == count
    assert all(len(problem.answers) == 1 and "####" not in problem.answers[0] for problem in problems)
    assert first in (None, problems[0].answers[0])
