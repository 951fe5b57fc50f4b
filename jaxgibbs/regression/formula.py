"""Formulas in lme4's syntax: a syntax tree, expanded into a response, terms, offsets and group terms."""

import re
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any, NamedTuple, Self

import pandas as pd
from formulaic.formula import SimpleFormula
from formulaic.parser.types import Factor, Term

from jaxgibbs.errors import ModelError
from jaxgibbs.regression.expressions import Expression, TransformState
from jaxgibbs.regression.frames import find_categorical_dtypes
from jaxgibbs.regression.labels import Role
from jaxgibbs.regression.syntax import parse_sides

_MAX_TERM_COUNT = 1_000_000

type _TermSet = dict[frozenset[Expression], tuple[Expression, ...]]  # each term's factors, in the order written


@dataclass(frozen=True, eq=False)
class Terms:
    """The terms of one design matrix.

    Attributes:
        formula: The terms, for formulaic to encode.
        expressions: The expression behind each name that `formula` looks up.
        labels: The name in a summary of each factor of `formula`.
    """

    formula: SimpleFormula
    expressions: dict[str, Expression]
    labels: dict[str, str]

    def evaluate_factors(self, frame: pd.DataFrame, state: TransformState) -> dict[str, Any]:
        """Return the value in `frame` of each factor of `formula`. See `Expression.compute_values`."""
        return {name: expression.compute_values(frame, state) for name, expression in self.expressions.items()}

    def find_roles(self) -> Iterator[tuple[str, Role]]:
        """Yield the name and the role of each occurrence of a column."""
        for expression in self.expressions.values():
            yield from expression.find_roles(Role.TERM)

    def compile_factor_pattern(self) -> re.Pattern[str]:
        """Return a pattern that matches each key of `labels`."""
        return re.compile(r"_f\d+_")

    def split_numeric_columns(self, frame: pd.DataFrame) -> tuple[Self, dict[Term, str]]:
        """Separate the terms that need no encoding, since formulaic's overhead for each term dominates on wide frames.

        Returns:
            The remaining terms, and the column of each term that is a numeric column of `frame` and is in no
            interaction. A main effect that is also in an interaction determines how that interaction is coded.
        """
        categorical_columns = find_categorical_dtypes(frame)
        term_counts = Counter(factor.expr for term in self.formula for factor in term.factors)
        expressions = dict(self.expressions)
        encoded_terms = []
        numeric_columns = {}
        for term in self.formula:
            name = term.factors[0].expr
            node = expressions.get(name) if len(term.factors) == 1 and term_counts[name] == 1 else None
            if node and node.kind == "column" and node.value not in categorical_columns:
                numeric_columns[term] = expressions.pop(name).value
            else:
                encoded_terms.append(term)
        return replace(self, formula=SimpleFormula(encoded_terms), expressions=expressions), numeric_columns


class GroupTerm(NamedTuple):
    """A term of the form (terms | factors). Each combination of the values of the factors is one level."""

    terms: Terms
    factors: tuple[str, ...]
    is_correlated: bool


class Formula(NamedTuple):
    """A parsed formula.

    Attributes:
        response: The text of the left side.
        response_expressions: The response, or the columns that `p` or `cbind` builds it from.
        trials: The number of trials, if the response can be read as binomial counts.
        terms: The fixed effects.
        offsets: The argument of each `offset` term.
        group_terms: The group terms, with each nested grouping expanded.
        subtracted_columns: Columns after a minus sign. They must exist, but are read only if another term uses them.
        warnings: Messages about parts of the formula that have no effect.
    """

    response: str
    response_expressions: list[Expression]
    trials: Expression | None
    terms: Terms
    offsets: list[Expression]
    group_terms: list[GroupTerm]
    subtracted_columns: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()

    @property
    def response_columns(self) -> list[str]:
        """The columns that the left side reads."""
        return list(dict.fromkeys(name for node in self.response_expressions for name in node.variables))

    @property
    def term_roles(self) -> list[tuple[str, Role]]:
        """The name and the role of each occurrence of a column in a term that has a coefficient."""
        return [
            pair for terms in (self.terms, *(term.terms for term in self.group_terms)) for pair in terms.find_roles()
        ]

    @property
    def non_grouping_columns(self) -> list[str]:
        """The columns that a term or an offset reads. They may also be groupings."""
        in_offsets = [name for offset in self.offsets for name in offset.variables]
        return list(dict.fromkeys([*(name for name, _ in self.term_roles), *in_offsets]))

    @property
    def predictors(self) -> list[str]:
        """The columns that the right side reads."""
        return list(
            dict.fromkeys([*self.non_grouping_columns, *(name for term in self.group_terms for name in term.factors)])
        )

    def find_roles(self, response_role: Role) -> Iterator[tuple[str, Role]]:
        """Yield the name and the role of each occurrence of a column. A lone response has `response_role`."""
        for node in self.response_expressions:
            yield from node.find_roles(response_role if len(self.response_expressions) == 1 else Role.NUMBER)
        yield from self.term_roles
        for offset in self.offsets:
            yield from offset.find_roles(Role.NUMBER)
        yield from ((name, Role.GROUPING) for term in self.group_terms for name in term.factors)


def parse_formula(text: str, columns: Iterable[str]) -> Formula:
    """Parse a formula, and expand its operators as R does.

    Args:
        text: The formula.
        columns: The names that a dot stands for, apart from those in the response.

    Returns:
        The parts of the formula.

    Raises:
        ModelError: If `text` is not a valid formula.
    """
    response, right_side = parse_sides(text)
    response_expressions, trials = _split_response(response)
    response_columns = set(response.variables)
    expander = _Expander([name for name in columns if name not in response_columns])
    terms = expander.expand_node(right_side)
    if frozenset([response]) in terms:
        raise ModelError(f"The response {response} is also a term. Remove it from the right side of the formula.")
    return Formula(
        response.text,
        response_expressions,
        trials,
        expander.build_terms(terms),
        list(dict.fromkeys(expander.offsets)),
        list(expander.group_terms.values()),
        tuple(expander.subtracted_columns),
        tuple(dict.fromkeys(expander.warnings)),
    )


def _split_response(response: Expression) -> tuple[list[Expression], Expression | None]:
    """Return the response's expressions, and the trials if the expressions can be successes and failures."""
    arguments = list(response.operands)
    if response.is_call("cbind") and arguments:
        total = Expression("sum", ("+",), response.operands, " + ".join(f"({node})" for node in arguments))
        return arguments, total if len(arguments) == 2 else None
    if not response.is_call("p", "prop", "proportion"):
        return [response], None
    named = {node.value: node.operands[0] for node in arguments if node.kind == "keyword"}
    unnamed = [name for name in ("successes", "trials") if name not in named]
    named |= zip(unnamed, (node for node in arguments if node.kind != "keyword"), strict=False)
    if len(arguments) != 2 or set(named) != {"successes", "trials"}:
        raise ModelError(f"{response} needs the successes and the trials.")
    successes = named["successes"]
    trials = named["trials"]
    return [successes, Expression("sum", ("-",), (trials, successes), f"({trials}) - ({successes})")], trials


@dataclass
class _Expander:
    """Expands operators into terms, and collects the rest. As in R, the last 0 or 1 at any depth sets the intercept."""

    dot_columns: list[str]
    warnings: list[str] = field(default_factory=list)
    subtracted_columns: list[str] = field(default_factory=list)
    has_intercept: bool = True
    offsets: list[Expression] = field(default_factory=list)
    group_terms: dict[Hashable, GroupTerm] = field(default_factory=dict)

    def expand_node(self, node: Expression, is_added: bool = True, enclosing: Expression | None = None) -> _TermSet:
        """Return the terms of `node`. `enclosing` is the nearest operation around it that is not a sum."""
        match node.kind:
            case "constant" if node.value in (0, 1) and not isinstance(node.value, bool):
                if node.value == 1 and is_added and enclosing and enclosing.kind in ("interaction", "nesting"):
                    raise ModelError(f"The 1 in {enclosing} is ambiguous. Write each term, as in z + x:z.")
                self.has_intercept = (node.value == 1) == is_added
                return {}
            case "dot":
                return _collect_terms((Expression.from_column(name),) for name in self.dot_columns)
            case "group" if node.operands[0].kind == "disjunction" and is_added and not enclosing:
                self.add_group_terms(node)
                return {}
            case "disjunction":
                raise _build_group_term_error(enclosing or node)
            case "group":
                return self.expand_node(node.operands[0], is_added, enclosing)
            case "call" if node.value == "offset":
                if enclosing or not is_added or len(node.operands) != 1:
                    raise ModelError(f"Add an offset as a term of its own, as + offset(log(t)), not as {node} is.")
                self.offsets.append(node.operands[0])
                return {}
            case "call" | "column":
                if not is_added:
                    self.subtracted_columns.extend(node.variables)
                return _collect_terms([(node,)])
            case "unary" if node.value != "!":
                return self.expand_sum([("+", node)], is_added, enclosing)
            case "sum":
                return self.expand_sum(zip(("+", *node.value), node.operands, strict=True), is_added, enclosing)
            case "power":
                return self.expand_power(node, is_added)
            case "product" | "nesting" | "interaction" if set(node.value) <= {"*", "/", ":", "%in%"}:
                return self.expand_product(node, is_added)
        raise _build_arithmetic_error(node)

    def expand_sum(
        self, operands: Iterable[tuple[str, Expression]], is_added: bool, enclosing: Expression | None
    ) -> _TermSet:
        terms: _TermSet = {}
        for sign, operand in operands:
            is_positive = sign == "+"
            while operand.kind == "unary" and operand.value != "!":
                is_positive ^= operand.value == "-"
                operand = operand.operands[0]
            operand_terms = self.expand_node(operand, is_added == is_positive, enclosing)
            if not is_positive and operand_terms and terms.keys().isdisjoint(operand_terms):
                self.warnings.append(
                    f"- {operand} has no effect, because no earlier term is {operand}."
                    f" For a difference, write I(... - {operand})."
                )
            for key, factors in operand_terms.items():
                if is_positive:
                    terms.setdefault(key, factors)
                else:
                    terms.pop(key, None)
        return terms

    def expand_power(self, node: Expression, is_added: bool) -> _TermSet:
        base, exponent = node.operands
        if exponent.kind != "constant" or not isinstance(exponent.value, int) or exponent.value < 1:
            raise _build_arithmetic_error(node)
        base_terms = self.expand_operand(base, node, is_added)
        if len(base_terms) == 1:
            self.warnings.append(
                f"{node} is the same term as {base}, because ^ and ** cross terms. For a power, write I({node})."
            )
        terms = base_terms
        for _ in range(min(exponent.value, len(base_terms)) - 1):
            terms = _multiply_terms(terms.values(), base_terms.values())
        return terms

    def expand_product(self, node: Expression, is_added: bool) -> _TermSet:
        terms = self.expand_operand(node.operands[0], node, is_added)
        for symbol, operand in zip(node.value, node.operands[1:], strict=True):
            left = list(terms.values())
            right = list(self.expand_operand(operand, node, is_added).values())
            if len(left) == 1 and left == right and len(left[0]) == 1:
                self.warnings.append(
                    f"{node} crosses {operand} with itself, which adds no term. For a square, write I({operand}**2)."
                )
            match symbol:
                case ":":
                    terms = _multiply_terms(left, right)
                case "*":
                    terms = _collect_terms([*left, *right, *_multiply_terms(left, right).values()])
                case "/":
                    terms = _collect_terms([*left, *_multiply_terms([sum(left, ())], right).values()])
                case "%in%":
                    terms = _multiply_terms(left, [sum(right, ())])
        return terms

    def expand_operand(self, operand: Expression, operation: Expression, is_added: bool) -> _TermSet:
        """Expand an operand of a product or a power. One with no term, such as the 1 of 1/x, implies arithmetic."""
        terms = {} if operand.kind == "constant" else self.expand_node(operand, is_added, operation)
        if not terms:
            raise _build_arithmetic_error(operation)
        return terms

    def add_group_terms(self, node: Expression) -> None:
        disjunction = node.operands[0]
        if len(disjunction.operands) != 2:
            raise _build_group_term_error(node)
        effects = _Expander(self.dot_columns, self.warnings, self.subtracted_columns)
        terms = effects.expand_node(disjunction.operands[0], enclosing=node)
        groupings = _Expander(self.dot_columns).expand_node(disjunction.operands[1], enclosing=node).values()
        if not groupings or any(factor.kind != "column" for factors in groupings for factor in factors):
            raise ModelError(f"In {node}, the grouping must be made of columns, joined by : or /.")
        for factors in sorted(groupings, key=len):
            key = frozenset(terms), effects.has_intercept, frozenset(factors), disjunction.value
            names = tuple(factor.value for factor in factors)
            self.group_terms.setdefault(key, GroupTerm(effects.build_terms(terms), names, disjunction.value == ("|",)))

    def build_terms(self, terms: _TermSet) -> Terms:
        """Give each distinct factor a generated name, so that formulaic parses none of the user's text."""
        expressions = dict.fromkeys(factor for factors in terms.values() for factor in factors)
        names = {expression: f"_f{index}_" for index, expression in enumerate(expressions)}
        intercept = [Term([Factor("1", eval_method="literal")])] * self.has_intercept
        lookups = [Term(Factor(names[factor], eval_method="lookup") for factor in term) for term in terms.values()]
        return Terms(
            SimpleFormula(intercept + lookups),
            {name: expression for expression, name in names.items()},
            {name: expression.label for expression, name in names.items()},
        )


def _collect_terms(terms: Iterable[tuple[Expression, ...]]) -> _TermSet:
    """Remove repeated factors and repeated terms, and keep the first occurrence of each."""
    collected: _TermSet = {}
    for factors in terms:
        collected.setdefault(frozenset(factors), tuple(dict.fromkeys(factors)))
    return collected


def _multiply_terms(left: Iterable[tuple[Expression, ...]], right: Iterable[tuple[Expression, ...]]) -> _TermSet:
    left_terms = list(left)
    right_terms = list(right)
    if len(left_terms) * len(right_terms) > _MAX_TERM_COUNT:
        raise ModelError(f"The formula crosses more than {_MAX_TERM_COUNT:,} pairs of terms. Use fewer interactions.")
    return _collect_terms(first + second for first, second in product(left_terms, right_terms))


def _build_arithmetic_error(node: Expression) -> ModelError:
    return ModelError(f"{node} is not a term. For arithmetic or a comparison, write I({node}).")


def _build_group_term_error(node: Expression) -> ModelError:
    return ModelError(f"Write each group term on its own, as + (1 + x | g) or + (1 + x || g), not as {node}.")
