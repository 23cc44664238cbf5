"""Loads a tokenizer, so that its name gives the same ids in every command."""

import codecs
import contextlib
import functools
import hashlib
import importlib.metadata
import importlib.util
import json
import os
import re
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from shardfeed._checks import import_extra, integer
from shardfeed._errors import ConfigError
from shardfeed.formats.fingerprints import RecordedTokenizer, identify
from shardfeed.storage.cache import digest, private_folder

LARGEST_ID = 2**31 - 1

_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "<|eos|>", "[EOS]")
_CONFIGS = ("tokenizer_config.json", "special_tokens_map.json")
_TEMPLATES = {
    "default": "chat_template.jinja",
    "tool_use": "additional_chat_templates/tool_use.jinja",
}
_CHAT_SETTINGS = ("chat_template", "sanitize_control_tokens", "chat_control_tokens")

FindFile = Callable[[str], Path | None]


@dataclass
class LoadedTokenizer:
    """A tokenizer in any of the forms that users give.

    Attributes:
        source: the hub name or whole path from which it can be loaded again, if there is one.
        definition: the content of a tokenizer.json.
        config: the settings of transformers, such as `eos_token` and `chat_template`.
        digest: a hash of the definition, or of a stored one that gives the same ids.
    """

    name: str
    source: str | None
    definition: bytes = field(repr=False)
    config: Mapping[str, Any] = field(repr=False)
    digest: str = ""

    def __post_init__(self) -> None:
        self.digest = self.digest or hashlib.sha256(self.definition).hexdigest()

    @functools.cached_property
    def parsed(self) -> Any:
        """Its `tokenizers.Tokenizer`."""
        return parse_tokenizer(self.definition)

    @functools.cached_property
    def record(self) -> RecordedTokenizer:
        text = hashlib.sha256(self.definition).hexdigest()
        found = _remembered(text, [], lambda: identify(self.parsed))
        return RecordedTokenizer(*found)._replace(name=self.name)

    def described(self, eos: int | None = None, bos: int | None = None) -> dict[str, Any]:
        """The fields of `Metadata` for shards that it wrote with these separators."""
        size = max(self.record.vocab_size or 1, (eos or 0) + 1, (bos or 0) + 1)
        return {
            "tokenizer": self.name,
            "tokenizer_source": self.source,
            "vocab_size": integer("The vocabulary's size", size, 1, LARGEST_ID + 1),
            "vocabulary": self.record.vocabulary,
            "fingerprint": self.record.fingerprint,
        }

    def special_tokens(self) -> dict[str, str]:
        """Tokens by their roles, such as `eos_token`."""
        extra = self.config.get("extra_special_tokens")
        settings = {**self.config, **(extra if isinstance(extra, dict) else {})}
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

    def begin_id(self) -> int | None:
        """The id that the tokenizer itself puts before a text, if it does."""
        if self.parsed.post_processor is None:
            return None
        library = _library()
        word = library.Tokenizer(library.models.WordLevel({"a": 0}, "a")).encode("a")
        encoding = self.parsed.post_processor.process(word)
        before = encoding.ids[: encoding.special_tokens_mask.index(0)]
        if len(before) > 1:
            raise ConfigError(
                f"{self.name} puts several ids before a text: {before}. Name the one that begins "
                "a document with bos=, or pass bos=False."
            )
        return before[0] if before else None

    def id_of(self, role: str, token: int | str) -> int:
        if not isinstance(token, str):
            return integer(role, token, 0, LARGEST_ID)
        found = self.parsed.token_to_id(token)
        if found is None:
            raise ConfigError(f"{role} {token!r} is not one token of the vocabulary. Give its id.")
        return int(found)


def open_tokenizer(tokenizer: Any) -> LoadedTokenizer:
    """Open a hub name, a folder, a tokenizer.json, or an object of transformers or `tokenizers`.

    transformers 5 rebuilds a model's tokenizer from its class, which may split words otherwise
    than its tokenizer.json does. The model is prompted with those ids, so a name or a folder is
    loaded through transformers, where that is installed.
    """
    _library()
    if not isinstance(tokenizer, str | os.PathLike):
        return _of_object(tokenizer)
    name, source, path, find = _locate(os.fspath(tokenizer))
    if os.path.isfile(source) or not importlib.util.find_spec("transformers"):
        return _read(name, source, path, find)

    def load() -> tuple:
        loaded = _read(name, source, path, find)
        if "tokenizer_class" in loaded.config or find("config.json"):
            loaded = _through_transformers(loaded, path)
        return loaded.definition.decode(), loaded.config, loaded.digest

    # A hub's files lie in a folder that is named for their revision.
    own = ("*.json", "*.jinja", "additional_chat_templates/*")
    files = sorted(file for pattern in own for file in Path(source).glob(pattern) if file.exists())
    changes = [(str(file), file.stat().st_ctime_ns) for file in files]
    version = [importlib.metadata.version("transformers"), str(path), changes]
    definition, config, hashed = _remembered(source, version, load)
    return LoadedTokenizer(name, source, definition.encode(), config, hashed)


def _remembered(name: str, version: list, compute: Callable[[], Any]) -> Any:
    """A JSON value from the cache: importing transformers and hashing a vocabulary take seconds."""
    key = digest([3, importlib.metadata.version("tokenizers"), version])
    kept = private_folder("tokenizers") / f"{digest(name)}.json"
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        return json.loads(kept.read_bytes())[key]
    value = compute()
    with contextlib.suppress(OSError):
        draft = kept.with_suffix(f".{uuid.uuid4().hex}")
        draft.write_text(json.dumps({key: value}))
        draft.replace(kept)
    return value


def _through_transformers(stored: LoadedTokenizer, path: Path) -> LoadedTokenizer:
    name, source = stored.name, stored.source
    try:
        from transformers import AutoTokenizer

        theirs = _of_object(AutoTokenizer.from_pretrained(source, trust_remote_code=False))
    except Exception as error:  # of any class, as each model has a loader of its own
        raise ConfigError(
            f"transformers cannot load the tokenizer {name} ({_first_line(error)}), so the ids "
            f"that the model is prompted with are unknown. Pass the loaded tokenizer as "
            f"tokenizer=, or {path} to take that file's ids."
        ) from error
    theirs.name, theirs.source = name, source
    if theirs.record == stored.record:  # so that upgrading transformers does not redo a folder
        theirs.digest = stored.digest
    return theirs


def load_tokenizer(given: str) -> Any:
    """The `tokenizers.Tokenizer` of a hub name, a folder or a tokenizer.json."""
    return open_tokenizer(given).parsed


def load_decoder(given: str) -> Any:
    """A `tokenizers.Tokenizer` that is only to decode, which needs no import of transformers."""
    _library()
    return _read(*_locate(given)).parsed


def parse_tokenizer(definition: bytes) -> Any:
    tokenizer = _library().Tokenizer.from_buffer(definition)
    # A tokenizer.json may be set up for fine-tuning: it would cut documents, or draw at random.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    if getattr(tokenizer.model, "dropout", None):
        tokenizer.model.dropout = None
    return tokenizer


def _library() -> Any:
    library = import_extra("tokenizers", "text")
    if not library.__version__.startswith("0."):  # version 1 has another API
        raise ConfigError(
            f"tokenizers {library.__version__} is not supported. Run: pip install 'tokenizers<1'"
        )
    return library


def _of_object(tokenizer: Any) -> LoadedTokenizer:
    backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
    if not hasattr(backend, "to_str"):
        raise ConfigError(
            "tokenizer must be a hub name, the path of a tokenizer.json, or a tokenizer of the "
            f"tokenizers or transformers library, not {type(tokenizer).__name__}."
        )
    config = {key: getattr(tokenizer, key, None) for key in _CHAT_SETTINGS}
    config |= getattr(tokenizer, "special_tokens_map", {})
    name = os.fspath(getattr(tokenizer, "name_or_path", ""))
    source = os.path.abspath(name) if os.path.exists(name) else name or None
    return LoadedTokenizer(name or "unnamed", source, backend.to_str().encode(), config)


def _read(name: str, source: str, path: Path, find: FindFile) -> LoadedTokenizer:
    config: dict[str, Any] = {}
    for file in filter(None, map(find, _CONFIGS)):
        try:
            settings = json.loads(file.read_bytes())
            config = {k: v for k, v in settings.items() if v is not None} | config
        except (ValueError, AttributeError) as error:
            raise ConfigError(f"{file} is damaged. Restore it.") from error
    if find(_TEMPLATES["default"]):
        files = {role: find(file) for role, file in _TEMPLATES.items()}
        config["chat_template"] = {k: v.read_text("utf-8-sig") for k, v in files.items() if v}
    try:
        definition = path.read_bytes().removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")
        loaded = LoadedTokenizer(name, source, definition, config)
        loaded.parsed = parse_tokenizer(loaded.definition)
    except Exception as error:  # the library raises no narrower class
        raise ConfigError(
            f"{path} is not a tokenizer.json of the tokenizers library ({error}). A "
            "transformers tokenizer's save_pretrained() writes one."
        ) from None
    return loaded


def _locate(given: str) -> tuple[str, str, Path, FindFile]:
    """The name and the source to record, the tokenizer.json, and what finds the files beside it."""
    place = Path(os.path.abspath(os.path.expanduser(given)))
    if place.exists():
        path = place / "tokenizer.json" if place.is_dir() else place
        beside = lambda name: path.parent / name if (path.parent / name).is_file() else None  # noqa: E731
        return place.name, str(place), path, beside
    if given.endswith(".json") or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", given):
        raise ConfigError(f"The tokenizer {given} does not exist. Check the path.")
    hub = import_extra("huggingface_hub", "text")

    def find(name: str) -> Path | None:
        try:
            return Path(hub.hf_hub_download(given, name))
        except hub.utils.EntryNotFoundError:
            return None

    try:
        return given, given, Path(hub.hf_hub_download(given, "tokenizer.json")), find
    except Exception as error:  # which classes depends on the hub's HTTP client
        raise ConfigError(
            f"{given!r} is no file here, and its tokenizer.json cannot be fetched from the Hugging "
            f"Face Hub ({_first_line(error)}). Check the name, set HF_TOKEN for a gated model, or "
            "give a path."
        ) from error


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
