"""Finds the fenced code blocks of a response, in time that is linear in its length.

A Markdown parser would miss many. Models open a fence at the end of a sentence, close it on a line of code, or leave it
open.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

# No part can match a stretch of text in two ways, and the bound on a fence's length keeps a row of backticks linear.
_OPENING = re.compile(
    r"""
    (?P<inline>```[^`\n]++`{3,9}+(?![\w+]++\n))
    | (?:^(?P<indent>[ \t>]*+))? (?P<fence>`{3,9}+|(?(indent)~{3,9}+|(?!))) (?P<info>[^`\n]*+) \n
    """,
    re.MULTILINE | re.VERBOSE,
)
_LANGUAGES = {
    "python": re.compile(r"python\d?|py3?|pypy3?"),
    "cpp": re.compile(r"(?:cpp|c\+\+)\d*|cc|cxx"),
    "markdown": re.compile(r"markdown|md"),
}


class CodeBlock(NamedTuple):
    """A fenced block, without the indentation of its fence."""

    language: str
    """`python`, `cpp`, whatever else the fence names, or "" if it names nothing."""
    code: str
    end: int | None = None
    """Where the closing fence ends in the text, or None if the block is never closed."""


def code_blocks(text: str) -> Iterator[CodeBlock]:
    at = 0
    while opening := _OPENING.search(text, at):
        at = opening.end()
        if not _opens_block(opening):
            continue
        language = _language(opening["info"])
        closing = _closing_fence(opening, language)
        code = _without_indent(text[at : closing.start() if closing else None], opening["indent"] or "")
        yield CodeBlock(language, code, closing.end() if closing else None)
        if not closing:
            return
        # A fence that names a language ends a block that was left open, and starts the next.
        following = _OPENING.match(text, closing.start())
        at = closing.start() if following and _language(following["info"] or "") in _LANGUAGES else closing.end()


def _closing_fence(opening: re.Match[str], language: str) -> re.Match[str] | None:
    """A program also ends at a fence that is shorter than its first, unless that is inside a triple-quoted string."""
    text = opening.string
    fence = opening["fence"]
    if language in ("python", "cpp", ""):
        closing = _fences(fence[:3], language).search(text, opening.end())
        if not closing or not any(text.count(quotes, opening.end(), closing.start()) % 2 for quotes in ('"""', "'''")):
            return closing
    return _fences(fence, language).search(text, opening.end())


def _fences(shortest: str, language: str) -> re.Pattern[str]:
    fence = f"{shortest}{shortest[0]}{{0,6}}+"
    ways = [rf"^[ \t>]*+{fence}", rf"{fence}[ \t]*+$"]
    if language not in _LANGUAGES:  # A stray fence must not hide the programs after it.
        ways.append(r"^(?=[ \t>]*+```(?:py|cpp|c\+\+))")
    return re.compile("|".join(ways), re.MULTILINE)


def _opens_block(opening: re.Match[str]) -> bool:
    if opening["inline"]:
        return False
    language = _language(opening["info"])
    if language in _LANGUAGES:
        return language != "markdown"  # The blocks inside it are the ones that count.
    if opening["indent"] is None:  # Within a line, more than a word after the fence is a sentence about fences.
        return len(opening["info"].split()) <= 1
    underlines_heading = opening["fence"][0] == "~" and not language and _follows_word(opening)
    return not underlines_heading


def _follows_word(opening: re.Match[str]) -> bool:
    """Whether the line before the fence ends in a letter or a digit."""
    return opening.start() > 1 and opening.string[opening.start() - 2].isalnum()


def _language(info: str) -> str:
    """The language that a fence names, as in `python`, `{.python}`, `python title=a.py` or `a.py`."""
    words = re.findall(r"[\w+#]+", info.lower())
    if not words:
        return ""
    names = [words[0], words[-1]] if f".{words[-1]}" in info.lower() else words[:1]
    known = (language for name in names for language, pattern in _LANGUAGES.items() if pattern.fullmatch(name))
    return next(known, words[0])


def _without_indent(code: str, indent: str) -> str:
    if not indent or not code.lstrip("\n").startswith(indent):
        return code
    return "\n".join("" if line == indent.rstrip() else line.removeprefix(indent) for line in code.split("\n"))
