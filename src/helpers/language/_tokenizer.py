"""A pretrained model's own way of cutting text into tokens."""

from collections.abc import Iterable

import tokenizers

from helpers.language._files import Source, download, existing, read_json


class Tokenizer:
    """From a model's folder, or its name on the hub. `end` is the token that ends a text."""

    def __init__(self, source: Source, *, revision: str | None = None) -> None:
        folder = download(source, revision=revision)
        file = existing(folder / "tokenizer.json")
        try:
            loaded = tokenizers.Tokenizer.from_file(str(file))
        except Exception as error:  # the library raises nothing more exact
            raise ValueError(f"{file} is not a tokenizer: {error}") from None
        # From version 1.0 on, it has to be compiled first.
        self._tokenizer = loaded.compile() if hasattr(loaded, "compile") else loaded
        end = read_json(folder / "config.json").get("eos_token_id")
        if end is None:
            raise ValueError(f"{folder / 'config.json'} has no eos_token_id")
        self.end: int = end[0] if isinstance(end, list) else end

    def encode(self, text: str, *, start: bool = True) -> list[int]:
        """The tokens of `text`. Some models expect a special one first, unless `start` is False."""
        return list(self._tokenizer.encode(text, add_special_tokens=start).ids)

    def decode(self, tokens: Iterable[int]) -> str:
        """The text of `tokens`, with the special ones written out."""
        return self._tokenizer.decode([int(t) for t in tokens], skip_special_tokens=False)
