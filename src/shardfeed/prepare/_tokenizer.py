"""The former place of `formats/tokenizers.py`."""

from shardfeed.formats.tokenizers import LARGEST_ID, LoadedTokenizer, load_tokenizer, open_tokenizer

__all__ = ["LARGEST_ID", "LoadedTokenizer", "load_tokenizer", "open_tokenizer"]
