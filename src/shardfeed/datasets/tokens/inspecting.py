"""What the commands show of tokens."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import cached_property
from itertools import groupby, pairwise
from typing import Any, ClassVar

import numpy as np

from shardfeed._display import percent, shortened
from shardfeed._errors import ConfigError, warn
from shardfeed.datasets.base import part_number, parts_of
from shardfeed.datasets.batches import IGNORED, Batch, Piece
from shardfeed.datasets.inspector import (
    Entry,
    Facts,
    Inspector,
    LengthCounts,
    RowTokens,
    Shown,
    Sign,
    Span,
    Units,
    added,
    by_reason,
    distinct,
    marked,
)
from shardfeed.datasets.tokens.corpus import Corpus
from shardfeed.datasets.tokens.opening import write_listing
from shardfeed.datasets.tokens.shards import Shard, Stream, read_mask, read_tokens
from shardfeed.datasets.tokens.verifying import check_files
from shardfeed.discovery import Discovered, discover
from shardfeed.discovery.splits import ALL
from shardfeed.formats.fingerprints import identify
from shardfeed.formats.metadata import Metadata, read_all_metadata
from shardfeed.formats.tokenizers import load_decoder
from shardfeed.formats.tokens import LISTING_SUFFIX, SUFFIXES
from shardfeed.formats.tokens.layouts import TOKENS

_SEQ_LEN = 2048
_STRETCH, _STRETCHES = 1 << 18, 64  # in which a loss mask is sampled: tokens in each, and how many
_EXAMPLE = 4096  # tokens at most
_KEPT_COUNTS = ("documents", "conversations", "tokens", "scored", "shards")  # of `prepare`


class TokenInspector(Inspector):
    """Looks into corpora and their views."""

    units = Units("tokens", "document", "tokens", "token")
    fields = ("input_ids", "targets", "attention_mask")
    usual_batch: ClassVar = {"batch_size": 32}
    own_loader_keys = ("fold_to",)
    summed = ("num_tokens", "num_documents")
    check_files = staticmethod(check_files)

    @staticmethod
    def sign(name: str, schema: Any) -> Sign:
        if schema is not None:
            from pyarrow import null, types

            items = (getattr(one, "value_type", null()) for one in schema.types)
            return Sign.STRONG if any(map(types.is_integer, items)) else Sign.NONE
        is_own = name.endswith((*SUFFIXES, LISTING_SUFFIX)) or ".mds" in name
        return Sign.STRONG if is_own else Sign.NONE

    @staticmethod
    def discover(paths: list[str], arguments: Mapping[str, Any]) -> Discovered:
        return discover(paths, TOKENS, ALL, arguments.get("storage_options"))

    def facts(self, scan: bool, tokenizer: str | None) -> tuple[Facts, LengthCounts]:
        corpora, streams, lengths = self.data, self._streams, LengthCounts()
        known = scan and all(stream.has_documents for stream in streams)
        for corpus in corpora if known else ():
            for _, chunk in corpus._documents.chunks():
                lengths.add(chunk[chunk > 0])
        encodings = [encoding for stream in streams for encoding in stream.catalog.encodings]
        facts = {
            "kind": "tokens",
            "pairs": streams[0].paired,
            "format": distinct(encoding.format for encoding in encodings),
            "dtype": distinct(corpus.dtype.name for corpus in corpora),
            **_stored_size(streams),
            "num_tokens": sum(corpus.num_tokens for corpus in corpora),
            "num_documents": sum(corpus.num_documents for corpus in corpora) if known else None,
            "empty_documents": sum(len(one._documents.empty) for one in corpora) if known else None,
            "boundaries": _boundaries(streams[0]),
            "column": distinct(encoding.column for encoding in encodings) or None,
            "mask": distinct(encoding.mask for encoding in encodings) or None,
            "left_out": added(corpus.left_out for corpus in self.undivided),
            "tokenizer": streams[0].tokenizer and streams[0].tokenizer.name,
            "vocab_size": streams[0].vocab_size,
        }
        if any(stream.masked for stream in streams):
            facts |= self._mask_facts(scan, tokenizer)
        return facts | self._view_facts(), lengths

    @classmethod
    def totals(cls, inspectors: Sequence[Any], facts: Sequence[Facts]) -> Facts:
        streams = [stream for one in inspectors for stream in one._streams]
        return super().totals(inspectors, facts) | _stored_size(streams)

    @staticmethod
    def lines(facts: Facts) -> Shown:
        lines: Shown = {"tokens": facts["num_tokens"]}
        if facts["num_documents"] is not None:
            empty, found = facts.get("empty_documents"), facts.get("boundaries")
            notes = [found and ("as stored" if found == "index" else f"by {found}")]
            notes += [empty and f"{empty:,} empty", facts.get("pairs") and "each a preference pair"]
            lines["documents"] = ", ".join([f"{facts['num_documents']:,}", *filter(None, notes)])
        elif not facts.get("boundaries", True):
            lines["documents"] = "not known; give --eos or --bos"
        if facts.get("left_out"):
            lines["left out"] = f"{by_reason(facts['left_out'])}, by where"
        plain = ("column", "tokenizer", "vocab_size", "mask", "template", "train_on")
        lines |= {key: facts[key] for key in plain if facts.get(key)}
        if facts.get("scored_share") is not None:
            sampled = f"a sample of {facts['scored_of']:,}" if facts["scored_of"] else "the stored"
            lines["scored"] = f"{percent(facts['scored_share'])} of {sampled} tokens"
        if facts.get("template"):
            lines["prepare left out"] = by_reason(facts["left_out_by_prepare"])
        if facts.get("view"):
            dropped, documents = facts["dropped_tokens"], facts["dropped_documents"]
            cause = f", of {documents:,} long documents" if documents else ""
            lines["samples"] = f"{facts['samples']:,} of {facts['view']}({facts['seq_len']})"
            lines["dropped"] = (
                f"{dropped:,} tokens ({percent(dropped / facts['num_tokens'])}){cause}"
            )
            lines["padding"] = None if facts["padding"] is None else percent(facts["padding"])
        return lines

    @staticmethod
    def columns(facts: Facts) -> Shown:
        share = facts.get("scored_share")
        return {
            "tokens": facts["num_tokens"],
            "documents": facts["num_documents"],
            "loss mask": facts.get("mask"),
            "scored": None if share is None else percent(share),
            "view": facts.get("view"),
            "samples": facts.get("samples"),
            "tokens dropped": facts.get("dropped_tokens"),
        }

    @staticmethod
    def usual_seq_len(data: Sequence[Corpus]) -> int:
        longest = min(int(corpus._stream.lengths.max()) for corpus in data)
        fitting = 1 << max(longest.bit_length() - 4, 0)  # several of them, in a shard
        return _SEQ_LEN if _has_prompts(data[0]._stream) else min(_SEQ_LEN, fitting)

    @staticmethod
    def lenient_view(data: Sequence[Corpus], view: str | None) -> Facts:
        if view in ("windows", "blocks"):
            return {"drop_tails": True}
        usual = "truncate" if view == "rows" else "split"
        return {"too_long": "skip" if _has_prompts(data[0]._stream) else usual}

    def build_indexes(self) -> None:
        for corpus in self.data:
            if corpus._stream.has_documents:
                corpus.num_documents  # noqa: B018

    @staticmethod
    def write_listing(data: Corpus, path: str, storage_options: Any) -> Facts:
        written = write_listing(data, path, storage_options)
        return {"listing": written, "shards": len(data._stream.paths), "tokens": data.num_tokens}

    def entries(self, piece: Piece, sample: int, documents: bool) -> list[Entry]:
        """One for each document's part of the piece."""
        addition = part_number(self.dataset, sample)
        if documents and all(stream.has_documents for stream in self._streams[: addition + 1]):
            places = list(self._in_documents(piece, addition))
        else:
            places = [{"document": None, "offset_in_document": None}]
        entries = [asdict(piece) | place for place in places]
        for entry in entries:
            if (mask := read_mask(*self._stored(entry))) is not None:
                entry["scored_tokens"] = int(mask.sum())
        return entries

    @staticmethod
    def cells(entry: Entry) -> Shown:
        return {
            "offset": entry["offset"],
            "tokens": entry["length"],
            "scored": entry.get("scored_tokens"),
            "document": entry["document"],
        }

    def tokens_of(self, entry: Entry) -> RowTokens:
        return RowTokens(read_tokens(*self._stored(entry)), read_mask(*self._stored(entry)))

    def tokens_in(self, batch: Batch, row: int) -> RowTokens:
        """For pairs in two rows, those of the chosen and then those of the rejected."""
        rows = slice(row, None, len(batch["input_ids"]) // self.dataset._rows_per_sample)
        ids, real = batch["input_ids"][rows], batch["attention_mask"][rows] != 0
        scored = np.pad(batch["targets"][rows, :-1] != IGNORED, [(0, 0), (1, 0)])
        return RowTokens(ids[real], scored[real] if _has_prompts(self._streams[0]) else None)

    def decoder(self, tokenizer: str | None) -> Any:
        return load_decoder(tokenizer) if tokenizer else self._recorded_decoder

    @staticmethod
    def spans(tokens: RowTokens, decoder: Any) -> list[Span]:
        scored, spans = tokens.scored, []
        changes = [] if scored is None else (np.flatnonzero(np.diff(scored)) + 1).tolist()
        for start, stop in pairwise([0, *changes, len(tokens.ids)]):
            text = _text(decoder, tokens.ids[start:stop].tolist())
            text = f" {text}" if start and decoder is None else text
            is_scored = None if scored is None else bool(scored[start:stop].any())
            spans.append({"text": text, "scored": is_scored})
        return spans

    @staticmethod
    def narrowed(entries: list[Entry], start: int, stop: int) -> Entry:
        """Placed in the piece that holds their middle, although a map may have moved them."""
        begins = np.cumsum([0, *(entry["length"] for entry in entries[:-1])])
        number = int(np.searchsorted(begins, (start + stop) // 2, "right")) - 1
        entry, skipped = dict(entries[number]), max(start - int(begins[number]), 0)
        for key in ("offset", "offset_in_document"):
            entry[key] = None if entry[key] is None else entry[key] + skipped
        for key in ("scored_tokens", "mapped"):
            entry.pop(key, None)
        return entry | {"column": start, "length": stop - start}

    def samples_of(self, document: str) -> tuple[int, list[int]]:
        number = int(document) if document.isascii() and document.isdigit() else -1
        before = documents = 0
        for corpus, view in zip(self.data, parts_of(self.dataset), strict=True):
            if 0 <= number - documents < corpus.num_documents:
                return number, (before + view._samples_of(number - documents)).tolist()
            before, documents = before + len(view), documents + corpus.num_documents
        raise ConfigError(
            f"It has the documents 0 to {documents - 1:,}, and no {document!r}. They are numbered "
            "within the split, as explain lists them."
        )

    @cached_property
    def _streams(self) -> list[Stream]:
        return [corpus._stream for corpus in self.data]

    @cached_property
    def _shard_numbers(self) -> dict[str, dict[int, int]]:
        """For each path, its shard's number in each of the corpora that hold it."""
        shards: dict[str, dict[int, int]] = {}
        for addition, stream in enumerate(self._streams):
            for number, path in enumerate(stream.paths):
                shards.setdefault(path, {})[addition] = number
        return shards

    @cached_property
    def _prepared(self) -> list[Metadata]:
        """What `prepare` recorded of each folder of the shards."""
        firsts: dict[str, Any] = {}
        for stream in self._streams:
            folders = {path.rpartition("/")[0]: n for n, path in enumerate(stream.paths)}
            firsts |= {folder: stream.shard(n)._stored.file for folder, n in folders.items()}
        return list(filter(None, read_all_metadata(firsts.values())))

    @cached_property
    def _recorded_decoder(self) -> Any:
        if not self._streams[0].tokenizer or not self._prepared:
            return None
        recorded = self._prepared[0]
        try:
            decoder = load_decoder(recorded.tokenizer_source or recorded.tokenizer or "")
            found = identify(decoder)
            if found and recorded.vocabulary not in (None, found.vocabulary):
                raise ConfigError("It has another vocabulary now.")
        except ConfigError as error:
            warn(
                f"To see text, give --tokenizer. The data's own, {recorded.tokenizer}, cannot be "
                f"used: {error}"
            )
            return None
        return decoder

    def _stored(self, entry: Entry) -> tuple[Shard, int, int]:
        addition, number = min(self._shard_numbers[entry["path"]].items())
        start = entry["offset"]
        return self._streams[addition].shard(number), start, start + entry["length"]

    def _in_documents(self, piece: Piece, addition: int) -> Iterator[Entry]:
        stream, documents = self._streams[addition], self.data[addition]._documents
        shard = self._shard_numbers[piece.path][addition]
        before = sum(corpus.num_documents for corpus in self.data[:addition])
        shift = int(stream.edges[shard] - stream.starts[shard])  # from the file to the stream
        begin, end = piece.offset + shift, piece.offset + shift + piece.length
        first, last = documents.containing(np.array([begin, end - 1])).tolist()
        starts, lengths = (one.tolist() for one in documents.spans(np.arange(first, last + 1)))
        for number, (start, length) in enumerate(zip(starts, lengths, strict=True), first):
            low, high = max(start, begin), min(start + length, end)
            if length:
                yield {
                    "offset": low - shift,
                    "length": high - low,
                    "document": before + number,
                    "offset_in_document": low - start,
                }

    def _view_facts(self) -> Facts:
        if self.dataset is None:
            return dict.fromkeys(["view", "seq_len", "samples", "dropped_tokens", "padding"])
        views, capacity = parts_of(self.dataset), len(self.dataset) * self.dataset.seq_len
        capacity *= self.dataset._rows_per_sample
        return {
            "view": views[0]._name,
            "seq_len": self.dataset.seq_len,
            "samples": len(self.dataset),
            "dropped_tokens": self.dataset.dropped_tokens,
            "dropped_documents": sum(getattr(view, "_dropped_documents", 0) for view in views),
            "padding": 1 - self.dataset._amount("tokens") / capacity,
        }

    def _mask_facts(self, scan: bool, tokenizer: str | None) -> Facts:
        """What lets a person see that a loss mask is wrong."""
        prepared = self._prepared
        counts = added(one.counts for one in prepared)
        facts: Facts = {
            "template": distinct(one.template for one in prepared) or None,
            "train_on": distinct(one.train_on for one in prepared) or None,
            "left_out_by_prepare": {k: n for k, n in counts.items() if k not in _KEPT_COUNTS},
        }
        stretches = [stretch for stream in self._streams for stretch in _stretches(stream, scan)]
        masks = [mask for stretch in stretches if (mask := read_mask(*stretch)) is not None]
        read = sum(map(len, masks))
        facts["scored_share"] = sum(int(mask.sum()) for mask in masks) / max(read, 1)
        facts["scored_of"] = read if read < sum(one.num_tokens for one in self._streams) else None

        recorded = next((one.example for one in prepared if one.example), None)
        if tokenizer or not recorded:
            recorded = shortened(marked(self.spans(self._example(scan), self.decoder(tokenizer))))
        return facts | {"example": recorded}

    def _example(self, scan: bool) -> RowTokens:
        """The first document, or else the first tokens."""
        stream, position, length = self._streams[0], 0, int(self._streams[0].lengths[0])
        if scan and stream.has_documents:
            documents = self.data[0]._documents
            position, length = documents.span(documents.among_filled(np.zeros(1, np.int64))[0])
        (shard,), (start,) = (one.tolist() for one in stream.locate(np.array([position])))
        path = stream.paths[shard]
        return self.tokens_of({"path": path, "offset": start, "length": min(length, _EXAMPLE)})


def _stored_size(streams: Sequence[Stream]) -> Facts:
    """A shard that several share, as the parts of `by` do, counts once."""
    sizes: dict[tuple[str, int], int] = {}
    for stream in {id(one): one for one in streams}.values():
        places = zip(stream.paths, stream.starts.tolist(), strict=True)
        sizes.update(zip(places, (stream.lengths * stream.records["width"]).tolist(), strict=True))
    return {"shards": len({path for path, _ in sizes}), "bytes": sum(sizes.values())}


def _stretches(stream: Stream, scan: bool) -> list[tuple[Shard, int, int]]:
    """All of a small stream, or an even sample of a large one, as a shard and its tokens."""
    counts = -(-stream.lengths // _STRETCH)
    ends, total = np.cumsum(counts), int(counts.sum())
    chosen = np.linspace(0, total - 1, min(total, _STRETCHES if scan else 1)).astype(np.int64)
    stretches = []
    for number, place in zip(np.searchsorted(ends, chosen, "right").tolist(), chosen, strict=True):
        shard = stream.shard(number)
        start = shard.start + int(place - ends[number] + counts[number]) * _STRETCH
        stretches.append((shard, start, min(start + _STRETCH, shard.start + shard.num_tokens)))
    return stretches


def _has_prompts(stream: Stream) -> bool:
    return stream.masked or stream.paired


def _boundaries(stream: Stream) -> str | None:
    if stream.records["indexed"].all():
        return "index"
    if stream.separator is None:
        return None
    return f"{'bos' if stream.eos is None else 'eos'}={stream.separator[0]}"


def _text(decoder: Any, ids: list[int]) -> str:
    """Without a decoder, the ids themselves. An id that it lacks is shown, not passed over."""
    if decoder is None:
        return " ".join(map(str, ids))
    parts = []
    for known, run in groupby(ids, lambda i: 0 <= i < 2**32 and decoder.id_to_token(i) is not None):
        if known:
            parts.append(decoder.decode([*run], skip_special_tokens=False))
        else:
            parts += [f"<unknown id {token}>" for token in run]
    return "".join(parts)
