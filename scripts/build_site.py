"""Build the course as a static site, from the stored notebooks and the docs. No lesson is run."""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

from sphinx.cmd.build import build_main

import course
from book import pages


def build(sources: Path, site: Path) -> int:
    """Sphinx's exit status. Any warning, such as a broken link or anchor, is a failure."""
    settings = course.ROOT / "scripts" / "book"
    options = ["--quiet", "--fail-on-warning", "--conf-dir", settings]
    return build_main([*map(str, [*options, "--doctree-dir", sources / ".trees", sources, site])])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("site", type=Path, help="the folder to write")
    site = parser.parse_args().site
    with tempfile.TemporaryDirectory() as folder:
        # MyST-NB leaves its working files beside the output, so that is built here too.
        sources, built = Path(folder, "sources"), Path(folder, "built")
        pages.write_sources(sources)
        if status := build(sources, built):
            sys.exit(status)
        shutil.copytree(built, site, dirs_exist_ok=True)
