import re

import pytest

from helpers.diagnose import Finding, Report


def test_the_users_names_stay_text_in_html():
    name = "<img src=x onerror=alert(1)>"
    report = Report(
        name, name, [Finding("k", name, name, name)], [name], [name], {}, [(name, name)]
    )
    assert "<img" not in report._repr_html_()
    assert report._repr_html_().count("&lt;img") == 9


def test_html_leaves_text_and_background_colours_to_the_theme():
    html = Report("c", "s", [Finding("k", "w", "m", "f")])._repr_html_()
    assert not re.search(r"color:|background:(?!none)", html)


def test_many_findings_of_one_kind_stay_short():
    report = Report("c", "s", [Finding("k", f"leaf{i}", "moved", "mend") for i in range(100)])
    assert len(str(report).splitlines()) == 7 and "96 more" in str(report)


def test_text_wraps_alike_whatever_a_cells_number_is():
    def text(cell, padding):
        message = f"{'word ' * 12}{'x' * padding} from cell {cell}, line 3 and on"
        return str(Report("c", "s", [Finding("k", "f.py:1: code", message, "f")]))

    for padding in range(1, 30):
        assert text(100, padding).replace("cell 100, line", "cell 1, line") == text(1, padding)


def test_only_a_check_that_ran_and_found_nothing_passes():
    passed = Report("c", "fine", notes=["by the way"])
    assert passed.ok and passed and passed.raise_if_failed() is None
    for report in (Report("c", "s", skipped=["why"]), Report("c", "s", [Finding(*"kwm", "why")])):
        assert not report.ok and not report
        with pytest.raises(AssertionError, match="why"):
            report.raise_if_failed()
