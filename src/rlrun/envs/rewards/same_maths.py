"""1 if the response's final answer equals the row's. This file finds that answer, and math-verify compares it."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import Any

import sympy
from math_verify import LatexExtractionConfig, parse, verify
from math_verify.errors import TimeoutException

_BOX = re.compile(r"\\(?:boxed|fbox)\b\s*")
_BRACE = re.compile(r"\\.|[{}]")
_BETWEEN_BOXES = re.compile(r"(?:[^\w=]|q?quad|text|and|or|\w(?:_\{?\w\}?)? *=)*|[^.]*\b(?:and|or)\b\W*")
_LONGEST_GAP = 48
_TAG = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)
_PHRASE = re.compile(
    r"(?i:\banswer\b(?:[^\n.:$\d]{0,40}?(?:\b(?:is|are)\b|[:\uff1a])|(?=\s+(?:\$|\\[\[(]))))"
    r"|^A:|####(?= *[-$\d])|答案[是为:\uff1a]",
    re.MULTILINE,
)
_OVERRULING = re.compile(r"final answer(?: is|:)[\s:*]*(?:[-$\d]|\\[\[(])", re.IGNORECASE)
_PROSE = re.compile(r"[A-Za-z']{2,} [A-Za-z]{2}")
_DOUBT = re.compile(r"\b(?:not|cannot|or|perhaps|maybe|than)\b|n't", re.IGNORECASE)
_NUMBER = re.compile(r"(?<![\w^{\\])-?\d+(?:[,./]\d+)*%?(?![\w^\\])")
_MATHS = re.compile(r"\$\$(.+?)\$\$|\\\[(.+?)\\\]|\\\((.+?)\\\)|(?<!\\)\$((?:\\\$|[^$\n])+)\$(?!\d)", re.DOTALL)
_LIST_WORD = re.compile(r"(?:, *)?(?:\\text\{ *(?:and|or) *\}|\b(?:and|or)\b(?![^{}]*\}))")
_WORDS = re.compile(r"(?<![\\\w])[A-Za-z]{2,},? [a-z]{2,},? [a-z]{2,}")
_LONGEST_ANSWER = 1000
_QUANTITY = re.compile(r"([^a-zA-Z]*\d[)%]?)(?: +[a-zA-Z]{2}[a-zA-Z ,'/]*)")
_PERCENT = re.compile(r"\s*(?:\\?%|\\text\{\s*(?:\\?%|percent)\s*\}|\b(?:percent(?:age)?|pct)\b)", re.IGNORECASE)
_SCIENTIFIC = re.compile(r"(?<![\w.])(\d+(?:\.\d*)?)[eE]([+-]?)0*(\d+)(?![\w.^])")
_TEXT = re.compile(r"\\(?:text(?:bf|it|rm)?|math(?:rm|bf)|mbox)\s*\{([^{}]*)\}")
_CHOICE = re.compile(r"\(?([A-J])(?:\)?|[:.)](?!.*\b(?:or|and) \(?[A-J]\b)[\s\\].*)", re.DOTALL)
_CLOCK = re.compile(r"0?(\d{1,2}:[0-5]\d(?::[0-5]\d)?)([ap]m)?")
_DATE = re.compile(r"\d{4}([-/])\d\d\1\d\d|\d\d?/\d\d?/\d{4}")


def score(response: str, answer: str | list[str]) -> float:
    """A list holds the answers that are all right."""
    answers = [_gold(str(one)) for one in (answer if isinstance(answer, list) else [answer])]
    # What a model tried while it was thinking is not its answer, even if the length limit cut the thought short.
    given = final_answer(response.rpartition("</think>")[2].partition("<think>")[0])
    try:
        return float(bool(given) and any(_is_same(gold, given) for gold in answers))
    except TimeoutException as problem:
        raise TimeoutError(f"math-verify gave up on {given[:80]!r}") from problem


def final_answer(text: str) -> str:
    """The last one that is marked as an answer, or else the whole text."""
    if tagged := _TAG.findall(text):
        text = tagged[-1]
    boxes = list(_BOX.finditer(text))
    if boxes and not _OVERRULING.search(text, boxes[-1].end()):
        return _boxed(text)
    if not (phrases := list(_PHRASE.finditer(text))):
        return _bare(text) if len(text.strip()) <= _LONGEST_ANSWER else ""
    rest = text[phrases[-1].end() :][:_LONGEST_ANSWER].lstrip(" \t\r\n*:")
    has_display = rest.startswith(("$$", "\\["))
    sentence = re.split(r"\n\s*\n" if has_display else r"\n|\.\s+(?=[A-Z<])", rest)[0]
    if not _PROSE.match(sentence) or _DOUBT.search(sentence):
        return _bare(sentence)
    # Such as "Answer: the largest n is 34", or "Answer: she began 3 hours ago".
    _, verb, predicate = sentence.rpartition(" is ")
    numbers = _NUMBER.findall(sentence)
    return _bare(predicate if verb else numbers[0] if len(numbers) == 1 else sentence)


def _gold(answer: str) -> str:
    """GSM8K's worked solutions end in `#### 72`, and MATH's hold a box."""
    final = answer.rpartition("####")[2]
    if gold := _boxed(final) if _BOX.search(final) else _bare(final):
        return gold
    raise ValueError(f"the answer {answer!r} is empty")


def _boxed(text: str) -> str:
    """The last box. With those right before it, it is a list: `71 or 72` is not 72."""
    found: list[str] = []
    until = len(text)
    for box in reversed(list(_BOX.finditer(text))):
        content, end = _argument(text, box.end())
        is_listed = 0 <= until - end <= _LONGEST_GAP and _BETWEEN_BOXES.fullmatch(text, end, until)
        if not content or (found and not is_listed):
            break
        found.insert(0, content + "%" * bool(_PERCENT.match(text[end : end + 20].lstrip("$"))))
        until = box.start()
    return ", ".join(dict.fromkeys(found))


def _argument(text: str, start: int) -> tuple[str, int]:
    """What a command takes, and where that ends. It is empty if the braces never close."""
    if not text.startswith("{", start):
        word = re.split(r"[\s$]", text[start:], maxsplit=1)[0]
        return word.rstrip("."), start + len(word)
    depth = 0
    for brace in _BRACE.finditer(text, start):
        is_stray = (
            brace[0] == "\\}" and text.find("\\{", start, brace.start()) < 0 and not text.startswith("}", brace.end())
        )
        depth += {"{": 1, "}": -1}.get(brace[0], -is_stray)
        if not depth:
            return text[start + 1 : brace.start()].strip(), brace.end()
    return "", len(text)


def _bare(text: str) -> str:
    """Without the marks of Markdown and of maths mode, and without the words after a number."""
    text = text.strip().removesuffix(".").strip("*` ").removesuffix(".").rstrip("\\ ")
    text = _MATHS.sub(lambda maths: next(filter(None, maths.groups())).strip(), text).replace("** ", " ")
    quantity = _QUANTITY.fullmatch(_PERCENT.sub("%", text))
    return quantity[1] if quantity else text


def _is_same(gold: str, given: str) -> bool:
    if (same := _is_same_text(gold, given)) is not None:
        return same
    if "." in gold and "," not in gold and re.fullmatch(r"-?\d+,\d\d?", given):
        given = given.replace(",", ".")
    # Hydra pins an antlr whose parser knows no percent sign. 35% passes for 35 and for 0.35.
    is_percentage = [bool(_PERCENT.search(one)) for one in (gold, given)]
    gold, given = _PERCENT.sub("", gold), _PERCENT.sub("", given)
    if _is_equal(gold, given):
        return True
    if is_percentage == [True, False]:
        return _is_equal(f"\\frac{{{gold}}}{{100}}", given)
    return is_percentage == [False, True] and _is_equal(gold, f"\\frac{{{given}}}{{100}}")


def _is_same_text(gold: str, given: str) -> bool | None:
    """None where they are maths. As maths, a word is a product of its letters, a time a ratio and a date a sum."""
    is_prose = _WORDS.search(_TEXT.sub("", given)) is not None
    gold, given = (_TEXT.sub(r"\1", one).strip() for one in (gold, given))
    if re.fullmatch(r"\(?[A-J]\)?", gold) and (choice := _CHOICE.fullmatch(given)):
        return choice[1] == gold.strip("()")
    tight = [re.sub(r"\s|\\[ ,!]", "", one) for one in (gold, given)]
    if tight[0] == tight[1]:
        return True
    ours, theirs = (_CLOCK.fullmatch(one.lower().replace(".", "")) for one in tight)
    if ours and theirs:
        return ours[1] == theirs[1] and len({ours[2], theirs[2]} - {None}) < 2
    if all(map(str.isalpha, tight)) and (len(tight[0]) > 2 or not tight[0].islower()) and len(tight[0]) > 1:
        return tight[0].casefold() == tight[1].casefold()
    return False if is_prose or any(map(_DATE.fullmatch, tight)) else None


def _is_equal(gold: str, given: str) -> bool:
    ours, theirs = _parsed(gold), _parsed(given)
    return any(_verified(one, other) for one in ours for other in theirs)


@lru_cache(maxsize=4096)
def _parsed(text: str) -> Any:
    text = _SCIENTIFIC.sub(r"\1 \\times 10^{\2\3}", re.sub(r"\\(?:mathrm|text)\{\s*([ei])\s*\}", r" \1", text))
    text = re.sub(r"(?<=\d) (?=\d{3}\b)", "", _LIST_WORD.sub(", ", text))
    boxed = f"\\boxed{{{' '.join(text.split())}}}"
    return parse(
        boxed, [LatexExtractionConfig(boxed_match_priority=0)], extraction_mode="first_match", raise_on_error=True
    )


def _verified(gold: Any, given: Any) -> bool:
    try:
        return bool(verify(gold, given, raise_on_error=True)) and _agree_in_size(gold, given)
    except Exception:  # SymPy refuses to compare many things. A time-out is no Exception.
        return False


def _agree_in_size(gold: Any, given: Any) -> bool:
    """math-verify rounds to a fixed number of decimals, which makes all small numbers equal."""
    ours, theirs = _sizes(gold), _sizes(given)
    if len(ours) != len(theirs):
        return True
    tolerance = 1e-3 if ours and (gold.has(sympy.Float) or given.has(sympy.Float)) else 1e-40
    return all(abs(one - other) <= tolerance * max(one, other) for one, other in zip(ours, theirs, strict=True))


def _sizes(value: Any) -> list[Any]:
    """Of the finite numbers that it holds."""
    if isinstance(value, sympy.Eq):
        return _sizes(value.rhs) if value.lhs.is_Symbol else []
    if isinstance(value, sympy.Tuple | sympy.FiniteSet | sympy.MatrixBase):
        return sorted(size for part in value for size in _sizes(part))
    size = abs(value.doit().evalf(50, chop=False)) if isinstance(value, sympy.Expr) and value.is_number else None
    return [size] if size is not None and size.is_Number and size.is_finite else []
