"""Parses the Python config text stored in a checkpoint, without executing it.

It supports assignments of literals, `dict(...)`, earlier names, indexing and arithmetic. Any other
expression evaluates to `Unreadable`, which is an error only if the value is needed.
"""

import ast
import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from s2anet.errors import UserError
from s2anet.utils.nested import iter_nested

MAX_SIZE = 2_000_000  # characters and values, with every name expanded; real configs have 20,000
BINARY_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Pow: math.pow,
}


@dataclass(frozen=True)
class Unreadable:
    """A placeholder for a value that only executing `line` of the config would produce."""

    line: int


def parse_config(text: str) -> dict[str, Any]:
    """Return the top-level variables of the config `text`."""
    if len(text) > MAX_SIZE:
        raise UserError(f"its stored config is longer than {MAX_SIZE:,} characters")
    evaluator = _Evaluator()
    try:
        for statement in ast.parse(text).body:
            evaluator.evaluate_statement(statement)
    except (SyntaxError, RecursionError, MemoryError) as error:
        raise UserError(f"its stored config cannot be parsed ({error})") from None
    return evaluator.variables


def require_readable(value: Any, name: str) -> Any:
    """Return `value`, or raise a `UserError` about the key `name` if it holds an `Unreadable`."""
    for item in iter_nested(value):
        if isinstance(item, Unreadable):
            raise UserError(
                f"line {item.line} of its stored config computes a part of {name}, and stored "
                "configs are never run"
            )
    return value


class _Evaluator:
    def __init__(self) -> None:
        self.variables: dict[str, Any] = {}
        self._sizes: dict[str, int] = {}
        self._total_size = 0

    def evaluate_statement(self, statement: ast.stmt) -> None:
        match statement:
            case ast.Assign(targets=[ast.Name(name)], value=node):
                previous_size = self._total_size
                self.variables[name] = self._evaluate(node)
                self._sizes[name] = self._total_size - previous_size
            case _:  # any other statement may modify the variables in it
                for child in ast.walk(statement):
                    if isinstance(child, ast.Name) and child.id in self.variables:
                        self.variables[child.id] = Unreadable(statement.lineno)

    def _evaluate(self, node: ast.expr) -> Any:
        self._add_size(1)
        try:
            return self._evaluate_node(node)
        except (TypeError, LookupError, ArithmeticError):
            return Unreadable(node.lineno)

    def _evaluate_node(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value):
                self._add_size(len(str(value)))
                return value
            case ast.Name(name):
                self._add_size(self._sizes[name])
                return self.variables[name]
            case ast.List(items) | ast.Tuple(items):
                return (list if isinstance(node, ast.List) else tuple)(map(self._evaluate, items))
            case ast.Dict(keys, values):
                key_values = [key and self._evaluate(key) for key in keys]
                return self._evaluate_dict(zip(key_values, values, strict=True))
            case ast.Call(ast.Name("dict"), args=[], keywords=keywords):
                return self._evaluate_dict((keyword.arg, keyword.value) for keyword in keywords)
            case ast.Subscript(value, index):
                return self._evaluate(value)[self._evaluate(index)]
            case ast.Attribute(ast.Name("math" | "np" | "numpy"), "pi"):
                return math.pi
            case ast.UnaryOp(ast.USub(), operand):
                return -self._evaluate(operand)
            case ast.BinOp(left, op, right):
                operands = self._evaluate(left), self._evaluate(right)
                if isinstance(op, ast.Add) or all(isinstance(x, int | float) for x in operands):
                    return BINARY_OPERATORS[type(op)](*operands)
        return Unreadable(node.lineno)

    def _evaluate_dict(self, entries: Iterator[tuple[Any, ast.expr]]) -> dict[Any, Any]:
        result: dict[Any, Any] = {}
        for key, node in entries:  # the key is None for **
            result |= {**self._evaluate(node)} if key is None else {key: self._evaluate(node)}
        return result

    def _add_size(self, size: int) -> None:
        self._total_size += size
        if self._total_size > MAX_SIZE:
            raise UserError(f"its stored config expands to more than {MAX_SIZE:,} values")
