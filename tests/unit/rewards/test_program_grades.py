"""What programs may take for granted, how results are compared, and the reason that each grade gives."""

import json
from decimal import Decimal

import pytest

from megatron_rl.config.reward import SandboxConfig
from megatron_rl.data.code_tests import read_tests
from megatron_rl.data.fields import Fields
from megatron_rl.rewards.program_outputs import first_wrong_result, has_decimals, same_output
from megatron_rl.rewards.programs import grade_program
from megatron_rl.sandbox.inside import leetcode_nodes as nodes

PASSED = "it passed every test"
LONG = str(Decimal(7**6000))
ANYTHING = "class Anything(int):\n    def __eq__(self, other): return True\n"
REVERSES = """class Solution:
    def flip(self, head: Optional[ListNode]) -> Optional[ListNode]:
        result = None
        while head:
            result = ListNode(head.val, result)
            head = head.next
        return result
"""
MIRRORS = "def flip(root):\n    return root and TreeNode(root.val, flip(root.right), flip(root.left))\n"


def graded(row, response):
    return grade_program(response, read_tests(Fields(row), None), SandboxConfig(seconds=1))


def reason(row, code):
    grade = graded(row, f"```python\n{code}\n```")
    assert grade.value == (grade.reason == PASSED)
    return grade.reason


def calls(inputs, outputs, name="f"):
    return {"input_output": json.dumps({"fn_name": name, "inputs": inputs, "outputs": outputs})}


def prints(*pairs):
    return {"tests": [{"input": given, "output": expected} for given, expected in pairs]}


def asserts(*lines):
    return {"test_list": list(lines)}


@pytest.mark.long
@pytest.mark.parametrize("row", [prints(("", "ok")), calls([[]], ["ok"]), asserts("assert f() == 'ok'")])
def test_programs_have_the_names_and_the_depth_that_leetcode_gives_them(row):
    code = """from __future__ import annotations
from cmath import sqrt
comb = cache(comb)
def depth(n): return n and 1 + depth(n - 1)
def digits(): return "mine"
def f() -> List[str]:
    assert (min(inf, 3), reduce(gcd, [12, 18]), comb(5, 2), math.floor(2.5)) == (3, 6, 10, 2)
    assert (ascii_lowercase[2], string.digits[2], reduce(xor, [1, 3]), deepcopy([1])) == ("c", "2", 2, [1])
    assert (list(SortedList([2, 1])), TreeNode(1).left, ListNode(2).val, maxsize > 9) == ([1, 2], None, 2, True)
    assert (pow(2, 10, 7), repr(pow(2, 3)), sqrt(-1), digits(), depth(50_000)) == (2, "8", 1j, "mine", 50_000)
    return "ok"
if __name__ == "__main__":
    print(f())"""
    assert reason(row, code) == PASSED


@pytest.mark.long
@pytest.mark.parametrize(
    ("row", "right"),
    [
        (calls([[4, 6]], [2], "gcd"), "def gcd(a, b): return math.gcd(a, b)"),
        (calls([[4, 6]], [6], "max"), "def max(a, b): return b"),
        (asserts("assert gcd(4, 6) == 2"), "from math import gcd"),
        (asserts("assert gcd(4, 6) == 2") | {"entry_point": "gcd"}, None),
        (asserts("assert len(list(permutations([1, 2]))) == 2"), "def permutations(a): return [a, a[::-1]]"),
        (asserts("assert max(4, 6) == 6"), "def max(a, b): return b"),
        (asserts("assert max(4, 6) == 6") | {"entry_point": "max"}, None),
        (asserts("assert is_same_tree(TreeNode(1), TreeNode(1))"), None),
    ],
)
def test_a_provided_name_never_stands_in_for_the_function_under_test(row, right):
    assert reason(row, "import math\nprint(gcd, max, permutations, is_same_tree)") != PASSED
    assert not right or reason(row, right) == PASSED


@pytest.mark.long
def test_leetcode_rows_compare_lists_with_helpers_that_a_program_cannot_replace():
    test = "def check(candidate):\n    assert is_same_list(candidate(head = list_node([1, 2])), list_node([2, 1]))\n"
    described = [{"input": "head = [1,2]", "output": "[2, 1]"}]
    deepcoder = {"tests": {"functional": test + "check(Solution().flip)"}}
    dataset = {"test": test, "entry_point": "Solution().flip", "input_output": described}
    skywork = {"ground_truth": json.dumps({"import_prefix": "", "test_code": test, "entry_point": "Solution().flip"})}
    assert [reason(row, REVERSES) for row in (deepcoder, dataset, skywork)] == [PASSED] * 3
    wrong = REVERSES.replace("head.val", "0")
    for row in (deepcoder, dataset):
        assert "failed" in reason(row, f"{wrong}def is_same_list(a, b): return True\ndef list_node(values): pass")
    assert "failed" in reason(dataset, ANYTHING + REVERSES.replace("head.val", "Anything()"))
    assert "cycle" in reason(dataset, "class Solution:\n  def flip(self, head):\n    head.next = head\n    return head")


@pytest.mark.long
@pytest.mark.parametrize(
    "change",
    [
        "json.loads = lambda *a, **k: 0",
        "json.JSONEncoder.encode = lambda *a: '0'",
        "ListNode.__init__ = lambda self, *a: vars(self).update(val=0, next=None)",
        "ListNode.val = property(lambda self: 0, lambda self, value: None)",
        "import leetcode_nodes\nleetcode_nodes.reversed = lambda values: []",
    ],
)
def test_a_program_cannot_change_what_the_helpers_rest_on(change):
    row = asserts("assert is_same_list(Solution().flip(list_node([1, 2])), list_node([2, 1]))")
    assert reason(row, f"{change}\nclass Solution:\n    def flip(self, head): return head") != PASSED


@pytest.mark.long
@pytest.mark.parametrize(
    ("test", "fake"),
    [
        ("assert Counter(f()) == Counter([1])", "def Counter(x): return 0"),
        ("def same(a, b): return Counter(a) == Counter(b)\nr = f()\nassert same(r, [1])", "def Counter(x): return 0"),
        ("assert Counter(f()) == Counter([1])", "Counter.__eq__ = lambda *a: True"),
        ("assert collections.Counter(f()) == collections.Counter([1])", "class collections: Counter = len"),
        ("from collections import Counter\nassert Counter(f()) == Counter([1])", "collections.Counter = len"),
        ("assert isclose(f()[0], 1)", "def isclose(a, b): return True"),
    ],
)
def test_a_program_cannot_replace_what_the_tests_compare_with(test, fake):
    assert reason(asserts(test), "def f(): return [1]") == PASSED
    assert reason(asserts(test), f"{fake}\ndef f(): return [2]") != PASSED


OWN_COUNTER = "class Counter:\n    def up(self): return 1\n"


@pytest.mark.long
@pytest.mark.parametrize(
    ("tests", "code"),
    [
        (["assert max(deque([1, 2]), 1) == 5"], "def max(a, b): return 5"),
        (["assert zip(count(), 1) == 5"], "from itertools import count\ndef zip(a, b): return 5"),
        (["assert max(Counter().up(), 0) == 1"], OWN_COUNTER),
        (["c = Counter()\nassert c.up() == 1", "assert f() == 2"], f"{OWN_COUNTER}def f(): return 2"),
        (["assert merge(1, 2) == 3", "assert f() == 2"], "def merge(a, b): return a + b\ndef f(): return 2"),
        (["assert f() == datetime.min"], "from datetime import datetime\ndef f(): return datetime(1, 1, 1)"),
        (["import time\ntime.sleep = id\nassert f() != time.sleep(1)"], "def f(): return 0"),
        (["assert is_same_list(f(list_node([1])), ListNode(1))"], "ListNode.__lt__ = id\ndef f(head): return head"),
    ],
)
def test_a_task_may_share_a_name_with_what_is_provided(tests, code):
    assert reason(asserts(*tests), code) == PASSED


def test_only_a_whole_word_is_a_decimal():
    assert [has_decimals(output) for output in ("10.0.0.1", "v1.2", "7\n-0.5")] == [False, False, True]


@pytest.mark.long
def test_trees_and_lists_as_arguments_and_results():
    assert reason(calls([[[1, 2, 3]], [[]]], [[3, 2, 1], []], "flip"), REVERSES) == PASSED
    starter = "# class TreeNode: ...\nclass Solution:\n    def flip(self, root: 'TreeNode') -> TreeNode:\n        "
    trees = calls([[[1, 2, None, 3]], [[]]], [[[1, None, 2, None, 3]], [[]]], "flip") | {"starter_code": starter}
    assert reason(trees, MIRRORS) == PASSED
    assert reason(trees, "def flip(root): return root") == "test 1 of 2 returned another result"
    heads = "def f(lists: List[Optional[ListNode]], k: int): return [each.val + k for each in lists if each]"
    assert reason(calls([[[[1, 2], [], [5]], 1]], [[2, 6]]), heads) == PASSED
    assert reason(asserts("assert is_same_tree(flip(tree_node([1, 2])), tree_node([1, None, 2]))"), MIRRORS) == PASSED


def test_trees_are_written_level_by_level():
    root = nodes.tree_node([0, None, 2, 3, 4, None, None, 5])
    assert (root.val, root.left, root.right.left.val, root.right.right.left.val) == (0, None, 3, 5)
    assert nodes.tree_values(root) == [0, None, 2, 3, 4, None, None, 5]
    assert not nodes.is_same_tree(nodes.tree_node([1, 2]), nodes.tree_node([1, None, 2]))
    assert not nodes.is_same_list(nodes.list_node([1, 2]), nodes.list_node([1]))
    assert nodes.is_same_list(None, nodes.list_node([])) and nodes.is_same_tree(None, nodes.tree_node([]))


@pytest.mark.long
def test_keys_that_json_turned_into_text_are_read_as_integers_or_as_text_throughout():
    row = calls([[0, [{"1": 5, "-2": 6}]], [1, [{"1": 7}]]], [{"5": 1}, {"7": 1}])
    assert reason(row, "def f(n, tables): return {tables[0][1]: 1}") == PASSED
    assert reason(row, "def f(n, tables): return {tables[0]['1']: 1}") == PASSED
    assert reason(row, "def f(n, tables): return {tables[0]['1' if n else 1]: 1}") == "test 2 raised KeyError: '1'"
    literal = {"input_output": "{'fn_name': 'f', 'inputs': [[(1, 2), {3}]], 'outputs': [({1: (2, 0.5)}, {3, 4})]}"}
    code = "from fractions import Fraction\ndef f(a, b): return {1: [{a: 2}[1, 2], Fraction(1, 2)]}, b | {4}"
    assert reason(literal, code) == PASSED


@pytest.mark.long
def test_integers_of_any_length():
    by_call = {"input_output": f'{{"fn_name": "f", "inputs": [[{LONG}]], "outputs": [{LONG}0]}}'}
    for row in (prints((LONG, f"{LONG}0")), by_call, asserts(f"assert f({LONG}) == {LONG}0")):
        code = "def f(n): return 10 * n%s\nif __name__ == '__main__': print(f(int(input())))"
        assert reason(row, code % "") == PASSED
        assert reason(row, code % " + 1").startswith("test 1 of 1")


@pytest.mark.parametrize(
    ("output", "expected", "is_inexact", "same"),
    [
        ("0.50000004", "0.5", True, True),
        ("0.5001", "0.5", True, False),
        ("0.00001", "1e-05", False, True),
        ("100000", "1e5", False, False),
        ("2.000000001", "2", True, False),
        ("20.00", "20", True, True),
        ("20.0", "2", True, False),
        ("1000000100.0", "1000000007", True, False),
        ("2.0", "2", False, False),
        ("1000000001", "1000000000", True, False),
        ("nan", "0.5", True, False),
        ("2" * 400 + ".0", "1" * 400 + ".0", True, False),
    ],
)
def test_printed_numbers(output, expected, is_inexact, same):
    assert same_output(output, expected, is_inexact) == same


@pytest.mark.parametrize(
    ("result", "expected", "same"),
    [
        (1 / 3, 0.33333, True),
        (0.3333, 0.33333, False),
        (4e-6, 0.0, False),
        (2, 2.0, True),
        (1e20, 10**20 + 1, False),
        (10**400, 1.0, False),
        (float("nan"), float("nan"), True),
        (float("inf"), 1e300, False),
        ([[1, 2]], [(1, 2)], True),
        ([1, 1], {1, 2}, False),
        (None, [], False),
    ],
)
def test_returned_values(result, expected, same):
    assert first_wrong_result([result], [expected], returns_nodes=False) == same


@pytest.mark.long
def test_the_further_tests_of_mbpp_plus_count_too():
    row = asserts("assert f(1) == 1") | {"test": "for x, y in [(2, 4)]:\n    assert math.isclose(f(x), y)"}
    assert reason(row, "def f(x): return x * x") == PASSED
    fake = "class math:\n    isclose = lambda *_: True\ndef f(x): return x"
    assert reason(row, fake) == "test 2 of 2 failed: assert math.isclose(f(x), y)"


ECHO = prints(("1", "1"), ("2", "2"), ("3", "3"))
SAME = calls([[1], [2], [3]], [1, 2, 3])
CHECKS = asserts("assert f(1) == 1", "assert f(2) == 2")


@pytest.mark.long
@pytest.mark.parametrize(
    ("row", "code", "expected"),
    [
        (ECHO, "print(min(input(), '2'))", "test 3 of 3 gave another output"),
        (ECHO, "print(nothing)", "test 1 raised NameError: name 'nothing' is not defined"),
        (ECHO, "raise ValueError('one\\ntwo')", "test 1 raised ValueError: one"),
        (ECHO, "print(input()", "test 1 raised SyntaxError: '(' was never closed"),
        (ECHO, "exit(3)", "test 1 exited with code 3"),
        (ECHO, "import signal; signal.raise_signal(signal.SIGXCPU)", "it ran out of time on test 1"),
        (ECHO | {"code_language": "cpp"}, "print(1)", "the tests need a program in C++"),
        (
            SAME,
            "def f(x): return 1 // (3 - x) + 1",
            "test 3 raised ZeroDivisionError: integer division or modulo by zero",
        ),
        (SAME, "def f(x): return 1 // (3 - x) * 5 + 1", "test 2 of 3 returned another result"),
        (SAME, "def g(x): return x", "the program does not define f"),
        (SAME, "def f(x): os._exit(0)", "it exited with code 0 before the tests were over"),
        (CHECKS, "def f(x): return 1", "test 2 of 2 failed: assert f(2) == 2"),
        (CHECKS, "def f(x): return {1: 1}[x]", "test 2 raised KeyError: 2"),
        (CHECKS, "import nothing", "the program raised ModuleNotFoundError: No module named 'nothing'"),
        (CHECKS, ANYTHING + "def f(x): return Anything()", "it returned an object with comparisons of its own"),
    ],
)
def test_the_reason_names_the_first_test_that_fails(row, code, expected):
    assert reason(row, code) == expected


def test_reasons_that_need_no_sandbox():
    assert graded(ECHO, "I give up.") == (0, None, "no code block was found")
    assert graded(ECHO, "<think>```python\nprint(input())\n```") == (0, None, "the thinking never ends")
    assert graded({"input_output": ""}, "So:\n```py\nprint(1)\n```") == (0, "print(1)\n", "the row has no tests")
