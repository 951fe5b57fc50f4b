"""Generate docs/api.md from the docstrings of the public names, with griffe2md.

    python scripts/build_api_reference.py           # writes the page
    python scripts/build_api_reference.py --check   # fails if the page is out of date

The package is analyzed statically, so the script does not import JAX.
"""

import logging
import re
import sys
from pathlib import Path

import griffe
import griffe2md
from reporting import create_parser

ROOT = Path(__file__).parent.parent
PAGE = ROOT / "docs" / "api.md"
PREAMBLE = """# API reference

`make docs` generates this page from the docstrings. `jg` is `jaxgibbs`, and a name that is not listed here is internal.
"""

# A module's public names are its `__all__`, and a class's public members are its methods and properties that have a
# docstring and no leading underscore. The objects below also have members that only other layers of the package use,
# so their public members are listed. Public fields are documented in the Attributes section of their class.
_RESULT_METHODS = ["summary", "extend", "predict", "log_likelihood", "loo", "log_evidence", "to_arviz", "save"]
PUBLIC_MEMBERS = {
    "jg.AutoGibbs": [],
    "jg.Density": [],
    "jg.Fit": [
        *_RESULT_METHODS,
        *["group_effects", "odds_ratios", "predict_draws", "prior_predictive"],
        *["contrast", "marginal_effects", "poststratify"],
        *["plot_forest", "plot_trace", "plot_check", "plot_effect"],
    ],
    "jg.Model": [],
    "jg.Plan": ["conditional"],
    "jg.Posterior": [*_RESULT_METHODS, "probabilities"],
    "jg.Regression": ["model", "prior_predictive"],
    "jg.distributions.CanonicalNormal": ["mean", "sample", "log_prob"],
    "jg.families": ["register"],
    "jg.priors.Horseshoe": [],
    "jg.priors.Lasso": [],
    "jg.priors.SpikeAndSlab": [],
    "jg.updates.Update": ["sites", "init", "step", "adapt", "freeze"],
}
RENDERING_OPTIONS = {
    "show_root_heading": True,
    "show_bases": False,
    "summary": False,
    "filters": ["!."],  # This script renders the members itself.
    "line_length": sys.maxsize,  # Otherwise the output would depend on whether Black is installed.
}


def load_package():
    logging.getLogger("griffe").setLevel(logging.ERROR)
    # A multi-line Returns section describes one value.
    options = {"returns_multiple_items": False, "returns_named_value": False, "ignore_init_summary": True}
    return griffe.load("jaxgibbs", search_paths=[ROOT], docstring_parser="google", docstring_options=options)


def find_public_objects(name, obj):
    """Yield the dotted name and the griffe object of each public descendant of `obj`, in the order of the page."""
    if name in PUBLIC_MEMBERS:
        member_names = PUBLIC_MEMBERS[name]
    elif obj.is_module:
        member_names = sorted(map(str, obj.exports), key=lambda member: (get_member(obj, member).is_module, member))
    else:
        member_names = [key for key, member in obj.all_members.items() if is_public_member(member)]
    for member_name in member_names:
        member = get_member(obj, member_name)
        yield f"{name}.{member_name}", member
        yield from find_public_objects(f"{name}.{member_name}", member)


def is_public_member(member):
    # A distribution's `support` has a NumPyro decorator, with which griffe would show the property as a method.
    if member.name.startswith("_") or member.name == "support" or not member.docstring:
        return False
    return member.is_function or "property" in member.labels


def get_member(obj, name):
    member = obj.all_members[name]
    return member.final_target if member.is_alias else member


def has_public_constructor(cls):
    """Return whether the class documents its arguments. Users never construct a result type, such as `Answer`."""
    docstrings = [obj.docstring for obj in (cls, cls.all_members.get("__init__")) if obj is not None and obj.docstring]
    return any(section.kind == "parameters" for docstring in docstrings for section in docstring.parsed)


def render_object(name, obj):
    options = RENDERING_OPTIONS | {"merge_init_into_class": obj.is_class and has_public_constructor(obj)}
    body = griffe2md.render_object_docs(obj, options).partition("\n")[2]  # The heading has the internal path.
    body = re.sub(r"\[([^\[\]]+)\]\(#[^)]*\)", r"\1", body)  # The links to types have no target on this page.
    return f"{'#' * (name.count('.') + 1)} `{name}`\n\n{body.strip()}\n"


def render_page():
    sections = {}
    for name, obj in find_public_objects("jg", load_package()):
        sections.setdefault(obj.path, render_object(name, obj))  # A re-exported object keeps its first name.
    return re.sub(r"\n{3,}", "\n\n", "\n".join([PREAMBLE, *sections.values()]))


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--check", action="store_true", help="compare the page instead of writing it")
    if not parser.parse_args().check:
        PAGE.write_text(render_page(), encoding="utf-8")
    elif PAGE.read_text(encoding="utf-8") != render_page():
        sys.exit(f"{PAGE.relative_to(ROOT)} is out of date. Run `make docs`.")


if __name__ == "__main__":
    main()
