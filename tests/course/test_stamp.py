import shutil
import subprocess

import pytest

import course
import stamp


@pytest.mark.parametrize(
    "remote",
    [
        "https://github.com/owner/name",
        "https://user:secret@github.com/owner/name.git",
        "git@github.com:owner/name.git",
        "ssh://git@github.com:22/owner/name/",
    ],
)
def test_reads_every_form_of_remote(remote):
    assert stamp.github_repository(remote) == "owner/name"


@pytest.mark.parametrize("remote", ["https://example.org/a/b", "../copy", 'git@github.com:a/b"c'])
def test_refuses_what_colab_cannot_open(remote):
    with pytest.raises(SystemExit, match="GitHub only"):
        stamp.github_repository(remote)


def test_stamps_every_lesson_and_the_readme_and_can_be_repeated(tmp_path):
    for folder in ("notebooks", "scripts"):
        shutil.copytree(course.ROOT / folder, tmp_path / folder)
    shutil.copy(course.ROOT / "README.md", tmp_path)
    subprocess.run(["git", "init", "-q", "-b", "main"], cwd=tmp_path, check=True)
    for name in ("first", "second"):
        url = f"https://github.com/owner/{name}.git"
        subprocess.run(["git", "remote", "add", name, url], cwd=tmp_path, check=True)
        stamp.stamp(tmp_path, name)

    readme = (tmp_path / "README.md").read_text("utf-8")
    assert "owner/first" not in readme
    for path in course.LESSONS:
        notebook = course.read(tmp_path / "notebooks" / path.name)
        link = f"github/owner/second/blob/main/notebooks/{path.name})"
        assert link in readme and link in notebook.cells[0].source
        assert notebook.cells[0].source.count("colab-badge") == 1
        assert 'COURSE_URL = "git+https://github.com/owner/second@main"' in notebook.cells[1].source
        assert notebook.cells[2:] == course.read(path).cells[2:]
