"""Give every lesson the same set-up cell and metadata.

With --remote, also read the course's URL from git and write it into the set-up cell, with an
Open in Colab badge in every lesson and in the README.
"""

import argparse
import json
import re
import subprocess
from pathlib import Path
from urllib.parse import quote, urlsplit

import nbformat

import course

METADATA = {
    "accelerator": "TPU",
    "colab": {"gpuType": "V5E1"},
    "kernelspec": {"display_name": "Python 3", "language": "python", "name": "python3"},
    "language_info": {"name": "python"},
}
_IMAGE = "![Open in Colab](https://colab.research.google.com/assets/colab-badge.svg)"
_BADGE = re.compile(rf" ?\[{re.escape(_IMAGE)}\]\(\S+\)")


def stamp_setup(notebook: nbformat.NotebookNode, source: str) -> None:
    """Make `source` the first code cell, after the opening text, and reset the metadata."""
    if not course.tagged(notebook, "setup"):
        cell = nbformat.v4.new_code_cell(metadata={"tags": ["setup"]})
        notebook.cells.insert(1, cell)
    cell = course.tagged(notebook, "setup")[0]
    cell.source = source.strip()
    cell.metadata["jupyter"] = {"source_hidden": True}
    notebook.metadata = nbformat.from_dict(METADATA)


def github_repository(remote: str) -> str:
    """`owner/name` from a remote's URL. Whatever else it holds, such as a token, is left out."""
    url = urlsplit(remote if "://" in remote else "ssh://" + remote.replace(":", "/", 1))
    name = url.path.strip("/").removesuffix(".git")
    if url.hostname != "github.com" or not re.fullmatch(r"[\w.-]+/[\w.-]+", name):
        raise SystemExit(
            "Colab opens notebooks from GitHub only, and this remote is not "
            f"github.com/OWNER/NAME (its host is {url.hostname})."
        )
    return name


def stamp_url(root: Path, repository: str, branch: str) -> None:
    def badge(lesson: str) -> str:
        path = quote(f"{repository}/blob/{branch}/notebooks/{lesson}")
        return f"[{_IMAGE}](https://colab.research.google.com/github/{path})"

    cell = root / "scripts" / "setup_cell.py"
    line = "COURSE_URL = " + json.dumps(f"git+https://github.com/{repository}@{quote(branch)}")
    cell.write_text(re.sub(r"(?m)^COURSE_URL = .*", line, cell.read_text("utf-8")), "utf-8")

    for path in _lessons(root):
        notebook = course.read(path)
        title, _, rest = _BADGE.sub("", notebook.cells[0].source).partition("\n")
        notebook.cells[0].source = f"{title}\n\n{badge(path.name)}\n\n{rest.lstrip()}"
        nbformat.write(notebook, path)

    readme = root / "README.md"
    row = r"(?m)^\| \[[^]]+\]\(notebooks/(\w+\.ipynb)\)"
    text = _BADGE.sub("", readme.read_text("utf-8"))
    readme.write_text(re.sub(row, lambda link: f"{link[0]} {badge(link[1])}", text), "utf-8")


def _lessons(root: Path) -> list[Path]:
    return [root / path.relative_to(course.ROOT) for path in course.LESSONS]


def _git(root: Path, *arguments: str) -> str:
    done = subprocess.run(["git", *arguments], cwd=root, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"`git {' '.join(arguments)}` failed: {done.stderr.strip()}")
    return done.stdout.strip()


def stamp(root: Path, remote: str | None = None) -> None:
    if remote:
        repository = github_repository(_git(root, "remote", "get-url", "--", remote))
        stamp_url(root, repository, _git(root, "symbolic-ref", "--short", "HEAD"))
    for path in _lessons(root):
        notebook = course.read(path)
        stamp_setup(notebook, (root / "scripts" / "setup_cell.py").read_text("utf-8"))
        nbformat.write(notebook, path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--remote", nargs="?", const="origin", help="default: origin")
    stamp(course.ROOT, parser.parse_args().remote)
