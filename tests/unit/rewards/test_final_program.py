"""Which program a response offers. Nothing here runs one."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from megatron_rl.data.code_blocks import code_blocks
from megatron_rl.data.code_tests import CodeTests
from megatron_rl.rewards.final_program import complete_program, final_program
from megatron_rl.rewards.provided_names import imports_for_program

STDIN = CodeTests("stdin", [("2", "4")])
CALLS = CodeTests("call", [([2], 4)], "double", language="python")
ASSERTS = CodeTests("assert", ["assert sorted([double(2)]) == [4] and TreeNode(1)"], language="python")
SCRIPT = "for word in input().split():\n    print(2 * int(word))\n"
DOUBLE = "def double(x):\n    return 2 * x\n"


def fenced(code, info="python"):
    return f"```{info}\n{code}```\n"


def chosen(response, tests):
    program = final_program(response, tests)
    return program and complete_program("", program.code).rstrip() + "\n"


def prefixed(text, prefix):
    return "".join(prefix + line for line in text.splitlines(keepends=True))


FENCES = [
    lambda code: code,
    *(
        lambda code, info=info: fenced(code, info)
        for info in ["", "Python3", " py ", 'python title="a.py"', "python:a.py", "{.python}", "a.py", "pypy3"]
    ),
    lambda code: f"~~~python\n{code}~~~\nDone.",
    lambda code: f"Like this:\n~~~\n{code}~~~",
    lambda code: f"Solution\n~~~~~~~~\n{fenced(code)}",
    lambda code: f"````python\n{code}````",
    lambda code: f"````python\n{code}```\nDone, that is it.",
    lambda code: f"````\n{code}```\nRun it:\n````bash\npython a.py\n````",
    lambda code: f"```python\n{code.rstrip()}````\nDone.",
    lambda code: f"````markdown\nSo:\n{fenced(code)}````\n",
    lambda code: fenced(code).replace("\n", "\r\n"),
    lambda code: "1. Save this:\n" + prefixed(fenced(code), "    "),
    lambda code: prefixed(fenced(code), "> "),
    lambda code: "- ```python\n" + prefixed(f"{code}```", "  "),
    lambda code: f"    ```python\n{code}    ```",
    lambda code: f"Here it is: ```python\n{code.rstrip()}```\nDone.",
    lambda code: f"<answer>```python\n{code.rstrip()}```</answer>",
    lambda code: f"It goes between ``` fences, as in ```this```\n{fenced(code)}",
    lambda code: f"```python\n{code}",
    lambda code: f"```text\nleft open\n{fenced(code)}",
    lambda code: f"{code}```\nThe prompt opened that block. Use it so:\n" + fenced("print(4)\n"),
]


@pytest.mark.parametrize(("tests", "code"), [(STDIN, SCRIPT), (CALLS, DOUBLE)])
def test_fences_as_models_write_them(tests, code):
    responses = [write(code) for write in FENCES]
    assert {each: chosen(each, tests) for each in responses} == dict.fromkeys(responses, code)


@pytest.mark.parametrize(("tests", "code"), [(STDIN, SCRIPT), (CALLS, DOUBLE), (ASSERTS, DOUBLE)])
@pytest.mark.parametrize("info", ["python", ""])
def test_examples_and_usage_around_the_program_are_passed_over(tests, code, info):
    others = [
        "# stdin: 2, read by input()\n# def double gives 4\n",
        '"""\ninput() is 2\ndef double\n"""\n',
        ">>> double(int(input()))\n4\n",
        "Sample input\n2\nOutput\n4\n",
        "$ python main.py < input.txt\n",
        'input = "2"\nprint("stdin was", double(input))\n',
        'import io, sys\nsys.stdin = io.StringIO("2")\nmain()\n',
        "class TreeNode: pass\ndef test_double():\n    assert double(2) == 4\n",
        "",
    ]
    for other in others:
        for response in (fenced(code, info) + fenced(other, info), fenced(other, info) + fenced(code, info)):
            assert chosen(response, tests) == code, response
    assert chosen(fenced(code, info) + fenced("echo 2 | python a.py /dev/stdin\n", "bash"), tests) == code


@pytest.mark.parametrize(("tests", "code"), [(STDIN, SCRIPT), (CALLS, DOUBLE), (ASSERTS, DOUBLE)])
def test_of_several_programs_only_the_last_counts_even_if_it_is_broken(tests, code):
    for last in (code.replace("2 *", "3 *"), code.replace("2 *", "2 * *")):
        assert chosen(fenced(code) + "Or:\n" + fenced(last), tests) == last
        assert chosen(f"{fenced(code)}```python\n{last}", tests) == last


@pytest.mark.parametrize(
    ("language", "reads", "code"),
    [
        ("cpp", True, "#define RD(x) std::cin>>x\nint main() { int n; RD(n); }\n"),
        ("cpp", True, "const int M = 1'000; int main() { int n; std::cin >> n; }\n"),
        ("cpp", True, "int main() { if ('\"' == getchar_unlocked()) return 1; }\n"),
        ("cpp", False, '// cin >> n\n/* scanf\n */ auto s = "stdin";\n'),
        ("python", True, 'print(f"{sum(map(int, input().split()))}")\n'),
        ("python", True, 'print(f"""{sys.stdin.read()}""")\n'),
        ("python", True, "print(7 // 2, *map(input, ['']))\n"),
        ("python", False, 'print(f"stdin was {n}")\n'),
    ],
)
def test_a_last_block_wins_if_it_reads_the_input_by_its_languages_rules(language, reads, code):
    first = SCRIPT if language == "python" else "int main() { std::cin.get(); }\n"
    assert final_program(fenced(first, language) + fenced(code, language), STDIN).code == (code if reads else first)


def test_a_longer_fence_may_hold_a_string_with_fences():
    code = f'HELP = """\n```\nmain.py\n```\n"""\n{SCRIPT}'
    assert chosen(f"````python\n{code}````", STDIN) == code


def test_the_row_decides_between_languages():
    cpp = "#include <iostream>\nint main() { int n; std::cin >> n; }\n"
    response = fenced(SCRIPT) + fenced(cpp, "c++17")
    languages = {None: "cpp", "python": "python", "cpp": "cpp"}
    found = {name: final_program(response, CodeTests("stdin", [], language=name)).language for name in languages}
    assert found == languages


@pytest.mark.parametrize("response", ["", "I cannot solve this.", fenced("4\n", "text"), fenced("# To do.\n")])
def test_a_response_without_code_has_no_program(response):
    assert final_program(response, STDIN) is None


def test_earlier_blocks_lend_only_what_the_program_lacks():
    earlier = "from math import *\nimport missing\nK = 2\nn = int(input())\ndef outer(x): return inner(x)\n"
    helper = "def inner(x): return K * x\n"
    last = "def double(x): return outer(x) + pow(x, 2, 2)\n"
    names = {}
    exec(chosen(fenced(earlier) + fenced(helper) + fenced(last), CALLS), names)
    assert (names["double"](3), "sqrt" in names) == (7, False)
    exec(chosen(fenced("from fractions import *\n") + fenced("def double(x): return Fraction(2 * x)\n"), CALLS), names)
    assert names["double"](3) == 6
    attempt = "class Solution:\n    def double(self, x): return 4\n"
    assert chosen(fenced(attempt) + fenced(DOUBLE), CALLS) == DOUBLE


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.lists(
        st.tuples(
            st.sampled_from(["```", "````", "~~~", "~~~~~"]),
            st.sampled_from(["", "python", "text", "python a=b"]),
            st.sampled_from(["", "  "]),
            st.lists(st.sampled_from(["x = 1", "", "    y", "s = '```'", "``", "~~"]), min_size=1, max_size=4),
        ),
        max_size=4,
    )
)
def test_well_formed_markdown_gives_the_blocks_that_a_markdown_parser_finds(blocks):
    text = "".join(
        "Next:\n\n" + prefixed("\n".join([fence + info, *lines, fence]) + "\n", indent)
        for fence, info, indent, lines in blocks
    )
    parsed = [(each.info.partition(" ")[0], each.content) for each in MarkdownIt().parse(text) if each.type == "fence"]
    assert [(block.language, block.code) for block in code_blocks(text)] == parsed


@pytest.mark.parametrize(
    "loop",
    ["```", "```\n", "``` ", "```python\n", "~~~ ", "~~~\n", "\n", " ", "> ", "'", '"""\\', "def ", "= ", "9"],
)
def test_the_program_is_found_after_a_long_loop(loop):
    """A search that is quadratic in these 100 kB would not end."""
    noise = loop * (100_000 // len(loop))
    assert chosen(f"{noise}.\n\n```python\n{SCRIPT}", STDIN) == SCRIPT
    final_program(f"```python\n{noise}", CALLS)


def test_thousands_of_blocks_may_build_on_each_other():
    steps = "".join(fenced(f"def f{n}(): return f{n - 1}\n") for n in range(1, 2000))
    names = {}
    exec(chosen(steps + fenced("def double(x): return f1999\n"), CALLS), names)
    assert names["f2"]() is names["f1"]


def test_only_the_names_that_a_program_lacks_are_imported():
    own = "from math import gcd\nimport re\nnp = 1\nprint(gcd(4, np), re.I, pow(2, 3, 5), M)"
    assert imports_for_program(own) == ""
    names = {}
    exec(imports_for_program("print(inf, Counter, sub, bisect(a, 1), datetime.date, time.time, random())"), names)
    assert {name: getattr(value, "__module__", None) for name, value in names.items() if name != "__builtins__"} == {
        "Counter": "collections",
        "bisect": "_bisect",
        "sub": "_operator",
        **dict.fromkeys(["inf", "datetime", "time", "random"]),
    }
    assert (callable(names["random"]), callable(names["time"]), callable(names["datetime"])) == (True, False, False)
