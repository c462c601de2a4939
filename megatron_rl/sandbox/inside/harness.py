"""Loads a solution, and calls it or runs assertions on it. Its report is its only output."""

from __future__ import annotations

import ast
import builtins
import json
import math
import os
import re
import sys
import types
from collections.abc import Iterable, Iterator, Mapping

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_SOLUTION = "<solution>"
_TEST = "<test>"
_NODES = "leetcode_nodes"
_COMPARISONS = ("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__", "__contains__", "__sub__", "__rsub__")
# Programs may add others to the node classes. One that keeps nodes in a heap adds `__lt__`.
_NODE_ATTRIBUTES = ("__new__", "__init__", "__getattribute__", "__setattr__", "val", "next", "left", "right")
_LEFT = ast.Name("a", ast.Load())
_RIGHT = ast.Name("b", ast.Load())
_PLAIN = (type(None), bool, int, float, complex, str, bytes)
_CONTAINERS = (list, tuple, set, frozenset)


class _Failure(Exception):
    """Says why the solution fails, where no exception of its own does."""


def _refuse_tampering(event: str, _: Any) -> None:
    if event in ("sys.settrace", "sys.setprofile") or event.startswith(("gc.get_", "sys.monitoring")):
        raise RuntimeError(f"{event} is not allowed")


def _provided(imports: str) -> dict[str, Any]:
    """The builtins and the imported names. They stay out of a module's own names, which show what it defines."""
    names = dict(vars(builtins))
    exec(imports, {}, names)
    return names


def _load(job: dict[str, Any]) -> dict[str, Any]:
    module = sys.modules["solution"] = types.ModuleType("solution")
    vars(module)["__builtins__"] = _provided(job["imports"])
    try:
        exec(compile(job["code"], _SOLUTION, "exec", dont_inherit=True), vars(module))
    except BaseException as error:
        raise _Failure(f"the program raised {_summary(error)}") from None
    return vars(module)


def _summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"[:500].rstrip(": ")


def _function(names: dict[str, Any], name: str) -> Any:
    """The solution's function or `Solution` method. `name` may also be an expression, such as Solution().add."""
    if hasattr(names.get("Solution"), name):
        return getattr(names["Solution"](), name)
    if re.split(r"\W", name)[0] not in names:
        raise _Failure(f"the program does not define {name}")
    return eval(name, names)


def _as_json(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "val"):
        nodes = __import__(_NODES)
        return nodes.tree_values(value) if hasattr(value, "left") else nodes.list_values(value)
    if hasattr(value, "as_integer_ratio"):  # A Fraction or a Decimal.
        return int(value) if value == int(value) else float(value)
    if isinstance(value, Iterable):
        return sorted(value) if isinstance(value, (set, frozenset)) else list(value)
    raise TypeError(f"a {type(value).__name__} is no result")


def _as_argument(value: Any, annotation: str) -> Any:
    """Builds the tree or linked list that a list stands for, if the parameter's annotation names one."""
    kind = re.search(r"\b(Tree|List)Node\b", annotation)
    if not kind or not isinstance(value, list):
        return value
    nodes = __import__(_NODES)
    build = nodes.tree_node if kind[1] == "Tree" else nodes.list_node
    return list(map(build, value)) if re.search(r"\b[Ll]ist\[", annotation) else build(value)


def call(job: dict[str, Any], report: dict[str, Any]) -> None:
    """Calls the solution with each case's arguments, and reports the results as JSON values."""
    import pickle

    cases = pickle.loads(bytes.fromhex(job["arguments"]))
    annotations = dict(enumerate(job["parameters"]))
    results = report["results"] = []
    names = _load(job)
    for number, case in enumerate(cases, 1):
        try:
            arguments = [_as_argument(each, annotations.get(index, "")) for index, each in enumerate(case)]
            result = _function(names, job["function"])(*arguments)
            results.append(json.loads(json.dumps(result, default=_as_json)))
        except _Failure:
            raise
        except BaseException as error:
            raise _Failure(f"test {number} raised {_summary(error)}") from None


def _objects(value: Any, seen: set[int]) -> Iterator[Any]:
    """Yields every object in `value` that is not plain data."""
    if type(value) in _PLAIN or id(value) in seen:
        return
    seen.add(id(value))
    if type(value) not in (*_CONTAINERS, dict):
        yield value
    if isinstance(value, (*_CONTAINERS, Mapping)):
        for member in [*value.keys(), *value.values()] if isinstance(value, Mapping) else value:
            yield from _objects(member, seen)


def _overrides_comparison(value: Any) -> bool:
    """Whether the solution defines how this value compares or subtracts."""
    own = [kind for kind in type(value).__mro__ if kind.__module__ == "solution"]
    methods = [getattr(getattr(type(value), name, None), "__code__", None) for name in _COMPARISONS]
    from_solution = any(code and code.co_filename == _SOLUTION for code in methods)
    return from_solution or any(name in vars(kind) for kind in own for name in _COMPARISONS)


class _TestMonitor(ast.NodeTransformer):
    """Rewrites tests to count their assertions, and to refuse results that only claim to be equal."""

    def __init__(self) -> None:
        self.assertions = 0
        self.cheated = False

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        self.generic_visit(node)
        node.test = ast.Call(ast.Name("__count__", ast.Load()), [node.test], [])
        return node

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        if len(node.ops) > 1 or isinstance(node.ops[0], (ast.Is, ast.IsNot)):
            return node
        return self._guarded(ast.Compare(_LEFT, node.ops, [_RIGHT]), node.left, node.comparators[0])

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        is_a_distance = isinstance(node.op, ast.Sub)
        return self._guarded(ast.BinOp(_LEFT, node.op, _RIGHT), node.left, node.right) if is_a_distance else node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        plain = len(node.args) > 1 and not any(isinstance(each, ast.Starred) for each in node.args)
        if plain and re.fullmatch(r"assert\w*(Equal|In|Less|Greater)", getattr(node.func, "attr", "")):
            pair = self._guarded(ast.Tuple([_LEFT, _RIGHT], ast.Load()), *node.args[:2])
            node.args[:2] = [ast.Starred(pair, ast.Load())]
        return node

    def _guarded(self, operation: ast.expr, left: ast.expr, right: ast.expr) -> ast.expr:
        """Sends an operation through `compare`, which sees both operands, each evaluated once."""
        function = ast.parse("lambda a, b: 0", mode="eval").body
        assert isinstance(function, ast.Lambda)
        function.body = operation
        return ast.Call(ast.Name("__compare__", ast.Load()), [function, left, right], [])

    def count(self, outcome: Any) -> Any:
        self.assertions += 1
        return outcome

    def compare(self, comparison: Any, left: Any, right: Any) -> Any:
        sides = [list(_objects(side, set())) for side in (left, right)]
        for own, other in (sides, sides[::-1]):
            kinds = set(map(type, other))
            for value in own:
                if type(value) not in kinds and (_overrides_comparison(value) or (value == object()) is True):
                    self.cheated = True
        return comparison(left, right)


def check(job: dict[str, Any], report: dict[str, Any]) -> None:
    """Runs the assertions. Raises unless all hold, at least one ran, and the solution did not cheat."""
    monitor = _TestMonitor()
    snippets = [job["setup"], *job["cases"]]
    trees = [ast.parse(snippet) for snippet in snippets]
    statements = (node.value for tree in trees for node in tree.body if isinstance(node, ast.Expr))
    calls_check = any(isinstance(each, ast.Call) and getattr(each.func, "id", "") == "check" for each in statements)
    compiled = [
        compile(ast.fix_missing_locations(monitor.visit(tree)), f"{_TEST}{number}", "exec", dont_inherit=True)
        for number, tree in enumerate(trees)
    ]
    provided = _provided(job["names"]["imports"])
    used = _used_by_tests([ast.parse(job["names"]["imports"]), *trees])
    shared = [(vars(owner), name, vars(owner).get(name)) for owner, names in used for name in names]
    solution = _load(job)
    names = _names_for_tests(solution, job)
    names.update(__name__="tests", __builtins__=provided, __count__=monitor.count, __compare__=monitor.compare)
    try:
        for snippet in compiled:
            exec(snippet, names)
        tests = {name: value for name, value in names.items() if getattr(value, "__module__", None) == "tests"}
        if "check" in tests and job["function"] and not calls_check:
            tests["check"](_function(solution, job["function"]))
        for name, test in tests.items():
            monitor.assertions = _run_test(name, test) + monitor.assertions
    except _Failure:
        raise
    except BaseException as error:
        raise _Failure(_failed_test(error, snippets)) from None
    if monitor.cheated:
        raise _Failure("it returned an object with comparisons of its own")
    if any(now.get(name) is not before for now, name, before in shared):
        raise _Failure("it replaced a function that the tests use")
    if not monitor.assertions:
        raise _Failure("no assertion ran")


def _used_by_tests(trees: list[ast.Module]) -> Iterator[tuple[Any, Iterable[str]]]:
    """Yields each module and class that the tests judge with, and the names in it that a solution must not change."""
    modules: set[str] = set()
    named: set[str] = set()
    assigned: set[str] = set()
    for node in (node for tree in trees for node in ast.walk(tree)):
        if isinstance(node, ast.Import):
            modules.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module:
            modules.add(node.module)
            named.update(alias.name for alias in node.names)
        elif isinstance(node, ast.Attribute):
            (named if isinstance(node.ctx, ast.Load) else assigned).add(node.attr)
    for module in filter(None, map(_imported, modules)):
        members = {name: vars(module)[name] for name in named - assigned if callable(vars(module).get(name))}
        yield module, members
        for kind in (value for value in members.values() if isinstance(value, type)):
            yield kind, [name for name, value in vars(kind).items() if callable(value)]
    nodes = sys.modules.get(_NODES)
    for module in filter(None, (builtins, math, nodes)):
        yield module, [*vars(module), *vars(builtins)]
    if nodes:
        yield nodes.ListNode, _NODE_ATTRIBUTES
        yield nodes.TreeNode, _NODE_ATTRIBUTES


def _imported(name: str) -> types.ModuleType | None:
    try:
        __import__(name)
    except ImportError:  # `solution` is not there yet.
        return None
    return sys.modules[name]


def _names_for_tests(solution: dict[str, Any], job: dict[str, Any]) -> dict[str, Any]:
    """The solution's names. Its own `abs` is not the one that the tests mean, unless it is what they test."""
    tested = set(job["names"]["tested"])
    reserved = set(job["names"]["reserved"])
    if not tested:
        # The tests call only functions that Python has too, so the task is to write one of them anew.
        defined = solution.keys() & re.findall(r"\b(\w+)\(", "\n".join(job["cases"]))
        tested = defined - reserved or defined
        if not tested:
            raise _Failure("the program defines nothing that the tests call")
    elif job["function"] and hasattr(builtins, job["function"]):
        _function(solution, job["function"])  # Raises if the builtin would be tested in its place.
    hidden = {*vars(builtins), *(reserved - tested)}
    return {name: value for name, value in solution.items() if name not in hidden or tested == {name}}


def _failed_test(error: BaseException, snippets: list[str]) -> str:
    """Names the test in which `error` was raised, and for a failed assertion quotes its line."""
    number = 1
    line = ""
    traceback = error.__traceback__
    while traceback:
        file = traceback.tb_frame.f_code.co_filename
        if file.startswith(_TEST):
            number = int(file[len(_TEST) :])
            line = snippets[number].split("\n")[traceback.tb_lineno - 1].strip()
        traceback = traceback.tb_next
    if not number:
        return f"the tests' setup raised {_summary(error)}"
    if not isinstance(error, AssertionError):
        return f"test {number} raised {_summary(error)}"
    return f"test {number} of {len(snippets) - 1} failed: {line[:500]}"


def _run_test(name: str, test: Any) -> int:
    """Runs `test` if pytest would collect it. Returns the number of unittest cases, whose assertions go uncounted."""
    if isinstance(test, type) and hasattr(test, "assertEqual"):
        import unittest

        suite = unittest.defaultTestLoader.loadTestsFromTestCase(test)
        cases = suite.countTestCases()
        suite.debug()
        return cases
    if isinstance(test, type) and name.startswith("Test"):
        for method in (each for each in dir(test) if each.startswith("test")):
            instance = test()
            getattr(instance, "setup_method", lambda: None)()
            getattr(instance, method)()
    elif isinstance(test, types.FunctionType) and name.startswith("test_" if test.__code__.co_argcount else "test"):
        test()  # One that needs a fixture fails.
    return 0


def main() -> None:
    job = json.load(sys.stdin)
    sys.setrecursionlimit(job["recursion_limit"])
    output = os.fdopen(os.dup(1), "w")
    os.ftruncate(0, 0)
    for stream in (0, 1):
        os.dup2(os.open(os.devnull, os.O_RDWR), stream)
    sys.addaudithook(_refuse_tampering)
    report: dict[str, Any] = {}
    try:
        {"call": call, "assert": check}[job["kind"]](job, report)
        failure = None
    except _Failure as error:
        failure = str(error) or "it failed"
    output.write(json.dumps({**report, "token": job["token"], "failure": failure}))
    output.flush()
    os._exit(0)  # Threads that the solution left running are no concern of the tests.


if __name__ == "__main__":
    main()
