"""What `prepare chat` and `prepare pairs` share: from rows of conversations to masked shards."""

import contextlib
import copy
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from shardfeed._checks import integer, one_of
from shardfeed._errors import ConfigError, warn
from shardfeed._lazy import pa
from shardfeed.formats.metadata import Metadata
from shardfeed.formats.tokenizers import LoadedTokenizer
from shardfeed.prepare._chat_styles import ChatTokens, PlainStyle, TemplateStyle
from shardfeed.prepare._conversations import Conversation, lower_case
from shardfeed.prepare._kept_columns import ColumnKeeper
from shardfeed.prepare._pipeline import Preparation, Result, Summary
from shardfeed.prepare._records import RecordReader, Records, TextInput
from shardfeed.prepare._token_conversion import (
    ENGINES,
    PartEncoder,
    TokenConversion,
    part_bytes,
    tokenize,
)
from shardfeed.prepare._token_shards import ShardLayout, TokenizedPart
from shardfeed.prepare._worker_tokenizer import WorkerTokenizer
from shardfeed.storage.cache import digest
from shardfeed.storage.paths import Path as PathLike
from shardfeed.tables import SPLIT

_RULES = 2  # part of the job's hash: raise it when the same rows give other ids or masks
_SHOWN = 600  # characters of each stretch of the recorded example


class ChatRows(Protocol):
    """How a row is read. It is a tuple of settings, which the job's hash covers."""

    @property
    def train_on(self) -> str: ...

    def document(
        self, row: dict, encode: Callable[[Conversation], ChatTokens]
    ) -> ChatTokens | None:
        """None for a row that is labelled false. Raises `ValueError` for a bad one."""


def first_rows(
    source: TextInput, columns: Sequence[str], what: str, check: Callable[[dict], object]
) -> list[dict]:
    """The first rows of the split. Refuses the input if `check` fails on all of them."""
    for table in source.tables:
        if table.format == "text" and table.file.size:
            raise ConfigError(
                f"{table.file} is plain text, and {what} are read from JSON, Parquet, Arrow and "
                "CSV. Leave it out of the input."
            )
    for table in source.tables:
        if rows := table.sample([*columns, SPLIT]):
            unread = dict.fromkeys(table.first_names)  # for the message to name
            first = Records(table.file.path, table.unit, [(0, unread | row) for row in rows], 0)
            good, bad = first.convert(lambda row: check(lower_case(row)))
            if not good:
                raise ConfigError(f"{table.file} holds no {what}: {bad[0].cause}")
            return first.selected(copy.deepcopy(source.rule)).convert(lower_case)[0]
    return []


@dataclass(frozen=True)
class ChatJob:
    """A run's input and how it is read.

    Attributes:
        sample: its `first_rows`.
        lengths: the columns in which a document's `lengths` are stored.
    """

    kind: str
    source: TextInput
    columns: Sequence[str]
    sample: Sequence[dict]
    rows: ChatRows
    kept: ColumnKeeper
    lengths: tuple[str, ...] = ()

    def complete(
        self,
        run: Preparation,
        loaded: LoadedTokenizer,
        template: PathLike | None,
        shard_tokens: int,
        engine: str,
    ) -> Summary:
        shard_tokens, kept = integer("shard_tokens", shard_tokens), self.kept
        one_of("engine", engine, ENGINES)
        style = PlainStyle.of(loaded) if template == "none" else TemplateStyle.of(loaded, template)
        columns = [*dict.fromkeys([*self.columns, *kept.sources])]
        reader = RecordReader(columns, part_bytes(shard_tokens), whole_rows=True)
        reference = WorkerTokenizer.of(loaded, fast=False)
        encoder = _ChatEncoder(reader, reference, style, self.rows, kept, self.lengths)
        example = encoder.example(self.sample)
        end = loaded.special_tokens().get("eos_token")
        settings = [self.kind, style[1:], self.rows, kept.entries, self.source.split, shard_tokens]
        command = Metadata(
            kind=self.kind,
            finished=False,
            job=digest([_RULES, loaded.digest, *settings]),
            eos=loaded.parsed.token_to_id(end) if end else None,
            columns=(*kept.names, *self.lengths),
            template=style.name,
            train_on=self.rows.train_on,
            example=example and _shortened(example),
            **loaded.described(),
        )
        layout = ShardLayout("megatron", command.vocab_size or 1, shard_tokens, masked=True)
        counted = ["scored", *["rows_labelled_false"] * (self.kind == "chat"), "dropped_reasoning"]

        def conversion(fast: bool) -> TokenConversion:
            chosen = replace(encoder, tokenizer=WorkerTokenizer.of(loaded, fast, offsets=True))
            named = replace(command, engine=chosen.tokenizer.engine_name)
            return TokenConversion(named, self.source, chosen, layout, counted)

        summary = tokenize(run, conversion, fast=engine == "auto")
        if count := summary.counts["dropped_reasoning"]:
            warn(
                f"{count:,} turns are not scored, as the chat template leaves out their reasoning. "
                "To learn them, make a row for each, or pass a template= that keeps it."
            )
        return replace(summary, example=example)


@dataclass(frozen=True)
class _ChatEncoder(PartEncoder):
    """Turns each row into one document with a mask."""

    reader: RecordReader
    tokenizer: WorkerTokenizer
    style: PlainStyle | TemplateStyle
    rows: ChatRows
    kept: ColumnKeeper
    lengths: tuple[str, ...]

    def encode(self, part: Records) -> Result:
        good, bad = part.convert(lambda row: (self._document(row), self.kept.values(row)))
        documents = [one for one, _ in good if one]
        tokens = np.concatenate([np.empty(0, np.uint32), *(one.ids for one in documents)])
        mask = np.concatenate([np.empty(0, bool), *(one.mask for one in documents)])
        ends = np.cumsum([len(one.mask) for one in documents], dtype=np.int64)
        counts = {
            "scored": int(np.count_nonzero(mask)),
            "rows_labelled_false": len(good) - len(documents),
            "dropped_reasoning": sum(one.dropped_reasoning for one in documents),
        }
        columns = self.kept.table([values for one, values in good if one], part.path)
        if self.lengths and documents:
            lengths = np.array([one.lengths for one in documents]).T
            own = dict(zip(self.lengths, lengths, strict=True))
            columns = pa.table({name: columns[name] for name in self.kept.names} | own)
        return Result(TokenizedPart(tokens, ends, counts, mask, columns), bad)

    def example(self, rows: Sequence[dict]) -> str | None:
        """The first row that can be used, with its scored tokens marked."""
        for row in rows:
            with contextlib.suppress(ValueError):
                if document := self._document(row):
                    return document.with_brackets()
        return None

    def _document(self, row: dict) -> ChatTokens | None:
        try:
            return self.rows.document(lower_case(row), self._encoded)
        except RecursionError:
            raise ValueError("the row is nested too deeply. Remove it.") from None

    def _encoded(self, chat: Conversation) -> ChatTokens:
        encoded = self.style.encode(chat, self.rows.train_on, self.tokenizer)
        if not np.count_nonzero(encoded.mask):
            raise ValueError("the conversation has no answer to learn. Remove the row.")
        return encoded


def _shortened(example: str) -> str:
    """Without the middle of long stretches, as their ends show whether the mask is right."""
    half = _SHOWN // 2
    stretches = re.split(r"(\[\[|\]\])", example)
    return "".join(s if len(s) <= _SHOWN else f"{s[:half]} ... {s[-half:]}" for s in stretches)
