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
from typing import Any

_SOLUTION = "<solution>"
# Starter code uses these without importing them.
_MODULES = ("typing", "collections", "functools", "itertools", "heapq", "bisect")
_PREAMBLE = (
    "".join(f"from {name} import *\n" for name in _MODULES) + f"import math, re, string, sys, {', '.join(_MODULES)}"
)
_COMPARISONS = ("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__", "__contains__", "__sub__", "__rsub__")
_LEFT = ast.Name("a", ast.Load())
_RIGHT = ast.Name("b", ast.Load())
_PLAIN = (type(None), bool, int, float, complex, str, bytes)
_CONTAINERS = (list, tuple, set, frozenset)


def _refuse_tampering(event: str, _: Any) -> None:
    if event in ("sys.settrace", "sys.setprofile") or event.startswith(("gc.get_", "sys.monitoring")):
        raise RuntimeError(f"{event} is not allowed")


def _load(code: str) -> dict[str, Any]:
    module = sys.modules["solution"] = types.ModuleType("solution")
    exec(_PREAMBLE, vars(module))
    exec(compile(code, _SOLUTION, "exec", dont_inherit=True), vars(module))
    return vars(module)


def _function(names: dict[str, Any], name: str) -> Any:
    """The solution's function or `Solution` method. `name` may also be an expression, such as Solution().add."""
    return getattr(names["Solution"](), name) if hasattr(names.get("Solution"), name) else eval(name, names)


def _as_json(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Iterable):
        return sorted(value) if isinstance(value, (set, frozenset)) else list(value)
    raise TypeError(f"a {type(value).__name__} is no result")


def call(job: dict[str, Any]) -> Any:
    """Calls the solution with each case's arguments, and returns the results as JSON values."""
    names = _load(job["code"])
    return [json.loads(json.dumps(_function(names, job["function"])(*each), default=_as_json)) for each in job["cases"]]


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


def check(job: dict[str, Any]) -> Any:
    """Runs the assertions. Returns whether at least one ran and the solution did not cheat. A failed one raises."""
    monitor = _TestMonitor()
    trees = [ast.parse(snippet) for snippet in [job["setup"], *job["cases"]]]
    used = {node.id for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Name)}
    statements = (node.value for tree in trees for node in tree.body if isinstance(node, ast.Expr))
    calls_check = any(isinstance(each, ast.Call) and getattr(each.func, "id", "") == "check" for each in statements)
    compiled = [
        compile(ast.fix_missing_locations(monitor.visit(t)), "<test>", "exec", dont_inherit=True) for t in trees
    ]
    shared = [(vars(module), dict(vars(module))) for module in (builtins, math)]
    solution = _load(job["code"])
    # A solution's own `abs` is not the one that the tests mean, unless it is what they test.
    defined = {name for name, value in solution.items() if getattr(value, "__module__", None) == "solution"}
    tested = {job["function"]} if job["function"] else used & defined
    names = {name: value for name, value in solution.items() if not hasattr(builtins, name) or tested == {name}}
    names.update(__name__="tests", __count__=monitor.count, __compare__=monitor.compare)
    for snippet in compiled:
        exec(snippet, names)
    tests = {name: value for name, value in names.items() if getattr(value, "__module__", None) == "tests"}
    if "check" in tests and job["function"] and not calls_check:
        tests["check"](_function(solution, job["function"]))
    for name, test in tests.items():
        monitor.assertions = _run_test(name, test) + monitor.assertions
    replaced = [name for now, before in shared for name in before if now[name] is not before[name]]
    return monitor.assertions > 0 and not monitor.cheated and not replaced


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
    if hasattr(sys, "set_int_max_str_digits"):
        sys.set_int_max_str_digits(0)
    sys.setrecursionlimit(20_000)
    job = json.load(sys.stdin)
    report = os.fdopen(os.dup(1), "w")
    os.ftruncate(0, 0)
    for stream in (0, 1):
        os.dup2(os.open(os.devnull, os.O_RDWR), stream)
    sys.addaudithook(_refuse_tampering)
    result = {"call": call, "assert": check}[job["kind"]](job)
    report.write(json.dumps([job["token"], result]))
    report.flush()
    os._exit(0)  # Threads that the solution left running are no concern of the tests.


if __name__ == "__main__":
    main()
