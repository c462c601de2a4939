"""The names that programs and tests may use without importing them, as on LeetCode and in the data sets' harnesses.

Only the names that a program uses are imported, since importing all would take longer than most programs run.
"""

import ast
import builtins
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache, lru_cache
from importlib import import_module
from typing import NamedTuple

from megatron_rl.data.code_tests import parse_python

NODES_MODULE = "leetcode_nodes"
# Tests get the names in these modules too. A function of the others, such as `gcd` or `add`, is often the task.
_FOR_TESTS = ("typing", "collections", "functools", "itertools", "heapq", "bisect")
_ALSO_FOR_TESTS = ("isclose", "deepcopy")
# Tests pass a result through these builtins, so they are not the task if something else can be.
_AROUND_RESULTS = {
    *("abs", "all", "any", "dict", "isinstance", "len", "list", "next", "range", "round", "set", "sorted", "str"),
    "tuple",
}
# Where two have a name, the later one's is meant, as in LiveCodeBench: `sub` is that of `operator`.
_WITH_MEMBERS = (
    *("string", "re", "datetime", "copy", "math", "random", "statistics", "operator", "io", "sys", "json"),
    *_FOR_TESTS,
)
_MODULES = (*_WITH_MEMBERS, "fractions", "os", "time", "pytest", "sortedcontainers")
_NODE_BUILDERS = {"list_node", "tree_node"}
_NODE_COMPARISONS = {"is_same_list", "is_same_tree"}
_OTHER_MEMBERS = {
    NODES_MODULE: ("ListNode", "TreeNode", *_NODE_BUILDERS, *_NODE_COMPARISONS),
    "sortedcontainers": ("SortedDict", "SortedKeyList", "SortedList", "SortedSet"),
    "os.path": ("commonprefix",),
    "time": ("time",),
}
_FROM_SOLUTION = re.compile(r"\b(?:from solution import \(?\s*+|solution\.)(\w++(?:,\s*+\w++)*+)")


@dataclass
class Names:
    """How a piece of Python uses names. Scopes are not told apart, so `needed` may also hold local variables."""

    needed: set[str] = field(default_factory=set)
    """Read before the top level defines them."""
    defined: set[str] = field(default_factory=set)
    """Defined at the top level."""
    bound: set[str] = field(default_factory=set)
    """Defined anywhere."""
    dotted: set[str] = field(default_factory=set)
    """Followed by a dot somewhere, as a module is."""


class AssertionNames(NamedTuple):
    """Where the names that assertions use come from."""

    imports: str
    tested: list[str]
    """The names that only the solution can define. Empty if the task is to write a function such as `max` anew."""
    reserved: list[str]
    """The imported names that the solution's own do not replace, since the tests judge with them."""


def names_in(statements: Iterable[ast.stmt]) -> Names:
    names = Names()
    for statement in statements:
        read = set[str]()
        bound = set[str]()
        for node in ast.walk(statement):
            match node:
                case ast.Name(name, ast.Load()):
                    read.add(name)
                case ast.Attribute(ast.Name(name)):
                    names.dotted.add(name)
                case ast.Name(name) | ast.arg(name) | ast.FunctionDef(name) | ast.ClassDef(name):
                    bound.add(name)
                case ast.ExceptHandler(name=str(name)):
                    bound.add(name)
                case ast.alias(name, other_name):
                    bound.add(other_name or name.partition(".")[0])
        names.bound |= bound
        names.needed |= read - names.defined
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            names.defined.add(statement.name)
        elif isinstance(statement, ast.Import | ast.ImportFrom | ast.Assign | ast.AnnAssign):
            names.defined |= bound
    return names


def is_provided(name: str) -> bool:
    return hasattr(builtins, name) or name in _members() or name in _MODULES


def imports_for_program(code: str) -> str:
    """The imports that a program leaves out. They run first, so its own imports and definitions win."""
    names = names_in(parse_python(code) or [])
    return _imports(names.needed, names.dotted)


@lru_cache(maxsize=16)  # A group's responses share their tests, which can be long.
def names_for_tests(source: str, function: str) -> AssertionNames:
    """What the assertions in `source` get. They never get the function under test, or no program would be needed."""
    statements = parse_python(source) or []
    names = names_in(statements)
    unbound = names.needed - names.bound
    free = {name for name in unbound if not hasattr(builtins, name)}
    has_entry_point = bool(function) or bool(free & {"Solution", *_NODE_BUILDERS})
    helpers = _NODE_BUILDERS | _NODE_COMPARISONS if has_entry_point else set()
    always = {name for name in free if name in ("inf", "nan") or (name in names.dotted and name in (*_MODULES, "np"))}
    usual = {name for name in free if _members().get(name) in _FOR_TESTS or name in _ALSO_FOR_TESTS}
    given = always | usual | (free & {"ListNode", "TreeNode", *helpers})
    imported = re.findall(r"\w+", " ".join(_FROM_SOLUTION.findall(source)))
    tested = set(re.findall(r"^\w+", function)) or (free - given).union(imported)
    if not tested and not (usual and unbound - free - _AROUND_RESULTS):  # Then a provided name is under test.
        tested = free - always
    given -= tested
    # A program may have its own node classes, or a class `Set`. `datetime` may be the class that it imports.
    reserved = {name for name in given - {"ListNode", "TreeNode", "datetime"} if _members().get(name) != "typing"}
    if tested and usual and not function:
        reserved -= usual & _used_apart_from(tested, statements, names.bound)
    return AssertionNames(_imports(given, names.dotted), sorted(tested), sorted(reserved))


def _used_apart_from(tested: set[str], statements: list[ast.stmt], variables: set[str]) -> set[str]:
    """The names in statements that no variable links to the tested names. There, `merge` is a second task."""
    apart = [names.needed | names.bound for names in (names_in([statement]) for statement in statements)]
    linked = tested
    while reached := [names for names in apart if names & linked]:
        apart = [names for names in apart if not names & linked]
        linked = set[str]().union(*reached) & variables
    return set[str]().union(*apart)


def _imports(names: set[str], dotted: set[str]) -> str:
    statements = []
    for name in sorted(names):
        if name == "np" and name in dotted:
            statements.append("import numpy as np")
        elif name in _MODULES and (name in dotted or name not in _members()):  # `bisect.bisect` or `bisect(...)`.
            statements.append(f"import {name}")
        elif name in _members():
            statements.append(f"from {_members()[name]} import {name}")
    # The sandbox's Python may be older than this one, or have other packages.
    return "".join(f"try: {statement}\nexcept ImportError: pass\n" for statement in statements)


@cache
def _members() -> dict[str, str]:
    """The module of each provided name. No builtin is replaced: `pow` takes a modulus, and `math.pow` does not."""
    members: dict[str, str] = {}
    for module in map(import_module, _WITH_MEMBERS):
        members |= dict.fromkeys(getattr(module, "__all__", dir(module)), module.__name__)
    for module_name, names in _OTHER_MEMBERS.items():
        members |= dict.fromkeys(names, module_name)
    # A capital such as `M` is a program's own constant, and not a flag of `re`.
    return {
        name: module for name, module in members.items() if not (hasattr(builtins, name) or re.match("_|[A-Z]$", name))
    }
