"""Reconstruction of a regression that was saved with no `parser_version`, exactly as it was fitted.

That parser split the formula as text and evaluated it as Python, so booleans had NumPy's logical arithmetic, and a 0 or
a -1 in brackets kept the intercept. It also had a coarser test for aliased columns. Its mistakes are part of the fitted
model, so do not correct them here.
"""

import re
from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import Any, Self

import formulaic
import numpy as np
import pandas as pd
from formulaic.parser.types import Term
from formulaic.transforms import TRANSFORMS

from jaxgibbs.errors import ModelError
from jaxgibbs.regression.design import Design
from jaxgibbs.regression.expressions import (
    FUNCTION_NAMES,
    MATH_FUNCTIONS,
    STATEFUL_TRANSFORMS,
    Expression,
    TransformState,
    report_failures,
)
from jaxgibbs.regression.formula import Formula, GroupTerm, Terms
from jaxgibbs.regression.labels import Role
from jaxgibbs.regression.rank import find_varying_columns
from jaxgibbs.regression.regression import Regression

_MIN_SQUARED_RESIDUAL = 1e-9  # of a normalized column that is not aliased
_LOOKAHEAD_LENGTH = 80  # characters after a name that are searched for a bracket or an equals sign
_QUOTED = r"""`[^`]*`|"[^"]*"|'[^']*'"""
_TOKEN = re.compile(rf"{_QUOTED}|%in%|(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?|[^\W\d][\w.]*|.")
_CONTEXT = MATH_FUNCTIONS | STATEFUL_TRANSFORMS | {"np": SimpleNamespace(**MATH_FUNCTIONS, pi=np.pi)}


class LegacyRegression(Regression):
    """A regression with the parser and the aliasing test of version 1."""

    parser_version = 1
    _checks_input = False

    def _parse_formula(self, columns: Iterable[str]) -> Formula:
        response, right_side = _split_text(" ".join(self.formula.splitlines()), "~")
        texts = _split_call(response, "cbind") or [response]
        trials = f"({texts[0]}) + ({texts[1]})" if len(texts) == 2 else None
        if arguments := _split_call(response, "p|prop|proportion"):
            successes = re.sub(r"^successes\s*=", "", arguments[0])
            trials = re.sub(r"^trials\s*=", "", arguments[1])
            texts = [successes, f"({trials}) - ({successes})"]
        response_columns = _translate_text(" + ".join(texts))[1].values()
        dot = "(" + " + ".join(f"`{name}`" for name in columns if name not in response_columns) + ")"
        terms = []
        offsets = []
        group_terms = []
        for sign, text in _split_sum("".join(dot if token == "." else token for token in _TOKEN.findall(right_side))):
            if sign == "+" and (arguments := _split_call(text, "offset")):
                offsets.append(_parse_expression(", ".join(arguments)))
            elif "|" in re.sub(_QUOTED, "", text) and not text.startswith("I("):
                effects, *middle, grouping = _split_text(text[1:-1], "|")
                code, names = _translate_text(grouping)
                for term in formulaic.Formula(f"0 + {code}"):
                    factors = tuple(names[factor.expr] for factor in term.factors)
                    group_terms.append((tuple(_split_sum(effects)), factors, not middle))
            else:
                terms.append((sign, text))
        return Formula(
            response,
            [_parse_expression(text) for text in texts],
            _parse_expression(trials) if trials else None,
            _parse_terms(terms),
            offsets,
            [
                GroupTerm(_parse_terms(effects), factors, is_correlated)
                for effects, factors, is_correlated in dict.fromkeys(group_terms)
            ],
        )

    def _select_columns(self, design: Design, matrix: np.ndarray, is_checked: np.ndarray) -> tuple[np.ndarray, None]:
        is_selected = find_varying_columns(matrix, design.has_intercept)
        indices = np.flatnonzero(is_selected & is_checked)
        columns = (matrix - matrix[:1] if design.has_intercept else matrix)[:, indices]
        columns = columns - columns.mean(0) * design.has_intercept
        columns /= np.linalg.norm(columns, axis=0)
        gram = columns.T @ columns
        cholesky_factor = np.zeros_like(gram)
        for step, index in enumerate(indices):
            residual = gram[step:, step] - cholesky_factor[step:, :step] @ cholesky_factor[step, :step]
            is_selected[index] = residual[0] > _MIN_SQUARED_RESIDUAL
            cholesky_factor[step:, step] = residual / residual[0] ** 0.5 if is_selected[index] else 0
        return np.flatnonzero(is_selected), None


class _PythonExpression(Expression):
    """A response or an offset. `value` is Python code, which reads the columns in `operands` by their aliases."""

    def compute_values(self, frame: pd.DataFrame, state: TransformState | None = None) -> Any:
        columns = {f"_v{index}_": frame[name] for index, name in enumerate(self.variables)}
        with report_failures(f"Evaluating {self}"):
            return eval(self.value, {"__builtins__": {}}, _CONTEXT | {x: TRANSFORMS[x] for x in "IC"} | columns)


class _PythonTerms(Terms):
    """Terms whose factors are Python code, which formulaic evaluates."""

    def evaluate_factors(self, frame: pd.DataFrame, state: TransformState) -> dict[str, Any]:
        return _CONTEXT | {alias: frame[column.value] for alias, column in self.expressions.items()}

    def find_roles(self) -> Iterator[tuple[str, Role]]:
        yield from super().find_roles()
        for alias in re.findall(r"\bC\((_v\d+_)[,)]", " ".join(self.labels)):
            yield self.expressions[alias].value, Role.DECLARED_FACTOR

    def compile_factor_pattern(self) -> re.Pattern[str]:
        return re.compile("|".join(map(re.escape, sorted(self.labels, key=len, reverse=True))) or "^$")

    def split_numeric_columns(self, frame: pd.DataFrame) -> tuple[Self, dict[Term, str]]:
        return self, {}  # The code of any factor may read a column.


def _parse_expression(text: str) -> Expression:
    code, names = _translate_text(text)
    return _PythonExpression("python", code, tuple(map(Expression.from_column, names.values())), text)


def _parse_terms(signed_terms: Iterable[tuple[str, str]]) -> Terms:
    source = " ".join(["1", *(f"{sign} {text}" for sign, text in signed_terms)])
    code, names = _translate_text(source)
    formula = formulaic.Formula(code)
    labels = {}
    for factor in (factor.expr for term in formula for factor in term.factors):
        label = re.sub(r"_v\d+_", lambda match: names[match[0]], factor)
        alternatives = {"**": r"(?:\^|\*\*)", "'": "['\"]"}
        pattern = r"[\s`]*".join(alternatives.get(x, re.escape(x)) for x in re.findall(r"\*\*|\S", label))
        match = re.search(pattern, source) if "(" in factor else None
        labels[factor] = match[0] if match else label
    return _PythonTerms(formula, {alias: Expression.from_column(name) for alias, name in names.items()}, labels)


def _translate_text(text: str) -> tuple[str, dict[str, str]]:
    """Return Python code in which every name is a listed function or an alias, and the column of each alias."""
    if re.search(r"""\\|\"\"\"|'''""", re.sub("`[^`]*`", "", text)):
        raise ModelError("The saved formula has a backslash or a triple quote.")
    aliases: dict[str, str] = {}
    code = ""
    for match in _TOKEN.finditer(text):
        token = match[0]
        rest = text[match.end() : match.end() + _LOOKAHEAD_LENGTH].lstrip()
        is_name = token[0].isalpha() or token[0] == "_"
        is_stray = token in "`\"'#{}" or not (is_name or token.isascii() or len(token) > 1)
        if is_stray or (is_name and rest.startswith("(") and token not in FUNCTION_NAMES):
            raise ModelError(f"The saved formula has the invalid token {token}.")
        is_constant = token in ("True", "False", "np.pi", "Sum", "Treatment")
        if token[0] == "`" or (is_name and not is_constant and not re.match(r"\(|=(?!=)", rest)):
            token = aliases.setdefault(token.strip("`"), f"_v{len(aliases)}_")
        code += "**" if token == "^" else token
    code = re.sub(r"(?<!\w)\([^()]*(?:[<>]|[=!]=)[^()]*\)(?=\s*[+-])", r"(1 * \g<0>)", code)
    return code, {alias: name for name, alias in aliases.items()}


def _split_call(text: str, function_pattern: str) -> list[str]:
    """Return the arguments if `text` is one call of the function, or else an empty list."""
    match = re.fullmatch(rf"(?:{function_pattern})\s*\((.*)\)", text)
    return _split_text(match[1], ",") if match else []


def _split_sum(text: str) -> list[tuple[str, str]]:
    parts = [enumerate(_split_text(part, "-")) for part in _split_text(text, "+")]
    terms = [("-" if index else "+", term) for part in parts for index, term in part if term]
    return [("-", "1") if term == ("+", "0") else term for term in terms]


def _split_text(text: str, separator: str) -> list[str]:
    """Split at each `separator` outside brackets and quotes. Unbalanced text gives an empty list."""
    pieces = [""]
    depth = 0
    for token in _TOKEN.findall(text):
        depth += (token in ("(", "[")) - (token in (")", "]"))
        if depth < 0:
            return []
        if token == separator and not depth:
            pieces.append("")
        else:
            pieces[-1] += token
    return [piece.strip() for piece in pieces]
