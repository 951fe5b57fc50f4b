"""HTML output for notebooks. All text is escaped, because site names and formulas come from the user."""

from collections.abc import Iterable, Sequence
from html import escape


def render_preformatted(text: str) -> str:
    return f"<pre>{escape(text)}</pre>"


def render_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def render_row(tag: str, cells: Sequence[str]) -> str:
        style = "text-align: left; white-space: pre-wrap"
        return "<tr>" + "".join(f'<{tag} style="{style}">{escape(cell)}</{tag}>' for cell in cells) + "</tr>"

    return f"<table>{render_row('th', header)}{''.join(render_row('td', row) for row in rows)}</table>"
