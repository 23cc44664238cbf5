"""Conversations -> token shards with loss masks."""

import contextlib
import copy
import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from shardfeed._checks import integer, one_of
from shardfeed._errors import ConfigError, warn
from shardfeed.formats.metadata import Metadata
from shardfeed.formats.tokenizers import LoadedTokenizer, open_tokenizer
from shardfeed.prepare._conversations import (
    COLUMNS,
    Conversation,
    conversation_of,
    layout_of,
    lower_case,
    text_of,
    truth,
    value_of,
)
from shardfeed.prepare._pipeline import Preparation, Result, Summary
from shardfeed.prepare._records import (
    RecordReader,
    Records,
    TextInput,
    as_text,
    check_column_name,
    shown,
)
from shardfeed.prepare._templates import ChatTemplate, Span, find_templates
from shardfeed.prepare._token_conversion import (
    ENGINES,
    PartEncoder,
    TokenConversion,
    part_bytes,
    tokenize,
)
from shardfeed.prepare._token_shards import ShardLayout, TokenizedPart
from shardfeed.prepare._turns import Rendering, TurnLocator
from shardfeed.prepare._worker_tokenizer import WorkerTokenizer
from shardfeed.storage.cache import digest
from shardfeed.storage.paths import Path as PathLike
from shardfeed.storage.paths import Paths, StorageOptions
from shardfeed.tables import SPLIT

_RULES = 2  # part of the job's hash: raise it when the same rows give other ids or masks
_LABELS = ("label", "kto_tag")  # as TRL and LLaMA-Factory call them
_OPEN, _CLOSE = "\U0010fff0", "\U0010fff1"  # around a control token that is to be encoded as text
_SHOWN = 600  # characters of each stretch of the recorded example


def chat(
    inputs: Paths,
    *,
    tokenizer: Any,
    out: PathLike,
    template: PathLike | None = None,
    train_on: Literal["assistant", "last", "all"] = "assistant",
    split: str | None = None,
    column: str | None = None,
    label: str | Literal[False] | None = None,
    shard_tokens: int = 100_000_000,
    engine: Literal["auto", "tokenizers"] = "auto",
    skip_bad: bool = False,
    workers: int | None = None,
    ray: str | None = None,
    storage_options: StorageOptions | None = None,
) -> Summary:
    """Tokenize conversations into shards with loss masks. A rerun finishes what is left.

    The ids are those of transformers' `apply_chat_template`. The summary's `example` shows which
    tokens of one conversation are scored.

    Args:
        inputs: files, folders, patterns or URLs of JSON, Parquet, Arrow or CSV, whose rows are
            `messages`, ShareGPT, prompt and completion, or Alpaca.
        tokenizer: a name on the Hugging Face Hub, a `tokenizer.json` or its folder, or a tokenizer
            of the tokenizers or transformers library.
        out: a new or empty folder, on a disk or in a bucket.
        template: a Jinja chat template or its path; by default the tokenizer's. "none" joins a
            prompt and its completion with nothing between.
        train_on: "assistant" scores all of the assistant's turns, "last" only the last, and "all"
            every token.
        split: which split to read, by the names of files or by a `split` column; "all" for all.
        column: the column that lists the turns or holds the answer, such as `chosen`.
        label: the column in which false or 0 marks a row to leave out, or False to keep all rows.
            By default, rows are left out whose `label` or `kto_tag` is false.
        shard_tokens: a shard ends between conversations, soon after this many tokens.
        engine: "auto" uses a faster engine where it gives the same ids and masks; "tokenizers"
            never does.
        skip_bad: count bad records and list them in `skipped.log`, instead of stopping.
        workers: how many processes; by default one a core.
        ray: the address of a Ray cluster to work on, or "auto".
        storage_options: for inputs and output in an object store.
    """
    run = Preparation(out, workers, ray, skip_bad, storage_options)
    one_of("train_on", train_on, ("assistant", "last", "all"))
    shard_tokens = integer("shard_tokens", shard_tokens)
    one_of("engine", engine, ENGINES)
    check_column_name(column)
    if not (label is None or label is False or (isinstance(label, str) and label)):
        raise ConfigError(f"label must be a column's name or False, not {label!r}.")
    labels = _LABELS if label is None else (label,) if label else ()
    columns = [*dict.fromkeys([*([column] if column else ()), *COLUMNS, *labels])]
    reader = RecordReader(columns, part_bytes(shard_tokens), measured=len(columns))
    source = TextInput.open(inputs, split, storage_options, run.folder, columns)
    sample = _sample(source, columns, column)

    loaded = open_tokenizer(tokenizer)
    style = _Plain.of(loaded) if template == "none" else _Templated.of(loaded, template)
    verdicts = _Verdicts.of(labels, bool(label), sample)
    reference = WorkerTokenizer.of(loaded, fast=False)
    encoder = ChatEncoder(reader, reference, style, verdicts, train_on, column)
    example = encoder.example(sample)
    end = loaded.special_tokens().get("eos_token")
    command = Metadata(
        kind="chat",
        finished=False,
        job=digest(
            [_RULES, loaded.digest, style[1:], verdicts, train_on, split, column, shard_tokens]
        ),
        eos=loaded.parsed.token_to_id(end) if end else None,
        template=style.name,
        train_on=train_on,
        example=example and _shortened(example),
        **loaded.described(),
    )
    layout = ShardLayout("megatron", command.vocab_size or 1, shard_tokens, masked=True)
    counted = ["scored", "rows_labelled_false", "dropped_reasoning"]

    def conversion(fast: bool) -> TokenConversion:
        chosen = WorkerTokenizer.of(loaded, fast, offsets=True)
        named = replace(command, engine=chosen.engine_name)
        return TokenConversion(named, source, replace(encoder, tokenizer=chosen), layout, counted)

    summary = tokenize(run, conversion, fast=engine == "auto")
    if count := summary.counts["rows_labelled_false"]:
        warn(f"Left out {count:,} rows that are labelled false. To keep them, pass label=False.")
    if count := summary.counts["dropped_reasoning"]:
        warn(
            f"{count:,} turns are not scored, as the chat template leaves out their reasoning. To "
            "learn them, make a row for each, or pass a template= that keeps it."
        )
    return replace(summary, example=example)


def _sample(source: TextInput, columns: Sequence[str], column: str | None) -> list[dict]:
    """The first rows of the split. Refuses input that holds no conversations at all."""
    for table in source.tables:
        if table.format == "text" and table.file.size:
            raise ConfigError(
                f"{table.file} is plain text. Conversations are read from JSON, Parquet, Arrow and "
                "CSV: leave it out of the input."
            )
    for table in source.tables:
        if rows := table.sample([*columns, SPLIT]):
            first = Records(table.file.path, table.unit, list(enumerate(rows)), 0)
            layouts, bad = first.convert(lambda row: layout_of(lower_case(row), column))
            if not layouts:
                raise ConfigError(f"{table.file} holds no conversations: {bad[0].cause}")
            return first.selected(copy.deepcopy(source.rule)).convert(lower_case)[0]
    return []


class _Verdicts(NamedTuple):
    """The columns that mark rows as bad answers, as data for KTO has them."""

    columns: Sequence[str]
    zero: Literal["bad", "class", "unknown"]  # what 0 means there; bad in a column that is named

    @classmethod
    def of(cls, columns: Sequence[str], named: bool, sample: Sequence[dict]) -> "_Verdicts":
        values = [truth(value_of(row, name)) for row in sample for name in columns]
        has_classes = any(value not in (None, "", 0, 1) for value in values)
        return cls(columns, "bad" if named else "class" if has_classes else "unknown")

    def rejects(self, row: dict) -> bool:
        for name in self.columns:
            value = truth(value_of(row, name))
            if self.zero == "bad" and value not in (0, 1):
                raise ValueError(f"{name!r} is {shown(value, 'true or false')}. Fix the row.")
            if value is False or (value == 0 and self.zero == "bad"):
                return True
            if value == 0 and self.zero == "unknown":
                raise ConfigError(
                    f"The column {name!r} has 0, which may mark a bad answer or be a class. Pass "
                    f'label="{name}" to leave those rows out, or label=False to keep them.'
                )
        return False


class _ChatTokens(NamedTuple):
    """A conversation with its tokens."""

    text: str
    ids: np.ndarray
    offsets: np.ndarray  # a row for each id, with its first character and the one after its last
    mask: np.ndarray
    dropped_reasoning: int = 0


class _Plain(NamedTuple):
    """Joins a prompt and its completion, between the tokenizer's own begin and end tokens."""

    name: str
    begin: list[int]
    end: int

    @classmethod
    def of(cls, loaded: LoadedTokenizer) -> "_Plain":
        try:
            begin, end = loaded.begin_id(), loaded.id_of("eos", loaded.end_token())
        except ConfigError as error:
            raise ConfigError(
                f"Cannot tell which tokens of {loaded.name} begin and end a text. Pass the "
                "model's name or folder as tokenizer=, or a template= that prints them."
            ) from error
        return cls("none", [] if begin is None else [begin], end)

    def encode(self, chat: Conversation, train_on: str, tokenizer: WorkerTokenizer) -> _ChatTokens:
        if not chat.is_pair or not all(isinstance(one["content"], str) for one in chat.messages):
            raise ValueError(
                'template="none" joins the texts of a prompt and a completion, and the row holds '
                "more, or turns. Leave it out, or pass another template=."
            )
        _wanted(chat, train_on)
        prompt, completion = map(text_of, chat.messages)
        spell = tokenizer.reference.id_to_token
        before, after = "".join(map(spell, self.begin)), spell(self.end)
        text = (prompt.removeprefix(before) + completion).removesuffix(after)
        ids, offsets = tokenizer.encode_with_offsets(text)
        whole, end = before + text + after, len(before) + len(text)
        first = np.full((len(self.begin), 2), (0, len(before)))
        offsets = np.concatenate([first, offsets + len(before), [(end, len(whole))]])
        answer = len(before + prompt.removeprefix(before)), len(whole)
        mask = _overlapping(offsets, [answer]) | (train_on == "all")
        return _ChatTokens(whole, np.array([*self.begin, *ids, self.end], np.uint32), offsets, mask)


class _Templated(NamedTuple):
    """Renders a conversation with a chat template.

    Attributes:
        templates: "default", and perhaps "tool_use" for rows with tools.
        control: a pattern of the tokens that are encoded as text where a row spells them, as
            transformers does for a tokenizer with `sanitize_control_tokens`.
    """

    name: str
    templates: Mapping[str, str]
    special_tokens: Mapping[str, str]
    control: str

    @classmethod
    def of(cls, loaded: LoadedTokenizer, given: PathLike | None) -> "_Templated":
        (name, templates), control = find_templates(loaded, given), []
        compiled = [ChatTemplate(source, {}) for source in templates.values()]
        if loaded.config.get("sanitize_control_tokens"):
            added = loaded.parsed.get_added_tokens_decoder().values()
            if (listed := loaded.config.get("chat_control_tokens")) is None:
                written = "\0".join(one.literals for one in compiled)
                listed = [t.content for t in added if t.content.strip() and t.content in written]
            control = sorted(t.content for t in added if t.special or t.content in listed)
        pattern = "|".join(map(re.escape, reversed(control)))  # the longer first
        return cls(name, templates, loaded.special_tokens(), pattern)

    def encode(self, chat: Conversation, train_on: str, tokenizer: WorkerTokenizer) -> _ChatTokens:
        """Scores the tokens that overlap the assistant's turns."""
        for_tools = chat.variables["tools"] is not None and "tool_use" in self.templates
        source = self.templates["tool_use" if for_tools else "default"]
        locator = _locator(source, tokenizer, **self.special_tokens)
        messages, variables = list(map(locator.forms.adapted, chat.messages)), chat.variables
        if self.control:
            messages, variables = self._escaped([messages, variables])
        rendering = Rendering(locator, chat._replace(messages=messages, variables=variables))
        answers, wanted = chat.answers, _wanted(chat, train_on)
        scored = [turn for turn in wanted if turn not in rendering.without_reasoning]
        if answers[-1:] == wanted[-1:] != scored[-1:]:
            raise rendering.omission(answers[-1], "reasoning")
        if scored[-1:] == answers[-1:]:
            rendering.require_end()
        ids, offsets = self._tokens(as_text(rendering.text, ""), tokenizer)
        if train_on == "all":
            mask = ~_overlapping(offsets, rendering.spans(sorted({*answers} - {*scored})))
        else:
            mask = _overlapping(offsets, rendering.spans(scored))
        return _ChatTokens(rendering.text, ids, offsets, mask, len(wanted) - len(scored))

    def _escaped(self, value: Any) -> Any:
        if isinstance(value, str):
            bare = value.replace(_OPEN, "").replace(_CLOSE, "")
            return re.sub(self.control, rf"{_OPEN}\g<0>{_CLOSE}", bare)
        if isinstance(value, dict):
            return {key: self._escaped(item) for key, item in value.items()}
        return list(map(self._escaped, value)) if isinstance(value, list) else value

    def _tokens(self, text: str, tokenizer: WorkerTokenizer) -> tuple[np.ndarray, np.ndarray]:
        if not self.control:
            return tokenizer.encode_with_offsets(text)
        # A template that splits the text at a token leaves half of its pair of brackets.
        stretches = rf"{_OPEN}({self.control}){_CLOSE}|[^{_OPEN}{_CLOSE}]+"
        all_ids, all_offsets = [np.empty(0, np.uint32)], [np.empty((0, 2), int)]
        for match in re.finditer(stretches, text):
            if match[1] or match.start():
                ids, offsets = tokenizer.encode_inside(match[1] or match[0], bool(match[1]))
            else:
                ids, offsets = tokenizer.encode_with_offsets(match[0])
            if match[1] and tokenizer.reference.token_to_id(match[1]) in ids:
                raise ValueError(f"the row spells {match[1]}, which has no ids as text. Remove it.")
            all_ids.append(ids)
            all_offsets.append(offsets + match.start(1 if match[1] else 0))
        return np.concatenate(all_ids), np.concatenate(all_offsets)


@functools.lru_cache(maxsize=2)
def _locator(source: str, tokenizer: WorkerTokenizer, /, **special_tokens: str) -> TurnLocator:
    added = tokenizer.reference.get_added_tokens_decoder().values()
    return TurnLocator(ChatTemplate(source, special_tokens), added)


def _wanted(chat: Conversation, train_on: str) -> list[int]:
    """The assistant's turns that the row and `train_on` ask to be learnt."""
    whole = train_on == "all"
    for number, switch in chat.switches.items():
        if (role := chat.messages[number]["role"]) != "assistant" and switch != whole:
            raise ValueError(
                f"turn {number + 1} ({role}) is marked as {'not ' * whole}to be learnt. "
                f'Pass train_on="{"assistant" if whole else "all"}", or remove its mark.'
            )
    turns = [n for n in chat.answers if chat.switches.get(n, True) and (whole or n >= chat.prompt)]
    turns = turns[-1:] if train_on == "last" else turns
    for number in turns:
        answer = chat.messages[number]
        if not (text_of(answer).rpartition("</think>")[2].strip() or "tool_calls" in answer):
            raise ValueError(f"turn {number + 1} is an empty answer. Remove it, or the row.")
    return turns


@dataclass(frozen=True)
class ChatEncoder(PartEncoder):
    """Turns each row into one document with a mask."""

    reader: RecordReader
    tokenizer: WorkerTokenizer
    style: _Plain | _Templated
    verdicts: _Verdicts
    train_on: str
    column: str | None

    def encode(self, part: Records) -> Result:
        good, bad = part.convert(self._encoded)
        rows = [row for row in good if row is not None]
        tokens = np.concatenate([np.empty(0, np.uint32), *(row.ids for row in rows)])
        mask = np.concatenate([np.empty(0, bool), *(row.mask for row in rows)])
        ends = np.cumsum([len(row.mask) for row in rows], dtype=np.int64)
        counts = {
            "scored": int(mask.sum()),
            "rows_labelled_false": len(good) - len(rows),
            "dropped_reasoning": sum(row.dropped_reasoning for row in rows),
        }
        return Result(TokenizedPart(tokens, ends, counts, mask), bad)

    def example(self, rows: Sequence[dict]) -> str | None:
        """The first row that can be used, with its scored tokens marked."""
        for row in rows:
            with contextlib.suppress(ValueError):
                if encoded := self._encoded(row):
                    return _with_brackets(encoded).replace(_OPEN, "").replace(_CLOSE, "")
        return None

    def _encoded(self, row: dict) -> _ChatTokens | None:
        if self.verdicts.rejects(row := lower_case(row)):
            return None
        try:
            chat = conversation_of(row, self.column)
            encoded = self.style.encode(chat, self.train_on, self.tokenizer)
        except RecursionError:
            raise ValueError("the row is nested too deeply. Remove it.") from None
        if not encoded.mask.any():
            raise ValueError("the conversation has no answer to learn. Remove the row.")
        return encoded


def _overlapping(offsets: np.ndarray, spans: Sequence[Span]) -> np.ndarray:
    (starts, ends), mask = np.ascontiguousarray(offsets.T), np.zeros(len(offsets), bool)
    for start, end in spans:
        mask[ends.searchsorted(start, "right") : starts.searchsorted(end)] = True
    return mask


def _with_brackets(encoded: _ChatTokens) -> str:
    text, (starts, ends) = encoded.text, encoded.offsets.T
    edges = np.flatnonzero(np.diff(encoded.mask, prepend=False, append=False))
    for first, after in edges.reshape(-1, 2)[::-1]:
        start, end = starts[first], ends[after - 1]
        text = f"{text[:start]}[[{text[start:end]}]]{text[end:]}"
    return text


def _shortened(example: str) -> str:
    """Without the middle of long stretches, as their ends show whether the mask is right."""
    half = _SHOWN // 2
    stretches = re.split(r"(\[\[|\]\])", example)
    return "".join(s if len(s) <= _SHOWN else f"{s[:half]} ... {s[-half:]}" for s in stretches)
