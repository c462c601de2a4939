"""Inputs past a limit are refused with their place. The row limit is lowered here, to keep the files small."""

import csv
import gzip
import json
import re
import subprocess
import sys

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_rl.config import load_config
from megatron_rl.config.loading import dump_config
from megatron_rl.config.text import MAX_YAML_CHARACTERS
from megatron_rl.data import delimited
from megatron_rl.data.files import read_file
from moe.errors import InputError
from rollout import limits, textfile
from rollout.replay import read_samples
from tests.support.harness import command, problems_in, write_rows

GOOD = '{"question": "Q", "answer": 1}\n'


def nested(depth):
    return "[" * depth + "]" * depth


def alias_bomb(between):
    levels = [f"a{n}: &a{n} [{', '.join([f'*a{n - 1}' if n else 'x'] * 9)}]" for n in range(10)]
    return between.join(levels)


@pytest.fixture
def small_rows(monkeypatch):
    monkeypatch.setattr(limits, "MAX_ROW_CHARACTERS", 5000)
    monkeypatch.setattr(textfile, "_CHUNK", 100)
    monkeypatch.setattr(textfile, "_LONG_ROW", 100)
    monkeypatch.setattr(delimited, "_BLOCK", 100)
    monkeypatch.setattr(delimited, "_MAX_ROW_CHARACTERS", 5000)
    monkeypatch.setattr(delimited, "_MAX_BLANK_ROWS", 50)


TOO_LARGE = "the row has more than 5,000 characters"
LARGE = {
    "text": ("a.jsonl", GOOD + json.dumps({"question": "x" * 9000}), f"line 2: {TOO_LARGE}"),
    "values": ("a.json", f'[{GOOD}, {{"a": [{"[]," * 9000}', f"row 2: {TOO_LARGE}"),
    "no JSON": ("a.jsonl", "x" * 9000, f"line 1: {TOO_LARGE}"),
    "spaces": ("a.jsonl.gz", GOOD + " " * 9000, f"line 1: {TOO_LARGE}"),
    "line": ("a.csv.gz", "question\nQ\n" + "x," * 9000, f"line 3: {TOO_LARGE}"),
    "open quote": (
        "a.csv",
        'question\nQ\n"R\n' + "S\n" * 9000,
        f"line 3: {TOO_LARGE}, which is the limit. A cell that",
    ),
    "empty rows": ("a.csv", "question\nQ\n" + "\n" * 99, "line 53: more than 50 empty rows"),
}


@pytest.mark.parametrize("case", LARGE)
def test_a_row_that_is_too_large(tmp_path, small_rows, case):
    name, text, message = LARGE[case]
    (tmp_path / name).write_bytes(gzip.compress(text.encode()) if "gz" in name else text.encode())
    with pytest.raises(InputError, match=re.escape(f"{name}, {message}")):
        problems_in(tmp_path / name)


@pytest.mark.parametrize(("small", "place"), [(0, "row 1"), (1, "one of rows 1 to 2"), (200, "row 201")])
def test_a_parquet_row_that_is_too_large(tmp_path, small_rows, small, place):
    pyarrow.parquet.write_table(pyarrow.table({"question": ["Q"] * small + ["x" * 20_000]}), tmp_path / "a.parquet")
    with pytest.raises(InputError, match=f"a.parquet, {place}: {TOO_LARGE}"):
        problems_in(tmp_path / "a.parquet")


def test_the_limit_is_on_a_row_and_not_on_its_file(tmp_path, small_rows):
    rows = [{"question": f"{number}\n" * 1000} for number in range(9)]
    (tmp_path / "a.json").write_text(json.dumps(rows))
    (tmp_path / "a.csv").write_text("question\n" + "".join(f'"{row["question"]}"\n' for row in rows))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet", row_group_size=3)
    for path in tmp_path.iterdir():
        assert [problem.row for problem in problems_in(path)] == rows


@settings(derandomize=True, max_examples=50)
@given(st.lists(st.lists(st.text('[]{}"\\,\n\xe9x'), min_size=2, max_size=2), max_size=4), st.integers(1, 9))
def test_a_long_row_ends_where_the_json_and_csv_modules_end_it(tmp_path_factory, cells, chunk):
    rows = [{"a": f"x{first}", "b": f"x{second}"} for first, second in [["", ""], *cells]]
    folder = tmp_path_factory.getbasetemp()
    (folder / "long.json").write_text(json.dumps(rows, ensure_ascii=False), "utf-8")
    with (folder / "long.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(["ab", *(row.values() for row in rows)])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(textfile, "_CHUNK", chunk)
        patch.setattr(textfile, "_LONG_ROW", chunk)
        patch.setattr(delimited, "_BLOCK", chunk)
        assert [row for _, row in read_file(folder / "long.csv")] == rows
        patch.setattr(limits, "MAX_ROW_CHARACTERS", max(len(json.dumps(row, ensure_ascii=False)) for row in rows))
        assert [row for _, row in read_file(folder / "long.json")] == rows


@pytest.mark.parametrize("algorithm", ["grpo", "sft"])
def test_a_prompt_that_is_too_long_stops_the_reading(tmp_path, algorithm):
    path = write_rows(tmp_path / "a.jsonl", [{"question": text, "answer": 1} for text in ("Q", "x" * 5_000_001)])
    skipped = command("data", "check", path, f"algorithm.name={algorithm}", "data.skip_bad_rows=true")
    assert "2 rows, 1 usable" in skipped.stdout
    path.write_text(path.read_text() + "never read")
    refused = command("data", "check", path, f"algorithm.name={algorithm}")
    assert "a.jsonl, line 2: question has 5,000,001 characters, and the limit is 5,000,000" in refused.stderr


@pytest.mark.parametrize("depth", [101, 900, 50_000])
@pytest.mark.parametrize(
    "row",
    [
        '{"question": "Q", "answer": 1, "extra": DEEP}',
        '{"question": "Q", "tests": "DEEP"}',
        '{"question": "Q", "choices": "DEEP"}',
        '{"question": "Q", "tests": [{"input": "DEEP", "output": "1", "fn_name": "f"}]}',
    ],
)
def test_a_row_or_a_cell_that_is_too_deep(tmp_path, row, depth):
    (tmp_path / "a.jsonl").write_text(GOOD + row.replace("DEEP", nested(depth)))
    result = command("data", "check", tmp_path / "a.jsonl")
    assert result.returncode == 2
    assert re.search(r"a.jsonl, line 2: .*nested more than 100 deep", result.stderr)


@pytest.mark.parametrize("in_a_cell", [False, True])
@pytest.mark.parametrize(("end", "message"), [(nested(100), "nested more than 100"), ("9" * 301, "digits")], ids=len)
def test_a_long_value_is_refused_before_it_is_parsed(tmp_path, small_rows, monkeypatch, in_a_cell, end, message):
    monkeypatch.setattr(limits, "MAX_DIGITS", 300)
    within = f'["{"[" * 200}{"9" * 900}", {"9" * 300}, {"[]," * 200}'
    (tmp_path / "a.jsonl").write_text(f'{{"a": {within} 1]}}\n{{"a": {nested(99)}}}')
    assert len(list(read_file(tmp_path / "a.jsonl"))) == 2
    text = f"{within} not JSON, {end}]"  # A parser would stop before the end.
    (tmp_path / "a.jsonl").write_text(json.dumps({"tests": text}) if in_a_cell else f'{{"a": {text}}}')
    with pytest.raises(InputError, match=f"line 1: .*{message}"):
        problems_in(tmp_path / "a.jsonl")


@pytest.mark.long
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
def test_a_long_prompt_and_a_gzip_bomb_are_refused_under_a_cap_of_2_gib(tmp_path):
    write_rows(tmp_path / "prompt.jsonl", [{"question": "\U0001f600" + "ab " * 7_000_000, "answer": 1}])
    # Members of a gzip file are read as one stream, here of 4 GiB.
    (tmp_path / "bomb.jsonl.gz").write_bytes(gzip.compress(b'{"question": "') + gzip.compress(b"x" * 2**20) * 4096)
    script = 'ulimit -v 2097152; for file in prompt.jsonl bomb.jsonl.gz; do "$0" -m megatron_rl data check $file; done'
    script += '; "$0" -m megatron_rl train quickstart data.train=prompt.jsonl'  # torch would not fit under the cap.
    errors = subprocess.run(["sh", "-c", script, sys.executable], cwd=tmp_path, capture_output=True, text=True).stderr
    assert errors.count("prompt.jsonl, line 1: question has 21,000,001 characters") == 2
    assert "bomb.jsonl.gz, line 1: the row has more than 250,000,000 characters" in errors
    assert "Traceback" not in errors


def test_other_files_that_are_too_deep(tmp_path):
    table = pyarrow.Table.from_pylist([{"question": "Q", "extra": json.loads(nested(120))}])
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet", store_schema=False)
    with pytest.raises(InputError, match=r"a\.parquet.*(nested|deep)"):
        problems_in(tmp_path / "a.parquet")
    (tmp_path / "step.jsonl").write_text(f'{{"group": {nested(900)}}}')
    with pytest.raises(InputError, match=r"step\.jsonl, line 1: values are nested more than 100 deep"):
        read_samples(tmp_path / "step.jsonl", None, {})


def test_rows_at_the_limits_are_read(tmp_path):
    long_integer = f'{{"question": "R", "answer": {"9" * 5000}}}'
    (tmp_path / "a.jsonl").write_text(f'{{"question": "Q", "answer": 1, "extra": {nested(99)}}}\n{long_integer}')
    assert "2 rows, 2 usable" in command("data", "check", tmp_path / "a.jsonl").stdout
    (tmp_path / "a.jsonl").write_text(long_integer.replace("9" * 5000, "9" * 100_001))
    assert "line 1: an integer has more than 100,000 digits" in command("data", "check", tmp_path / "a.jsonl").stderr


@pytest.mark.parametrize("repeated", ["#### ", "\nA: ", " A. "])
def test_a_reference_that_loops(tmp_path, repeated):
    row = {"question": "Q" + repeated * 50_000, "answer": repeated * 50_000 + "#### 7"}
    assert problems_in(write_rows(tmp_path / "a.jsonl", [row]))[0].answers == ["7"]


ALIASES = "aliases expand to more than 20,000 values or 3,000,000 characters"
DEEP = "values are nested more than 100 deep"
CONFIGS = {
    "aliases": (alias_bomb("\n"), "", f"a.yaml, line 5: {ALIASES}"),
    "aliased text": (f"a: &a {'x' * 10_000}\nb: [{'*a,' * 1001}]", "", f"a.yaml, line 2: {ALIASES}"),
    "aliases in an override": ("", f"reward={{{alias_bomb(', ')}}}", f"override reward, line 1: {ALIASES}"),
    "a loop": ("a: &a [*a]", "", f"a.yaml, line 1: {DEEP}"),
    "lists": (f"a: 1\nb: {nested(101)}", "", f"a.yaml, line 2: {DEEP}"),
    "aliased lists": (f"a: &a {nested(60)}\nb: {'[' * 60}*a{']' * 60}", "", f"a.yaml, line 2: {DEEP}"),
    "what libyaml refuses": (f'a: "\\ud800"\nb: {nested(101)}', "", f"a.yaml, line 2: {DEEP}"),
    "many lists": (f"a: 1\nb:\n{'- ' * 900}x", "", f"a.yaml, line 3: {DEEP}"),
    "dots": ("", "a." * 5000 + "a=1", f"the command line: {DEEP}"),
    "JSON in an option": ("", f"data.train={{path: 'reasoning-gym:a', options: {{a: '{nested(900)}'}}}}", DEEP),
    "size": ("#" * 3_000_001, "", "a.yaml has more than 3,000,000 characters"),
}


@pytest.mark.parametrize("case", CONFIGS)
def test_a_config_past_a_limit(tmp_path, case):
    text, override, message = CONFIGS[case]
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(InputError, match=re.escape(message)):
        load_config(tmp_path / "a.yaml", [override] if override else [])


def test_a_runs_config_has_room_for_a_whole_vocabulary_of_stop_tokens(tmp_path):
    (tmp_path / "a.yaml").write_text("model: {path: m}\ndata: {train: a.csv}\nrollout: {stop_token_ids: [262143]}")
    saved = dump_config(load_config(tmp_path / "a.yaml"))
    [line] = re.findall(r".*262143\n", saved)
    assert len(saved) + 262_144 * len(line) < MAX_YAML_CHARACTERS


def test_ordinary_aliases_and_bases_work_and_an_endless_chain_does_not(tmp_path):
    (tmp_path / "0.yaml").write_text("model: {path: m}\ndata: {train: &rows [a.csv, b.csv], eval: *rows}")
    for number in range(1, 34):
        (tmp_path / f"{number}.yaml").write_text(f"base: {number - 1}.yaml")
    assert len(load_config(tmp_path / "32.yaml").data.eval) == 2
    with pytest.raises(InputError, match=r"33\.yaml: its chain of bases has more than 32 files"):
        load_config(tmp_path / "33.yaml")


def test_aliases_in_a_data_sets_card(tmp_path):
    (tmp_path / "README.md").write_text("---\n" + alias_bomb("\n") + "\n---\n")
    with pytest.raises(InputError, match=f"README.md, line 6: {ALIASES}"):
        problems_in(tmp_path)
