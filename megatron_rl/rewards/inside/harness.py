"""Loads a solution, and calls it or runs assertions on it. Its report is its only output."""

from __future__ import annotations

import ast
import builtins
import json
import os
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

_SOLUTION = "<solution>"
# Starter code uses these without importing them.
_PREAMBLE = "import bisect, collections, functools, heapq, itertools, math, re, string, sys\nfrom typing import *"
_COMPARISONS = ("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__", "__contains__")
_PLAIN = (type(None), bool, int, float, complex, str, bytes)
_CONTAINERS = (list, tuple, set, frozenset)


def _refuse_tampering(event: str, _: Any) -> None:
    if event in ("sys.settrace", "sys.setprofile") or event.startswith(("gc.get_", "sys.monitoring")):
        raise RuntimeError(f"{event} is not allowed")


def _load(code: str) -> dict[str, Any]:
    module = sys.modules["solution"] = types.ModuleType("solution")
    original = dict(vars(builtins))
    exec(_PREAMBLE, vars(module))
    exec(compile(code, _SOLUTION, "exec", dont_inherit=True), vars(module))
    builtins.__dict__.update(original)
    return vars(module)


def _function(names: dict[str, Any], name: str) -> Any:
    return names[name] if name in names else getattr(names["Solution"](), name)


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Iterable):
        return sorted(value) if isinstance(value, (set, frozenset)) else list(value)
    raise TypeError(f"a {type(value).__name__} is no result")


def call(job: dict[str, Any]) -> Any:
    names = _load(job["code"])
    return [json.loads(json.dumps(_function(names, job["function"])(*each), default=_plain)) for each in job["cases"]]


def _objects(value: Any, seen: set[int]) -> Iterator[Any]:
    """All in it that is not plain data."""
    if type(value) in _PLAIN or id(value) in seen:
        return
    seen.add(id(value))
    if type(value) not in (*_CONTAINERS, dict):
        yield value
    if isinstance(value, (*_CONTAINERS, Mapping)):
        for member in [*value.keys(), *value.values()] if isinstance(value, Mapping) else value:
            yield from _objects(member, seen)


def _compares_its_own_way(value: Any) -> bool:
    own = [kind for kind in type(value).__mro__ if kind.__module__ == "solution"]
    methods = [getattr(getattr(type(value), name, None), "__code__", None) for name in _COMPARISONS]
    from_solution = any(code and code.co_filename == _SOLUTION for code in methods)
    return from_solution or any(name in vars(kind) for kind in own for name in _COMPARISONS)


class _Evidence(ast.NodeTransformer):
    """Rewrites tests to count their assertions, and to refuse results that only claim to be equal."""

    def __init__(self) -> None:
        self.assertions, self.cheated = 0, False

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        self.generic_visit(node)
        node.test = ast.Call(ast.Name("__count__", ast.Load()), [node.test], [])
        return node

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        if len(node.ops) > 1 or isinstance(node.ops[0], (ast.Is, ast.IsNot)):
            return node
        # The operands are evaluated once, and looked at together.
        plain = ast.parse("lambda a, b: a == b", mode="eval").body
        assert isinstance(plain, ast.Lambda) and isinstance(plain.body, ast.Compare)
        plain.body.ops = node.ops
        return ast.Call(ast.Name("__compare__", ast.Load()), [plain, node.left, node.comparators[0]], [])

    def count(self, outcome: Any) -> Any:
        self.assertions += 1
        return outcome

    def compare(self, comparison: Any, left: Any, right: Any) -> Any:
        sides = [list(_objects(side, set())) for side in (left, right)]
        for own, other in (sides, sides[::-1]):
            kinds = set(map(type, other))
            for value in (each for each in own if type(each) not in kinds):
                self.cheated |= _compares_its_own_way(value) or (value == object()) is True
        return comparison(left, right)


def check(job: dict[str, Any]) -> Any:
    evidence, trees = _Evidence(), [ast.parse(piece) for piece in [job["setup"], *job["cases"]]]
    used = {node.id for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Name)}
    pieces = [compile(ast.fix_missing_locations(evidence.visit(t)), "<test>", "exec", dont_inherit=True) for t in trees]
    solution = _load(job["code"])
    # A solution's own `abs` is not the one that the tests mean, unless it is what they test.
    tested = {job["function"]} if job["function"] else used & solution.keys()
    shadows = {name for name in solution if hasattr(builtins, name) and tested != {name}}
    names = {name: value for name, value in solution.items() if name not in shadows}
    names.update(__name__="tests", __count__=evidence.count, __compare__=evidence.compare)
    for piece in pieces:
        exec(piece, names)
    tests = {name: value for name, value in names.items() if getattr(value, "__module__", None) == "tests"}
    if "check" in tests and job["function"] and not evidence.assertions:
        tests["check"](_function(solution, job["function"]))
    for name, test in tests.items():
        if isinstance(test, type) and hasattr(test, "assertEqual"):
            import unittest

            suite = unittest.defaultTestLoader.loadTestsFromTestCase(test)
            evidence.assertions += suite.countTestCases()
            suite.debug()
        elif name.startswith("test") and isinstance(test, types.FunctionType) and not test.__code__.co_argcount:
            test()
    return evidence.assertions > 0 and not evidence.cheated


def main() -> None:
    if hasattr(sys, "set_int_max_str_digits"):
        sys.set_int_max_str_digits(0)
    sys.setrecursionlimit(20_000)
    job, report = json.load(sys.stdin), os.fdopen(os.dup(1), "w")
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
