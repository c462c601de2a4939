import gzip
import json
import re

import pyarrow
import pyarrow.parquet
import pytest

from megatron_rl.config.schema import DataConfig
from megatron_rl.data.arithmetic import arithmetic_rows
from megatron_rl.data.problems import read_problems
from megatron_rl.data.prompts import PromptStream, fit_prompts
from megatron_rl.data.tokenizer import Tokenizer
from moe.errors import InputError
from moe.folder import open_model
from tests.harness import write_rows

USER = [{"role": "user", "content": "say 7"}]


@pytest.fixture
def read(tmp_path):
    def read_written(*rows, **settings):
        return read_problems([str(write_rows(tmp_path / "rows.jsonl", rows))], DataConfig(**settings))

    return read_written


@pytest.fixture
def model(tiny_model):
    return open_model(tiny_model("ling_lite"))


@pytest.mark.parametrize(
    ("row", "answers"),
    [
        ({"question": "say 7", "answer": "3 + 4 = <<3+4=7>>7\n#### 7"}, ["7"]),
        ({"problem": "say 7", "answer": 7, "solution": "..."}, ["7"]),
        ({"prompt": "say 7", "label": 0}, ["0"]),
        ({"Question ": "say 7", "ANSWER": 1e-7}, ["0.0000001"]),
        ({"messages": USER, "answer": "[1, 2]"}, ["[1, 2]"]),
        ({"prompt": USER, "reward_model": {"ground_truth": '["7", "seven"]'}}, ["7", "seven"]),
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
        gzip.compress("\n".join(LINES).encode()),
        json.dumps(ROWS, indent=2).encode(),
    ],
    ids=["windows", "utf-16", "gzip", "array"],
)
def test_ways_to_save_json(tmp_path, content):
    (tmp_path / "rows").write_bytes(content)
    assert [problem.row for problem in read_problems([str(tmp_path / "rows")], DataConfig())] == ROWS


def test_parquet(tmp_path):
    rows = [{"prompt": USER, "reward_model": {"ground_truth": "7", "style": "rule"}}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows.parquet")
    [problem] = read_problems([str(tmp_path / "rows.parquet")], DataConfig())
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
        ("a.parquet", b"junk", "as parquet"),
    ],
)
def test_bad_files_are_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=re.escape(message)):
        read_problems([str(tmp_path / name)], DataConfig())


@pytest.mark.parametrize(
    ("text", "template", "ids"),
    [("say 7", True, [1, 4, 6, 16, 2, 5]), ("say 7", False, [1, 6, 16]), ("<s> say 7", False, [1, 6, 16])],
)
def test_prompts_have_exactly_one_start_token(read, model, text, template, ids):
    assert Tokenizer(model, template, False).encode(read({"prompt": text}))[0].tolist() == ids


def test_overlong_prompts_are_refused_or_counted(read, model, caplog):
    problems, tokenizer = read({"prompt": "7"}, {"prompt": "7 " * 20}), Tokenizer(model, True, False)
    with pytest.raises(InputError, match=r"line 2: 24 prompt tokens and 500 new .* data\.max_prompt_tokens=12"):
        fit_prompts(problems, tokenizer, model.architecture, 500, None)
    assert [each.problem for each in fit_prompts(problems, tokenizer, model.architecture, 500, 12)] == problems[:1]
    assert "Left out 1 of 2 prompts" in caplog.text


def test_each_epoch_draws_every_prompt_once_in_a_new_order():
    stream = PromptStream(range(10), seed=3, shuffle=True)
    first, second = ([stream[number] for number in range(start, start + 10)] for start in (0, 10))
    assert [stream[number] for number in (3, 14, 5)] == [first[3], second[4], first[5]]
    assert sorted(first) == sorted(second) == list(range(10))
    assert first != second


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
    problems = read_problems([str(public_data / name)], DataConfig())
    assert len(problems) == count
    assert all(len(problem.answers) == 1 and "####" not in problem.answers[0] for problem in problems)
    assert first in (None, problems[0].answers[0])
