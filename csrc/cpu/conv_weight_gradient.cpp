// dW = gradᵀ · x, summed over pixels, or over tiles in the Winograd domain. Both operands are
// packed into panels a chunk at a time. Each sum belongs to one task, so no partial results are
// merged.
#include "conv.h"
#include "winograd.h"

namespace agrikern {
namespace {

// One operand's chunk: [point][panel][item][kPanel].
struct Operand {
  Index channels, panels, panel_pitch;
  Planes planes;

  Operand(Team& team, Index channels, Index points, Index chunk)
      : channels(channels),
        panels(ceil_div(channels, kPanel)),
        panel_pitch(plane_pitch(chunk * kPanel)) {
    const Index pitch = plane_pitch(panels * panel_pitch);
    planes = {team.take(points * pitch), pitch};
  }

  int width(Index panel) const { return std::min<Index>(kPanel, channels - panel * kPanel); }
  const float* panel(int point, Index index) const { return planes[point] + index * panel_pitch; }
  AGRIKERN_INLINE void put(Index item, int point, Index c, Vec v) const {
    store(planes[point] + size_t(c) / kPanel * panel_pitch + item * kPanel + size_t(c) % kPanel, v);
  }
};

// sums[plane][out][in] = Σ over items, and over the points of that plane. fill(item, place in the
// chunk, grads, inputs) packs one item.
template <class PlaneOf, class Fill>
void accumulate(Team& team, const Map& grad, const Map& x, Index items, int points, int planes,
                PlaneOf plane_of, Planes sums, Fill fill) {
  // A chunk fits the threads' L2 if it can, but is deep enough to repay loading and storing the
  // sums.
  const Index fitting =
      team.threads * machine.l2_bytes / 2 / (4 * points * (grad.channels + x.channels));
  const Index chunks = ceil_div(items, std::clamp<Index>(fitting, points > 1 ? 128 : 256, 2048));
  const Index longest = ceil_div(items, chunks);
  const Operand grads(team, grad.channels, points, longest),
      inputs(team, x.channels, points, longest);
  const Index parts = std::min(grads.panels, ceil_div(4 * team.threads, planes));

  for (Index chunk = 0; chunk < chunks; ++chunk) {
    const Range range(items, chunks, chunk);
    team.split(range.size(), points * (grad.channels + x.channels), [&](Range part) {
      for (Index i = part.begin; i < part.end; ++i) fill(range.begin + i, i, grads, inputs);
    });
    team.run(planes * parts, [&](Index task, Index) {
      const Index plane = task / parts;
      const Range rows(grads.panels, parts, task % parts);
      bool started = chunk > 0;
      for (int point = 0; point < points; ++point) {
        if (plane_of(point) != plane) continue;
        for (Index o = rows.begin; o < rows.end; ++o)
          for (Index i = 0; i < inputs.panels; ++i) {
            const Columns a{grads.panel(point, o), 1, range.size()};
            const float* next = i + 1 < inputs.panels
                                    ? inputs.panel(point, i + 1)
                                    : grads.panel(point, std::min(o + 1, grads.panels - 1));
            multiply_panels({&a, 1, inputs.panel(point, i),
                             sums[plane] + (o * x.channels + i) * kPanel, x.channels,
                             grads.width(o), inputs.width(i), started, next,
                             range.size() * kPanel});
          }
        started = true;
      }
    });
  }
}

void pointwise(Team& team, const Map grad, const Map x, float* grad_weight) {
  const auto pack = [](const Map& map, Index pixel, Index item, const Operand to) AGRIKERN_LAMBDA {
    const float* from = map.at(pixel);
    for_each_vector(map.channels, [&](Index c, int count) AGRIKERN_LAMBDA {
      to.put(item, 0, c, load(from + c, count));
    });
  };
  accumulate(
      team, grad, x, x.pixels(), 1, 1, [](int) { return 0; }, {grad_weight, 0},
      [=](Index pixel, Index item, const Operand& grads, const Operand& inputs) {
        pack(grad, pixel, item, grads);
        pack(x, pixel, item, inputs);
      });
}

// y = output(input(x) ⊙ filter(W)), so dW = filterᵀ(Σ_tiles input(x) ⊙ outputᵀ(dy)).
template <class F>
void winograd(Team& team, const Map grad, const Map x, const Geometry geometry,
              float* grad_weight) {
  const Tiling<F> tiling(grad, geometry.dilation);
  const Index channels = x.channels, pitch = plane_pitch(grad.channels * channels);
  const Planes sums{team.take(kFilterPlanes * pitch), pitch};
  float* zeros = team.take(std::max(channels, grad.channels));
  std::fill_n(zeros, std::max(channels, grad.channels), 0.f);

  const auto fill = [&](Index index, Index item, const Operand grads, const Operand inputs) {
    const Tile tile = tiling[index];
    transform_patch<F::kOutputs, F::kPoints, adjoint<F::kPoints, F::kOutputs, F::output>>(
        grad, tile, geometry.dilation, zeros,
        [&](int point, Index c, Vec v) AGRIKERN_LAMBDA { grads.put(item, point, c, v); });
    transform_input<F>(x, tile, geometry, zeros, [&](int point, Index c, Vec v) AGRIKERN_LAMBDA {
      inputs.put(item, point, c, v);
    });
  };
  accumulate(team, grad, x, tiling.size(), F::kPoints * F::kPoints, kFilterPlanes, filter_plane<F>,
             sums, fill);

  team.split(grad.channels, kFilterPlanes * channels, [=](Range rows) {
    for_each_vector(rows.size() * channels, [&](Index offset, int count) AGRIKERN_LAMBDA {
      const Index pair = rows.begin * channels + offset;  // of an output and an input channel
      transform_2d<kFilterPoints, 3, adjoint<3, kFilterPoints, F::filter>>(
          [&](int i, int j)
              AGRIKERN_LAMBDA { return load(sums[i * kFilterPoints + j] + pair, count); },
          [&](int i, int j, Vec v) AGRIKERN_LAMBDA {
            for (int lane = 0; lane < count; ++lane)
              grad_weight[(pair + lane) * 9 + i * 3 + j] = v[lane];
          });
    });
  });
}

}  // namespace

void conv_weight_gradient(Team& team, Map grad, Map x, Geometry geometry, bool is_winograd,
                          float* grad_weight) {
  if (!is_winograd) return pointwise(team, grad, x, grad_weight);
  geometry.stride[0] == 1 ? winograd<Stride1>(team, grad, x, geometry, grad_weight)
                          : winograd<Stride2>(team, grad, x, geometry, grad_weight);
}

}  // namespace agrikern
