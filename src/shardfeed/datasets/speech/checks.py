"""What a loader checks of its speech sources before the first batch."""

from collections.abc import Iterator

import numpy as np

from shardfeed._errors import ConfigError
from shardfeed.datasets.losses import check_loss
from shardfeed.datasets.speech.labels import SAMPLE, Labeler, Transcripts
from shardfeed.datasets.speech.rows import Sources, SpeechSource
from shardfeed.datasets.speech.settings import SpeechSettings, check_one_recipe
from shardfeed.formats.speech.arrays import spread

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
            slowed = " once it is slowed down" if source.selection.longest <= pad_to else ""
            raise ConfigError(
                f"The source {name!r} has an utterance of {source.longest:,} frames{slowed}, more "
                f"than pad_to={pad_to}. Pass max_frames={pad_to} to sf.utterances, or raise pad_to."
            )
    check_one_recipe({f"the source {name!r}": s.settings.features for name, s in sources.items()})
    defaults = {s.settings.default_scale: name for name, s in sources.items()}
    if len(names := [name for scale, name in defaults.items() if scale]) > 1:
        listed = " and ".join(f"{name!r} by {sources[name].settings.normalize!r}" for name in names)
        raise ConfigError(
            f"By default the sources would be normalised to different scales: {listed}. Pass the "
            "same normalize= for all."
        )


def check_labels(sources: Sources) -> None:
    """Raise if the labels of a sample of rows show that a tokenizer does not suit its sources."""
    by_labeler: dict[Labeler, dict[str, SpeechSource]] = {}
    for name, source in sources.items():
        if source.settings.labeler and len(source.selection.rows):
            by_labeler.setdefault(source.settings.labeler, {})[name] = source
    if by_labeler:
        first, *others = by_labeler.items()
        for other in others:
            _check_same_ids(first, other)
    for labeler, own in by_labeler.items():
        # A map may change the transcript or the language, or return labels.
        if plain := {name: source for name, source in own.items() if not source.has_maps}:
            _check_languages(labeler, plain)
            if labeler.max_tokens or labeler.encoder.unknown_id is not None:
                _check_sample(labeler, plain)


def _form(settings: SpeechSettings) -> tuple[str, str]:
    signal = f"{settings.bands} bands" if settings.bands else f"{settings.sample_rate} Hz waveforms"
    return signal, f"{settings.dtype} as mel_dtype"


def _sample(sources: Sources, size: int) -> tuple[Transcripts, np.ndarray]:
    """Rows from all over the sources, and their frames."""
    edges = np.cumsum([0, *(len(source.selection.rows) for source in sources.values())])
    places = spread(int(edges[-1]), size)
    owners = np.searchsorted(edges, places, "right") - 1
    said, frames, each = Transcripts([], [], []), [], [*sources.values()]
    for number in np.unique(owners).tolist():
        source = each[number]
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
        ids = memoryview(labels).cast("q").tolist()
        yield [one for one in ids if one not in memoryview(frame).cast("q")] or ids


def _check_languages(labeler: Labeler, sources: Sources) -> None:
    """Raise now for a language that Whisper's prompt lacks, and not when its first row is read."""
    if not (whisper := labeler.whisper):
        return
    for source in sources.values():
        table, rows = source.corpus.table, source.selection.rows
        if not (lacking := [n for n, name in enumerate(table.languages) if whisper.lacks(name)]):
            continue
        numbers, firsts = np.unique(table.language_numbers[rows], return_index=True)
        examples = rows[firsts[np.isin(numbers, lacking)]]
        # The tokenizer's own language stands in for one that is not given.
        if len(examples) and len(failed := examples[labeler.counts(table, examples) < 0]):
            raise ConfigError(
                f"{table.name} has utterances in the language {table.languages_of(failed)[0]!r}, "
                'for which Whisper has no token. It knows codes such as "en". Pass language= for '
                "utterances that have none, name another column in columns=, or leave them out "
                "with where()."
            )


def _check_sample(labeler: Labeler, sources: Sources) -> None:
    source = next(iter(sources.values()))
    name, (said, frames) = source.corpus.table.name, _sample(sources, SAMPLE)
    labels = labeler.unlimited(said)[0]
    counts = np.array([*map(len, labels)]) // 8
    unknown = labeler.count_unknown(labels, said)
    if 3 * unknown.sum() > counts.sum():
        raise ConfigError(
            f"{unknown.sum() / counts.sum():.0%} of the labels of {name} would be the unknown "
            f"token, as for {said.texts[unknown.argmax()][:60]!r}. Spell the transcripts as the "
            "vocabulary does, as with tokenizer=lambda text, language: "
            "tokenizer.encode(text.upper()), or pass a tokenizer= that has their characters."
        )
    long = counts > (labeler.max_tokens or np.inf)
    if long.sum() >= _FEWEST_LONG_ROWS:
        check_loss(
            f"In a sample of {name}, {long.sum()} of {len(long)} transcripts have more than "
            f"max_tokens={labeler.max_tokens} tokens. That loses all or some labels of their audio",
            frames[long].sum(),
            frames.sum(),
            'Raise max_tokens if the model allows, or pass too_long="skip" to leave them unscored.',
            accepted=source.settings.too_long is not None,
        )
