"""A replacement for the `eval` with which fairseq reads config values such as "[(512, 3)] * 20"."""

import ast
import math
import operator
import sys
from collections.abc import Callable
from typing import Any

from fairseq_ext.errors import UserError
from fairseq_ext.patches.patching import wrap

MAX_REPEATED_CHARACTERS = 200_000  # in the `repr` of a list, tuple or string after repetition


def _multiply(left: Any, right: Any) -> Any:
    for sequence, count in (left, right), (right, left):
        is_repetition = isinstance(sequence, list | tuple | str | bytes) and isinstance(count, int)
        if is_repetition and len(repr(sequence)) * count > MAX_REPEATED_CHARACTERS:
            raise OverflowError(f"{count} repetitions are too many")
    return left * right


def _exponentiate(base: Any, exponent: Any) -> Any:
    math.pow(base, exponent)  # Raises OverflowError before a huge integer is computed.
    return base**exponent


_OPERATORS: dict[type[ast.operator], Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: _multiply,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Pow: _exponentiate,
}


def _evaluate_node(node: ast.expr) -> Any:
    match node:
        case ast.BinOp(left, operation, right) if type(operation) in _OPERATORS:
            return _OPERATORS[type(operation)](_evaluate_node(left), _evaluate_node(right))
        case ast.List(elements):
            return [_evaluate_node(element) for element in elements]
        case ast.Tuple(elements):
            return tuple(_evaluate_node(element) for element in elements)
    return ast.literal_eval(node)


def evaluate_data(original: Callable, expression: Any) -> Any:
    """Return the value of `expression`, which may hold literals and arithmetic but no code.

    fairseq passes config values from checkpoints to `eval`. A value that is not a string has been
    evaluated already and is returned unchanged. `eval` raises TypeError for it, which makes
    `eval_bool(True)` false: the multilingual tasks then lose --left-pad-source after training.
    """
    if not isinstance(expression, str):
        return expression
    try:
        return _evaluate_node(ast.parse(expression.strip(), mode="eval").body)
    except ArithmeticError, RecursionError, SyntaxError, TypeError, ValueError:
        raise UserError(
            f"the value {expression[:80]!r} is not plain data, or is too large: "
            "write numbers, lists, tuples and arithmetic only"
        ) from None


def install_hooks() -> None:
    for name, module in list(sys.modules.items()):
        if name.startswith("fairseq."):
            wrap(module, "eval", evaluate_data)
