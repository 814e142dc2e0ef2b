"""1 if the last `<answer>` holds a sum that uses each of the row's `nums` once, and comes to the answer."""

from __future__ import annotations

import ast
import operator
import re
from fractions import Fraction
from typing import Any

_OPERATIONS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}


def score(response: str, answer: str, row: dict[str, Any]) -> float:
    _, opened, rest = response.rpartition("<answer>")
    inside, closed, _ = rest.partition("</answer>")
    expression = inside.partition("=")[0].strip()
    if not (opened and closed and re.fullmatch(r"[0-9+\-*/() ]{1,200}", expression)):
        return 0.0
    if _numbers(expression) != _numbers(str(row["nums"])):
        return 0.0
    target = Fraction(answer)
    try:
        return float(_value(ast.parse(expression, mode="eval").body) == target)
    except (SyntaxError, ZeroDivisionError):
        return 0.0


def _numbers(text: str) -> list[int]:
    return sorted(map(int, re.findall(r"[0-9]+", text)))


def _value(node: ast.expr) -> Fraction:
    if isinstance(node, ast.Constant) and isinstance(node.value, int):
        return Fraction(node.value)
    if isinstance(node, ast.BinOp) and type(node.op) in _OPERATIONS:
        return Fraction(_OPERATIONS[type(node.op)](_value(node.left), _value(node.right)))
    raise SyntaxError("only + - * / are allowed")
