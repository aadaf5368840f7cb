"""Show a real error in a lesson without stopping the lesson."""

import re
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

# A link has to stay in one piece.
_WRAPPER = textwrap.TextWrapper(
    96, subsequent_indent="  ", break_on_hyphens=False, break_long_words=False
)
# The parts of a message that belong to one machine or one run.
_PERSONAL = [
    (re.compile(r"\S*ipykernel_\d+[/\\]\d+\.py"), "<cell>"),
    (re.compile(r"(?<![\w./>\])])(?:[A-Z]:\\|/)(?:[^\s/\\'\"]+[/\\])+"), ".../"),
    (re.compile(r" at 0x[0-9a-fA-F]+"), ""),
]


@contextmanager
def expect_error(
    kind: type[Exception],
    match: str,
    *,
    brief: bool = False,
    lines: int = 1,
    also: str | Sequence[str] = (),
) -> Iterator[None]:
    """Demand that the block raises `kind` with the pattern `match` in its message, and print it.

    It prints `lines` lines of the message, from the one that matches, and each line that matches a
    pattern in `also`, with "..." for a gap. Blank lines, folders and memory addresses are left out.
    `brief` prints the matching words alone, for a message whose wording varies with the version.
    Any other exception passes through, and a block that raises nothing is an AssertionError.
    """
    patterns = [match, also] if isinstance(also, str) else [match, *also]
    try:
        yield
    except kind as error:
        found = []
        for pattern in patterns:
            if not (place := re.search(pattern, str(error))):
                raise AssertionError(f"expected {kind.__name__} to say {pattern!r}") from error
            found.append(place)
        text = " ... ".join(place[0] for place in found) if brief else _excerpt(found, lines)
        for personal, replacement in _PERSONAL:
            text = personal.sub(replacement, text)
        for line in f"{type(error).__name__}: {text.strip()}".splitlines():
            print(_WRAPPER.fill(line))
    else:
        raise AssertionError(f"expected {kind.__name__}, but the block raised nothing")


def _excerpt(found: list[re.Match[str]], lines: int) -> str:
    """The lines that the matches touch, and at least `lines` lines from the first match on."""
    written = list(re.finditer(r"(?m)^.*\S.*$", found[0].string))
    touched = [
        [i for i, line in enumerate(written) if line.start() <= m.end() and m.start() <= line.end()]
        for m in found
    ]
    first = min(touched[0], default=0)
    wanted = sorted(set(range(first, min(first + lines, len(written)))).union(*touched))
    return "\n".join(
        ("" if i == wanted[0] or i - 1 in wanted else "...\n") + written[i][0] for i in wanted
    )
