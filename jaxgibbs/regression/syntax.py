"""The grammar of a formula. Operators have R's precedence, both between terms and inside calls."""

from functools import cache

import lark

from jaxgibbs.errors import ModelError
from jaxgibbs.regression.expressions import FUNCTION_NAMES, Expression

_MAX_LENGTH = 100_000
_MAX_DEPTH = 100
_MAX_INTEGER_LENGTH = 99  # digits. A longer literal is parsed as a float.

# A run of operators of one precedence is one node, so a sum of many terms does not deepen the tree.
_GRAMMAR = r"""
formula: disjunction "~" disjunction
?disjunction: conjunction (OR conjunction)*
?conjunction: negation (AND negation)*
?negation: NOT negation -> unary | comparison
?comparison: sum (COMPARE sum)*
?sum: product (SIGN product)*
?product: nesting (MULTIPLY nesting)*
?nesting: signed (IN signed)*
?signed: SIGN signed -> unary | "~" signed -> inversion | interaction
?interaction: power (COLON power)*
?power: atom (POWER exponent)?
?exponent: SIGN exponent -> unary | power
?atom: NAME -> name
    | QUOTED_NAME -> quoted_name
    | NUMBER -> number
    | STRING -> string
    | "." -> dot
    | "(" disjunction ")" -> group
    | "(" (disjunction ",")+ disjunction? ")" -> list
    | "[" (disjunction ",")* disjunction? "]" -> list
    | NAME "(" (_argument ",")* _argument? ")" -> call
_argument: disjunction | keyword
keyword: NAME "=" disjunction

OR: "||" | "|"
AND: "&"
NOT: "!"
COMPARE: "<=" | ">=" | "==" | "!=" | "<" | ">"
SIGN: "+" | "-"
MULTIPLY: "//" | "%%" | "*" | "/" | "%"
IN.2: "%in%"
COLON: ":"
POWER.2: "^" | "**"
NAME: /[^\W\d][\w.]*/
QUOTED_NAME: /`[^`]*`/
NUMBER: /([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?/
STRING: /"[^"]*"|'[^']*'/
%ignore /\s+/
"""
_CONSTANTS = {"True": True, "False": False, "np.pi": 3.141592653589793}
_SPECIAL_CALLS = {"offset", "cbind", "p", "prop", "proportion"}


@cache
def _build_parser() -> lark.Lark:
    return lark.Lark(_GRAMMAR, parser="lalr", start="formula", propagate_positions=True)


def parse_sides(text: str) -> tuple[Expression, ...]:
    """Parse a formula.

    Args:
        text: A formula, such as "y ~ x + (1 | g)".

    Returns:
        The syntax trees of the response and of the terms.

    Raises:
        ModelError: If `text` is not a formula, or calls an unknown function.
    """
    if not isinstance(text, str) or len(text) > _MAX_LENGTH:
        raise ModelError(f"formula must be a string of up to {_MAX_LENGTH:,} characters, such as 'y ~ x + (1 | g)'.")
    response, _, terms = text.partition("~")
    if not (response.strip() and terms.strip()):
        raise ModelError(f"The formula {text!r} needs a response, one ~, and terms, as in 'y ~ x'.")
    try:
        return _convert_tree(_build_parser().parse(text), text, 0).operands
    except lark.UnexpectedCharacters as error:
        raise ModelError(
            f"The formula has a stray {error.char} at character {error.pos_in_stream + 1}."  # type: ignore[operator]
            " Close every quote, and write a column name with symbols in backticks, as `a b`."
        ) from None
    except lark.UnexpectedToken as error:
        token = error.token
        if token.type in ("$END", "RPAR", "RSQB"):
            raise ModelError(f"The brackets of {text!r} do not match, or an operator lacks an operand.") from None
        raise ModelError(
            f"Building the design failed at {token.value!r}, character {token.start_pos + 1} of the formula."
            " Join terms with +, and write a column name with spaces or symbols in backticks, as `a b`."
        ) from None


def _convert_tree(tree: lark.Tree, source: str, depth: int) -> Expression:
    """Convert Lark's tree, and give each node its text in `source`."""
    if depth > _MAX_DEPTH:
        raise ModelError(f"The formula is nested more than {_MAX_DEPTH} levels deep.")
    kind = str(tree.data)
    text = " ".join(source[tree.meta.start_pos : tree.meta.end_pos].splitlines())
    tokens = [str(child) for child in tree.children if isinstance(child, lark.Token)]
    operands = tuple(_convert_tree(child, source, depth + 1) for child in tree.children if isinstance(child, lark.Tree))
    match kind:
        case "name" if text in _CONSTANTS:
            return Expression("constant", _CONSTANTS[text], (), text)
        case "name":
            return Expression.from_column(text)
        case "quoted_name":
            return Expression("column", tokens[0][1:-1], (), text)
        case "number":
            is_integer = text.isdigit() and len(text) <= _MAX_INTEGER_LENGTH
            return Expression("constant", int(text) if is_integer else float(text), (), text)
        case "string":
            return Expression("constant", tokens[0][1:-1], (), text)
        case "inversion":
            return Expression("unary", "!", operands, text)
        case "call" if tokens[0] not in FUNCTION_NAMES | _SPECIAL_CALLS:
            raise ModelError(f"A formula cannot call the function {tokens[0]}. Compute it as a column of the frame.")
        case "call" if tokens[0] == "C":
            return Expression(kind, "C", (*operands[:1], *map(_convert_contrast, operands[1:])), text)
        case "unary" | "call" | "keyword":
            return Expression(kind, tokens[0], operands, text)
    return Expression(kind, tuple("^" if token == "**" else token for token in tokens), operands, text)


def _convert_contrast(argument: Expression) -> Expression:
    """Read the bare names Sum and Treatment among the options of C() as calls. Elsewhere they are column names."""
    if argument.kind == "keyword":
        return Expression("keyword", argument.value, (_convert_contrast(argument.operands[0]),), argument.text)
    if argument.text in ("Sum", "Treatment"):
        return Expression("call", argument.text, (), argument.text)
    return argument
