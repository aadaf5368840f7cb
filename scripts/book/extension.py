"""What the site adds to Sphinx: Jupyter's anchors, formulas with no script, and searchable rows."""

import re
from typing import Any

import latex2mathml.converter
from docutils import nodes
from sphinx import addnodes
from sphinx.application import Sphinx
from sphinx.transforms import SphinxTransform


def heading_anchor(title: str) -> str:
    """As JupyterLab makes it, with capitals and punctuation kept."""
    return title.replace(" ", "-")


class IndexErrors(SphinxTransform):
    """Make each exception's name in the troubleshooting tables a search result for its row."""

    default_priority = 800  # before Sphinx collects the index

    def apply(self, **_: Any) -> None:
        if self.env.docname != "docs/troubleshooting":
            return
        for number, row in enumerate(self.document.findall(nodes.row)):
            quotes = (quote.astext() for quote in row[0].findall(nodes.literal))
            names = {m[1] for quote in quotes if (m := re.match(r"([A-Z][a-z]+[A-Z]\w+):", quote))}
            for name in sorted(names):
                row["ids"].append(anchor := f"{name}-{number}")
                row[0] += addnodes.index(entries=[("single", name, anchor, "main", None)])


def _write_formula(writer: Any, node: nodes.Element) -> None:
    display = "block" if isinstance(node, nodes.math_block) else "inline"
    writer.body.append(latex2mathml.converter.convert(node.astext(), display=display))
    raise nodes.SkipNode


def _is_a_bare_field(_app: Sphinx, _what: str, _name: str, member: Any, *_: Any) -> bool | None:
    """A named tuple's fields are in its signature, and their docstrings say nothing more."""
    return str(member.__doc__).startswith("Alias for field number") or None


def setup(app: Sphinx) -> None:
    app.add_transform(IndexErrors)
    app.connect("autodoc-skip-member", _is_a_bare_field)
    app.add_html_math_renderer("mathml", (_write_formula, None), (_write_formula, None))
