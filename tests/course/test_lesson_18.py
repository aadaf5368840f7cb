"""Lesson 18 ships lesson 14's classifier, and its table of versions names the real pins."""

import ast
import re

import course


def cells(name):
    return course.read(course.ROOT / "notebooks" / f"{name}.ipynb").cells


def classifier(name):
    (source,) = [c.source for c in cells(name) if c.source.startswith("class Classifier")]
    return ast.unparse(ast.parse(source).body[0])


def test_only_the_flatten_differs_from_lesson_14():
    before = classifier("14_your_own_project")
    assert "len(x)" in before
    assert classifier("18_shipping") == before.replace("len(x)", "x.shape[0]")


def test_the_table_of_versions_has_a_stored_export_for_each_row():
    prose = "\n".join(cell.source for cell in cells("18_shipping"))
    stored = {file.stem for file in (course.ROOT / "tests/fixtures/exports").glob("*.jaxexport")}
    pins = re.findall(r"(?m)^jax==([\d.]+)", (course.ROOT / "requirements.txt").read_text("utf-8"))
    assert set(re.findall(r"\*\*Written by ([\d.]+)\*\*", prose)) == stored == set(pins)
