// 3×3 convolution in the Winograd domain. A task transforms a block of 4×4 output tiles, runs one
// small GEMM per point and panel, and transforms back through the epilogue:
//   inputs [point][tile][in channel] · filter [point][in channel][kPanel] = sums [point][tile][kPanel]
#include <cstdlib>
#include "conv.h"
#include "winograd.h"

namespace agrikern {
namespace {

static Index knob(const char* name, Index fallback) { auto v = std::getenv(name); return v ? std::atol(v) : fallback; }

constexpr int kFilterPlanes = kFilterPoints * kFilterPoints;

// An odd number of cache lines, so that a transform's strided accesses spread over the L1 sets.
constexpr Index plane_pitch(Index floats) { return (ceil_div(floats, kLineFloats) | 1) * kLineFloats; }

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
        [&](int i, int j) AGRIKERN_LAMBDA { return load(from + (i * 3 + j) * tap_stride + offset); },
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

template <class F, class Act>
void transform_output(const Conv& conv, const Epilogue<Act> epilogue, Tile tile, Index first,
                      Index channels, const Planes from) {
  const Map out = conv.out, residual = conv.residual;
  const Index rows = out.height - tile.y, columns = out.width - tile.x;
  const Index corner = (tile.image * out.height + tile.y) * out.width + tile.x;
  for_each_vector(channels, [&](Index c, int count) AGRIKERN_LAMBDA {
    transform_2d<F::kPoints, kTileSide, F::output>(
        [&](int i, int j) AGRIKERN_LAMBDA { return load(from[i * F::kPoints + j] + c); },
        [&](int i, int j, Vec z) AGRIKERN_LAMBDA {
          if (i >= rows || j >= columns) return;
          const Index p = corner + i * out.width + j;
          epilogue.finish(z, first + c, count, residual ? residual.at(p) : nullptr, out.at(p));
        });
  });
}

template <class F>
void run(Team& team, const Conv& conv) {
  constexpr int n = F::kPoints;
  const Map& out = conv.out;
  const Index channels = conv.filter.in_channels, row = round_up(channels, kLanes);
  const Index tiles = out.batch * ceil_div(out.height, kTileSide) * ceil_div(out.width, kTileSide);
  const Grid grid(tiles, knob("TB", 24), conv.panels(), team.threads);
  const bool shared = grid.blocks() > knob("SH", 2);
  const Index chunk = shared ? channels : std::min(channels, knob("KC", 64));
  const Index slab = knob("SLAB", 1);
  const bool pf = knob("PF", 1);

  const Index input_pitch = plane_pitch(grid.block_rows() * row);
  const Index sum_pitch = plane_pitch(grid.block_rows() * kPanel * slab);
  const Index filter_pitch = plane_pitch(chunk * kPanel), filter_size = kFilterPlanes * filter_pitch;
  float* zeros = team.take(row);
  float* filters = team.take(filter_size * (shared ? conv.panels() : team.threads));
  const auto inputs = team.take_each(n * n * input_pitch), sums = team.take_each(n * n * sum_pitch);
  std::fill_n(zeros, row, 0.f);

  if (shared)
    team.run(conv.panels(), [&](Index panel, Index) {
      transform_filter<F>(conv, panel, 0, channels, {filters + panel * filter_size, filter_pitch});
    });

  with_epilogue(team, conv.epilogue, out.channels, [&](auto epilogue) {
    team.run(grid.tasks(), [&](Index task, Index worker) {
      const Range block = grid.rows(task), panels = grid.panels(task);
      const Planes input{inputs[worker], input_pitch}, sum{sums[worker], sum_pitch};
      for (Index t = 0; t < block.size(); ++t)
        transform_input<F>(conv, {out, block.begin + t}, zeros, {input.data + t * row, input_pitch});

      for (Index p0 = panels.begin; p0 < panels.end; p0 += slab) {
        const Index p1 = std::min(p0 + slab, panels.end);
        const auto plane_of = [&](Index panel, int point) {
          const Planes filter{filters + (shared ? panel : worker) * filter_size, filter_pitch};
          return filter[F::filter_point(point / n) * kFilterPoints + F::filter_point(point % n)];
        };
        if (shared) {
          for (int point = 0; point < n * n; ++point)
            for (Index panel = p0; panel < p1; ++panel) {
              const Columns a{input[point], row, channels};
              const float* next = panel + 1 < p1 ? plane_of(panel + 1, point) : plane_of(p0, (point + 1) % (n * n));
              multiply({&a, 1, plane_of(panel, point), sum[point] + (panel - p0) * kPanel, kPanel * slab, block.size(), conv.columns(panel), false, next, pf ? channels * kPanel : 0});
            }
        } else
        for (Index panel = p0; panel < p1; ++panel)
          for (Index first = 0; first < channels; first += chunk) {
            const Index depth = std::min(chunk, channels - first);
            transform_filter<F>(conv, panel, first, depth, {filters + worker * filter_size, filter_pitch});
            for (int point = 0; point < n * n; ++point) {
              const Columns a{input[point] + first, row, depth};
              multiply({&a, 1, plane_of(panel, point), sum[point] + (panel - p0) * kPanel, kPanel * slab, block.size(), conv.columns(panel), first > 0});
            }
          }
        for (Index t = 0; t < block.size(); ++t)
          transform_output<F>(conv, epilogue, {out, block.begin + t}, p0 * kPanel, std::min(p1 * kPanel, out.channels) - p0 * kPanel,
                              {sum.data + t * kPanel * slab, sum_pitch});
      }
    });
  });
}

}  // namespace

void winograd_conv(Team& team, const Conv& conv) {
  conv.geometry.stride[0] == 1 ? run<Stride1>(team, conv) : run<Stride2>(team, conv);
}

}  // namespace agrikern
