#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include <cmath>

#include "bindings.h"
#include "speech/batch.h"
#include "speech/room.h"

namespace shardfeed {
namespace {

template <class T, int64_t kColumns>
using Table = nb::ndarray<const T, nb::shape<-1, kColumns>, nb::c_contig, nb::device::cpu>;
using ClipTable = Table<int64_t, sizeof(SpeechClip) / 8>;
using AudioTable = Table<double, sizeof(AudioToDecode) / 8>;
using Samples = nb::ndarray<float, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Values = nb::ndarray<const float, nb::c_contig, nb::device::cpu>;
using Row = nb::ndarray<nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using OwningSpeechJob = Owning<SpeechJob>;

// SpeechRows with the objects behind its pointers. Python knows it as SpeechRows.
struct OwnedSpeechRows : SpeechRows {
  nb::object owners;
};

void make_treatment(Treatment* self, int64_t bands, const LogMel* features, int normalization,
                    std::vector<float> mean, std::vector<float> deviation, int64_t time_masks,
                    double time_mask_share, int64_t band_masks, int64_t band_mask_width,
                    bool frame_major, float padding, bool zero_tail) {
  require(bands > 0 && (!features || features->bands() == bands), "the bands do not match");
  require(normalization >= 0 && normalization <= Normalization::kLast, "no such normalisation");
  require(normalization != Normalization::global ||
              (length(mean) == bands && length(deviation) == bands),
          "global statistics have one value a band");
  require(time_mask_share >= 0 && time_mask_share <= 1, "a share is from 0 to 1");
  require(std::abs(padding) <= 65504, "the padding must fit float16");
  new (self) Treatment{bands,
                       features ? std::optional(*features) : std::nullopt,
                       {Normalization::Kind(normalization), std::move(mean), std::move(deviation)},
                       {time_masks, time_mask_share, band_masks, band_mask_width},
                       frame_major,
                       padding,
                       zero_tail};
}

int64_t write_row(const Treatment& self, Values values, uint64_t seed, int64_t kept, Row out) {
  const int64_t width = out.shape(!self.frame_major), value_size = out.itemsize();
  require(int64_t(out.shape(self.frame_major)) == self.bands &&
              (value_size == 2 || value_size == 4) &&
              out.dtype().code == uint8_t(nb::dlpack::dtype_code::Float),
          "out must be float16 or float32, in the treatment's layout");
  require(kept > 0 && kept <= width, "the row keeps more frames than fit");
  require(values.ndim() == 1 ? self.features || self.bands == 1
                             : values.ndim() == 2 && int64_t(values.shape(0)) == self.bands,
          "the values must be [samples] or [bands, frames]");
  const PaddedRow row{static_cast<uint8_t*>(out.data()), value_size, width, kept};
  ReleasedGil released;
  if (values.ndim() == 1) return self.write_audio(values.data(), length(values), seed, row);
  const Spectrogram mel{reinterpret_cast<const uint8_t*>(values.data()), sizeof(float), self.bands,
                        int64_t(values.shape(1))};
  return self.write_mel(mel, seed, row);
}

void make_rows(OwnedSpeechRows* self, const OwnedRanges& ranges, nb::handle clips,
               In<int64_t> starts, int64_t stride, const nb::tuple& treatments,
               const AudioLibraries* libraries, nb::handle audio) {
  ClipTable clip_table;
  AudioTable audio_table;
  require(nb::try_cast(clips, clip_table, false), "clips must be int64 [n, 5], and contiguous");
  require(audio.is_none() || (nb::try_cast(audio, audio_table, false) &&
                              int64_t(audio_table.shape(0)) == ranges.count),
          "audio must be float64 [ranges, 7], and contiguous");
  SpeechRows made{&ranges,
                  reinterpret_cast<const SpeechClip*>(clip_table.data()),
                  int64_t(clip_table.shape(0)),
                  to_vector(starts),
                  stride,
                  {},
                  libraries,
                  reinterpret_cast<const AudioToDecode*>(audio_table.data())};
  for (nb::handle one : treatments) made.treatments.push_back(&nb::cast<const Treatment&>(one));
  made.check();
  const nb::object libraries_owner = libraries ? nb::find(*libraries) : nb::none();
  new (self) OwnedSpeechRows{
      std::move(made), nb::make_tuple(nb::find(ranges), clips, treatments, libraries_owner, audio)};
}

void make_job(OwningSpeechJob* self, const OwnedSpeechRows& rows, int64_t begin, int64_t end,
              int64_t bands, int64_t width, int64_t value_size, const nb::bytes& names,
              nb::handle preface, nb::handle out) {
  In<uint8_t> first;
  Memory memory;
  require(nb::try_cast(preface, first, false) && nb::try_cast(out, memory, false),
          "preface and out must be contiguous bytes");
  new (self) OwningSpeechJob(nb::make_tuple(nb::find(rows), names, preface, out),
                             SpeechBatch{&rows,
                                         begin,
                                         end,
                                         bands,
                                         width,
                                         value_size,
                                         {names.c_str(), names.size()},
                                         first.data(),
                                         length(first),
                                         memory.data(),
                                         length(memory)});
}

template <const std::vector<int64_t>& (SpeechJob::*kLengths)() const>
std::vector<int64_t> when_done(const OwningSpeechJob& job) {
  require(job.done(), "the job is not done");
  return (job.*kLengths)();
}

void noise_into(Samples samples, In<float> noise, double level) {
  ReleasedGil released;
  add_noise(samples.data(), length(samples), noise.data(), length(noise), level);
}

void room_into(Samples samples, In<float> response) {
  ReleasedGil released;
  add_room(samples.data(), length(samples), response.data(), length(response));
}

void narrow(Memory memory, int64_t lines, int64_t from, int64_t to) {
  require(to > 0 && to <= from && lines <= length(memory) / from, "the lines do not fit");
  ReleasedGil released;
  narrow_lines(memory.data(), lines, from, to);
}

}  // namespace

void bind_speech_batches(nb::module_& module) {
  module.attr("ENCODED_AUDIO") = kEncodedAudio;
  module.attr("LEFT_TO_PYTHON") = kLeftToPython;
  module.def("add_noise", &noise_into, "samples"_a.noconvert(), "noise"_a, "level"_a,
             "Add noise whose RMS is level times that of the samples, in place.");
  module.def("add_room", &room_into, "samples"_a.noconvert(), "response"_a,
             "Convolve with an impulse response, in place; see speech/room.h.");
  module.def("narrow_lines", &narrow, "memory"_a.noconvert(), "lines"_a, "size"_a, "new_size"_a,
             "Cut each line of size bytes down to new_size, in place, and close the gaps.");

  nb::class_<Treatment>(module, "Treatment", "A source's features, normalisation and masks.")
      .def("__init__", &make_treatment, "bands"_a, "features"_a.none(), "normalization"_a, "mean"_a,
           "deviation"_a, "time_masks"_a, "time_mask_share"_a, "band_masks"_a, "band_mask_width"_a,
           "frame_major"_a = false, "padding"_a = 0.0, "zero_tail"_a = false)
      .def("write", &write_row, "values"_a, "seed"_a, "kept"_a, "out"_a.noconvert(),
           "Write samples or a spectrogram as one row. Returns its length, or 0 if it is bad.");

  nb::class_<OwnedSpeechRows>(module, "SpeechRows", "The rows of many batches; see speech/batch.h.")
      .def("__init__", &make_rows, "ranges"_a, "clips"_a, "starts"_a, "stride"_a, "treatments"_a,
           "libraries"_a.none(), "audio"_a.none());

  nb::class_<OwningSpeechJob, Job>(
      module, "SpeechJob", "Fills out with preface, then with rows as spectrograms or waveforms.")
      .def("__init__", &make_job, "rows"_a, "begin"_a, "end"_a, "bands"_a, "width"_a,
           "value_size"_a, "names"_a, "preface"_a, "out"_a)
      .def_prop_ro("lengths", &when_done<&SpeechJob::lengths>,
                   "Each row's length, or 0 if it could not be made.")
      .def_prop_ro("clip_lengths", &when_done<&SpeechJob::clip_lengths>,
                   "Each clip's samples or stored frames, or 0 if it was not read.");
}

}  // namespace shardfeed
