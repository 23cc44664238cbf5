"""The arguments of `sf.utterances` that decide what a batch holds, checked."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from shardfeed import _native
from shardfeed._checks import integer, one_of, optional_integer
from shardfeed._errors import ConfigError
from shardfeed.audio import FEATURES, RATE
from shardfeed.audio.features import FRAMES_PER_SECOND, MOST_BANDS, kernel
from shardfeed.datasets.speech.augmentation import Augmentation
from shardfeed.datasets.speech.labels import Labeler
from shardfeed.formats.speech.payload import Payload

NORMALIZATIONS = ("none", "per_bin", "nemo", "whisper")
GLOBAL = "global"  # stands for normalize=(mean, std)
_TOO_LONG = ("skip", "truncate")
_KERNEL_ORDER = (*NORMALIZATIONS, GLOBAL)

Normalize = str | tuple[ArrayLike, ArrayLike] | None


@dataclass(frozen=True, eq=False)
class SpeechSettings:
    """How a source's utterances become rows of a batch. A dataset's parts share one.

    `checked_settings` makes it from the arguments alone, and `completed` then fills in what
    depends on the corpus.
    """

    features: str | None  # None for waveforms, and for stored mels of an unknown recipe
    bands: int | None  # None for waveforms
    sample_rate: int
    normalize: str | None
    statistics: tuple[np.ndarray, np.ndarray] | None  # the mean and deviation under GLOBAL
    dtype: np.dtype
    labeler: Labeler | None
    max_frames: int
    too_long: str | None
    normalize_is_given: bool
    decodes: bool = False  # whether the corpus holds audio
    augmentation: Augmentation = field(default_factory=Augmentation)

    def completed(self, payload: Payload) -> "SpeechSettings":
        if payload.bands is not None:
            settings = self._for_stored_mels(payload)
        elif self.features is None:
            settings = self._for_waveforms()
        else:
            recipe = FEATURES[self.features]
            bands, normalize = self.bands or recipe.bands, self.normalize or recipe.normalize
            settings = replace(self, decodes=True, bands=bands, normalize=normalize)
        settings._check_normalization()
        return settings

    @property
    def default_scale(self) -> str | None:
        """The scale of its values, or None if the user has chosen the normalisation."""
        if self.normalize_is_given:
            return None
        return "per_bin" if self.normalize == "nemo" else self.normalize

    def values_in(self, frames: Any) -> Any:
        """How many values of a batch's last axis hold these frames: as many, or else samples."""
        return frames if self.bands else -(-frames * self.sample_rate // FRAMES_PER_SECOND)

    def frames_in(self, values: Any) -> Any:
        """The inverse of `values_in`."""
        return values if self.bands else (values - 1) * FRAMES_PER_SECOND // self.sample_rate + 1

    def treatment(self) -> _native.Treatment:
        """These settings as the kernel takes them."""
        bands, masks = self.bands or 1, self.augmentation
        mean, deviation = (
            [np.broadcast_to(values, bands).tolist() for values in self.statistics]
            if self.statistics
            else ([], [])
        )
        return _native.Treatment(
            bands,
            kernel(self.features, bands) if self.decodes and self.features else None,
            _KERNEL_ORDER.index(self.normalize),
            mean,
            deviation,
            masks.time_masks,
            masks.time_mask_share,
            masks.band_masks,
            masks.band_mask_width or min(27, -(-bands // 3)),
        )

    def _for_waveforms(self) -> "SpeechSettings":
        if self.bands is not None or self.normalize in ("nemo", "whisper"):
            given = f"bands={self.bands}" if self.bands else f"normalize={self.normalize!r}"
            raise ConfigError(
                f"{given} is for mels, but audio without features= gives waveforms. Pass "
                f"features= too: one of {', '.join(map(repr, FEATURES))}."
            )
        normalize = self.normalize or "none"
        return replace(self, decodes=True, normalize=normalize, dtype=np.dtype("float32"))

    def _for_stored_mels(self, payload: Payload) -> "SpeechSettings":
        recipes = {one.features: file for one, file in payload.recorded.items() if one.features}
        check_one_recipe({file.path: name for name, file in recipes.items()})
        styles = {_style(name) for name in recipes}
        for name, asked, is_stored in (
            ("bands", self.bands, self.bands == payload.bands),
            ("features", self.features, styles <= {_style(self.features)}),
            ("sample_rate", self.sample_rate, self.sample_rate == RATE),
        ):
            if asked is not None and not is_stored:
                raise ConfigError(
                    f"{name}={asked!r} cannot change stored mels, and these have {payload.bands} "
                    f"bands{''.join(f', made for {recipe!r}' for recipe in recipes)}. Leave it "
                    "out, or open the audio that they were made from."
                )
        features = self.features or next(iter(recipes), None)
        normalize = self.normalize or self._recorded_normalization(payload)
        return replace(self, features=features, bands=payload.bands, normalize=normalize)

    def _recorded_normalization(self, payload: Payload) -> str:
        recorded = {one.normalize: file for one, file in payload.recorded.items()}
        if len(recorded) > 1:
            made = " and ".join(f"{file} for {name!r}" for name, file in recorded.items())
            raise ConfigError(
                f"These files were prepared for different normalisations: {made}. Choose one with "
                "normalize=."
            )
        default = FEATURES[self.features].normalize if self.features else "per_bin"
        return one_of("normalize", next(iter(recorded), default), NORMALIZATIONS)

    def _check_normalization(self) -> None:
        for values in self.statistics or ():
            if len(values) not in (1, self.bands):
                wanted = f"each of the {self.bands} bands, or one" if self.bands else "waveforms"
                raise ConfigError(
                    f"normalize has {len(values)} values where it needs one for {wanted}."
                )
        style = _style(self.features)
        if style and self.normalize in ("nemo", "whisper") and self.normalize != style:
            raise ConfigError(
                f"normalize={self.normalize!r} belongs to another recipe than these features, "
                f"which are {self.features!r}. Leave it out, pass the features of your model, or "
                'pass normalize="per_bin" for zero mean and unit variance in each band.'
            )


def checked_settings(
    *,
    features: str | None,
    bands: int | None,
    sample_rate: int,
    normalize: Normalize,
    mel_dtype: DTypeLike,
    tokenizer: Any,
    prompt: str | None,
    max_frames: int,
    max_tokens: int | None,
    too_long: str | None,
) -> SpeechSettings:
    truncate = too_long is not None and one_of("too_long", too_long, _TOO_LONG) == "truncate"
    max_tokens = optional_integer("max_tokens", max_tokens)
    sample_rate = integer("sample_rate", sample_rate, 1000, 384_000)
    if features is not None and one_of("features", features, FEATURES) and sample_rate != RATE:
        raise ConfigError(
            f"features={features!r} are computed at {RATE} Hz, to which all audio is resampled. "
            f"Leave sample_rate={sample_rate} out, or leave features out to get waveforms."
        )
    if prompt is not None and one_of("prompt", prompt, ["whisper"]) and tokenizer is None:
        raise ConfigError(f"prompt={prompt!r} needs a tokenizer. Pass Whisper's as tokenizer=.")
    statistics = None
    if normalize is None or isinstance(normalize, str):
        kind = None if normalize is None else one_of("normalize", normalize, NORMALIZATIONS)
    else:
        kind, statistics = GLOBAL, _checked_statistics(normalize)
    type_name = getattr(mel_dtype, "__name__", str(mel_dtype)).removeprefix("torch.")
    labeler = None if tokenizer is None else Labeler(tokenizer, bool(prompt), max_tokens, truncate)
    return SpeechSettings(
        features=features,
        bands=optional_integer("bands", bands, 1, MOST_BANDS if features else 2**31),
        sample_rate=sample_rate,
        normalize=kind,
        statistics=statistics,
        dtype=np.dtype(one_of("mel_dtype", type_name, ("float16", "float32"))),
        labeler=labeler,
        max_frames=integer("max_frames", max_frames),
        too_long=too_long,
        normalize_is_given=normalize is not None,
    )


def check_one_recipe(features: dict[str, str | None]) -> None:
    """Raise if the places that are the keys have features on different scales."""
    known = {_style(name): (place, name) for place, name in features.items() if _style(name)}
    if len(known) > 1:
        listed = " and ".join(f"{place} has {name!r}" for place, name in known.values())
        raise ConfigError(
            f"Features of different recipes are read together: {listed}. Their scales differ, so "
            "no model suits both. Use the same features= for all."
        )


def _style(features: str | None) -> str | None:
    return FEATURES[features].style if features in FEATURES else None


def _checked_statistics(normalize: Any) -> tuple[np.ndarray, np.ndarray]:
    try:
        mean, deviation = (np.array(values, np.float32).reshape(-1) for values in normalize)
        if np.isfinite([*mean, *deviation]).all() and (deviation > 0).all():
            return mean, deviation
    except (TypeError, ValueError):
        pass
    raise ConfigError(
        f"normalize must be one of {', '.join(map(repr, NORMALIZATIONS))}, or (mean, std) with "
        f"finite values and each std above 0, not {repr(normalize)[:80]}."
    )
