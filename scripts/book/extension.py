"""What the site adds to Sphinx: Jupyter's anchors and numbers, formulas, rows and signatures."""

import inspect
import re
from typing import Any

import latex2mathml.converter
from docutils import nodes
from sphinx import addnodes
from sphinx.application import Sphinx
from sphinx.transforms import SphinxTransform
from sphinx.util.inspect import stringify_signature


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


def _number_cells(_app: Sphinx, _page: str, _template: str, context: Any, tree: Any) -> None:
    """Give each code cell the number that Jupyter shows beside it, for the style sheet to draw."""
    if tree is not None:
        cells = (node for node in tree.findall(nodes.container) if "cell" in node["classes"])
        numbers = (f' data-number="{cell["exec_count"]}"' for cell in cells)
        context["body"] = re.sub(
            r'<div class="cell [^"]*"', lambda tag: tag[0] + next(numbers), context["body"]
        )


def _public_signature(_app: Sphinx, what: str, _name: str, member: Any, *_: Any) -> Any:
    """A class's own arguments: NNX hides them, Linen adds two, and dataclasses show all."""
    if what != "class" or not inspect.isfunction(member.__init__):
        return None
    hidden = ("self", "parent", "name") if hasattr(member, "init_with_output") else ("self",)
    shown = [
        one.replace(default=...) if repr(one.default).startswith("<") and _has_default(one) else one
        for one in inspect.signature(member.__init__).parameters.values()
        if one.name not in hidden and not one.name.startswith("_")
    ]
    text = stringify_signature(inspect.Signature(shown), show_annotation=False)
    return text.replace("Ellipsis", "..."), None


def _has_default(parameter: inspect.Parameter) -> bool:
    return parameter.default is not parameter.empty


def _write_formula(writer: Any, node: nodes.Element) -> None:
    display = "block" if isinstance(node, nodes.math_block) else "inline"
    writer.body.append(latex2mathml.converter.convert(node.astext(), display=display))
    raise nodes.SkipNode


def _is_a_bare_field(_app: Sphinx, _what: str, name: str, member: Any, *_: Any) -> bool | None:
    """Fields are in their class's signature, and these have no docstring that says more."""
    return name == "dtype" or str(member.__doc__).startswith("Alias for field number") or None


def setup(app: Sphinx) -> None:
    app.add_transform(IndexErrors)
    app.connect("autodoc-skip-member", _is_a_bare_field)
    app.connect("autodoc-process-signature", _public_signature)
    app.connect("html-page-context", _number_cells)
    app.add_html_math_renderer("mathml", (_write_formula, None), (_write_formula, None))
