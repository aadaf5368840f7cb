"""Each exercise's starter fails, its solution passes, and a near miss is told why."""

import re
import runpy
from pathlib import Path

import pytest

import course
from helpers import exercises

VERDICT = re.compile(r"^Exercise (\d\d\.\d+): (solved|not solved yet)\.", re.MULTILINE)
NEEDS_TORCH = {"11"}


@pytest.fixture(params=course.LESSONS, ids=lambda path: path.stem)
def lesson(request):
    if request.param.name[:2] in NEEDS_TORCH:
        pytest.importorskip("torch")
    return request.param


def names(lesson):
    count = len(course.tagged(course.read(lesson), "exercise"))
    assert count >= 3
    return [f"{lesson.name[:2]}.{i + 1}" for i in range(count)]


def flat(text):
    return " ".join(text.split())


def test_starters_fail_and_near_misses_get_their_own_hint(lesson, capsys):
    notebook, namespace, starters = course.read(lesson), {}, {}
    (imports,) = course.tagged(notebook, "exercise-imports")
    exec(imports.source, namespace)
    for name, cell in zip(names(lesson), course.tagged(notebook, "exercise"), strict=True):
        exec(cell.source, namespace)
        starters[name] = flat(capsys.readouterr().out)
        assert f"Exercise {name}: not solved yet." in starters[name]

    file = Path(__file__).parent / "wrong_answers" / f"lesson_{lesson.name[:2]}.py"
    wrong = runpy.run_path(str(file))["WRONG"]
    assert {name for name, *_ in wrong} == set(starters)
    for name, *answer, hint in wrong:
        exercises.check(name, *answer)
        said = flat(capsys.readouterr().out)
        assert said.startswith(f"Exercise {name}: not solved yet. Hint:")
        assert hint in said
        assert hint not in starters[name]


def test_solutions_pass(lesson, capsys):
    runpy.run_path(str(lesson.parent / "solutions" / f"{lesson.stem}.py"))
    said = capsys.readouterr().out
    assert VERDICT.findall(said) == [(name, "solved") for name in names(lesson)], said
