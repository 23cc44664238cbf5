"""What a loader checks of its speech sources before the first batch."""

from collections.abc import Iterator

import numpy as np

from shardfeed._errors import ConfigError
from shardfeed.datasets.losses import check_loss
from shardfeed.datasets.speech.encoding import unpacked
from shardfeed.datasets.speech.labels import SAMPLE, Labeler, Transcripts
from shardfeed.datasets.speech.rows import Sources, UtteranceSource
from shardfeed.datasets.speech.settings import SpeechSettings, check_one_recipe
from shardfeed.formats.speech.arrays import spread
from shardfeed.storage.arrays import chunks
from shardfeed.storage.cache import digest

_FEWEST_LONG_ROWS = 5  # fewer in a sample say too little about the whole


def check_alike(sources: Sources, pad_to: int | None) -> None:
    """Raise unless the sources can share a batch of this width."""
    first, model = next(iter(sources.items()))
    for name, source in sources.items():
        for own, other in zip(_form(source.settings), _form(model.settings), strict=True):
            if own != other:
                raise ConfigError(
                    f"The source {name!r} has {own} and {first!r} has {other}, so they cannot "
                    "share a batch. Make them alike, or give each its own loader."
                )
        if pad_to is not None and source.longest > pad_to:
            if source.plan is not None:
                raise ConfigError(
                    f"The source {name!r} has packed samples of {source.longest:,} frames, more "
                    f"than pad_to={pad_to}. Use pack({pad_to / 100:g}), or raise pad_to."
                )
            slowed = " once it is slowed down" if source.selection.longest <= pad_to else ""
            raise ConfigError(
                f"The source {name!r} has an utterance of {source.longest:,} frames{slowed}, more "
                f"than pad_to={pad_to}. Pass max_frames={pad_to} to sf.utterances, or raise pad_to."
            )
    check_one_recipe({f"the source {name!r}": s.settings.features for name, s in sources.items()})
    defaults = {  # "nemo" is "per_bin" but for its rounding
        "per_bin" if source.settings.normalize == "nemo" else source.settings.normalize: name
        for name, source in sources.items()
        if not source.settings.normalize_is_given
    }
    if len(names := defaults.values()) > 1:
        listed = " and ".join(f"{name!r} by {sources[name].settings.normalize!r}" for name in names)
        raise ConfigError(
            f"By default the sources would be normalised to different scales: {listed}. Pass the "
            "same normalize= for all."
        )


def check_labels(sources: Sources) -> None:
    """Raise if the labels of a sample of rows show that a tokenizer does not suit its sources."""
    by_labeler: dict[Labeler, dict[str, UtteranceSource]] = {}
    for name, source in sources.items():
        if source.settings.labeler and len(source.selection.rows):
            by_labeler.setdefault(source.settings.labeler, {})[name] = source
    for labeler, own in by_labeler.items():
        _check_same_ids(next(iter(by_labeler.items())), (labeler, own))
        # A map may change the transcript or the language, or return labels.
        if plain := {name: source for name, source in own.items() if not source.has_maps}:
            _check_languages(labeler, plain)
            if labeler.encoder.unknown_id is not None:  # else each row is checked as it is read
                _check_unknown(labeler, plain)
        if labeler.max_tokens:
            _check_lengths(labeler, own)


def _form(settings: SpeechSettings) -> tuple[str, ...]:
    signal = f"{settings.bands} bands" if settings.bands else f"{settings.sample_rate} Hz waveforms"
    processor = "no processor"
    if own := settings.processor:
        extractor: object = getattr(own.extractor, "to_dict", dict)()
        known = digest(repr([own.settings, own.input, own.label_padding, extractor]))[:6]
        processor = f"a {own.name} (whose settings hash to {known})"
    return processor, signal, f"{settings.dtype} as mel_dtype"


def _sample(sources: Sources, size: int) -> tuple[Transcripts, np.ndarray]:
    """Rows from all over the sources, and their frames."""
    edges = np.cumsum([0, *(len(source.selection.rows) for source in sources.values())])
    places = spread(int(edges[-1]), size)
    owners = np.searchsorted(edges, places, "right") - 1
    said, frames = Transcripts([], [], []), []
    for number, source in enumerate(sources.values()):
        rows = source.selection.rows[places[owners == number] - edges[number]]
        for values, more in zip(said, Transcripts.of(source.corpus.table, rows), strict=True):
            values += more
        frames.append(source.selection.population.lengths(rows))
    return said, np.concatenate(frames)


def _check_same_ids(*pair: tuple[Labeler, Sources]) -> None:
    (one, own), (other, others) = pair
    if one.encoder.tokenizer is other.encoder.tokenizer:
        return
    said = _sample({**own, **others}, 16)[0]
    pairs = zip(_unframed(one, said), _unframed(other, said), strict=True)
    agree = [ids == other_ids for ids, other_ids in pairs if ids and other_ids]
    # Functions may clean a text differently, so one text on which they agree is enough.
    are_objects = one.encoder.owner is not None and other.encoder.owner is not None
    if agree and not (all if are_objects else any)(agree):
        raise ConfigError(
            f"The sources {next(iter(own))!r} and {next(iter(others))!r} have different "
            "tokenizers, so one id would mean two things. Pass the same tokenizer= for all. A "
            "function of (text, language) can treat languages differently, and a map can change "
            "one source's transcripts."
        )


def _unframed(labeler: Labeler, said: Transcripts) -> Iterator[list[int]]:
    """Each text's ids without those that an empty text gets too, such as a language's token."""
    frames = labeler.unlimited(said._replace(texts=[""] * len(said.texts)))[0]
    for labels, frame in zip(labeler.unlimited(said)[0], frames, strict=True):
        yield [one for one in unpacked(labels) if one not in unpacked(frame)] or [*unpacked(labels)]


def _check_languages(labeler: Labeler, sources: Sources) -> None:
    """Raise now for a language that the prompt lacks, and not when its first row is read."""
    if not (prompt := labeler.prompt):
        return
    for source in sources.values():
        table, rows = source.corpus.table, source.selection.rows
        if not (lacking := [n for n, name in enumerate(table.languages) if prompt.lacks(name)]):
            continue
        firsts: dict[int, int] = {}  # a row of each language
        for own in (rows[chunk] for chunk in chunks(len(rows))):
            numbers, places = np.unique(table.language_numbers[own], return_index=True)
            firsts = dict(zip(numbers.tolist(), own[places].tolist(), strict=True)) | firsts
        examples = np.array([firsts[number] for number in lacking if number in firsts], np.int64)
        # The tokenizer's own language stands in for one that is not given.
        if failed := [*labeler.unlimited(Transcripts.of(table, examples))[1]]:
            language = table.languages_of(examples[failed])[0]
            raise ConfigError(
                f"{table.name} has utterances in the language {language!r}, for which the prompt "
                'has no token. It knows codes such as "en". Pass language= for utterances that '
                "have none, name another column in columns=, or leave them out with where()."
            )


def _check_unknown(labeler: Labeler, sources: Sources) -> None:
    said = _sample(sources, SAMPLE)[0]
    labels = labeler.unlimited(said)[0]
    unknown = np.array([labeler.count_unknown(ids, said, n) for n, ids in enumerate(labels)])
    if (share := unknown.sum() / max(1, sum(map(len, labels)) // 8)) > 1 / 3:
        raise ConfigError(
            f"{share:.0%} of the labels of {_name(sources)} would be the unknown token, as for "
            f"{said.texts[unknown.argmax()][:60]!r}. Spell the transcripts as the vocabulary does, "
            "as with tokenizer=lambda text, language: tokenizer.encode(text.upper()), or pass a "
            "tokenizer= that has their characters."
        )


def _check_lengths(labeler: Labeler, sources: Sources) -> None:
    said, frames = _sample(sources, SAMPLE)
    long = np.array([labeler.limited(ids) != ids for ids in labeler.unlimited(said)[0]])
    if long.sum() >= _FEWEST_LONG_ROWS:
        check_loss(
            f"In a sample of {_name(sources)}, {long.sum()} of {len(long)} transcripts have more "
            f"than max_tokens={labeler.max_tokens} tokens. That loses all or some "
            "labels of their audio",
            frames[long].sum(),
            frames.sum(),
            'Raise max_tokens if the model allows, or pass too_long="skip" to leave them unscored.',
            accepted=labeler.too_long is not None,
        )


def _name(sources: Sources) -> str:
    return next(iter(sources.values())).corpus.table.name
