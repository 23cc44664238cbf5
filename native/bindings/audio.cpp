#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include <cmath>
#include <functional>

#include "audio/decode.h"
#include "audio/log_mel.h"
#include "bindings.h"

namespace shardfeed {
namespace {

using Matrix = nb::ndarray<const float, nb::ndim<2>, nb::c_contig, nb::device::cpu>;

void make_libraries(AudioLibraries* self, const nb::callable& address_of) {
  const auto find = [&](auto& function, const char* name) {
    function =
        reinterpret_cast<std::decay_t<decltype(function)>>(nb::cast<uintptr_t>(address_of(name)));
  };
  new (self) AudioLibraries{};
  find(self->sf_open_virtual, "sf_open_virtual");
  find(self->sf_seek, "sf_seek");
  find(self->sf_readf_float, "sf_readf_float");
  find(self->sf_readf_short, "sf_readf_short");
  find(self->sf_error, "sf_error");
  find(self->sf_error_number, "sf_error_number");
  find(self->sf_close, "sf_close");
  find(self->soxr_quality_spec, "soxr_quality_spec");
  find(self->soxr_oneshot, "soxr_oneshot");
}

// Calls `use` without the GIL, on the bytes that Python's read(offset, size) gives.
template <class Use>
auto with_audio(const nb::callable& read, int64_t size, Use use) {
  require(size >= 0, "the size is negative");
  nb::bytes held;
  ReleasedGil released;
  EncodedAudio audio(size, [&](int64_t offset, int64_t count) {
    nb::gil_scoped_acquire acquired;
    held = nb::cast<nb::bytes>(read(offset, count));
    require(static_cast<int64_t>(held.size()) == count, "read() must give all that is asked");
    return std::string_view(held.c_str(), held.size());
  });
  return use(audio);
}

AudioPart checked_part(double start, double duration, int64_t channel, double longest) {
  require(start >= 0 && longest >= 0 && !std::isnan(duration), "a time is negative or NaN");
  return {start, duration, channel, longest};
}

nb::tuple probe(const AudioLibraries& libraries, const nb::callable& read, int64_t size) {
  const AudioInfo info =
      with_audio(read, size, [&](EncodedAudio& audio) { return probe_audio(libraries, audio); });
  return nb::make_tuple(info.rate, info.channels, info.samples);
}

nb::tuple decode(const AudioLibraries& libraries, const nb::callable& read, int64_t size,
                 double start, double duration, int64_t channel, double longest) {
  const AudioPart part = checked_part(start, duration, channel, longest);
  std::vector<float> samples;
  const int64_t rate = with_audio(read, size, [&](EncodedAudio& audio) {
    return decode_audio(libraries, audio, part, samples);
  });
  return nb::make_tuple(to_numpy(std::move(samples)), rate);
}

void check(In<float> samples, int64_t rate, double start, double duration, double longest) {
  require(rate > 0, "the rate must be positive");
  check_length(length(samples), rate, checked_part(start, duration, -1, longest));
  check_values(samples.data(), length(samples));
}

Out<float> mix(Mixer& self, Matrix block) {
  require(block.shape(1) > 0, "there is no channel");
  std::vector<float> values(block.data(), block.data() + block.size());
  self.mix(values.data(), block.shape(0), block.shape(1));
  values.resize(block.shape(0));
  return to_numpy(std::move(values));
}

void make_log_mel(LogMel* self, const std::string& style, In<float> window, Matrix filters,
                  float dither) {
  require(style == "whisper" || style == "nemo" || style == "kaldi", "no such style");
  const MelStyle chosen = style == "whisper" ? MelStyle::whisper
                          : style == "nemo"  ? MelStyle::nemo
                                             : MelStyle::kaldi;
  new (self)
      LogMel(chosen, to_vector(window), filters.data(), filters.shape(0), filters.shape(1), dither);
}

Out<float> log_mel(const LogMel& self, In<float> samples) {
  std::vector<float> mel;
  {
    ReleasedGil released;
    const int64_t frames = self.frames(length(samples));
    mel.resize(self.bands() * frames);
    self(samples.data(), length(samples), frames, mel.data());
  }
  return to_numpy(std::move(mel));
}

}  // namespace

void bind_audio(nb::module_& module) {
  nb::exception<BadAudio>(module, "AudioError", PyExc_ValueError);
  nb::exception<UnsupportedAudio>(module, "UnsupportedAudio");

  nb::class_<AudioLibraries>(module, "AudioLibraries",
                             "libsndfile and soxr, by the addresses of their functions.")
      .def("__init__", &make_libraries, "address_of"_a)
      .def("probe", &probe, "read"_a, "size"_a,
           "(rate, channels, samples) of a file whose bytes read(offset, size) gives.")
      .def("decode", &decode, "read"_a, "size"_a, "start"_a, "duration"_a, "channel"_a, "longest"_a,
           "(samples, rate). A negative duration is all. See Mixer for the channel.");
  module.def("check_decoded", &check, "samples"_a, "rate"_a, "start"_a, "duration"_a, "longest"_a,
             "The checks of AudioLibraries.decode, for samples that come from elsewhere.");

  nb::class_<Mixer>(module, "Mixer", "Makes one channel of several; see audio/decode.h.")
      .def(nb::init<int64_t>(), "channel"_a)
      .def("mix", &mix, "block"_a, "The mix of [samples, channels].")
      .def_prop_ro("replacement", &Mixer::replacement,
                   "The channel to decode instead, if the averaged ones have cancelled.");

  nb::class_<LogMel>(module, "LogMel", "Log-mel spectrograms of 16 kHz audio by one recipe.")
      .def("__init__", &make_log_mel, "style"_a, "window"_a, "filters"_a, "dither"_a)
      .def("__call__", &log_mel, "samples"_a, "The values of [bands, frames], flat.");
}

}  // namespace shardfeed
