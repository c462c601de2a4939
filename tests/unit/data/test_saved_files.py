"""Files as people save them from spreadsheets and editors."""

import re

import pytest

from moe.errors import InputError
from tests.support.harness import REWARDS, command, problems_in

TABLE = "id,question,answer\n1,Two and two?,4\n2,Six less one?,5\n"
READ = [("Two and two?", "4"), ("Six less one?", "5")]


@pytest.fixture
def read(tmp_path):
    def read_saved(text, name="a.csv", **settings):
        (tmp_path / name).write_text(text, "utf-8")
        return [(problem.question, problem.answer) for problem in problems_in(tmp_path / name, **settings)]

    return read_saved


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        (f"Week 3 sums\n\n{TABLE}", "the header is on line 3. Left out the title above it: Week 3 sums"),
        (f"Sums,,\n,,\n{TABLE}", "the header is on line 3"),
        (f'# Exported: today, "late\n# By: Bo\n{TABLE}', "the header is on line 3"),
        (f"Details,,Values\n{TABLE}", "the header is on line 2"),
        (f"Sums, easy, short, new\n{TABLE.replace(',', ';')}", "the header is on line 2"),
        (f"sep=;\nSums\n{TABLE.replace(',', ';')}", "the header is on line 3"),
        (f"{TABLE},Total,9\n", "line 4 is a totals row, and is left out. data.keep_totals_and_headers=true"),
        (f'{TABLE},,\nGrand Total:,,"$1,009.50"\n,,\n', "line 5 is a totals row"),
        (f"{TABLE},Sum,=SUM(C2:C3)\n,Average,4.5\n", "line 5 is a totals row"),
        (f"Problem,Set 3\n{TABLE}", "the header is on line 2"),
        (f"Text\n{TABLE}", "the header is on line 2"),
        (f"{TABLE},Total points,9", "line 4 is a totals row"),
        (f"{TABLE},Total: 2 questions,9", "line 4 is a totals row"),
        (f"{TABLE},Total (2 questions),9", "line 4 is a totals row"),
        (f"{TABLE},Total,9 pts", "line 4 is a totals row"),
        (f"{TABLE}2,,Total", "line 4 is a totals row"),
        (f"{TABLE},Algebra Total,9\n,Grand Total,9", "line 4 is a totals row"),
        (f"{TABLE},TOTAL,9\n,Average,4.5\n,Count,2\n,Max,5", "line 7 is a totals row"),
        (TABLE.replace("\n2", "\nID,Question,Answer\n2"), "line 3 repeats the header"),
        (TABLE.replace("\n2", "\nnumber,question,answer\n2"), "line 3 repeats the header"),
        (TABLE.replace("\n2", "\n\ufeffid,question,answer\n2"), "line 3 repeats the header"),
        ("question,,answer\nTwo and two?,,4\nSix less one?,x,5", "line 3: column 2 has no name"),
    ],
)
def test_what_surrounds_a_table_is_left_out_and_named(read, caplog, text, warning):
    assert read(text) == READ
    assert warning in caplog.text


def test_a_title_above_columns_that_the_config_names(read):
    text = "Sums\ntask,result\nTwo and two?,4\n,5"
    with pytest.raises(InputError, match="line 4: task is empty"):
        read(text, prompt_field="task", answer_field="result")


@pytest.mark.parametrize("text", ["Sums\ntask,result\nQ,4", "task,kind\nQ,question\nR,question", "Two and two?,4\nQ,5"])
def test_a_header_that_cannot_be_found_is_not_guessed(read, caplog, text):
    with pytest.raises(InputError):
        read(text)
    assert "line 1 is read as the header, but names no known field. If it is a title" in caplog.text


@pytest.mark.parametrize(
    "rows",
    [
        [("cat", "3"), ("total", "5"), ("fig", "3")],
        [("sum", "3"), ("max", "2"), ("sum", "7")],
        [("One?", "1"), ("Total cost of 3 pens at 2 each?", "6")],
        [("One?", "1"), ("12", "mean")],
        [("One?", "1"), ("sum(range(4))", "6")],
        [("One?", "1"), ("Sum (1 2 3)", "6")],
    ],
)
def test_rows_that_resemble_totals_are_kept(read, rows):
    assert read("question,answer\n" + "\n".join(map(",".join, rows))) == rows


@pytest.mark.parametrize(
    ("text", "settings"),
    [
        ('question,answer,task\n"5,1",5,max\n"1,2,3",6,sum', {}),
        ('{"question": "5", "answer": 5}\n{"question": "1,2,3", "answer": 6, "task": "sum"}', {}),
        ("instruction,input,answer\nmax,5 1,5\nsum,1 2 3,6", {}),
        ("task,numbers,answer\nmax,5 1,5\nsum,1 2 3,6", {"prompt_field": ["task", "numbers"]}),
        ("question,answer,points\nQ,5,100\nR,6,250", {}),
        ("question,answer\nTwice 2 or 3,five\nTwice 53,106", {}),
        ('question,kind\n"Parse this:\nquestion,answer\n",a\nR,b', {}),
    ],
)
def test_sound_rows_are_all_read_without_a_warning(read, caplog, text, settings):
    assert len(read(text, "a.jsonl" if text[0] == "{" else "a.csv", **settings)) == 2
    assert not caplog.messages


@pytest.mark.parametrize("row", [",Total of 4 and 5,9", ",Count,2", "Total,2,9"])
def test_a_last_row_that_may_be_totals_is_kept_and_named(read, caplog, row):
    assert len(read(TABLE + row)) == 3
    assert "line 4 may be a totals row, and is kept" in caplog.text


@pytest.mark.parametrize("header", ["id,Answer,Question", "question,answer", "answer,question,topic"])
def test_a_second_header_in_another_order_is_refused(read, header):
    with pytest.raises(InputError, match="line 4 repeats the header with its columns in another order"):
        read(f"{TABLE}{header}\n3,7,Q")


def test_a_run_that_trained_on_a_totals_row_can_keep_it(read, caplog):
    text = f"{TABLE}id,question,answer\n,Total,9"
    assert read(text, keep_totals_and_headers=True) == [*READ, ("question", "answer"), ("Total", "9")]
    assert not caplog.messages


@pytest.mark.parametrize(
    ("name", "text", "warning"),
    [
        ("a.csv", f"{TABLE}3,Q,\n4,R,", "line 4: answer is empty, so the row has no answer"),
        ("a.csv", f"{TABLE}3,Q,\n4,R,", "a.csv: 2 of 4 rows have no answer"),
        ("a.csv", f"{TABLE}3,Q,#DIV/0!", "line 4: answer is #DIV/0!, so the row has no answer"),
        ("a.csv", f"{TABLE}3,Q", "line 4: the row has no answer, though other rows have one"),
        *(
            ("a.csv", f"{TABLE}3,Q,{cell}", f"line 4: answer is {cell}, which is read as written")
            for cell in ("n/a", "Err:502", "=B2*2", "2-Jan", "1.23E+15", "(7)", "7-", "#\xa1VALOR!")
        ),
        *(
            ("a.csv", f"{TABLE}3,Q,{cell}", f"line 4: answer is {cell}, which is read as written")
            for cell in ("1/2/2024", "Jan-02", "2024-01-02 00:00:00", "'1/2", '="007"', "3:45:00", "2_x000D_")
        ),
        ("a.csv", "question,answer,notes\nWhat is 999+1?,1,000", "line 2: 1,000 is split between answer and notes"),
        ("a.csv", "question,answer,topic\nQ,1,250\nR,2,sums", "line 2: 1,250 is split between answer and topic"),
        ("a.csv", "question,answer,topic\nQ,(1, 2)", "line 2: (1,2) is split"),
        ("a.csv", "question,answer,topic\nAdd 1,000 and 1,1001", "1,000 is split between question and answer"),
        ("a.jsonl", r'{"question": "2 \times 4?"}', r"line 1: the text has a control character where \times seems"),
        ("a.jsonl", r'{"question": "Q", "answer": "\frac{1}{2}"}', r"write each backslash twice: \\frac"),
        ("a.jsonl", r'{"question": "Q", "answer": ["\boxed{1}"]}', r"where \boxed seems"),
        ("a.csv", "question;answer\nQ;1.234,5", "line 2: 1.234,5 is read as written. If that is a decimal comma"),
        ("a.csv", f"{TABLE}3,#REF!,7", "line 4: the prompt is #REF!"),
        ("a.csv", "question,answer,label\nQ,,algebra", "line 2: answer is empty, so the answer is read from label"),
        ("a.csv", "question,A,B,C,answer\nQ,x,,z,C", "the field A is not in the prompt"),
        ("a.jsonl", '{"question": "Q", "answer": NaN}', "line 1: answer is empty"),
        ("a.jsonl", '{"prompt": "Q", "reward_model": {"ground_truth": null}}', "reward_model.ground_truth is empty"),
        ("a.jsonl", '{"question": "Q"}\n{"question": "R", "answer": 1}', "line 1: the row has no answer"),
    ],
)
def test_a_gap_is_named_also_under_a_users_own_reward(tmp_path, caplog, name, text, warning):
    (tmp_path / name).write_text(text, "utf-8")
    assert command("data", "check", tmp_path / name, f"reward.name={REWARDS}:by_chance").returncode == 0
    assert warning in caplog.text


def test_rows_that_need_no_answer_draw_no_warning(read, caplog):
    read('{"prompt": "Q"}\n{"prompt": "R", "ground_truth": {"target": 24}}', "a.jsonl")
    assert not caplog.messages


def test_a_named_answer_that_is_empty_is_called_empty(read):
    with pytest.raises(InputError, match="line 2: gold is empty"):
        read("question,gold\nQ,", answer_field="gold")


@pytest.mark.parametrize("text", ["[\nA,\nB,\n]", "A,\nB,\n", "A B"])
def test_stray_commas_in_json(read, text):
    first, second = (f'{{"question": "{question}", "answer": {answer}}}' for question, answer in READ)
    assert read(text.replace("A", first).replace("B", second), "a.json") == READ


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('```json\n{"question": "Q"}\n```', "at '```json'"),
        ('// Sums\n{"question": "Q"}', "at '// Sums'"),
        ('{"data": [{"question": "Q"}]}', "If this one object holds all the rows"),
        ('{"question": {"0": "Q"}, "answer": {"0": 1}}', "If it is a whole column"),
        ('[{"question": "Q"},,]', "not valid JSON"),
        ('[{"question": "Q"},', "not valid JSON"),
    ],
)
def test_json_of_another_layout_is_refused_with_the_cause(read, text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read(text, "a.json")
