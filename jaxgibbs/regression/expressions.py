"""Expressions of a formula, evaluated on their syntax trees.

Arithmetic is in float64, where booleans count as 0 and 1. Only the functions listed here can be called, so loading a
saved formula runs no other code.
"""

import operator
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Self

import numpy as np
import pandas as pd
from formulaic.errors import DataMismatchWarning
from formulaic.transforms import TRANSFORMS, basis_spline, stateful_transform
from scipy import special

from jaxgibbs.errors import ModelError, describe_failure
from jaxgibbs.model.tracing_lock import lock_numpyro_state
from jaxgibbs.regression.frames import is_categorical
from jaxgibbs.regression.labels import Role, describe_non_numeric
from jaxgibbs.regression.messages import build_unknown_name_error, format_level

type TransformState = dict[Expression, dict[str, Any]]  # what each call of a transform learned from the fitted rows


@stateful_transform
def _evaluate_spline(x: Any, *args: Any, _state: Any = None, **options: Any) -> Any:
    """Evaluate a B-spline basis that extrapolates beyond the range of the fitted data, as R's does."""
    return basis_spline(x, *args, **{"extrapolation": "extend"} | options, _state=_state)


_UNARY_FUNCTION_NAMES = "log2", "log10", "log1p", "exp", "expm1", "sqrt", "abs", "sin", "cos", "floor"
# The lambdas hide the `out` argument of the ufuncs.
MATH_FUNCTIONS: dict[str, Callable[..., np.ndarray]] = {
    **{name: (lambda function: lambda x: function(x))(getattr(np, name)) for name in _UNARY_FUNCTION_NAMES},
    "log": lambda x, base=np.e: np.log(x) / np.log(base),
    "minimum": lambda a, b: np.minimum(a, b),
    "maximum": lambda a, b: np.maximum(a, b),
    "logit": lambda x: special.logit(x),
    "expit": lambda x: special.expit(x),
}
STATEFUL_TRANSFORMS: dict[str, Any] = {name: TRANSFORMS[name] for name in ("scale", "center", "poly", "cr")} | {
    "bs": _evaluate_spline
}
FUNCTION_NAMES = {*MATH_FUNCTIONS, *(f"np.{name}" for name in MATH_FUNCTIONS), *STATEFUL_TRANSFORMS}
FUNCTION_NAMES |= {"I", "C", "Treatment", "Sum"}

_ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": np.divide,
    "//": np.floor_divide,
    "%": np.mod,
    "%%": np.mod,
    "^": np.power,
}
_LOGIC: dict[str, Callable[[Any, Any], Any]] = {"&": np.logical_and, "|": np.logical_or, "||": np.logical_or}
_COMPARISONS = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
}


@dataclass(frozen=True)
class Expression:
    """A node of a syntax tree. Two nodes are equal if they differ only in spacing or quoting.

    Attributes:
        kind: "column", "constant", "call", "keyword", "unary", or the grammar's name for another rule.
        value: The column's name, the constant, the name of the function or keyword, or the operators.
        operands: The child nodes.
        text: The node as it is written in the formula.
    """

    kind: str
    value: Any
    operands: tuple[Expression, ...]
    text: str = field(compare=False)

    @classmethod
    def from_column(cls, name: str) -> Self:
        """Return the node that reads the column `name`."""
        return cls("column", name, (), name)

    def __str__(self) -> str:
        return self.text

    @property
    def label(self) -> str:
        """The name of this node in a summary."""
        return str(self.value) if self.kind == "column" else self.text

    @property
    def variables(self) -> list[str]:
        """The names of the columns that this node reads."""
        return list(dict.fromkeys(name for name, _ in self.find_roles(Role.NUMBER)))

    def is_call(self, *names: str) -> bool:
        """Return whether this node calls a function with one of the `names`."""
        return self.kind == "call" and self.value in names

    def find_roles(self, role: Role) -> Iterator[tuple[str, Role]]:
        """Find how each column is used.

        Args:
            role: How the value of this node is used.

        Yields:
            The name and the role of each occurrence of a column.
        """
        if self.kind == "column":
            yield self.value, role
        elif self.is_call("C"):
            role = Role.DECLARED_FACTOR
        elif self.kind == "comparison" and set(self.value) <= {"==", "!="}:
            role = Role.COMPARED_LABEL
        elif not (self.kind == "group" or self.is_call("I")):
            role = Role.NUMBER
        for operand in self.operands:
            yield from operand.find_roles(role)

    def compute_values(self, frame: pd.DataFrame, state: TransformState | None = None) -> Any:
        """Evaluate this node in each row.

        Args:
            frame: Complete rows, with float and categorical columns.
            state: Filled by the first evaluation, and reused by later ones. None disallows stateful transforms.

        Returns:
            An array of floats or booleans, a categorical Series, or the `FactorValues` of a formulaic transform.

        Raises:
            ModelError: If an operand has the wrong type, or a value is undefined.
        """
        with report_failures(f"Evaluating {self}"):
            value = _Evaluator(frame, state).evaluate_node(self)
        return np.full(len(frame), value) if np.isscalar(value) or getattr(value, "ndim", None) == 0 else value


@contextmanager
def report_failures(action: str) -> Iterator[None]:
    """Turn the errors of NumPy, pandas and formulaic during `action` into a ModelError."""
    try:
        # Warning filters are process-wide, so threads change them one at a time.
        with (
            lock_numpyro_state(),
            np.errstate(all="ignore"),
            warnings.catch_warnings(action="error", category=DataMismatchWarning),
        ):
            yield
    except ModelError:
        raise
    except Exception as error:
        raise ModelError(f"{action} failed with {describe_failure(error)}") from error


@dataclass(frozen=True)
class _Evaluator:
    frame: pd.DataFrame
    state: TransformState | None

    def evaluate_node(self, node: Expression) -> Any:
        match node.kind:
            case "constant":
                return node.value
            case "column":
                column = self.frame[node.value]
                return column.reset_index(drop=True) if is_categorical(column) else column.to_numpy(float)
            case "group":
                return self.evaluate_node(node.operands[0])
            case "unary" if node.value == "!":
                return np.logical_not(self.evaluate_boolean(node.operands[0]))
            case "unary":
                return self.evaluate_number(node.operands[0]) * (-1 if node.value == "-" else 1)
            case "sum" | "product" | "power":
                return self.check_defined(node, _fold_operands(node, _ARITHMETIC, self.evaluate_number))
            case "conjunction" | "disjunction":
                return _fold_operands(node, _LOGIC, self.evaluate_boolean)
            case "comparison":
                result: Any = True
                for symbol, (left, right) in zip(node.value, pairwise(node.operands), strict=True):
                    result = np.logical_and(result, self.compare_operands(symbol, left, right))
                return result
            case "call" if node.value in FUNCTION_NAMES - {"Treatment", "Sum"}:
                return self.evaluate_call(node)
            case "keyword":
                raise ModelError(f"The argument {node} is not valid here. To compare values, write ==.")
        raise ModelError(f"{node} is not valid inside an expression.")

    def evaluate_number(self, node: Expression) -> np.ndarray:
        value = self.evaluate_node(node)
        if is_declared_factor(value) or isinstance(value, str):
            raise ModelError(f"{node} is used as a number, but it is not numeric.")
        if isinstance(value, pd.Series):
            raise ModelError(f"{node} is used as a number, but {describe_non_numeric(value)}")
        return np.asarray(np.column_stack(list(value.values())) if isinstance(value, dict) else value, float)

    def evaluate_boolean(self, node: Expression) -> np.ndarray:
        value = self.evaluate_number(node)
        if not np.isin(value, (0, 1)).all():
            raise ModelError(f"{node} is an operand of &, | or !, so it must be a comparison, or hold only 0 and 1.")
        return value == 1

    def evaluate_option(self, node: Expression) -> Any:
        """Evaluate an argument of a transform other than its data. A float with an integer value becomes an int."""
        if node.variables:
            raise ModelError(f"{node} is an option of a transform, so it must be a constant. Quote a level's name.")
        if node.kind == "list":
            return [self.evaluate_option(operand) for operand in node.operands]
        if node.is_call("Treatment", "Sum"):
            arguments, keywords = _evaluate_arguments(node.operands, self.evaluate_option)
            return TRANSFORMS[node.value](*arguments, **keywords)  # type: ignore[operator]
        value = self.evaluate_node(node)
        value = value.item() if isinstance(value, np.generic | np.ndarray) else value
        return int(value) if isinstance(value, float) and value.is_integer() else value

    def evaluate_call(self, node: Expression) -> Any:
        name = node.value.removeprefix("np.")
        if name in MATH_FUNCTIONS:
            arguments, keywords = _evaluate_arguments(node.operands, self.evaluate_number)
            return self.check_defined(node, MATH_FUNCTIONS[name](*arguments, **keywords))
        if not node.operands or (name == "I" and len(node.operands) > 1):
            raise ModelError(f"{node} needs one expression as its data, as in {name}(x).")
        data = node.operands[0]
        if name == "I":
            return self.evaluate_node(data)
        options, keywords = _evaluate_arguments(node.operands[1:], self.evaluate_option)
        if name == "C":
            return TRANSFORMS["C"](self.evaluate_series(data), *options, **keywords)  # type: ignore[operator]
        if self.state is None:
            raise ModelError(f"{node} cannot be used in a response or an offset. Compute it as a column of the frame.")
        values = self.evaluate_number(data)
        if name == "poly" and node not in self.state:
            _check_degree(node, values, *options, **keywords)
        result = STATEFUL_TRANSFORMS[name](values, *options, **keywords, _state=self.state.setdefault(node, {}))
        return self.check_defined(node, result) if name in ("scale", "center") else result

    def evaluate_series(self, node: Expression) -> pd.Series:
        return pd.Series(self.evaluate_node(node), index=pd.RangeIndex(len(self.frame)))

    def compare_operands(self, symbol: str, left: Expression, right: Expression) -> np.ndarray:
        values = [self.evaluate_node(left), self.evaluate_node(right)]
        is_factor = [isinstance(value, pd.Series) for value in values]
        if not any(is_factor):
            first = self.evaluate_number(left)
            second = self.evaluate_number(right)
            return _COMPARISONS[symbol](_undo_float32_rounding(first, second), _undo_float32_rounding(second, first))
        index = is_factor.index(True)
        node = (left, right)[index]
        factor = values[index]
        other = values[1 - index]
        has_numeric_levels = pd.api.types.is_numeric_dtype(factor.cat.categories)
        if not (all(is_factor) or isinstance(other, str) or has_numeric_levels):
            raise ModelError(f"{node} is compared with a number, but {describe_non_numeric(factor)}")
        if np.ndim(other) == 0 and other not in factor.cat.categories:
            raise build_unknown_name_error(
                format_level(other), map(format_level, factor.cat.categories), f"level of {node} named"
            )
        if symbol in ("==", "!="):
            return _COMPARISONS[symbol](*(np.asarray(value, object) for value in values))
        if not factor.cat.ordered:
            raise ModelError(f"{node} has no order, so {symbol} is undefined. Make it an ordered pd.Categorical.")
        return np.asarray(_COMPARISONS[symbol](*values))

    def check_defined(self, node: Expression, value: Any) -> Any:
        """Return `value`, unless it has a NaN, which an enclosing comparison or C() would hide."""
        if np.isnan(value).any():
            row = self.frame.index[np.argwhere(np.isnan(np.atleast_1d(value)))[0, 0]]
            raise ModelError(f"{node} is nan in row {row} (counting from 0).")
        return value


def is_declared_factor(value: Any) -> bool:
    """Return whether `value` is the result of C()."""
    return hasattr(value, "__formulaic_metadata__") and value.__formulaic_metadata__.kind.value == "categorical"


def _undo_float32_rounding(values: np.ndarray, constant: np.ndarray) -> np.ndarray:
    """Replace the float32 form of a short decimal `constant` with the constant, so that float32(0.1) > 0.1 is false."""
    if constant.ndim or constant % 1 == 0 or float(str(np.float32(constant))) != constant:
        return values
    return np.where(values == np.float32(constant), constant, values)


def _fold_operands(
    node: Expression, operations: dict[str, Callable[[Any, Any], Any]], evaluate: Callable[[Expression], Any]
) -> Any:
    result = evaluate(node.operands[0])
    for symbol, operand in zip(node.value, node.operands[1:], strict=True):
        result = operations[symbol](result, evaluate(operand))
    return result


def _evaluate_arguments(
    nodes: tuple[Expression, ...], evaluate: Callable[[Expression], Any]
) -> tuple[list[Any], dict[str, Any]]:
    arguments = [evaluate(node) for node in nodes if node.kind != "keyword"]
    keywords = {node.value: evaluate(node.operands[0]) for node in nodes if node.kind == "keyword"}
    return arguments, keywords


def _check_degree(node: Expression, values: np.ndarray, degree: int = 1, raw: bool = False) -> None:
    """Reject a degree at which formulaic would normalize rounding errors into a column."""
    value_count = len(np.unique(values))
    if not raw and not 1 <= degree < value_count:
        raise ModelError(f"The degree of {node} must be at least 1, and less than its {value_count} distinct values.")
