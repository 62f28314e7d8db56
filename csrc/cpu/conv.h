// What the convolution algorithms share.
#pragma once

#include "gemm.h"
#include "kernels.h"

namespace agrikern {

struct Conv {
  std::vector<Source> sources;
  Filter filter;
  const float* packed;  // [panel][tap][in channel][kPanel], zero past the last output channel
  Geometry geometry;
  EpilogueArgs epilogue;
  Map residual, out;
  bool pairs = false;  // the sources and `packed` are for multiply_pairs

  Index panels() const { return ceil_div(out.channels, kPanel); }
  int columns(Index panel) const { return std::min<Index>(kPanel, out.channels - panel * kPanel); }
  const float* panel(Index index) const { return packed + index * filter.depth() * kPanel; }
};

// Cuts an output of `rows` × `panels` into tasks: blocks of at most `max_rows` rows, and groups of
// panels. It takes the cut with which the last thread would end soonest.
class Grid {
 public:
  Grid(Index rows, Index max_rows, Index panels, int threads) : rows_(rows), panels_(panels) {
    // Besides its products, a task fetches or transforms its part of the filter and of the input.
    // That costs as much as so many more rows and panels.
    constexpr float kFilterRows = 5, kInputPanels = 0.2f;
    const Index fewest = ceil_div(rows, max_rows), most = std::max(fewest, rows / 4);
    float soonest = kInfinity;
    for (Index groups = 1; groups <= panels; ++groups) {
      const Index waves = ceil_div(fewest * groups, threads);
      const Index blocks = std::min(waves * threads / groups, most);
      const float end = waves * (ceil_div(rows, blocks) + kFilterRows) *
                        (ceil_div(panels, groups) + kInputPanels);
      if (end < soonest) soonest = end, blocks_ = blocks, groups_ = groups;
    }
  }

  Index tasks() const { return blocks_ * groups_; }
  Index blocks() const { return blocks_; }
  Index block_rows() const { return ceil_div(rows_, blocks_); }
  Range rows(Index task) const { return {rows_, blocks_, task / groups_}; }
  Range panels(Index task) const { return {panels_, groups_, task % groups_}; }

 private:
  Index rows_, panels_, blocks_ = 1, groups_ = 1;
};

// An odd number of cache lines, so that a transform's strided accesses spread over the L1 sets.
constexpr Index plane_pitch(Index floats) {
  return (ceil_div(floats, kLineFloats) | 1) * kLineFloats;
}

// Planes of equal size, one per point of a Winograd tile.
struct Planes {
  float* data;
  Index pitch;
  float* operator[](Index point) const { return data + point * pitch; }
};

// Packs one panel of a filter. Any strided matrix can be given as a 1×1 filter.
void pack_panel(const Filter& filter, Index panel, float* to);

inline bool is_pointwise(Pair kernel, const Geometry& geometry) {
  return kernel == Pair{1, 1} && geometry.stride == Pair{1, 1} && geometry.padding == Pair{0, 0};
}

// Writes one row of (tap, channel) values in fp32 for each of `count` pixels of `out`, from `first`
// on. It may write up to a vector past the end of a row.
void gather(const Map& x, Pair kernel, const Geometry& geometry, const Map& out, Index first,
            Index count, float* rows, Index row_stride);

void direct_conv(Team& team, const Conv& conv);
void winograd_conv(Team& team, const Conv& conv, bool transposed);

}  // namespace agrikern
