"""What a processor of transformers asks of a batch: `sf.utterances(processor=)`."""

import inspect
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from shardfeed._checks import import_extra
from shardfeed._errors import ConfigError
from shardfeed.audio import FEATURES, RATE
from shardfeed.audio.features import FRAMES_PER_SECOND
from shardfeed.datasets.batches import IGNORED, Batch
from shardfeed.datasets.speech.encoding import packed, unpacked
from shardfeed.datasets.speech.whisper import language_code
from shardfeed.datasets.user_code import Failure, failure

_UNSCORED = packed([IGNORED])
_NEMO = {"hop_length": 160, "n_fft": 512, "win_length": 400, "preemphasis": 0.97}

# The extractors that the kernel stands in for, and the settings with which it does.
_NATIVE: dict[str, dict[str, Any]] = {
    "WhisperFeatureExtractor": {"hop_length": 160, "n_fft": 400, "dither": 0, "padding_value": 0},
    "CohereAsrFeatureExtractor": _NEMO,
    "ParakeetFeatureExtractor": _NEMO,
    "SeamlessM4TFeatureExtractor": {},
    "Wav2Vec2FeatureExtractor": {"feature_size": 1},
}


class ModelInput(NamedTuple):
    """How a model takes its signal. The defaults are those without a processor."""

    frame_major: bool = False  # [rows, frames, bands]
    stride: int = 1  # frames that are stacked into one
    pad_to: int | None = None  # in frames
    pad_multiple: int = 1
    padding: float = 0.0
    has_mask: bool = True


class Framing:
    """Puts a transcript's ids between a decoder's prompt, which is not scored, and its end.

    Args:
        specials: The ids that the tokenizer puts around a text. They are taken off.
        prompt_of: Gives the prompt for a language's code, or raises a `ValueError`.
    """

    def __init__(
        self,
        specials: Sequence[int],
        end: Sequence[int] = (),
        prompt_of: Callable[[str], list[int]] | None = None,
    ) -> None:
        self._specials, self._end, self.prompt_of = {*specials, *end}, packed([*end]), prompt_of
        self._prompts: dict[str, list[int]] = {}

    def completed(self, labels: bytes, text: str, language: str, task: str) -> bytes:
        ids, first, last = unpacked(labels), 0, len(labels) // 8
        while first < last and ids[last - 1] in self._specials:
            last -= 1
        while first < last and ids[first] in self._specials:
            first += 1
        if self.prompt_of and task not in ("", "transcribe"):
            raise LookupError(f"the processor's prompt is for transcribing, and not to {task}")
        # The prompt's first token is only an input, so it has no label.
        unscored = _UNSCORED * (len(self.prompt(language)) - 1)
        return unscored + labels[8 * first : 8 * last] + self._end

    def prompt(self, language: str) -> list[int]:
        if self.prompt_of and language not in self._prompts:
            self._prompts[language] = self.prompt_of(language_code(language))
        return self._prompts.get(language, [])

    def lacks(self, language: str) -> bool:
        try:
            self.prompt(language)
        except ValueError:
            return True
        return False


class Processor:
    """A processor or a feature extractor of transformers, in our terms.

    Attributes:
        settings: The arguments of `sf.utterances` that it decides.
        extractor: Its feature extractor if that must be called; None if the kernel stands in.
        framing: What it puts around labels, unless it is Whisper's or takes them as they are.
        label_padding: What pads the labels that its model gets.
    """

    def __init__(self, processor: Any, with_text: bool = True) -> None:
        if isinstance(processor, str | os.PathLike):
            processor = _load(os.fspath(processor))
        parts = (
            getattr(processor, name, None) for name in ("feature_extractor", "audio_processor")
        )
        extractor: Any = next((one for one in parts if one is not None), processor)
        if not (callable(extractor) and hasattr(extractor, "sampling_rate")):
            raise ConfigError(
                "processor must be a speech processor or feature extractor of transformers, or the "
                f"name of one, not a {type(processor).__name__}. Pass a tokenizer as tokenizer=."
            )
        self.name = type(processor).__name__
        self.settings, self.input = _native_form(extractor) or ({}, ModelInput())
        self.extractor = None if self.settings else extractor
        defaults = {"features": None, "bands": None, "normalize": "none", "mel_dtype": "float32"}
        self.settings = defaults | {"sample_rate": extractor.sampling_rate} | self.settings
        if self.name == "MoonshineStreamingProcessor":  # its model takes whole frames of 5 ms
            self.input = self.input._replace(pad_multiple=2)

        tokenizer: Any = getattr(processor, "tokenizer", None) if with_text else None
        self.tokenizer = tokenizer
        self.framing: Framing | None = None
        self.label_padding, self._blank = IGNORED, None
        if tokenizer is None:
            return
        added, kind = tokenizer.encode(""), type(extractor).__name__
        if kind == "ParakeetFeatureExtractor":
            self.framing, self.label_padding = Framing(added), tokenizer.pad_token_id
            blank = _id_of(tokenizer, getattr(processor, "blank_token", ""))
            self._blank = None if getattr(processor, "decoder_type", None) == "ctc" else blank
        elif kind == "CohereAsrFeatureExtractor":
            end = _end_token(tokenizer, "<|endoftext|>")
            self.framing = Framing(added, [end], processor.get_decoder_prompt_ids)
        elif kind == "Wav2Vec2FeatureExtractor" and added == [_id_of(tokenizer, "<s>")]:
            # Moonshine's tokenizer adds the start token, as the model does, and no end token.
            self.framing = Framing(added, [_end_token(tokenizer, "</s>")])

    @property
    def has_decoder_ids(self) -> bool:
        """Whether the model cannot make `decoder_input_ids` from its labels."""
        return self._blank is not None or bool(self.framing and self.framing.prompt_of)

    def agreed(self, name: str, given: Any) -> Any:
        """Its own value of an argument, or an error if the `given` one is another."""
        own = self.settings[name]
        if given is not None and not (isinstance(given, str | int) and given == own):
            raise self.contradiction(f"{name}={repr(given)[:60]}", f"{name}={own!r}")
        return own

    def contradiction(self, given: str, own: str) -> ConfigError:
        return ConfigError(
            f"{given} contradicts the processor: {self.name} needs {own}. Leave it out, or leave "
            "processor= out and give all the settings yourself."
        )

    def decoder_ids(self, labels: np.ndarray, languages: Sequence[str]) -> np.ndarray:
        """The decoder's input for a batch's labels, which are padded with -100."""
        assert self.framing is not None
        assert self.tokenizer is not None
        if self._blank is not None:
            ids = np.insert(labels, 0, self._blank, axis=1)
        else:
            ids = np.insert(labels[:, :-1], 0, IGNORED, axis=1)
            spoken = np.array(languages)
            for language in {*languages}:
                prompt = [] if self.framing.lacks(language) else self.framing.prompt(language)
                head = ids[:, : len(prompt)]
                is_free = (head == IGNORED) & (spoken == language)[:, None]
                np.copyto(head, np.array(prompt[: head.shape[1]], np.int64), where=is_free)
        return np.where(ids == IGNORED, self.tokenizer.pad_token_id or 0, ids)


def extract(extractor: Any, waveforms: list[np.ndarray]) -> Batch | dict[int, Failure]:
    """A feature extractor's arrays for one batch; or else, by row, where it failed."""
    options = {"sampling_rate": extractor.sampling_rate, "return_tensors": "np"}
    padding = inspect.signature(extractor).parameters.get("padding")
    if padding is not None and not padding.default:
        options["padding"] = True
    try:
        return {name: np.asarray(one) for name, one in extractor(waveforms, **options).items()}
    except Exception:
        failures = {}
        for row, waveform in enumerate(waveforms):
            try:
                extractor([waveform], **options)
            except Exception as error:
                failures[row] = failure(error, type(extractor).__name__)
        if not failures:  # no row is at fault
            raise
        return failures


def _load(name: str) -> Any:
    transformers = import_extra("transformers", "transformers")
    try:
        return transformers.AutoProcessor.from_pretrained(name)
    except (OSError, TypeError, ValueError) as error:
        cause = str(error).partition("\n")[0][:300]
        raise ConfigError(
            f"Cannot load processor={name!r} ({cause}). Give a model's name on the Hub or its "
            "folder, or load the processor yourself and pass that."
        ) from error


def _native_form(extractor: Any) -> tuple[dict[str, Any], ModelInput] | None:
    """The settings under which the kernel gives what `extractor` does, if there are any."""
    kind = type(extractor)
    if not kind.__module__.startswith("transformers.") or kind.__name__ not in _NATIVE:
        return None
    needed = _NATIVE[kind.__name__] | {"padding_side": "right"}
    if any(getattr(extractor, name, value) != value for name, value in needed.items()):
        return None
    padding, has_mask = float(extractor.padding_value), bool(extractor.return_attention_mask)
    if kind.__name__ == "Wav2Vec2FeatureExtractor":
        normalize = "wav2vec2" if extractor.do_normalize else "none"
        return {"normalize": normalize}, ModelInput(padding=padding, has_mask=has_mask)
    bands = extractor.feature_size
    if kind.__name__ == "WhisperFeatureExtractor":
        features: str | None = "whisper"
        taken = ModelInput(pad_to=extractor.chunk_length * FRAMES_PER_SECOND, has_mask=has_mask)
    elif kind.__name__ == "SeamlessM4TFeatureExtractor":
        features, bands, stride = "w2v-bert", extractor.num_mel_bins, extractor.stride
        taken = ModelInput(True, stride, pad_multiple=stride, padding=padding)
        features = features if stride == 2 else None
    else:
        by_dither = {FEATURES[name].dither: name for name in ("nemo", "cohere")}
        features, taken = by_dither.get(getattr(extractor, "dither", 0)), ModelInput(True)
    if features is None or extractor.sampling_rate != RATE:
        return None
    return {"features": features, "bands": bands, "normalize": FEATURES[features].normalize}, taken


def _id_of(tokenizer: Any, token: str) -> Any:
    return tokenizer.get_vocab().get(token)


def _end_token(tokenizer: Any, usual: str) -> int:
    end = _id_of(tokenizer, usual) if tokenizer.eos_token_id is None else tokenizer.eos_token_id
    if end is None:
        raise ConfigError(
            "The processor's tokenizer has no end token, so the model could not learn to stop. "
            "Set processor.tokenizer.eos_token."
        )
    return int(end)
