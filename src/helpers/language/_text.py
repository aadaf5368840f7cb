"""Text files to train on."""

from pathlib import Path

from helpers.language._files import Source

_LIMIT = 2**30  # bytes. As 32-bit tokens, such a text takes four times that.


def read_text(file: Source | None = None) -> str:
    """The text of a UTF-8 file, or by default the bundled Tiny Shakespeare."""
    path = Path(__file__).with_name("tinyshakespeare.txt") if file is None else Path(file)
    path = path.expanduser()
    if (size := path.stat().st_size) > _LIMIT:
        raise ValueError(f"{path} has {size:,} bytes, and the limit is {_LIMIT:,}")
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {line}: this is not UTF-8. Save it as UTF-8.") from None
    if "\0" in text:
        raise ValueError(f"{path} has zero bytes in it, so it is not UTF-8. Save it as UTF-8.")
    if not text.strip():
        raise ValueError(f"{path} is empty")
    return text
