"""The code reward: 1 if a response's program passes every test, else 0."""

import ast
import json
import math
import re
import secrets
import textwrap
from typing import Any

from megatron_rl.config.reward import SandboxConfig
from megatron_rl.data.code_tests import CodeTests, is_python
from megatron_rl.data.markup import after_thinking
from megatron_rl.sandbox.sandbox import Sandbox, check_compiler, inside_source
from rollout.textfile import JSON

_FENCE = re.compile(r"(?:^([ \t]*))?```[ \t]*([\w+#]*)[ \t]*\n(.*?)(?:^[ \t]*```|```[ \t]*$|\Z)", re.S | re.M)
_TAGS = {"python": ("python", "python3", "py"), "cpp": ("cpp", "c++", "cc", "cxx")}
_LOOKS_LIKE_CPP = re.compile(r"^\s*#\s*include\s*<|\bint\s+main\s*\(", re.MULTILINE)
_READS_INPUT = re.compile(r"\b(?:input|stdin|cin|scanf|getchar|open\(0)")
_DECIMAL = re.compile(r"[-+]?(\d+\.\d*|\.\d+)([eE][-+]?\d+)?")
_TOLERANCE = 1e-6


def code_reward(response: str, tests: CodeTests, config: SandboxConfig) -> float:
    language, code = final_program(response, tests)
    if not tests.cases or not code.strip() or tests.language not in (None, language):
        return 0.0
    if language == "cpp":
        check_compiler(config.model_dump_json())
    with Sandbox(config) as sandbox:
        if tests.kind == "stdin":
            return float(_passes_by_stdin(sandbox, language, code, tests))
        return float(_passes_in_harness(sandbox, code, tests))


def final_program(response: str, tests: CodeTests) -> tuple[str, str]:
    """The language and the code of the last fenced block, passing over those that only show how to use it."""
    text = re.sub(r"</?answer>", "\n", after_thinking(response) or "").replace("\r\n", "\n")
    blocks = [
        (tag.lower(), re.sub(f"(?m)^{indent}", "", code) if indent else code)
        for indent, tag, code in _FENCE.findall(text)
    ]
    tagged = [block for block in blocks if any(block[0] in tags for tags in _TAGS.values())]
    blocks = tagged or [block for block in blocks if not block[0]] or [("", text)]
    needed = _READS_INPUT if tests.kind == "stdin" else _definition_of_tested(tests)
    last = max((number for number, (_, code) in enumerate(blocks) if needed.search(code)), default=len(blocks) - 1)
    tag, code = blocks[last]
    if tag in _TAGS["cpp"] or (not tag and _LOOKS_LIKE_CPP.search(code)):
        return "cpp", code
    whole = "".join(_definitions(earlier) for _, earlier in blocks[:last]) + code
    return "python", whole if not code[:1].isspace() and is_python(whole) else code


def _definition_of_tested(tests: CodeTests) -> re.Pattern[str]:
    """A pattern that finds the definition of a function or class that the tests call."""
    names = re.findall(r"\w+", tests.function or " ".join(re.findall(r"(\w+)\(", "".join(tests.cases))))
    return re.compile(rf"\b(?:def|class)\s+(?:{'|'.join(set(names))})\b")


def _definitions(code: str) -> str:
    """The imports, functions and classes of an earlier block, which a later block may use."""
    kept = (ast.Import, ast.ImportFrom, ast.FunctionDef, ast.ClassDef)
    nodes = ast.parse(code).body if is_python(code) else []
    # An earlier sketch's import of something that is not there must not fail the program.
    return "".join(
        f"try:\n{textwrap.indent(ast.unparse(n), ' ')}\nexcept Exception: pass\n" for n in nodes if isinstance(n, kept)
    )


def _passes_by_stdin(sandbox: Sandbox, language: str, code: str, tests: CodeTests) -> bool:
    if language == "cpp" and not sandbox.compile(code).succeeded:
        return False
    for given, expected in tests.cases:
        run = sandbox.compiled(given) if language == "cpp" else sandbox.python(code, given)
        words = run.output.split()
        wanted = expected.split()
        if not (run.succeeded and len(words) == len(wanted) and all(map(_same_word, words, wanted))):
            return False
    return True


def _same_word(word: str, expected: str) -> bool:
    if word == expected or not _DECIMAL.fullmatch(expected):
        return word == expected
    try:
        return _close(float(word), float(expected))
    except ValueError:
        return False


def _close(value: float, expected: float) -> bool:
    return math.isclose(value, expected, rel_tol=_TOLERANCE, abs_tol=_TOLERANCE)


def _passes_in_harness(sandbox: Sandbox, code: str, tests: CodeTests) -> bool:
    """Runs calls or assertions in the harness. The token that it echoes proves that the program did not exit early."""
    is_call = tests.kind == "call"
    token = secrets.token_hex(16)
    cases = [arguments for arguments, _ in tests.cases] if is_call else tests.cases
    job = {
        "kind": tests.kind,
        "code": _complete_program(tests.before, code),
        "cases": cases,
        "token": token,
        "function": tests.function,
        "setup": tests.setup,
    }
    run = sandbox.python(inside_source("harness"), json.dumps(job))
    try:
        echoed, results = JSON.decode(run.output)
    except (ValueError, TypeError, RecursionError):
        return False
    if not run.succeeded or echoed != token:
        return False
    if not is_call:
        return results is True
    expected = [result for _, result in tests.cases]
    # APPS and TACO wrap each result of some problems in a list.
    return _same_value(results, expected) or _same_value([[result] for result in results], expected)


def _complete_program(before: str, code: str) -> str:
    """Joins the prompt's code and the response's, which may continue the prompt's function or write it anew."""
    head = before.rstrip("\n") + "\n" if before else ""
    ways = [head + code, head + textwrap.indent(code, "    "), textwrap.dedent(code)]
    return next(filter(is_python, ways), code)


def _same_value(value: Any, expected: Any) -> bool:
    if isinstance(expected, list) and isinstance(value, list):
        return len(value) == len(expected) and all(map(_same_value, value, expected))
    if isinstance(expected, dict) and isinstance(value, dict):
        return value.keys() == expected.keys() and all(_same_value(value[key], expected[key]) for key in value)
    is_inexact = isinstance(expected, float) and isinstance(value, int | float) and abs(value) < 1e308
    return _close(value, expected) if is_inexact else bool(value == expected)
