#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>

#include <numeric>
#include <optional>

#include "bindings.h"
#include "order/batching.h"
#include "order/blend.h"
#include "order/dealing.h"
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
    std::vector<int64_t> ends(sizes.size() + 1), places(source.size()), sorted(source.size());
    for (int64_t i = 0; i < length(source); ++i) {
      const int64_t s = source(i);
      require(s >= 0 && s < length(sizes), "a source is out of range");
      require(sizes(s) >= 1 && sizes(s) <= kLargest, "a size is out of range");
      require(blocks(s) >= 0 && drawn(i) >= 0, "a block or a count is negative");
      ++ends[s + 1];
    }
    // Each source's draws are brought together. Filling a source moves its start to its end.
    std::partial_sum(ends.begin(), ends.end(), ends.begin());
    for (int64_t i = 0; i < length(source); ++i) sorted[places[i] = ends[source(i)]++] = drawn(i);
    for (int64_t s = 0, first = 0; s < length(sizes); first = ends[s++])
      Shuffled{sizes(s), blocks(s), keys(s)}.samples(sorted.data() + first, ends[s] - first);
    for (int64_t i = 0; i < length(source); ++i) samples[i] = sorted[places[i]];
  });
  return to_numpy(std::move(samples));
}

Out<int64_t> draws_of_sample(int64_t sample, In<int64_t> passes, int64_t size, int64_t block,
                             uint64_t key) {
  require(sample >= 0 && sample < size && size <= kLargest && block >= 0,
          "the sample, the size or the block is out of range");
  std::vector<int64_t> drawn(passes.size());
  unlocked(length(passes), [&] {
    for (int64_t i = 0; i < length(passes); ++i) {
      require(passes(i) >= 0 && passes(i) <= kLargest / size, "a pass is out of range");
      drawn[i] = Shuffled{size, block, key}.drawn(sample, passes(i));
    }
  });
  return to_numpy(std::move(drawn));
}

std::pair<Out<int64_t>, Out<int64_t>> draw_evenly(In<int64_t> weights, In<int64_t> children,
                                                  In<int64_t> positions) {
  const WeightTree tree(to_vector(weights), to_vector(children));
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

Out<int64_t> count_evenly(In<int64_t> weights, In<int64_t> children, int64_t position) {
  const WeightTree tree(to_vector(weights), to_vector(children));
  require(position >= 0, "the position is out of range");
  std::vector<int64_t> given;
  tree.count(position, given);
  given.resize(tree.sources());
  return to_numpy(std::move(given));
}

Out<int64_t> place_evenly(In<int64_t> weights, In<int64_t> children, int64_t source,
                          In<int64_t> drawn) {
  const WeightTree tree(to_vector(weights), to_vector(children));
  require(source >= 0 && source < tree.sources(), "the source is out of range");
  std::vector<int64_t> positions(drawn.size());
  unlocked(length(drawn), [&] {
    for (int64_t i = 0; i < length(drawn); ++i) {
      require(drawn(i) >= 0, "a count is out of range");
      positions[i] = tree.position({source, drawn(i)});
    }
  });
  return to_numpy(std::move(positions));
}

Out<int64_t> deal_evenly(In<int64_t> weights, In<int64_t> children, In<int64_t> sizes,
                         In<int64_t> offsets, In<int64_t> bounds, int64_t first, int64_t rows) {
  const WeightTree tree(to_vector(weights), to_vector(children));
  Dealer dealer(tree, to_vector(sizes), to_vector(offsets));
  std::vector<int64_t> positions;
  unlocked(length(bounds) * kShuffleLanes, [&] {
    for (int64_t step = 1; step < length(bounds); ++step)
      dealer.deal(bounds(step - 1), bounds(step), first, rows, positions);
  });
  return to_numpy(std::move(positions));
}

Out<int64_t> shared_out(In<int64_t> weights, In<int64_t> lags, In<int64_t> limits, int64_t total,
                        In<int64_t> counts) {
  std::vector<int64_t> raised = to_vector(counts);
  share_out(to_vector(weights), to_vector(lags), to_vector(limits), total, raised);
  return to_numpy(std::move(raised));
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

std::pair<Out<int64_t>, Out<int64_t>> batch(In<int64_t> widths, In<int64_t> rooms,
                                            In<int64_t> identities) {
  require(rooms.size() == widths.size() && identities.size() == widths.size(),
          "widths, rooms and identities differ in length");
  Batches batches;
  unlocked(length(widths), [&] {
    batches = batch_by_width(widths.data(), rooms.data(), identities.data(), length(widths));
  });
  return {to_numpy(std::move(batches.items)), to_numpy(std::move(batches.bounds))};
}

}  // namespace

void bind_order(nb::module_& module) {
  module.attr("LANES") = kShuffleLanes;
  module.attr("LAG_BITS") = kLagBits;
  module.def("lane_in_turn", &lane_in_turn, "turn"_a,
             "The lane that comes so many turns into a step's deal, and the other way round.");
  module.def("shuffled_samples", &shuffled_samples, "source"_a, "drawn"_a, "sizes"_a, "blocks"_a,
             "keys"_a, "The sample that each source gives after it has given so many.");
  module.def("draws_of_sample", &draws_of_sample, "sample"_a, "passes"_a, "size"_a, "block"_a,
             "key"_a, "The inverse of shuffled_samples: the count at which each pass gives it.");
  module.def("draw_evenly", &draw_evenly, "weights"_a, "children"_a, "positions"_a,
             "The source at each position, and how many samples it gave before.");
  module.def("count_evenly", &count_evenly, "weights"_a, "children"_a, "position"_a,
             "How many samples each source gives before a position.");
  module.def("place_evenly", &place_evenly, "weights"_a, "children"_a, "source"_a, "drawn"_a,
             "The inverse of draw_evenly: where a source is drawn after it has given so many.");
  module.def("deal_evenly", &deal_evenly, "weights"_a, "children"_a, "sizes"_a, "offsets"_a,
             "bounds"_a, "first"_a, "rows"_a,
             "For each step between two bounds, the positions of one slice in the order by lane.");
  module.def("share_out", &shared_out, "weights"_a, "lags"_a, "limits"_a, "total"_a, "counts"_a,
             "The counts, raised to a total in favour of the sources that lag most.");
  module.def("draw_greedily", &draw_greedily, "shares"_a, "counts"_a, "positions"_a, "stop"_a,
             "Like draw_evenly by Megatron's rule, from counts on. Also gives the counts at stop.");
  module.def("batch_by_width", &batch, "widths"_a, "rooms"_a, "identities"_a,
             "The items in the order of their batches, and the batches' bounds.");
}

}  // namespace shardfeed
