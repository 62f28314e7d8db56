// 3×3 convolution in the Winograd domain. A task transforms a block of output tiles, runs one small
// GEMM per point and panel, and transforms back through the epilogue. For each point:
//   inputs [tile][in channel] · filter [in channel][kPanel] = sums [tile][kPanel]
// All three are fp32 for bf16 maps too, since the transforms would magnify bf16's rounding.
#include "conv.h"
#include "winograd.h"

namespace agrikern {
namespace {

template <class F>
void transform_filter(const Conv& conv, Index panel, Index first, Index channels, const Planes to) {
  const Index tap_stride = conv.filter.in_channels * kPanel, columns = conv.columns(panel);
  const float* from = conv.panel(panel) + first * kPanel;
  for (Index offset = 0; offset < channels * kPanel; offset += kLanes)
    if (offset % kPanel < columns)
      transform_2d<3, kFilterPoints, F::filter>(
          [&](int i, int j)
              AGRIKERN_LAMBDA { return load(from + (i * 3 + j) * tap_stride + offset); },
          [&](int i, int j, Vec v)
              AGRIKERN_LAMBDA { store(to[i * kFilterPoints + j] + offset, v); });
}

template <class F>
void transform_tile(const Conv& conv, Tile tile, const float* zeros, const Planes to) {
  with_dtype(conv.out.dtype, [&](auto zero) {
    transform_input<F>(conv.sources[0].map, tile, conv.geometry,
                       reinterpret_cast<const decltype(zero)*>(zeros),
                       [=](int point, Index c, Vec v) AGRIKERN_LAMBDA { store(to[point] + c, v); });
  });
}

constexpr Index kSlabChannels = 64;  // finished together: four cache lines of each pixel

template <class F, class Act>
void transform_output(const Conv& conv, const Epilogue<Act>& epilogue, Tile tile, Index first,
                      Index channels, const Planes from) {
  constexpr int n = F::kOutputs;
  alignas(64) float z[n][n][kSlabChannels];
  for (Index c = 0; c < channels; c += kLanes)
    transform_2d<F::kPoints, n, F::output>(
        [&](int i, int j) AGRIKERN_LAMBDA { return load(from[i * F::kPoints + j] + c); },
        [&](int i, int j, Vec v) AGRIKERN_LAMBDA { store(z[i][j] + c, v); });

  const Map& out = conv.out;
  const auto [down, across] = conv.geometry.dilation;
  const Index skipped = tile.x < 0;  // a tile starts less than one dilation before the edge
  const Index columns = std::min<Index>(n, ceil_div(out.width - tile.x, across)) - skipped;
  for (Index i = tile.y < 0; i < n && tile.y + i * down < out.height; ++i) {
    const Index p = (tile.image * out.height + tile.y + i * down) * out.width + tile.x;
    epilogue.finish_sums(z[i][skipped], kSlabChannels, conv.residual, out,
                         {p + skipped * across, columns, across}, first, channels);
  }
}

// The output transform magnifies the sums' rounding, which grows with the length of each chain of
// additions. In parts of this many channels, SAC's gradients have 0.6 times the error at 256.
constexpr Index kSumDepth = 64;

// The transformed filter is four times the filter. Each worker makes its own, since reading what
// another core has just written costs more. It keeps that for its later tasks if there are many
// tiles, within half of L3. Otherwise each task makes it anew, a chunk at a time in L2, and takes
// more tiles to repay that.
struct Plan {
  static constexpr Index kKeptBytes = 16 << 20, kKeptBytesPerTile = 64 << 10;
  static constexpr Index kTilesPerTransform = 60;

  bool keeps;
  Index max_tiles, chunk, slab;  // tiles per block, input channels per GEMM, panels per output pass

  Plan(const Conv& conv, Index tiles, int points, int threads) {
    const Index channels = conv.filter.in_channels, channel_bytes = kFilterPlanes * kPanel * 4;
    const Index kept = std::max(threads, 2) * conv.panels() * channels * channel_bytes;
    keeps = tiles > kTilesPerTransform && kept <= std::min(kKeptBytes, tiles * kKeptBytesPerTile);
    // Stride 2 has 81 points to a tile, so fewer tiles keep a block near the size of L2.
    max_tiles = !keeps ? kTilesPerTransform : (points > kFilterPlanes ? 3 : 5) * kTileRows;
    const Index chunks = keeps ? 1 : ceil_div(channels * channel_bytes, machine.l2_bytes * 5 / 8);
    chunk = ceil_div(channels, chunks);
    slab = keeps ? kSlabChannels / kPanel : 1;
  }
};

template <class F>
void run(Team& team, const Conv& conv) {
  constexpr int n = F::kPoints;
  const Map& out = conv.out;
  const Index channels = conv.filter.in_channels, row = round_up(channels, kLanes);
  const Tiling<F> tiling(out, conv.geometry.dilation);
  const Plan plan(conv, tiling.size(), n * n, team.threads);
  const Grid grid(tiling.size(), plan.max_tiles, conv.panels(), team.threads);

  const Index sum_row = plan.slab * kPanel, sum_pitch = plane_pitch(grid.block_rows() * sum_row);
  const Index input_pitch = plane_pitch(grid.block_rows() * row);
  const Index filter_pitch = plane_pitch(plan.chunk * kPanel);
  float* zeros = team.take(row);
  const Index panel_size = kFilterPlanes * filter_pitch;
  const auto inputs = team.take_each(n * n * input_pitch), sums = team.take_each(n * n * sum_pitch);
  const auto filters = team.take_each(panel_size * (plan.keeps ? conv.panels() : 1));
  const auto is_kept = team.take_each<bool>(conv.panels());
  const auto filter_of = [&](Index panel, Index worker) {
    return Planes{filters[worker] + (plan.keeps ? panel : 0) * panel_size, filter_pitch};
  };
  for (int worker = 0; worker < team.threads; ++worker)
    std::fill_n(is_kept[worker], conv.panels(), false);
  std::fill_n(zeros, row, 0.f);

  const auto multiply_slab = [&](Index worker, Index rows, Index first_panel, Index end_panel) {
    const Planes input{inputs[worker], input_pitch}, sum{sums[worker], sum_pitch};
    const auto weights = [&](Index panel, int point) {
      return filter_of(panel, worker)[filter_plane<F>(point)];
    };
    for (Index first = 0; first < channels; first += plan.chunk) {
      const Index depth = std::min(plan.chunk, channels - first);
      for (Index panel = first_panel; panel < end_panel; ++panel)
        if (!std::exchange(is_kept[worker][panel], plan.keeps))
          transform_filter<F>(conv, panel, first, depth, filter_of(panel, worker));
      for (int point = 0; point < n * n; ++point)
        for (Index panel = first_panel; panel < end_panel; ++panel) {
          const Columns a{input[point] + first, row, depth};
          const float* next = panel + 1 < end_panel ? weights(panel + 1, point)
                                                    : weights(first_panel, (point + 1) % (n * n));
          for (Index k = 0; k < depth; k += kSumDepth) {
            const Columns part{a.data + k, row, std::min(kSumDepth, depth - k)};
            multiply({&part, 1, weights(panel, point) + k * kPanel,
                      sum[point] + (panel - first_panel) * kPanel, sum_row, rows,
                      conv.columns(panel), first + k > 0, next + k * kPanel, part.depth * kPanel});
          }
        }
    }
  };

  with_epilogue(team, conv.epilogue, out.channels, [&](auto epilogue) {
    team.run(grid.tasks(), [&](Index task, Index worker) {
      const Range block = grid.rows(task), panels = grid.panels(task);
      for (Index t = 0; t < block.size(); ++t)
        transform_tile<F>(conv, tiling[block.begin + t], zeros,
                          {inputs[worker] + t * row, input_pitch});
      for (Index panel = panels.begin; panel < panels.end; panel += plan.slab) {
        const Index end = std::min(panel + plan.slab, panels.end), first = panel * kPanel;
        multiply_slab(worker, block.size(), panel, end);
        for (Index t = 0; t < block.size(); ++t)
          transform_output<F>(conv, epilogue, tiling[block.begin + t], first,
                              std::min(end * kPanel, out.channels) - first,
                              {sums[worker] + t * sum_row, sum_pitch});
      }
    });
  });
}

}  // namespace

void winograd_conv(Team& team, const Conv& conv, bool transposed) {
  if (transposed) return run<Transposed2>(team, conv);
  conv.geometry.stride[0] == 1 ? run<Stride1>(team, conv) : run<Stride2>(team, conv);
}

}  // namespace agrikern
