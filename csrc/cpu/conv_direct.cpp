// Convolution as a GEMM over blocks of pixels. A 1×1 conv reads its sources in place; any other
// first gathers the block's patches into scratch that stays in L2.
#include "conv.h"

namespace agrikern {
namespace {

// May write up to a vector past the end, which the next copy overwrites or the row's padding takes.
// Reads whole vectors, which is faster, wherever that stays below `limit`.
AGRIKERN_INLINE void copy(const float* from, Index size, const float* limit, float* to) {
  if (limit - from >= size + kLanes)
    for (Index i = 0; i < size; i += kLanes) store(opaque(to + i), load(from + i));
  else
    std::copy_n(from, size, to);
}

// Writes one row of (tap, channel) values per output pixel.
void gather(const Conv& conv, const Source& source, Range pixels, float* rows, Index row_stride) {
  const Map map = source.map;
  const auto [stride, padding, dilation] = conv.geometry;
  const Index taps_y = conv.filter.height, taps_x = conv.filter.width, channels = map.channels;
  const Index out_height = conv.out.height, out_width = conv.out.width;
  const int shift = source.upsample;
  const Index height = map.height << shift, width = map.width << shift;
  const bool taps_adjoin = map.stride == channels && dilation[1] == 1 && !source.upsample;
  const float* limit = map.at(map.pixels() - 1) + channels;

  Index x = pixels.begin % out_width, y = pixels.begin / out_width % out_height;
  Index image = pixels.begin / out_width / out_height;
  for (Index p = 0; p < pixels.size(); ++p) {
    const Index top = y * stride[0] - padding[0], left = x * stride[1] - padding[1];
    const bool one_run = taps_adjoin && left >= 0 && left + taps_x <= width;
    float* to = rows + p * row_stride;
    for (Index i = 0; i < taps_y; ++i, to += taps_x * channels) {
      const Index row = top + i * dilation[0];
      if (row < 0 || row >= height) {
        std::fill_n(to, taps_x * channels, 0.f);
      } else if (one_run) {
        copy(map.at(image, row, left), taps_x * channels, limit, to);
      } else {
        for (Index j = 0; j < taps_x; ++j) {
          const Index column = left + j * dilation[1];
          if (column < 0 || column >= width)
            std::fill_n(to + j * channels, channels, 0.f);
          else
            copy(map.at(image, row >> shift, column >> shift), channels, limit, to + j * channels);
        }
      }
    }
    if (++x == out_width) {
      x = 0;
      if (++y == out_height) y = 0, ++image;
    }
  }
}

}  // namespace

void direct_conv(Team& team, const Conv& conv) {
  const Index depth = conv.filter.depth(), parts = conv.sources.size();
  const bool pointwise = conv.filter.taps() == 1 && conv.geometry.stride == Pair{1, 1} &&
                         conv.geometry.padding == Pair{0, 0};
  // A block's input and output take half of L2; panels of the filter pass through the rest.
  const Index fitting = machine.l2_bytes / 2 / (4 * (depth + conv.out.channels));
  const Index max_rows = std::clamp<Index>(fitting / kTileRows, 8, 32) * kTileRows;
  const Grid grid(conv.out.pixels(), max_rows, conv.panels(), team.threads);

  const Index row_stride = depth + kLineFloats * parts;
  const auto patches = team.take_each(grid.block_rows() * row_stride);
  const auto operands = team.take_each<Columns>(parts);

  with_epilogue(team, conv.epilogue, conv.out.channels, [&](auto epilogue) {
    team.run(grid.tasks(), [&](Index task, Index worker) {
      const Range pixels = grid.rows(task), panels = grid.panels(task);
      Columns* a = operands[worker];
      float* free = patches[worker];
      for (Index i = 0; i < parts; ++i) {
        const Source& source = conv.sources[i];
        const Index width = source.map.channels * conv.filter.taps();
        if (pointwise && !source.upsample) {
          a[i] = {source.map.at(pixels.begin), source.map.stride, width};
        } else {
          gather(conv, source, pixels, free, row_stride);
          a[i] = {free, row_stride, width};
          free += width + kLineFloats;
        }
      }
      for (Index panel = panels.begin; panel < panels.end; ++panel) {
        const Index next = panel + 1 < panels.end ? panel + 1 : panels.begin;
        multiply({a, parts, conv.panel(panel), conv.out.at(pixels.begin) + panel * kPanel,
                  conv.out.stride, pixels.size(), conv.columns(panel), false, conv.panel(next),
                  depth * kPanel});
      }
      const Index first = panels.begin * kPanel;
      const Index channels = std::min(panels.end * kPanel, conv.out.channels) - first;
      epilogue.template apply<float>(conv.out.at(pixels.begin) + first, conv.out.stride,
                                     conv.residual, conv.out, {pixels.begin, pixels.size()}, first,
                                     channels);
    });
  });
}

}  // namespace agrikern
