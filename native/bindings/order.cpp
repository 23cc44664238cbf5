#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>

#include <optional>

#include "bindings.h"
#include "order/batching.h"
#include "order/blend.h"
#include "order/shuffle.h"

namespace shardfeed {
namespace {

constexpr int64_t kLargest = int64_t{1} << 62;

// Runs `work` without the GIL, unless it is so little that winning the GIL back would cost more.
template <class Work>
void unlocked(int64_t amount, Work work) {
  std::optional<ReleasedGil> released;
  if (amount >= 1024) released.emplace();
  work();
}

Out<int64_t> shuffled_samples(In<int64_t> source, In<int64_t> drawn, In<int64_t> sizes,
                              In<int64_t> blocks, In<uint64_t> keys) {
  require(drawn.size() == source.size(), "source and drawn differ in length");
  require(blocks.size() == sizes.size() && keys.size() == sizes.size(),
          "sizes, blocks and keys differ in length");
  std::vector<int64_t> samples(source.size());
  unlocked(length(source), [&] {
    for (int64_t i = 0; i < length(source); ++i) {
      const int64_t s = source(i);
      require(s >= 0 && s < length(sizes), "a source is out of range");
      require(sizes(s) >= 1 && sizes(s) <= kLargest, "a size is out of range");
      require(blocks(s) >= 0 && drawn(i) >= 0, "a block or a count is negative");
      samples[i] = Shuffled{sizes(s), blocks(s), keys(s)}.sample(drawn(i));
    }
  });
  return to_numpy(std::move(samples));
}

std::pair<Out<int64_t>, Out<int64_t>> draw_evenly(In<int64_t> weights, In<int64_t> children,
                                                  In<int64_t> positions) {
  require(weights.size() % 2 == 1 && children.size() + 1 == weights.size(),
          "weights and children do not make a tree");
  const WeightTree tree{(length(weights) + 1) / 2, weights.data(), children.data()};
  std::vector<int64_t> source(positions.size()), drawn(positions.size());
  unlocked(length(positions), [&] {
    for (int64_t i = 0; i < length(positions); ++i) {
      require(positions(i) >= 0 && positions(i) <= kLargest, "a position is out of range");
      const Draw draw = tree.draw(positions(i));
      source[i] = draw.source, drawn[i] = draw.drawn;
    }
  });
  return {to_numpy(std::move(source)), to_numpy(std::move(drawn))};
}

std::tuple<Out<int64_t>, Out<int64_t>, Out<int64_t>> draw_greedily(In<double> shares,
                                                                   In<int64_t> counts,
                                                                   In<int64_t> positions,
                                                                   int64_t stop) {
  GreedyBlend blend(to_vector(shares), to_vector(counts));
  require(stop >= blend.position(), "stop lies behind the counts");
  std::vector<int64_t> source, drawn;
  unlocked(stop - blend.position(), [&] {
    for (int64_t i = 0; i < length(positions); ++i) {
      require(positions(i) >= blend.position() && positions(i) < stop,
              "positions must rise, from the counts' sum to below stop");
      while (blend.position() < positions(i)) blend.next();
      const Draw draw = blend.next();
      source.push_back(draw.source), drawn.push_back(draw.drawn);
    }
    while (blend.position() < stop) blend.next();
  });
  return {to_numpy(std::move(source)), to_numpy(std::move(drawn)), to_numpy(blend.counts())};
}

std::pair<Out<int64_t>, Out<int64_t>> batch(In<int64_t> widths, In<int64_t> identities,
                                            int64_t budget, int64_t most_rows) {
  require(identities.size() == widths.size(), "widths and identities differ in length");
  Batches batches;
  unlocked(length(widths), [&] {
    batches = batch_by_width(widths.data(), identities.data(), length(widths), budget, most_rows);
  });
  return {to_numpy(std::move(batches.items)), to_numpy(std::move(batches.bounds))};
}

}  // namespace

void bind_order(nb::module_& module) {
  module.attr("LANES") = kLanes;
  module.def("shuffled_samples", &shuffled_samples, "source"_a, "drawn"_a, "sizes"_a, "blocks"_a,
             "keys"_a, "The sample that each source gives after it has given so many.");
  module.def("draw_evenly", &draw_evenly, "weights"_a, "children"_a, "positions"_a,
             "The source at each position, and how many samples it gave before.");
  module.def("draw_greedily", &draw_greedily, "shares"_a, "counts"_a, "positions"_a, "stop"_a,
             "Like draw_evenly by Megatron's rule, from counts on. Also gives the counts at stop.");
  module.def("batch_by_width", &batch, "widths"_a, "identities"_a, "budget"_a, "most_rows"_a,
             "The items in the order of their batches, and the batches' bounds.");
}

}  // namespace shardfeed
