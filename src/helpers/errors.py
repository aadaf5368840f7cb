"""Show a real error in a lesson without stopping the lesson."""

import re
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager

# The parts of a message that belong to one machine or one run.
_PERSONAL = [
    (re.compile(r"\S*ipykernel_\d+[/\\]\d+\.py"), "<cell>"),
    (re.compile(r"(?<![\w./>\])])(?:[A-Z]:\\|/)(?:[^\s/\\'\"]+[/\\])+"), ".../"),
    (re.compile(r" at 0x[0-9a-fA-F]+"), ""),
]


@contextmanager
def expect_error(kind: type[Exception], match: str, *, brief: bool = False) -> Iterator[None]:
    """Demand that the block raises `kind` with the pattern `match` in its message, and print it.

    It prints the line of the message that matches, less folder names and memory addresses.
    `brief` prints the matching words alone, for a message whose wording varies with the version.
    Any other exception passes through, and a block that raises nothing is an AssertionError.
    """
    try:
        yield
    except kind as error:
        message = str(error)
        found = re.search(match, message)
        if found is None:
            raise AssertionError(f"expected {kind.__name__} to say {match!r}") from error
        text = found.group() if brief else _lines_around(found)
        for pattern, replacement in _PERSONAL:
            text = pattern.sub(replacement, text)
        text = f"{type(error).__name__}: {text.strip()}"
        for line in text.splitlines():
            print(textwrap.fill(line, 96, subsequent_indent="  ", break_on_hyphens=False))
    else:
        raise AssertionError(f"expected {kind.__name__}, but the block raised nothing")


def _lines_around(found: re.Match[str]) -> str:
    before, after = found.string[: found.start()], found.string[found.end() :]
    return before.rpartition("\n")[2] + found.group() + after.partition("\n")[0]
