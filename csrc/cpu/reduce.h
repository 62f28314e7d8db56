// Sums over the pixels of a map, for each channel.
#pragma once

#include "kernels.h"

namespace agrikern {

// Sums run in fp32 over a chunk of this many pixels, and in fp64 across chunks.
constexpr Index kChunk = 32;

// Two sums per channel over all pixels, as [2][padded channels]. For each chunk,
// add(first pixel, end, channel, count, totals of the channel, pitch) adds to its task's totals,
// and tasks are added in order, so the result does not depend on timing.
template <class Add>
const double* reduce(Team& team, const Map& map, Add add) {
  const Index pitch = round_up(map.channels, kLanes), pixels = map.pixels();
  const Index tasks = team.tasks_for(pixels, map.channels);
  double* totals = team.take<double>(tasks * 2 * pitch);
  team.run(tasks, [=](Index task, Index) {
    double* mine = totals + task * 2 * pitch;
    std::fill_n(mine, 2 * pitch, 0.);
    const Range range(pixels, tasks, task);
    for (Index p = range.begin; p < range.end; p += kChunk)
      for_each_quad(map.channels, [&](Index c, auto count) AGRIKERN_LAMBDA {
        add(p, std::min(p + kChunk, range.end), c, count, mine + c, pitch);
      });
  });
  for (Index task = 1; task < tasks; ++task)
    for (Index i = 0; i < 2 * pitch; ++i) totals[i] += totals[task * 2 * pitch + i];
  return totals;
}

// `sums` takes [B][spans][C] of Σ term(T{}, pixel, channel, count) over each span of an image.
template <class Term>
void sum_spans(Team& team, const Map map, Index spans, float* sums, Term term) {
  constexpr Index kGroup = 8;  // pixels per visit to the running sums
  with_dtype(map.dtype, [&](auto zero) {
    team.each_span(map.batch, map.area(), spans, [=](Index, Index span, Range pixels) {
      float* mine = sums + span * map.channels;
      std::fill_n(mine, map.channels, 0.f);
      for (Index first = pixels.begin; first < pixels.end; first += kGroup)
        for_each_quad(map.channels, [&](Index c, auto count) AGRIKERN_LAMBDA {
          decltype(load(mine, count)) sum{};
          for (Index p = first; p < std::min(first + kGroup, pixels.end); ++p)
            sum = sum + term(zero, p, c, count);
          store(mine + c, sum + load(mine + c, count), count);
        });
    });
  });
}

// A Vec or a Quad, lane by lane.
template <class V>
AGRIKERN_INLINE auto lanes_of(const V& v) {
  std::array<float, sizeof(V) / sizeof(float)> lanes;
  std::memcpy(lanes.data(), &v, sizeof v);
  return lanes;
}

// Adds two chunk sums to their totals.
template <class V>
AGRIKERN_INLINE void add_totals(const V& first, const V& second, double* total, Index pitch) {
  const auto firsts = lanes_of(first), seconds = lanes_of(second);
  for (size_t i = 0; i < firsts.size(); ++i) total[i] += firsts[i], total[pitch + i] += seconds[i];
}

}  // namespace agrikern
