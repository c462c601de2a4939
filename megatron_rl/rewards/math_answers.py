"""Finds a response's final answer. Earlier guesses, and lists of guesses, earn nothing.

A policy can repeat any text up to its length limit. So a pattern here that fails must do so within a bounded
distance, or before the next place where it could start. Otherwise grading takes quadratic time.
"""

# ruff: noqa: RUF001 - the characters of other scripts are meant.

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from more_itertools import last

from megatron_rl.data.markup import Box, after_thinking, answer_tags, boxes
from megatron_rl.rewards.notation import SCALES, plain_text, with_digits, with_signs
from megatron_rl.rewards.units import is_a_number, may_be_variables, unit_in_prose

ANSWER_IS = (
    r"\banswer(?: is\b:?|\W{0,2}:)"
    r"|\b(?:antwort|antwoord|respuesta|réponse|resposta|risposta|odpowiedź|ответ|cevap|jawaban"
    r"|đáp án|उत्तर|الإجابة|الجواب)"
    r"(?: (?:correcta|correcte|correta|corretta|finale?))?(?: (?:ist?|lautet|est?|é|è|adalah|là|هي|هو)\b:?|\W{0,3}:)"
    r"|(?:答案|答え|正解|정답)(?:应该?|應該?)?(?:[是为為选選は은]:?|\W{0,2}:)|答:|故[选選]:?"
)
"""A pattern for "the answer is" and "Answer:", in the languages that models most often reply in."""
# #### before a word at the start of a line is a heading.
_ANSWER_MARKER = re.compile(rf"(?<=\S )####|^####(?=[^A-Za-z\n]+$)|(?:{ANSWER_IS})\**", re.IGNORECASE | re.MULTILINE)
# Words before and after a marker that talk about the answer without giving one.
_SUPPOSING = re.compile(r"\b(?:(?:if|whether) (?:the|my|our|this)|wrong|incorrect|tempting) $", re.IGNORECASE)
_CHECKING = re.compile(r"\b(?:check|verify|confirm|test)(?:ing)? (?:the|my|our|this) $", re.IGNORECASE)
_REMARK = re.compile(
    r"\W{0,20}(?:(?:correct[ae]?|right|valid|reasonable|consistent|verified|confirmed|based|supported|richtig)\b"
    r"(?! angle)|正确|对的)"
)
_JSON_ANSWER = re.compile(
    r"""["'](?:final_)?answer["'] ?: ?"""
    r"""(?:"((?:[^"\\]|\\.){0,999})"|'([^']{0,999})'|(\[[^][]{0,999}\]|[^,{}\n]{1,99}))""",
    re.IGNORECASE,
)

_DIGITS = r"(?:\d{1,3}(?:(?:,|\{,\})\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+|,\d\d?(?![\d,]))?|\.\d+)"
_POWER = r" ?(?:\\times|\\cdot|[x*×]) ?10\^(?:\{[-+]?\d+\}|\([-+]?\d+\)|[-+]?\d+)"
_SCALE = rf" ?(?:{'|'.join(SCALES)})(?![a-z]|-[a-z])"
_TAIL = rf"(?:[eE][-+]?\d+\b|{_POWER}|\^(?:\{{[-+\w]{{1,20}}\}}|-?\d+)|[/:]\d+| \d+/\d+|{_SCALE}|(?<=\d\d\d)\.\.\.)?"
_TERM = r"(?:\d{1,20}(?:\.\d{1,20})?[a-z]{0,2}|[a-z])(?:\^\d)?"
_SUM = rf"(?<![\w.,/^])-?{_TERM}(?:(?: ?\+ ?| - ){_TERM}){{1,20}}(?![\w/^]|[.,]\d)"
# A unit's power, as in m/s^2, is no number, and neither is the 3 in "Step 3:".
_NO_NUMBER = r"[A-Za-z]\^\{?-?\d+|[A-Za-z]m[23]\b|\b(?i:step|part|case|day|week|month|year) \d{1,4}(?::(?=\d)| - )"
# A minus after an operand subtracts; it is no sign.
_NUMBER = re.compile(rf"({_SUM})|{_NO_NUMBER}|((?:(?<![\w)])-)?(?:\\?\$|[€£¥₹])?{_DIGITS}{_TAIL})", re.ASCII)
_FUNCTIONS = r"(?:sqrt|log|ln|exp|sin|cos|tan)"
_IN_WORD = r"[!-#%-~]"
_BARE = (
    rf"{_IN_WORD}{{0,40}}?(?:\\(?:[dt]?frac|sqrt|pi|overline)(?![a-z])|(?<![a-z]){_FUNCTIONS}\()"
    rf"(?:{_IN_WORD}{{0,999}}[A-Za-z\d}})])?"
)
_INLINE = r"\\\(((?:(?!\\\().){1,999}?)\\\)"
_FORMULA = re.compile(rf"\$\$?([^$\n]*[^$\s])\s*\$(?!\d)|{_INLINE}|(?<![!-<>-~])({_BARE})", re.DOTALL)
_DISPLAY = re.compile(r"\$\$(.{1,999}?)\$\$|(?<!\\)\\\[((?:(?!(?<!\\)\\\[).){1,999}?)\\\]", re.DOTALL)
_NOT_PROSE = re.compile(rf"\\(?:text|mathrm|mbox|begin|end)\w*\{{[^{{}}]*\}}|\\[A-Za-z]+|{_FUNCTIONS}\(")
# The last alternative is a letter of any script but Latin and Greek.
_PROSE = re.compile(r"[A-Za-z]{3,}|\b(?:is|in|of|to|so)\b|[^\W\x00-\u03ff]")

_JOINER = re.compile(r",? (?:and|or) ")
_SENTENCE_END = re.compile(r"(?<!\\)[!?]\**\s|(?<![\\.])\.\**\s(?![Oo]r\b(?!,? (?:equivalently|in)\b))")
_CLAUSE = re.compile(r"(?:\*\*?| ?\$|\\[)\]])?((?:\\[,;]|[^\n.,;:!?*()$]){0,80})")
# After these words, a number is not the answer.
_DENIAL = re.compile(
    r"(?:\b(?<!or )not|n't|\b(?<!no more )(?<!no less )(?<!no fewer )than|\btwice|\bhalf of|\bnicht|≠|不是) ?\**$"
)
_EXPLANATION = re.compile(
    r"\b(?:because|since)\b|, as |[,;(] ?(?:let me |to )?(?:check|verif)| \([^()=]*=[^()]*\)$|因为"
)
# A check opens a sentence, and does not say that it works out something new.
_CHECK = re.compile(
    r"(?:^|[.!] )[*# ]{0,9}(?:(?:now|let me|let's|let us|to|we can|quick|sanity) ){0,2}(?:double-)?"
    r"(?:check(?:ing)?|verify|verification|confirm)(?: (?:this|that|it|the|my|our))?(?: (?:answer|result|work))?\**[:,]"
    r"|验算|检验|验证",
    re.IGNORECASE | re.MULTILINE,
)
_CORRECTION = re.compile(
    r"\b(?:wait|wrong|mistake|but|not|no|actually|instead|so|then|thus|therefore)\b", re.IGNORECASE
)
_SPELLED_ANSWER = re.compile(r"(?:^|\b(?:is|are|equals|has|have|gets?|gives) )\**(-?\d[\d./ ]*?(?: [a-z]+)?)[.!*\s]*$")
_GUESSES = re.compile(r"\b[Oo]r\b|^\W*\d+\$?(?:, | and | to )\$?\d")
_WORKING = re.compile(r"\b(?:is|get|gives|equals|makes|but)\b|共有|等于")
_OR = re.compile(r"(?: ?[A-Za-z%]{1,12})??[\s,$(]*+or(?: maybe| perhaps| possibly)?[\s$]*")
_LISTING = re.compile(r"[\s,;$]*+(?:and\b)?[\s$]*")
_SPACING = re.compile(r"\\text|\\q?quad|\\[()\[\], ]|[{}$\s]|\b[a-z](?:_\d)? ?=")
_BETWEEN_GUESSES = re.compile(r"[,;]?(?:and|or(?:maybe|perhaps|possibly)?)?")
_LOOK_BACK = 30
_SPELLED_CHARACTERS = 200


class NoAnswerError(Exception):
    """A response has no final answer. The message says why, in a few words."""


NOT_FOUND = "no final answer was found"
SEVERAL = "it offers several answers"


class _Mention(NamedTuple):
    """A number or a formula in prose."""

    start: int
    end: int
    text: str


def final_answer(response: str, may_be_a_word: bool = False) -> str:
    """The last box, or else what follows the last marker such as "Answer:", or else the last number or formula.

    In "The answer is simple. She has 18", the word is the answer only if `may_be_a_word` is set.
    """
    text = plain_text(reply_of(response))
    if found := boxes(text):
        boxed = last_boxes(text, found)
        unit = unit_in_prose(_clause(text, found[-1].end)) if is_a_number(boxed[-_SPELLED_CHARACTERS:]) else ""
        return f"{boxed}\\text{{ {unit}}}" if unit and "\\" not in unit else boxed + unit
    text = with_signs(on_one_line(text))
    tags = answer_tags(text)
    marker = last(marker_ends(_ANSWER_MARKER, text), 0)
    if tags and tags[-1].end >= marker:
        answer = _stated_answer(last_boxes(text, tags), may_be_a_word)
    else:
        answer = _stated_answer(text[marker:], may_be_a_word) if marker else _conclusion(text)
    if not answer:
        raise NoAnswerError(NOT_FOUND)
    return answer


def reply_of(response: str) -> str:
    """The part of a response that is graded, which follows its thinking."""
    text = after_thinking(response)
    if text is None:
        raise NoAnswerError("the thinking never ends")
    return text


def on_one_line(text: str) -> str:
    """Turns display formulas into inline ones, and the answer field of JSON into a line of its own."""
    text = _JSON_ANSWER.sub(lambda field: f"\nAnswer: {field[field.lastindex or 0].replace('\\\\', '\\')}\n", text)
    return _DISPLAY.sub(lambda found: f"${' '.join((found[1] or found[2]).split())}$", text)


def marker_ends(marker: re.Pattern[str], text: str) -> Iterator[int]:
    """Where each marker ends that states an answer, unlike "check the answer:" and "the answer is correct"."""
    is_stated = False
    for found in marker.finditer(text):
        if _REMARK.match(text, found.end()) or _comes_after(_SUPPOSING, text, found.start()):
            continue
        if _comes_after(_CHECKING, text, found.start()) and (is_stated or "=" in text[found.end() : found.end() + 80]):
            continue
        is_stated = True
        yield found.end()


def last_boxes(text: str, found: list[Box]) -> str:
    """The last box's content. Boxes joined by commas, "or" or "and", or three in a row, make one answer: a list."""
    run = [found[-1]]
    is_list = False
    for box in reversed(found[:-1]):
        gap = _SPACING.sub("", text[box.end : run[-1].start])
        if not _BETWEEN_GUESSES.fullmatch(gap):
            break
        run.append(box)
        if gap or len(run) > 2:
            is_list = True
    if run[0].content is None:
        raise NoAnswerError("the last box is never closed")
    contents = [(box.content or "").strip() for box in reversed(run if is_list else run[:1])]
    if not any(contents):
        raise NoAnswerError("the final answer is empty")
    return ", ".join(dict.fromkeys(contents))


def _comes_after(words: re.Pattern[str], text: str, position: int) -> bool:
    return bool(words.search(text, max(0, position - _LOOK_BACK), position))


def _is_prose(text: str) -> bool:
    """Whether the text has words outside its formulas."""
    outside = re.sub(rf"\$[^$]+\$(?!\d)|{_INLINE}", " ", text)
    return bool(_PROSE.search(_NOT_PROSE.sub(" ", _JOINER.sub(", ", outside))))


def _stated_answer(rest: str, may_be_a_word: bool) -> str | None:
    """The answer in the text after a marker. If that text goes on to work the answer out, its end counts."""
    line = rest.strip(" *\n").partition("\n")[0]
    if rest.lstrip(" *").startswith("\n") and _is_prose(line):
        return _conclusion(rest) or line
    statement = _without_explanation(_SENTENCE_END.split(line, maxsplit=1)[0].strip(" *"))
    if not _is_prose(statement):
        formula = _JOINER.sub(", ", re.sub(r"(?<!\\)\$|\\[()]|^\*\*|\*\*(?!\d)", "", statement))
        return _right_hand_side(formula).strip() or _conclusion(rest)
    mentions = _mentions(statement)
    if not mentions:
        is_one_word = may_be_a_word and statement.isalpha() and statement.isascii()
        return _spelled_answer(statement) or (None if is_one_word else _conclusion(rest)) or statement
    if len({mention.text for mention in mentions}) == 1:
        return _with_unit(statement, mentions[0])
    if _GUESSES.search(statement):
        raise NoAnswerError(SEVERAL)
    bold = " ".join(re.findall(r"\*\*(.+?)\*\*", statement))
    if len(in_bold := _mentions(bold)) == 1:
        return _with_unit(bold, in_bold[0])
    if "=" in statement or _WORKING.search(statement):
        return _with_unit(statement, mentions[-1])
    return _conclusion(rest) if statement[0].isalpha() else _with_unit(statement, mentions[0])


def _without_explanation(sentence: str) -> str:
    """A sentence without its full stop, and without a reason or a check that follows its answer."""
    if not sentence.endswith("..."):  # A repeating decimal keeps its dots.
        sentence = sentence.rstrip(" .*")
    explanation = _EXPLANATION.search(sentence)
    if not explanation:
        return sentence
    claim = sentence[: explanation.start()].rstrip(" ,;(*")
    reason = sentence[explanation.end() :]
    # "With 3 bags, since each has 6, there are 18" goes on to its answer, and "18, since it fits, or 19" to a guess.
    goes_on = " or " in reason or (claim[:1].isupper() and ", " in reason)
    return claim if not goes_on and (re.search(r"\d", claim) or _spelled_answer(claim)) else sentence


def _spelled_answer(text: str) -> str | None:
    """The number in words that a text ends on, as in "There are twelve apples."""
    found = _SPELLED_ANSWER.search(with_digits(text.rstrip()[-_SPELLED_CHARACTERS:]))
    return found[1] if found and not re.search(r"\d", text) else None


def _right_hand_side(formula: str) -> str:
    """The result of arithmetic. An equation with letters, or a list, stays whole, since it may be the answer."""
    working, _, result = formula.lstrip("\u2248~ ").rpartition("=")
    has_letters = re.search(r"(?<![\\A-Za-z])[A-Za-z]|[<>]$", working)
    return formula if has_letters and ("=" not in working or re.search(r"=[^=]*,|[<>]", working)) else result


def _mentions(text: str) -> list[_Mention]:
    """The text's formulas and numbers, in order. Left out are a number inside a formula, and what the text denies."""
    found = []
    start = 0
    for formula in [*_FORMULA.finditer(text), None]:
        numbers = _NUMBER.finditer(text, start, formula.start() if formula else len(text))
        found += [_Mention(*number.span(), number[0]) for number in numbers if number.lastindex]
        if formula:
            found.append(_Mention(*formula.span(), _right_hand_side(formula[formula.lastindex or 0])))
            start = formula.end()
    return [mention for mention in found if not _comes_after(_DENIAL, text, mention.start)]


def _clause(text: str, start: int) -> str:
    """The words from `start` to the next punctuation mark."""
    found = _CLAUSE.match(text, start)
    return found[1].rstrip() if found else ""


def _with_unit(text: str, mention: _Mention) -> str:
    """A number in prose, with the unit or the variables that follow it. Other words are left out."""
    clause = _clause(text, mention.end)
    attached = clause.partition(" ")[0]
    if attached == "k" and "$" in mention.text:  # The question asks for thousands of dollars.
        return mention.text
    # Against the number, letters are variables whatever follows them. After a space they must end the clause.
    letters = re.split(r"[^A-Za-zα-ω]", attached)[:1] if attached else re.sub(r"[\d^{}]", " ", clause).split()
    if letters and all(letters) and all(map(may_be_variables, letters)) and not unit_in_prose(attached):
        return mention.text + (attached or clause)
    return f"{mention.text} {unit_in_prose(clause)}".strip()


def _conclusion(text: str) -> str | None:
    """The last number or formula, unless it ends a list of guesses or a check of the one before."""
    mentions = [each for each in _mentions(text) if re.search(r"\d|\\", each.text)]
    if not mentions:
        return _spelled_answer(text)
    final = _before_check(text, mentions)[-3:]
    gaps = [text[a.end : b.start] for a, b in pairwise(final) if a.text != b.text]
    is_a_list = len(gaps) == 2 and all(map(_LISTING.fullmatch, gaps))
    if is_a_list or (gaps and final[-1].text != final[-2].text and _OR.fullmatch(gaps[-1])):
        raise NoAnswerError(SEVERAL)
    return _with_unit(text, final[-1])


def _before_check(text: str, mentions: list[_Mention]) -> list[_Mention]:
    """Leaves out a closing check, which puts the result into an equation and draws no new conclusion."""
    check = last(_CHECK.finditer(text), None)
    earlier = [mention for mention in mentions if check and mention.end <= check.start() + 1]
    if not check or not earlier:
        return mentions
    checking = text[check.end() : mentions[-1].end]
    result = earlier[-1].text.rpartition("=")[2].strip("\\$ ")
    uses_result = result in re.findall(r"\d+(?:[.,]\d+)*", checking)
    ends_in_equation = "=" in text[mentions[-1].start - 3 : mentions[-1].end]
    goes_on = _CORRECTION.search(text, check.end()) or re.search(r"\d\. ", checking)
    return earlier if uses_result and ends_in_equation and not goes_on else mentions
