"""Which differences between a new output and the stored one do not count.

Words and whole numbers must be the same. A decimal may differ by 0.5%, or, if it shows two or more
significant digits, by one in its last place, since rounding can fall either way.
"""

import re
from dataclasses import dataclass
from decimal import Decimal

RELATIVE_TOLERANCE = Decimal("0.005")

_DIGITS = r"[-+]?\d+(?:,\d{3})*(?:\.\d*)?(?:e[-+]?\d+)?"
# Neither a part of a name (float32), nor of a version (0.10.2), nor an exercise's number (03.1).
_DECIMAL = re.compile(
    r"(?<![\w.])(?<!Exercise )[-+]?\d+(?:,\d{3})*(?:\.\d+(?:e[-+]?\d+)?|\.?e[-+]?\d+)(?!\.?\d)"
)
_EMBEDDED_IMAGE = re.compile(r"data:image/png;base64,[\w+/=]*")
# nbval runs cells without numbering them, so a report's "cell 12, line 3" has another cell number.
_CELL_NUMBER = re.compile(r"\bcell \d+, line")


@dataclass(frozen=True)
class Variation:
    """A piece of an output whose marked values really vary. See `lesson_checks.varies`."""

    text: str
    by: float | None = None
    factor: float | None = None

    @property
    def pattern(self) -> re.Pattern[str]:
        # A number's padding goes with it: a column stays aligned when it gains a digit.
        holes = {"{}": f"( *{_DIGITS})", "{...}": r"[^\n]*?", "{rest}": r"(?s:.*)"}
        parts = re.split(r"(\{\}|\{\.\.\.\}|\{rest\})", self.text)
        end = r"(?=\n|\Z)" if self.text.endswith("{...}") else ""
        return re.compile("".join(holes.get(part) or re.escape(part) for part in parts) + end)

    def allows(self, new: re.Match[str], stored: re.Match[str]) -> bool:
        for a, b in zip(map(_value, new.groups()), map(_value, stored.groups()), strict=True):
            if self.by is not None and abs(a - b) > Decimal(str(self.by)):
                return False
            if self.factor is not None and a != b:
                low, high = sorted([abs(a), abs(b)])
                if a * b < 0 or high > low * Decimal(str(self.factor)):
                    return False
        return True


def normalise(text: str) -> str:
    """`text` without what nbval cannot reproduce: a picture's pixels and a cell's number."""
    return _CELL_NUMBER.sub("cell N, line", _EMBEDDED_IMAGE.sub("picture", text))


def reconcile(new: str, stored: str, variations: list[Variation]) -> str:
    """`new`, with each tolerated value replaced by the stored one. What still differs, counts."""
    rules = [(variation.pattern, variation.allows) for variation in variations]
    for pattern, allows in [*rules, (_DECIMAL, _close)]:
        pairs = zip(pattern.finditer(new), pattern.finditer(stored), strict=False)
        for found, expected in reversed(list(pairs)):
            if allows(found, expected):
                new = new[: found.start()] + expected[0] + new[found.end() :]
    return new


def _close(new: re.Match[str], stored: re.Match[str]) -> bool:
    a, b = _value(new[0]), _value(stored[0])
    _, digits, exponent = b.as_tuple()
    last_place = Decimal(1).scaleb(int(exponent)) if len(digits) > 1 else 0
    return abs(a - b) <= max(last_place, RELATIVE_TOLERANCE * abs(b))


def _value(number: str) -> Decimal:
    return Decimal(number.replace(",", ""))
