// 3×3 convolution in the Winograd domain. A task transforms a block of 4×4 output tiles, runs one
// small GEMM per point and panel, and transforms back through the epilogue:
//   inputs [point][tile][in channel] · filter [point][in channel][kPanel] = sums
//   [point][tile][kPanel]
#include "conv.h"
#include "winograd.h"

namespace agrikern {
namespace {

constexpr int kFilterPlanes = kFilterPoints * kFilterPoints;

// An odd number of cache lines, so that a transform's strided accesses spread over the L1 sets.
constexpr Index plane_pitch(Index floats) {
  return (ceil_div(floats, kLineFloats) | 1) * kLineFloats;
}

// Planes of equal size, one per point.
struct Planes {
  float* data;
  Index pitch;
  float* operator[](Index point) const { return data + point * pitch; }
};

struct Tile {
  Index image, y, x;  // of its first output pixel

  Tile(const Map& out, Index index) {
    const Index across = ceil_div(out.width, kTileSide), down = ceil_div(out.height, kTileSide);
    x = index % across * kTileSide;
    y = index / across % down * kTileSide;
    image = index / across / down;
  }
};

template <class F>
void transform_filter(const Conv& conv, Index panel, Index first, Index channels, const Planes to) {
  const Index tap_stride = conv.filter.in_channels * kPanel;
  const float* from = conv.panel(panel) + first * kPanel;
  for (Index offset = 0; offset < channels * kPanel; offset += kLanes)
    transform_2d<3, kFilterPoints, F::filter>(
        [&](int i, int j)
            AGRIKERN_LAMBDA { return load(from + (i * 3 + j) * tap_stride + offset); },
        [&](int i, int j, Vec v) AGRIKERN_LAMBDA { store(to[i * kFilterPoints + j] + offset, v); });
}

template <class F>
void transform_input(const Conv& conv, Tile tile, const float* zeros, const Planes to) {
  constexpr int n = F::kPoints;
  const Map& map = conv.sources[0].map;
  const float* pixels[n][n];
  for (int i = 0; i < n; ++i)
    for (int j = 0; j < n; ++j) {
      const Index y = tile.y * F::kStride - conv.geometry.padding[0] + i;
      const Index x = tile.x * F::kStride - conv.geometry.padding[1] + j;
      const bool inside = y >= 0 && y < map.height && x >= 0 && x < map.width;
      pixels[i][j] = inside ? map.at(tile.image, y, x) : zeros;
    }
  for_each_vector(map.channels, [&](Index c, int count) AGRIKERN_LAMBDA {
    transform_2d<n, n, F::input>(
        [&](int i, int j) AGRIKERN_LAMBDA { return load(pixels[i][j] + c, count); },
        [&](int i, int j, Vec v) AGRIKERN_LAMBDA { store(to[i * n + j] + c, v); });
  });
}

constexpr Index kSlabChannels = 64;  // finished together: four cache lines of each pixel

template <class F, class Act>
void transform_output(const Conv& conv, const Epilogue<Act>& epilogue, Tile tile, Index first,
                      Index channels, const Planes from) {
  const Map &out = conv.out, &residual = conv.residual;
  const int rows = std::min<Index>(kTileSide, out.height - tile.y);
  const int columns = std::min<Index>(kTileSide, out.width - tile.x);
  alignas(64) float z[kTileSide][kTileSide][kSlabChannels];
  for (Index c = 0; c < channels; c += kLanes)
    transform_2d<F::kPoints, kTileSide, F::output>(
        [&](int i, int j) AGRIKERN_LAMBDA { return load(from[i * F::kPoints + j] + c); },
        [&](int i, int j, Vec v) AGRIKERN_LAMBDA { store(z[i][j] + c, v); });
  for (int i = 0; i < rows; ++i) {
    const Index p = (tile.image * out.height + tile.y + i) * out.width + tile.x;
    epilogue.template apply<float>(z[i][0], kSlabChannels, residual, out, p, columns, first,
                                   channels);
  }
}

// The transformed filter is four times the filter. Where many blocks of tiles use it and it fits in
// L3, it is made once and shared. Otherwise each task makes its own, a chunk at a time in L2, and
// takes more tiles to repay that.
struct Plan {
  static constexpr Index kSharedBytes = 16 << 20, kSharedTiles = 30, kOwnTiles = 60;

  bool shared;
  Index max_tiles, chunk, slab;  // tiles per block, input channels per GEMM, panels per output pass

  Plan(const Conv& conv, Index tiles) {
    const Index channels = conv.filter.in_channels, channel_bytes = kFilterPlanes * kPanel * 4;
    shared = tiles > kOwnTiles && conv.panels() * channels * channel_bytes <= kSharedBytes;
    max_tiles = shared ? kSharedTiles : kOwnTiles;
    const Index chunks = shared ? 1 : ceil_div(channels * channel_bytes, machine.l2_bytes * 5 / 8);
    chunk = ceil_div(channels, chunks);
    slab = shared ? kSlabChannels / kPanel : 1;
  }
};

template <class F>
void run(Team& team, const Conv& conv) {
  constexpr int n = F::kPoints;
  const Map& out = conv.out;
  const Index channels = conv.filter.in_channels, row = round_up(channels, kLanes);
  const Index tiles = out.batch * ceil_div(out.height, kTileSide) * ceil_div(out.width, kTileSide);
  const Plan plan(conv, tiles);
  const Grid grid(tiles, plan.max_tiles, conv.panels(), team.threads);

  const Index sum_row = plan.slab * kPanel, sum_pitch = plane_pitch(grid.block_rows() * sum_row);
  const Index input_pitch = plane_pitch(grid.block_rows() * row);
  const Index filter_pitch = plane_pitch(plan.chunk * kPanel);
  float* zeros = team.take(row);
  float* filters =
      team.take(kFilterPlanes * filter_pitch * (plan.shared ? conv.panels() : team.threads));
  const auto inputs = team.take_each(n * n * input_pitch), sums = team.take_each(n * n * sum_pitch);
  const auto filter_of = [&](Index panel, Index worker) {
    return Planes{filters + (plan.shared ? panel : worker) * kFilterPlanes * filter_pitch,
                  filter_pitch};
  };
  std::fill_n(zeros, row, 0.f);

  const auto multiply_slab = [&](Index worker, Index rows, Index first_panel, Index end_panel) {
    const Planes input{inputs[worker], input_pitch}, sum{sums[worker], sum_pitch};
    const auto weights = [&](Index panel, int point) {
      return filter_of(
          panel, worker)[F::filter_point(point / n) * kFilterPoints + F::filter_point(point % n)];
    };
    for (Index first = 0; first < channels; first += plan.chunk) {
      const Index depth = std::min(plan.chunk, channels - first);
      if (!plan.shared)
        transform_filter<F>(conv, first_panel, first, depth, filter_of(first_panel, worker));
      for (int point = 0; point < n * n; ++point)
        for (Index panel = first_panel; panel < end_panel; ++panel) {
          const Columns a{input[point] + first, row, depth};
          const float* next = panel + 1 < end_panel ? weights(panel + 1, point)
                                                    : weights(first_panel, (point + 1) % (n * n));
          multiply({&a, 1, weights(panel, point), sum[point] + (panel - first_panel) * kPanel,
                    sum_row, rows, conv.columns(panel), first > 0, next, depth * kPanel});
        }
    }
  };

  with_epilogue(team, conv.epilogue, out.channels, [&](auto epilogue) {
    if (plan.shared)
      team.run(conv.panels(), [&](Index panel, Index worker) {
        transform_filter<F>(conv, panel, 0, channels, filter_of(panel, worker));
      });
    team.run(grid.tasks(), [&](Index task, Index worker) {
      const Range block = grid.rows(task), panels = grid.panels(task);
      for (Index t = 0; t < block.size(); ++t)
        transform_input<F>(conv, {out, block.begin + t}, zeros,
                           {inputs[worker] + t * row, input_pitch});
      for (Index panel = panels.begin; panel < panels.end; panel += plan.slab) {
        const Index end = std::min(panel + plan.slab, panels.end), first = panel * kPanel;
        multiply_slab(worker, block.size(), panel, end);
        for (Index t = 0; t < block.size(); ++t)
          transform_output<F>(conv, epilogue, {out, block.begin + t}, first,
                              std::min(end * kPanel, out.channels) - first,
                              {sums[worker] + t * sum_row, sum_pitch});
      }
    });
  });
}

}  // namespace

void winograd_conv(Team& team, const Conv& conv) {
  conv.geometry.stride[0] == 1 ? run<Stride1>(team, conv) : run<Stride2>(team, conv);
}

}  // namespace agrikern
