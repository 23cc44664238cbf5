"""The arguments of `sf.utterances` that decide what a batch holds, checked."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from shardfeed import _native
from shardfeed._checks import one_of, optional_integer
from shardfeed._errors import ConfigError
from shardfeed.audio import FEATURES, RATE
from shardfeed.audio.features import FRAMES_PER_SECOND, MOST_BANDS, NORMALIZATIONS, kernel
from shardfeed.datasets.speech.augmentation import Augmentation
from shardfeed.datasets.speech.labels import Labeler
from shardfeed.datasets.speech.packing import Packing
from shardfeed.datasets.speech.processors import ModelInput, Processor
from shardfeed.formats.speech.payload import Payload

_GLOBAL = "global"  # stands for normalize=(mean, std)
_NORMALIZATIONS = tuple(name for name in NORMALIZATIONS if name != _GLOBAL)
_MAX_FRAMES = 3500

Normalize = str | tuple[ArrayLike, ArrayLike] | None


class SpeechSettings:
    """How a source's utterances become rows of a batch. A dataset's parts share one.

    The arguments are checked before the corpus is opened, which may take long. `complete` then
    fills in what depends on it. `features` is None for waveforms and for stored mels of an unknown
    recipe, and `bands` is None for waveforms.
    """

    decodes: bool  # whether the corpus holds audio
    augmentation = Augmentation()
    packing: Packing | None = None
    crop: float | None = None  # in seconds

    def __init__(
        self,
        features: str | None,
        bands: int | None,
        sample_rate: int | None,
        normalize: Normalize,
        mel_dtype: DTypeLike | None,
        max_frames: int | None,
        too_long: str | None,
        labeler: Labeler | None,
        processor: Processor | None,
    ) -> None:
        self.too_long, self.labeler, self.processor = too_long, labeler, processor
        self.input = processor.input if processor else ModelInput()
        dtype = getattr(mel_dtype, "__name__", str(mel_dtype)).removeprefix("torch.")
        max_frames = optional_integer("max_frames", max_frames)
        if processor:
            features = processor.agreed("features", features)
            bands = processor.agreed("bands", bands)
            sample_rate = processor.agreed("sample_rate", sample_rate)
            normalize = processor.agreed("normalize", normalize)
            dtype = processor.agreed("mel_dtype", None if mel_dtype is None else dtype)
            if (width := self.input.pad_to) and (max_frames := max_frames or width) > width:
                raise processor.contradiction(f"max_frames={max_frames}", f"at most {width}")
        elif mel_dtype is None:
            dtype = "float16"
        self.features = None if features is None else one_of("features", features, FEATURES)
        self.bands = optional_integer("bands", bands, 1, MOST_BANDS if features else 2**31)
        self.sample_rate = optional_integer("sample_rate", sample_rate, 1000, 384_000) or RATE
        if features and self.sample_rate != RATE:
            raise ConfigError(
                f"features={features!r} are computed at {RATE} Hz, to which all audio is "
                f"resampled. Leave sample_rate={sample_rate} out, or leave features out to get "
                "waveforms."
            )
        self.normalize, self.statistics = _checked_normalization(normalize)
        self.normalize_is_given = normalize is not None
        self.dtype = np.dtype(one_of("mel_dtype", dtype, ("float16", "float32")))
        self.max_frames = max_frames or _MAX_FRAMES

    def complete(self, payload: Payload) -> None:
        self.decodes = payload.bands is None
        if not self.decodes:
            self._follow_stored_mels(payload)
        if self.features:
            recipe = FEATURES[self.features]
            self.bands = self.bands or recipe.bands
            self.normalize = self.normalize or recipe.normalize
            if self.normalize in ("nemo", "whisper") and self.normalize != recipe.style:
                raise ConfigError(
                    f"normalize={self.normalize!r} belongs to another recipe than these features, "
                    f"which are {self.features!r}. Leave it out, pass the features of your model, "
                    'or pass normalize="per_bin" for zero mean and unit variance in each band.'
                )
        elif self.decodes:
            if self.bands or self.normalize in ("nemo", "whisper"):
                given = f"bands={self.bands}" if self.bands else f"normalize={self.normalize!r}"
                raise ConfigError(
                    f"{given} is for mels, but audio without features= gives waveforms. Pass "
                    f"features= too: one of {', '.join(map(repr, FEATURES))}."
                )
            self.dtype = np.dtype("float32")
        self.normalize = self.normalize or ("per_bin" if self.bands else "none")
        for values in self.statistics:
            if len(values) not in (1, self.bands):
                wanted = f"each of the {self.bands} bands, or one" if self.bands else "waveforms"
                raise ConfigError(
                    f"normalize has {len(values)} values where it needs one for {wanted}."
                )

    def values_in(self, frames: Any) -> Any:
        """How many values of a batch's last axis hold these frames: as many, or else samples."""
        return frames if self.bands else -(-frames * self.sample_rate // FRAMES_PER_SECOND)

    def frames_in(self, values: Any) -> Any:
        """The inverse of `values_in`."""
        return values if self.bands else (values - 1) * FRAMES_PER_SECOND // self.sample_rate + 1

    def treatment(self, frame_major: bool) -> _native.Treatment:
        """These settings as the kernel takes them."""
        bands, masks = self.bands or 1, self.augmentation
        statistics = [np.broadcast_to(values, bands).tolist() for values in self.statistics]
        mean, deviation = statistics or ([], [])
        return _native.Treatment(
            bands,
            kernel(self.features, bands) if self.decodes and self.features else None,
            NORMALIZATIONS.index(self.normalize),
            mean,
            deviation,
            masks.time_masks,
            masks.time_mask_share,
            masks.band_masks,
            masks.band_mask_width or min(27, -(-bands // 3)),
            frame_major=frame_major,
            padding=self.input.padding,
            zero_tail=self.decodes and bool(self.input.pad_to),  # as Whisper's extractor pads
        )

    def _follow_stored_mels(self, payload: Payload) -> None:
        """Take their bands, and the recipe and normalisation that `prepare` recorded."""
        made_for = {one.features: file for one, file in payload.recorded.items()}
        recipes = {name: made_for[name] for name in FEATURES if name in made_for}
        check_one_recipe({file.path: name for name, file in recipes.items()})
        made = "".join(f", made for {recipe!r}" for recipe in recipes)
        if self.processor:
            named = [FEATURES[name] for name in (self.features, *recipes) if name]
            if self.bands != payload.bands or len({(one.style, one.dither) for one in named}) > 1:
                takes = f"{self.bands} bands of {self.features!r}" if self.features else "audio"
                raise ConfigError(
                    f"The processor {self.processor.name} takes {takes}, but these are stored mels "
                    f"of {payload.bands} bands{made}. Open the audio that they were made from, or "
                    "pass the processor of the model that they were made for."
                )
        styles = {FEATURES[name].style for name in (self.features, *recipes) if name}
        for name, asked, is_stored in (
            ("bands", self.bands, self.bands == payload.bands),
            ("features", self.features, len(styles) == 1),
            ("sample_rate", self.sample_rate, self.sample_rate == RATE),
        ):
            if asked is not None and not is_stored:
                raise ConfigError(
                    f"{name}={asked!r} cannot change stored mels, and these have {payload.bands} "
                    f"bands{made}. Leave it out, or open the audio that they were made from."
                )
        self.bands = payload.bands
        self.features = self.features or next(iter(recipes), None)
        recorded = {one.normalize: file for one, file in payload.recorded.items()}
        if self.normalize or not recorded:
            return
        if len(recorded) > 1:
            made = " and ".join(f"{file} for {name!r}" for name, file in recorded.items())
            raise ConfigError(
                f"These files were prepared for different normalisations: {made}. Choose one with "
                "normalize=."
            )
        self.normalize = one_of("normalize", next(iter(recorded)), _NORMALIZATIONS)


def check_one_recipe(features: dict[str, str | None]) -> None:
    """Raise if the places that are the keys are known to have different features."""
    known = {name: place for place, name in features.items() if name}
    if len(known) > 1:
        listed = " and ".join(f"{place} has {name!r}" for name, place in known.items())
        raise ConfigError(
            f"Features of different recipes are read together: {listed}. Their values differ, so "
            "no model suits both. Use the same features= for all."
        )


def _checked_normalization(normalize: Any) -> tuple[str | None, tuple[np.ndarray, ...]]:
    """Its name, and the mean and deviation if it has them."""
    if normalize is None or isinstance(normalize, str):
        return None if normalize is None else one_of("normalize", normalize, _NORMALIZATIONS), ()
    try:
        mean, deviation = (np.array(values, np.float32).reshape(-1) for values in normalize)
        if np.isfinite([*mean, *deviation]).all() and (deviation > 0).all():
            return _GLOBAL, (mean, deviation)
    except (TypeError, ValueError):
        pass
    raise ConfigError(
        f"normalize must be one of {', '.join(map(repr, _NORMALIZATIONS))}, or (mean, std) with "
        f"finite values and each std above 0, not {repr(normalize)[:80]}."
    )
