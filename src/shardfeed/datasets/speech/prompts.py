"""`prompt="whisper"`: the language and task tokens that Whisper expects before a transcript."""

import re
import sys
from typing import Any

import numpy as np

from shardfeed._errors import ConfigError
from shardfeed.datasets.speech.encoding import packed
from shardfeed.datasets.speech.selection import Selection

_TASK = ("<|transcribe|>", "<|notimestamps|>")
_START, _END = "<|startoftranscript|>", "<|endoftext|>"
_OTHER_CODES = {"nb": "no", "jv": "jw", "iw": "he", "fil": "tl", "cmn": "zh"}  # Whisper's are older


class WhisperPrompt:
    """Makes labels of the form: language, transcribe, no timestamps, the text, end of text.

    They lack the start token, which the model adds when it shifts them into decoder inputs.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        ids = [self._id_of(token) for token in (_START, _END, *_TASK)]
        if None in ids:
            raise ConfigError(
                f'prompt="whisper" needs the tokenizer of Whisper itself, which has {_TASK[0]}, '
                f"and not {repr(tokenizer)[:60]}. Pass that object, or leave prompt out."
            )
        self._start, self._end, *self._task = ids
        self._packed_end = packed([self._end], "The end token")
        # Corpora such as FLEURS say "English". Whisper's tokenizers have a table of such names.
        module = sys.modules.get(type(tokenizer).__module__)
        self._codes: dict[str, str] = getattr(module, "TO_LANGUAGE_CODE", {})
        self._prompts: dict[str, bytes | None] = {}  # by language

    def added(self, labels: bytes, language: str) -> bytes:
        """Labels, as int64 bytes, with this prompt in place of any that the tokenizer adds."""
        if (prompt := self._prompt(language)) is None:
            raise LookupError(f"Whisper has no token for the language {language!r}")
        ids, start, last = memoryview(labels).cast("q"), self._start, self._task[-1]
        first = 0
        if ids and ids[0] == start:
            while first < len(ids) and start <= ids[first] <= last:  # as all a prompt's tokens are
                first += 1
        ends = first < len(ids) and ids[-1] == self._end
        return prompt + labels[8 * first :] + (b"" if ends else self._packed_end)

    def check_languages(self, selection: Selection) -> None:
        table = selection.corpus.table
        unknown = [n for n, name in enumerate(table.languages) if self._prompt(name) is None]
        if not unknown:
            return
        used = np.intersect1d(table.language_numbers[selection.rows], unknown)
        if len(used):
            raise ConfigError(
                f"{table.name} has utterances in the language {table.languages[used[0]]!r}, for "
                'which Whisper has no token. It knows codes such as "en". Pass language= for '
                "utterances that have none, name another column in columns=, or leave them out "
                "with where()."
            )

    def _prompt(self, language: str) -> bytes | None:
        if language not in self._prompts:
            name = self._codes.get(language.lower(), language.lower())
            found = re.fullmatch(r"([a-z]{2,3})([-_].*)?", name)  # as in "pt-BR"
            code = found and _OTHER_CODES.get(found[1], found[1])
            ids = [self._id_of(f"<|{code}|>") if code else None, *self._task]
            self._prompts[language] = None if None in ids else packed(ids, "The prompt")
        return self._prompts[language]

    def _id_of(self, token: str) -> Any:
        """None for an unknown token."""
        tokenizer = self._tokenizer
        if hasattr(tokenizer, "get_added_vocab"):  # transformers
            return tokenizer.get_added_vocab().get(token)
        if hasattr(tokenizer, "token_to_id"):  # tokenizers
            return tokenizer.token_to_id(token)
        if token in getattr(tokenizer, "special_tokens_set", ()):  # tiktoken
            return tokenizer.encode_single_token(token)
        return getattr(tokenizer, "special_tokens", {}).get(token)  # openai-whisper
