"""Picks the one program that a response offers. Whether it passes the tests plays no part in the choice."""

import ast
import builtins
import re
import textwrap
from collections.abc import Iterator

from megatron_rl.data.code_blocks import CodeBlock, code_blocks
from megatron_rl.data.code_tests import LONG_NUMBER, CodeTests, is_python, parse_python
from megatron_rl.rewards.provided_names import is_provided, names_for_tests, names_in

_LOOKS_LIKE_CPP = re.compile(r"^[ \t]*+#[ \t]*+include\s*+<|\bint\s++main\s*+\(", re.MULTILINE)
_COMMENT_OR_STRING = {
    "python": re.compile(
        r"""
        \#[^\n]*+ | ^>>>[^\n]*+
        | (?P<formatted>\b(?i:r?f|fr))? (?:
            (?P<quotes>\"""|''') .*? (?:(?P=quotes)|\Z)
            | (?P<string> "(?:\\.|[^"\\\n])*+"? | '(?:\\.|[^'\\\n])*+'? )
        )
        """,
        re.DOTALL | re.MULTILINE | re.VERBOSE,
    ),
    # In 1'000, the quote starts nothing.
    "cpp": re.compile(
        r"""//[^\n]*+ | /\*.*?(?:\*/|\Z) | (?P<string> "(?:\\.|[^"\\\n])*+"? | '(?:\\.|[^'\\\n])' )""",
        re.DOTALL | re.VERBOSE,
    ),
}
# An example may have a variable `input`, or assign to `sys.stdin`. Neither reads anything.
_READS_INPUT = re.compile(
    r"\binput\s*+\(|(?:=\s*+|iter\(|map\()input\b|\b(?:stdin|fileinput|cin|scanf\w*|getchar\w*)\b(?!\s*+=)"
    r"|\b(?:open|read)\(0"
)
_PRINTS = re.compile(r"\b(?:print|stdout|cout|printf|puts)\b")
_RETURNS = re.compile(r"\breturn\b")
_ANY_CODE = re.compile(r"\S")


def final_program(answer: str, tests: CodeTests) -> CodeBlock | None:
    """The last block that does the task, so that examples and notes on usage after it are passed over."""
    text = re.sub(r"</?answer>", "\n", answer).replace("\r\n", "\n")
    blocks = [block for block in code_blocks(text) if block.code.strip()]
    tagged = [block for block in blocks if block.language in ("python", "cpp")]
    untagged = [_with_language(block.code) for block in blocks if not block.language]
    groups = [tagged, untagged, list(_unfenced(text, tests))]
    if tests.language:
        in_language = [[block for block in group if block.language == tests.language] for group in groups]
        groups = in_language if any(in_language) else groups
    tested = _tested_names(tests)
    signs = [_READS_INPUT, _PRINTS] if tests.kind == "stdin" else [_definition_of(tested), _RETURNS]
    for sign in (*signs, _ANY_CODE):
        for group in groups:
            for number, block in reversed(list(enumerate(group))):
                if sign.search(_bare(block)):
                    return _with_definitions(block, group[:number], tested)
    return None


def complete_program(before: str, code: str) -> str:
    """Joins the prompt's code and the response's, which may continue the prompt's function or write it anew."""
    head = before.rstrip("\n") + "\n" if before else ""
    ways = [head + code, head + textwrap.indent(code, "    "), textwrap.dedent(code)]
    return next(filter(is_python, ways), code)


def _with_language(code: str) -> CodeBlock:
    return CodeBlock("cpp" if _LOOKS_LIKE_CPP.search(code) else "python", code)


def _unfenced(text: str, tests: CodeTests) -> Iterator[CodeBlock]:
    """The text before the first fence, if it is a program. The prompt may have opened its block."""
    for code in dict.fromkeys([text.partition("```")[0], text]):
        block = _with_language(code)
        if is_python(complete_program(tests.before, code)) or (block.language == "cpp" and "```" not in code):
            yield block


def _tested_names(tests: CodeTests) -> set[str]:
    if tests.function or tests.kind != "assert":
        return set(re.findall(r"\w+", tests.function))
    return set(names_for_tests(tests.source, "").tested or re.findall(r"\b(\w++)\(", tests.source))


def _definition_of(names: set[str]) -> re.Pattern[str]:
    either = "|".join(sorted(names))
    return re.compile(rf"\b(?:def|class)\s++(?:{either})\b|^(?:{either})\s*+=\s*+lambda\b", re.MULTILINE)


def _bare(block: CodeBlock) -> str:
    """The code without its comments and strings, but for the parts of a string through which it reads its input."""

    def code_in(found: re.Match[str]) -> str:
        if found.groupdict().get("formatted"):
            return " ".join(["", *re.findall(r"\{[^{}]*+", found[0]), ""])
        return " ".join(["", *re.findall(r"input\(|/stdin", found["string"] or ""), ""])

    return _COMMENT_OR_STRING[block.language].sub(code_in, block.code)


def _with_definitions(block: CodeBlock, earlier: list[CodeBlock], tested: set[str]) -> CodeBlock:
    """Adds what a Python block takes from earlier blocks. The rest of them, such as a first attempt, is left out."""
    own = parse_python(block.code) if earlier and block.language == "python" else None
    if own is None:
        return block
    sources = [each.code for each in earlier if not LONG_NUMBER.search(each.code)]
    definitions = [node for source in sources for node in parse_python(source) or [] if _is_definition(node)]
    uses = [names_in([node]) for node in definitions]
    latest = {name: number for number, names in enumerate(uses) for name in names.defined}
    final = names_in(own)
    pending = list((final.needed | tested) - final.defined)
    kept = set[int]()
    unknown = final.needed - final.bound
    while pending:
        number = latest.get(pending.pop())
        if number is not None and number not in kept:
            kept.add(number)
            pending += uses[number].needed - final.defined
            unknown |= uses[number].needed - uses[number].bound
    if not all(name in latest or name in final.defined or is_provided(name) for name in unknown):
        kept |= {number for number, names in enumerate(uses) if "*" in names.defined}
    try:
        whole = "".join(_as_text(definitions[number]) for number in sorted(kept)) + block.code
    except RecursionError:
        return block
    return block._replace(code=whole) if is_python(whole) else block


def _is_definition(node: ast.stmt) -> bool:
    """Whether a statement only defines something. An assignment that calls a function might read the input."""
    if isinstance(node, ast.Assign):
        replaces_builtin = any(hasattr(builtins, name) for name in names_in([node]).defined)
        return not replaces_builtin and not any(isinstance(each, ast.Call) for each in ast.walk(node))
    return isinstance(node, ast.Import | ast.ImportFrom | ast.FunctionDef | ast.ClassDef)


def _as_text(definition: ast.stmt) -> str:
    # An earlier sketch's use of something that is not there must not fail the program.
    return f"try:\n{textwrap.indent(ast.unparse(definition), '    ')}\nexcept Exception:\n    pass\n"
