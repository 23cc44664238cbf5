"""Loads a tokenizer with its config files, and finds its end token."""

import functools
import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from shardfeed._checks import import_extra, integer
from shardfeed._errors import ConfigError, warn
from shardfeed.formats.metadata import vocabulary_fingerprint

LARGEST_ID = 2**31 - 1

_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "<|eos|>", "[EOS]")
_CONFIGS = ("tokenizer_config.json", "special_tokens_map.json")

FindFile = Callable[[str], Path | None]


@dataclass
class LoadedTokenizer:
    """A tokenizer in any of the forms that users give.

    Attributes:
        definition: the content of a tokenizer.json.
        parsed: its `tokenizers.Tokenizer`.
        original: the object that was given, if it was one.
        find: gives the path of another of the tokenizer's files, if it has that one.
    """

    name: str
    definition: str
    parsed: Any
    original: Any = None
    find: FindFile = field(default=lambda name: None)

    @functools.cached_property
    def size(self) -> int:
        """One more than the largest id, as ids may have gaps."""
        return max(self._vocabulary.values(), default=0) + 1

    @property
    def fingerprint(self) -> str:
        added = {token.content for token in self.parsed.get_added_tokens_decoder().values()}
        return vocabulary_fingerprint({t: n for t, n in self._vocabulary.items() if t not in added})

    @functools.cached_property
    def _vocabulary(self) -> dict[str, int]:
        return self.parsed.get_vocab()

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        """The settings of transformers, such as `eos_token` and `chat_template`."""
        merged: dict[str, Any] = {}
        for path in filter(None, map(self.find, _CONFIGS)):
            try:
                settings = json.loads(path.read_bytes())
                merged = {k: v for k, v in settings.items() if v is not None} | merged
            except (ValueError, AttributeError) as error:
                raise ConfigError(f"{path} is damaged. Restore it, or pass --eos.") from error
        return merged

    def special_tokens(self) -> dict[str, Any]:
        """Tokens by their roles, such as `eos_token`."""
        if self.original is not None:
            return dict(getattr(self.original, "special_tokens_map", {}))
        extra = self.config.get("extra_special_tokens")
        settings = self.config | (extra if isinstance(extra, dict) else {})
        spelt = {k: v.get("content") if isinstance(v, dict) else v for k, v in settings.items()}
        return {k: v for k, v in spelt.items() if k.endswith("_token") and isinstance(v, str)}

    def end_token(self) -> str:
        """The config's `eos_token`, else the vocabulary's one usual end token."""
        has = lambda token: self.parsed.token_to_id(token) is not None  # noqa: E731
        if (token := self.special_tokens().get("eos_token")) and has(token):
            return token
        added = [token.content for token in self.parsed.get_added_tokens_decoder().values()]
        usual = [token for token in _END_TOKENS if token in added] or [*filter(has, _END_TOKENS)]
        if len(usual) != 1:
            listed = ", ".join(map(repr, (usual or added)[:12])) or "none"
            raise ConfigError(
                f"Cannot tell which token of {self.name} ends a document. Name it, or its id, with "
                f"--eos (eos=). Its special tokens are {listed}."
            )
        return usual[0]

    def id_of(self, role: str, token: int | str) -> int:
        if not isinstance(token, str):
            number = integer(role, token, 0, LARGEST_ID)
            if number >= self.size:
                warn(
                    f"{role} {number} lies beyond the tokenizer's {self.size:,} ids. The model "
                    "needs room."
                )
            return number
        found = self.parsed.token_to_id(token)
        if found is None:
            raise ConfigError(f"{role} {token!r} is not one token of the vocabulary. Give its id.")
        return int(found)

    def size_with(self, *ids: int | None) -> int:
        size = max(self.size, *((number or 0) + 1 for number in ids))
        return integer("The vocabulary's size", size, 1, LARGEST_ID + 1)


def open_tokenizer(tokenizer: Any) -> LoadedTokenizer:
    import_extra("tokenizers", "text")
    if isinstance(tokenizer, str | os.PathLike):
        name, path, find = _locate(os.fspath(tokenizer))
        return LoadedTokenizer(name, *_read(path), find=find)
    if hasattr(backend := getattr(tokenizer, "backend_tokenizer", tokenizer), "to_str"):
        name, definition = getattr(tokenizer, "name_or_path", "") or "unnamed", backend.to_str()
        return LoadedTokenizer(name, definition, parse_tokenizer(definition), tokenizer)
    raise ConfigError(
        "tokenizer must be a hub name, the path of a tokenizer.json, or a tokenizer of the "
        f"tokenizers or transformers library, not {type(tokenizer).__name__}."
    )


def open_as_transformers_does(tokenizer: Any) -> LoadedTokenizer:
    """Load a name or a folder through transformers, if that is installed and knows its class.

    transformers 5 rebuilds a tokenizer from its class, which may split words otherwise than the
    tokenizer.json does. A model is prompted with those ids, so it should be tuned on them.
    """
    loaded = open_tokenizer(tokenizer)
    if (
        loaded.original is not None
        or os.path.isfile(tokenizer)
        or "tokenizer_class" not in loaded.config
    ):
        return loaded
    try:
        from transformers import AutoTokenizer

        theirs = AutoTokenizer.from_pretrained(
            os.path.expanduser(tokenizer), trust_remote_code=False
        )
        return replace(open_tokenizer(theirs), name=loaded.name)
    except Exception as error:
        if not (isinstance(error, ImportError) and error.name == "transformers"):
            cause = str(error).strip().partition("\n")[0]
            warn(f"transformers cannot load {loaded.name} ({cause}). Using its tokenizer.json.")
        return loaded


def load_tokenizer(given: str) -> Any:
    """The tokenizer of a hub name, of a tokenizer.json, or of a folder that holds one."""
    return open_tokenizer(given).parsed


def _read(path: Path) -> tuple[str, Any]:
    try:
        definition = path.read_text(encoding="utf-8-sig")
        return definition, parse_tokenizer(definition)
    except Exception as error:
        raise ConfigError(
            f"{path} is not a tokenizer.json of the tokenizers library ({error}). A "
            "transformers tokenizer's save_pretrained() writes one."
        ) from None


def parse_tokenizer(definition: str) -> Any:
    tokenizer = import_extra("tokenizers", "text").Tokenizer.from_str(definition)
    # A tokenizer.json may be set up for fine-tuning: it would cut documents, or draw at random.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    if getattr(tokenizer.model, "dropout", None):
        tokenizer.model.dropout = None
    return tokenizer


def _locate(given: str) -> tuple[str, Path, FindFile]:
    """The name to record, the tokenizer.json, and what finds the files beside it."""
    path = Path(given).expanduser()
    if path.exists():
        name = Path(os.path.abspath(path)).name
        path = path / "tokenizer.json" if path.is_dir() else path
        return (
            name,
            path,
            lambda other: path.parent / other if (path.parent / other).is_file() else None,
        )
    if given.endswith(".json") or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", given):
        raise ConfigError(f"The tokenizer {given} does not exist. Check the path.")
    hub = import_extra("huggingface_hub", "text")

    def find(name: str) -> Path | None:
        try:
            return Path(hub.hf_hub_download(given, name))
        except hub.utils.EntryNotFoundError:
            return None

    try:
        return given, Path(hub.hf_hub_download(given, "tokenizer.json")), find
    except Exception as error:  # which classes depends on the hub's HTTP client
        cause = str(error).strip().partition("\n")[0]
        raise ConfigError(
            f"{given!r} is no file here, and its tokenizer.json cannot be fetched from the Hugging "
            f"Face Hub ({cause}). Check the name, set HF_TOKEN for a gated model, or give a path."
        ) from error
