"""Parses and compares formulas with math-verify, within a limit on processor time.

Its libraries take a second to import, so each function imports them itself: most answers are plain numbers.
"""

# ruff: noqa: RUF001 - the signs are meant.

import logging
import re
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any

from megatron_rl.rewards.notation import Rewrites, rewritten

CPU_SECONDS = 5
_TINY = 0.01
_COMMANDS = {"×": "times", "·": "cdot", "⋅": "cdot", "÷": "div", "±": "pm", "∞": "infty", "∪": "cup", "∈": "in"}
_COMMANDS |= {"≤": "le", "⩽": "le", "≥": "ge", "⩾": "ge", "≠": "ne", "∅": "emptyset"}
_FOR_THE_PARSER: Rewrites = [
    (f"[{''.join(_COMMANDS)}]", lambda sign: f"\\{_COMMANDS[sign[0]]} "),
    (r"\\(?:boxed|fbox)(?![a-z])", ""),
    (r"\\([lg]eq)slant", r"\\\1"),
    (r"(?:\\Gamma|Γ)(?! ?(?:\\left)?\()", r"\\text{capitalGamma}"),  # The parser takes both gammas for one constant.
    (r"(?<=\d) ?(?:\\q?quad|\\ ) ?(?=\d)", " "),
    (r"\\varnothing", r"\\emptyset"),
    (r"(?<![\\a-z])sqrt\(([^()]*)\)", r"\\sqrt{\1}"),
    (r"(?<![\\A-Za-z])(pi|sin|cos|tan|ln|log|exp)(?![A-Za-z])", r"\\\1"),
    (r"\*\*", "^"),
    # The parser would take 2(3) for the mixed number 2 + 3.
    (r"(?<![\w^{.])(\d++) ?(?=(?:\\left)?\((?:\d|\\[dt]?frac))", r"\1\\cdot "),
    # A set that is given by a condition is that condition.
    (r"^(?:\\left)?\\\{ *[a-z] *(?:\\in *\\mathbb\{R\} *)?(?:\||\\mid|:)(.*?)(?:\\right)?\\\}$", r"\1"),
]
_OR = re.compile(r",? ?\\text\{ *or *\}|,? or |\\lor|\\vee")
_BETWEEN_EQUATIONS = re.compile(r"(?:,? ?\\(?:lor|vee|land|wedge|q?quad|\\|text\{ *(?:or|and) *\}) ?,?)+")
_PRIMED = re.compile(r"(\w?)[})]?('+)")
_PRIMED_NAME = re.compile(r"^(?=[^=]*')[^-+=,]*=")
_CAPITAL = re.compile(r"[A-Z][a-z]*_.*|Delta|Theta|Lambda|Xi|Sigma|Upsilon|Phi|Psi|Omega")


class TooSlow(BaseException):
    """A formula took too long, as a tower of powers does. It is no Exception, which math-verify would swallow."""


def equivalent(reference: str, answer: str) -> bool:
    """Whether two formulas mean the same. Raises `TooSlow`."""
    from math_verify import verify

    if ("=" in reference) != ("=" in answer):  # Against a bare value, "f'(x) =" only names the result.
        reference = _PRIMED_NAME.sub("", reference)
        answer = _PRIMED_NAME.sub("", answer)
    if sorted(_PRIMED.findall(reference)) != sorted(_PRIMED.findall(answer)):  # The parser drops primes.
        return False
    with _cpu_limit():
        expected = _parse(reference)
        given = _parse(answer)
        if (is_same := _same_equation(expected, given)) is not None:
            return is_same
        is_equal = verify(expected, given, allow_set_relation_comp=True, timeout_seconds=None)
        return bool(is_equal) and not _tiny_and_different(expected, given)


def evaluate(formula: str) -> float | None:
    """The value of a constant formula. Raises `TooSlow`."""
    with _cpu_limit(), suppress(TypeError, ValueError, OverflowError):
        parsed = _parse(formula)
        return None if isinstance(parsed, str) else float(parsed)
    return None


def canonical(formula: str) -> str:
    """The formula with its terms in a fixed order. Raises `TooSlow`."""
    with _cpu_limit():
        return str(_parse(formula))


@lru_cache(maxsize=4096)
def _parse(latex: str) -> Any:
    """The formula as a SymPy object, or as normalized text if it cannot be parsed.

    This calls math-verify's parser directly, since its own `parse` takes M for m, and 2ab for 2 with a unit.
    """
    import sympy  # type: ignore[import-untyped]
    from latex2sympy2_extended import NormalizationConfig, normalize_latex  # type: ignore[import-untyped]
    from latex2sympy2_extended.latex2sympy2 import ConversionConfig, latex2sympy  # type: ignore[import-untyped]

    latex = rewritten(latex.strip(), _FOR_THE_PARSER)
    if len(conditions := _OR.split(latex)) > 1 and all(re.search(r"[<>]|\\[lg]eq?\b", each) for each in conditions):
        with suppress(Exception):
            return sympy.Or(*map(_parse, conditions)).as_set()
    if "\\begin" not in latex and all("=" in each for each in _BETWEEN_EQUATIONS.split(latex)):
        latex = _BETWEEN_EQUATIONS.sub(", ", latex)  # The parser would keep only the last.
    if re.fullmatch(r"[-\d. ]+", latex):  # The parser would add up "3 4".
        latex = re.sub(r"(?<=\d) +(?=\d)", ", ", latex)
    latex = normalize_latex(latex, NormalizationConfig(malformed_operators=True, nits=True, boxed="none"))
    conversion = ConversionConfig(lowercase_symbols=False)
    try:
        parsed = latex2sympy(latex, is_real=True, normalization_config=None, conversion_config=conversion)
    except Exception:  # The parser raises nothing narrower.
        working, _, result = latex.rpartition("=")
        return _parse(result) if "=" in working and not re.search("[,;]", latex) else latex
    with suppress(Exception):  # A pair is read as an interval, whose ends must stay real.
        return _with_symbols_corrected(parsed, "I" in latex)
    return parsed


def _with_symbols_corrected(parsed: Any, has_capital_i: bool) -> Any:
    """Makes i the imaginary unit and I a variable, and renames capitals, which math-verify would take for lower case.

    A list remembers its written order, which SymPy's cache does not see. So `subs`, which is cached, would give a list
    the order of an earlier answer.
    """
    import sympy

    if members := getattr(parsed, "_unsorted_args", None):
        return type(parsed)(*(_with_symbols_corrected(member, has_capital_i) for member in members))
    symbols = {symbol.name: symbol for symbol in parsed.free_symbols}
    changes = {
        symbols[name]: sympy.Symbol(f"capital {name}", real=True) for name in filter(_CAPITAL.fullmatch, symbols)
    }
    if "i" in symbols:
        changes[symbols["i"]] = sympy.I
    if has_capital_i:
        changes[sympy.I] = sympy.Symbol("I", real=True)
    return parsed.xreplace(changes)


def _same_equation(first: Any, second: Any) -> bool | None:
    """Compares two equations in one variable, or returns None for anything else.

    math-verify would compare their real roots, and so take x^2 + 1 = 0 for x^2 + 2 = 0, and x + 3 = 8 for x = 5.
    """
    import sympy

    if not (isinstance(first, sympy.Eq) and isinstance(second, sympy.Eq)) or len(first.free_symbols) != 1:
        return None
    if first.lhs.is_Symbol and not first.rhs.free_symbols:
        sides_with_variables = [side for side in second.args if side.free_symbols]
        return None if sides_with_variables == [first.lhs] else False
    with suppress(Exception):  # A side may be a set or a matrix.
        ratio = sympy.simplify((first.lhs - first.rhs) / (second.lhs - second.rhs))
        return bool(ratio.is_number and ratio.is_finite and ratio.is_nonzero)
    return None


def _tiny_and_different(first: Any, second: Any) -> bool:
    """Whether two formulas have small values that differ, though math-verify's rounding makes them equal."""
    import sympy

    if isinstance(first, sympy.Eq) != isinstance(second, sympy.Eq):
        return _tiny_and_different(getattr(first, "rhs", first), getattr(second, "rhs", second))
    if isinstance(first, sympy.MatrixBase) and isinstance(second, sympy.MatrixBase):
        return any(map(_tiny_and_different, first, second))
    if not isinstance(first, sympy.Expr) or not isinstance(second, sympy.Expr):
        return type(first) is type(second) and any(
            map(_tiny_and_different, getattr(first, "args", ()), getattr(second, "args", ()))
        )
    variables = sorted(first.free_symbols | second.free_symbols, key=str)
    point = {variable: sympy.Rational(8 + number, 7) for number, variable in enumerate(variables)}
    try:
        first, second = (each.subs(point).evalf() for each in (first, second))  # Floats would underflow.
        larger = max(abs(first), abs(second))
        return bool(larger < _TINY and abs(first - second) > larger / 1000)
    except (TypeError, ValueError, OverflowError, AttributeError):
        return False


@contextmanager
def _cpu_limit() -> Iterator[None]:
    """Raises `TooSlow` at the limit, which is on processor time so that a busy machine changes no score."""
    import math_verify  # noqa: F401 - an import must not be cut short

    def give_up(*_: object) -> None:
        raise TooSlow

    logging.getLogger("math_verify").setLevel(logging.ERROR)
    signal.signal(signal.SIGPROF, give_up)
    try:
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        yield
    except (MemoryError, RecursionError):
        raise TooSlow from None
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
