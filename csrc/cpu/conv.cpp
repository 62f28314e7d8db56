// The convolution's entry point, and the packing of its filter.
#include "conv.h"

namespace agrikern {
namespace {

// Packs output channels [first, first + kLanes) into one vector's width of their panel.
void pack_vector(const Filter& filter, Index first, float* to) {
  const int rows = std::clamp<Index>(filter.out_channels - first, 0, kLanes);
  const Index taps = filter.taps(), channels = filter.in_channels;
  const float* from = filter.data + (rows ? first * filter.out_stride : 0);
  const bool taps_are_dense = filter.x_stride == 1 && filter.y_stride == filter.width;

  if (taps > 1 && taps_are_dense && filter.in_stride == taps && !filter.flipped) {
    Index tap = 0, c = 0;  // PyTorch's default order: a row runs over (channel, tap)
    for_each_vector(taps * channels, [&](Index offset, int count) AGRIKERN_LAMBDA {
      transpose(from + offset, filter.out_stride, rows, count, [&](int, Vec v) AGRIKERN_LAMBDA {
        store(to + (tap * channels + c) * kPanel, v);
        if (++tap == taps) tap = 0, ++c;
      });
    });
    return;
  }
  for (Index tap = 0; tap < taps; ++tap, to += channels * kPanel) {
    const Index read = filter.flipped ? taps - 1 - tap : tap;
    const float* plane =
        from + read / filter.width * filter.y_stride + read % filter.width * filter.x_stride;
    if (filter.in_stride == 1) {
      for_each_vector(channels, [&](Index c, int count) AGRIKERN_LAMBDA {
        transpose(plane + c, filter.out_stride, rows, count,
                  [&](int j, Vec v) AGRIKERN_LAMBDA { store(to + (c + j) * kPanel, v); });
      });
    } else if (filter.out_stride == 1) {
      for (Index c = 0; c < channels; ++c)
        store(to + c * kPanel, load(plane + c * filter.in_stride, rows));
    } else {
      for (Index c = 0; c < channels; ++c)
        for (int r = 0; r < kLanes; ++r)
          to[c * kPanel + r] = r < rows ? plane[c * filter.in_stride + r * filter.out_stride] : 0.f;
    }
  }
}

// In one vector's width of a panel, rows 2k and 2k + 1 become the low and high halves of row k.
void pair_rows(const float* from, Index rows, float* to) {
  for (Index row = 0; row < rows; row += 2, from += 2 * kPanel, to += kPanel)
    store(to, (Vec)((Words)load(from) >> 16 | ((Words)load(from + kPanel) & 0xffff0000)));
}

Index panels_size(const Filter& filter) {
  return round_up(filter.out_channels, kPanel) * filter.depth();
}

// Whether the panels are followed by their pairs. Only the call shows which of the two it can use.
bool has_pairs(const Filter& filter, DType dtype) {
  return dtype == DType::kBFloat16 && machine.has_dot && filter.in_channels % 2 == 0;
}

bool reads_as_pairs(const Source& source) {
  const Map& map = source.map;
  return map.channels % 2 == 0 && map.stride % 2 == 0 && uintptr_t(map.data) % sizeof(float) == 0;
}

// To the direct algorithm, a conv of pairs is an fp32 conv of half the channels.
Conv of_pairs(Conv conv) {
  conv.packed += panels_size(conv.filter);
  conv.filter.in_channels /= 2;
  for (auto& [map, _] : conv.sources)
    map.dtype = DType::kFloat32, map.channels /= 2, map.stride /= 2;
  conv.pairs = true;
  return conv;
}

}  // namespace

Index packed_size(Filter filter, DType dtype) {
  return panels_size(filter) * (has_pairs(filter, dtype) ? 3 : 2) / 2;
}

void pack_panel(const Filter& filter, Index panel, float* to) {
  for (int lane = 0; lane < kPanel; lane += kLanes)
    pack_vector(filter, panel * kPanel + lane, to + lane);
}

void pack_filter(Team& team, Filter filter, DType dtype, float* packed) {
  const Index size = filter.depth() * kPanel;
  float* pairs = has_pairs(filter, dtype) ? packed + panels_size(filter) : nullptr;
  // A task takes whole cache lines of a panel's rows.
  constexpr Index kStrip = std::min(kPanel, kLineFloats);
  team.split(
      round_up(filter.out_channels, kPanel) / kStrip, filter.depth() * kStrip, [&](Range strips) {
        for (Index first = strips.begin * kStrip; first < strips.end * kStrip; first += kLanes) {
          const Index panel = first / kPanel, lane = first % kPanel;
          float* to = packed + panel * size + lane;
          pack_vector(filter, first, to);
          if (pairs) pair_rows(to, filter.depth(), pairs + panel * size / 2 + lane);
        }
      });
}

void conv_forward(Team& team, std::vector<Source> sources, Filter filter, const float* packed,
                  Geometry geometry, int algorithm, EpilogueArgs args, Map residual, Map out) {
  const bool pairs = algorithm == kDirect && has_pairs(filter, out.dtype) &&
                     std::all_of(sources.begin(), sources.end(), reads_as_pairs);
  if (!packed) {
    const DType dtype = pairs ? out.dtype : DType::kFloat32;
    float* fresh = team.take(packed_size(filter, dtype));
    pack_filter(team, filter, dtype, fresh);
    packed = fresh;
  }
  const Conv conv{std::move(sources), filter, packed, geometry, args, residual, out};
  algorithm == kDirect ? direct_conv(team, pairs ? of_pairs(conv) : conv)
                       : winograd_conv(team, conv, algorithm == kTransposedWinograd);
}

}  // namespace agrikern
