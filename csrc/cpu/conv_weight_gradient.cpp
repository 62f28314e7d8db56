// dW = gradᵀ · x, summed over pixels, or over tiles in the Winograd domain. Both operands are
// packed into panels a chunk at a time.
#include "conv.h"
#include "winograd.h"

namespace agrikern {
namespace {

// One operand's chunk: [point][panel][item][kPanel].
struct Operand {
  Index channels, panels, panel_pitch;
  Planes planes;

  // Without its memory.
  Operand(Index channels, Index chunk)
      : channels(channels),
        panels(ceil_div(channels, kPanel)),
        panel_pitch(plane_pitch(chunk * kPanel)),
        planes{nullptr, plane_pitch(panels * panel_pitch)} {}

  Operand at(float* memory) const {
    Operand placed = *this;
    placed.planes.data = memory;
    return placed;
  }
  int width(Index panel) const { return std::min<Index>(kPanel, channels - panel * kPanel); }
  const float* panel(int point, Index index) const { return planes[point] + index * panel_pitch; }
  AGRIKERN_INLINE void put(Index item, int point, Index c, Vec v) const {
    store(planes[point] + size_t(c) / kPanel * panel_pitch + item * kPanel + size_t(c) % kPanel, v);
  }
};

// sums[plane][out][in] = Σ over items, and over the points of that plane.
struct Problem {
  Index out_channels, in_channels, items;
  int points, planes;
  int (*plane_of)(int point);
  Planes sums;

  Index size() const { return out_channels * in_channels; }
  Index item_bytes() const { return 4 * points * (out_channels + in_channels); }

  // Adds one chunk of `depth` items to some panels of rows of one plane.
  void multiply(const Operand& grads, const Operand& inputs, Index depth, Index plane, Range rows,
                bool started, float* to) const {
    for (int point = 0; point < points; ++point) {
      if (plane_of(point) != plane) continue;
      for (Index o = rows.begin; o < rows.end; ++o)
        for (Index i = 0; i < inputs.panels; ++i) {
          const Columns a{grads.panel(point, o), 1, depth};
          const float* next = i + 1 < inputs.panels
                                  ? inputs.panel(point, i + 1)
                                  : grads.panel(point, std::min(o + 1, grads.panels - 1));
          multiply_panels({&a, 1, inputs.panel(point, i), to + (o * in_channels + i) * kPanel,
                           in_channels, grads.width(o), inputs.width(i), started, next,
                           depth * kPanel});
        }
      started = true;
    }
  }
};

// The threads pack one chunk together, and each sum belongs to one task.
template <class Fill>
void share_the_sums(Team& team, const Problem& problem, Fill fill) {
  // A chunk fits the threads' L2 if it can, but is deep enough to repay loading and storing the
  // sums.
  const Index fitting = team.threads * machine.l2_bytes / 2 / problem.item_bytes();
  const Index chunks =
      ceil_div(problem.items, std::clamp<Index>(fitting, problem.points > 1 ? 128 : 256, 2048));
  const Index longest = ceil_div(problem.items, chunks);
  const auto shared = [&](Index channels) {
    const Operand form(channels, longest);
    return form.at(team.take(problem.points * form.planes.pitch));
  };
  const Operand grads = shared(problem.out_channels), inputs = shared(problem.in_channels);
  const Index parts = std::min(grads.panels, ceil_div(4 * team.threads, problem.planes));
  for (Index chunk = 0; chunk < chunks; ++chunk) {
    const Range range(problem.items, chunks, chunk);
    const Index tasks = team.tasks_for(range.size(), problem.item_bytes() / 4);
    team.run(tasks, [&](Index task, Index worker) {
      const Range part(range.size(), tasks, task);
      fill(range.begin + part.begin, part.begin, part.size(), grads, inputs, worker);
    });
    team.run(problem.planes * parts, [&](Index task, Index) {
      problem.multiply(grads, inputs, range.size(), task / parts,
                       {grads.panels, parts, task % parts}, chunk > 0, problem.sums[task / parts]);
    });
  }
}

// Each task has its own items and its own sums, so that nothing that it packs leaves its L2. The
// tasks' sums are then added in order.
template <class Fill>
void share_the_items(Team& team, const Problem& problem, Index depth, Fill fill) {
  const Index chunks = ceil_div(problem.items, depth),
              tasks = std::min<Index>(chunks, team.threads);
  const Index pitch = plane_pitch(problem.size());
  const Operand grad_form(problem.out_channels, depth), input_form(problem.in_channels, depth);
  const auto grad_memory = team.take_each(problem.points * grad_form.planes.pitch);
  const auto input_memory = team.take_each(problem.points * input_form.planes.pitch);
  const auto partials = team.take_each(tasks > 1 ? problem.planes * pitch : 0);  // by task
  team.run(tasks, [&](Index task, Index worker) {
    const Operand grads = grad_form.at(grad_memory[worker]);
    const Operand inputs = input_form.at(input_memory[worker]);
    const Range mine(problem.items, tasks, task);
    const Index count = ceil_div(mine.size(), depth);
    for (Index chunk = 0; chunk < count; ++chunk) {
      const Range range(mine.size(), count, chunk);
      fill(mine.begin + range.begin, 0, range.size(), grads, inputs, worker);
      for (Index plane = 0; plane < problem.planes; ++plane)
        problem.multiply(grads, inputs, range.size(), plane, {grads.panels, 1, 0}, chunk > 0,
                         task ? partials[task] + plane * pitch : problem.sums[plane]);
    }
  });
  team.split(problem.size(), tasks * problem.planes, [&](Range range) {
    for (Index part = 0; part < (tasks - 1) * problem.planes; ++part) {
      float* to = problem.sums[part % problem.planes] + range.begin;
      const float* from =
          partials[1 + part / problem.planes] + part % problem.planes * pitch + range.begin;
      for_each_quad(range.size(), [&](Index i, auto count) AGRIKERN_LAMBDA {
        store(to + i, load(to + i, count) + load(from + i, count), count);
      });
    }
  });
}

// fill(first item, its place in the chunk, count, grads, inputs, worker) packs some items.
template <class Fill>
void accumulate(Team& team, const Problem& problem, Fill fill) {
  const Index depth = std::clamp<Index>(machine.l2_bytes / 2 / problem.item_bytes(),
                                        problem.points > 1 ? 48 : 128, 192);
  // Sums of its own pay where a thread has several chunks to add to them, and they stay near it.
  const bool is_small = 4 * problem.planes * problem.size() <= 2 * machine.l2_bytes;
  is_small&& problem.items >= 2 * depth* team.threads ? share_the_items(team, problem, depth, fill)
                                                      : share_the_sums(team, problem, fill);
}

AGRIKERN_INLINE void pack(const float* from, Index item, const Operand to) {
  float* panel = to.planes.data + item * kPanel;
  Index c = 0;
  for (; c + kPanel <= to.channels; c += kPanel, panel += to.panel_pitch)
    std::memcpy(panel, from + c, kPanel * sizeof(float));
  for_each_vector(to.channels - c, [&](Index i, int count) AGRIKERN_LAMBDA {
    store(panel + i, load(from + c + i, count));
  });
}

// An item is one output pixel, and its inputs are the (tap, channel) values of its patch.
void direct(Team& team, const Map grad, const Map x, const Geometry geometry, Pair kernel,
            float* grad_weight) {
  const Index depth = kernel[0] * kernel[1] * x.channels;
  const bool in_place = is_pointwise(kernel, geometry);
  constexpr Index kGathered = 16;  // patches at a time, which stay in L1
  const Index pitch = depth + kLineFloats;
  const auto patches = team.take_each(in_place ? 0 : kGathered * pitch);
  const Problem problem{grad.channels,         depth,           grad.pixels(), 1, 1,
                        [](int) { return 0; }, {grad_weight, 0}};
  const auto fill = [=](Index first, Index item, Index count, const Operand& grads,
                        const Operand& inputs, Index worker) {
    for (Index i = 0; i < count; ++i) {
      if (!in_place && i % kGathered == 0)
        gather(x, kernel, geometry, grad, first + i, std::min(kGathered, count - i),
               patches[worker], pitch);
      pack(grad.at(first + i), item + i, grads);
      pack(in_place ? x.at(first + i) : patches[worker] + i % kGathered * pitch, item + i, inputs);
    }
  };
  accumulate(team, problem, fill);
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

  const auto fill = [&](Index first, Index place, Index count, const Operand grads,
                        const Operand inputs, Index) {
    for (Index item = place; item < place + count; ++item) {
      const Tile tile = tiling[first + item - place];
      transform_patch<F::kOutputs, F::kPoints, adjoint<F::kPoints, F::kOutputs, F::output>>(
          grad, tile, geometry.dilation, zeros,
          [&](int point, Index c, Vec v) AGRIKERN_LAMBDA { grads.put(item, point, c, v); });
      transform_input<F>(x, tile, geometry, zeros, [&](int point, Index c, Vec v) AGRIKERN_LAMBDA {
        inputs.put(item, point, c, v);
      });
    }
  };
  accumulate(team,
             {grad.channels, channels, tiling.size(), F::kPoints * F::kPoints, kFilterPlanes,
              filter_plane<F>, sums},
             fill);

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

void conv_weight_gradient(Team& team, Map grad, Map x, Geometry geometry, Pair kernel,
                          bool is_winograd, float* grad_weight) {
  if (!is_winograd) return direct(team, grad, x, geometry, kernel, grad_weight);
  geometry.stride[0] == 1 ? winograd<Stride1>(team, grad, x, geometry, grad_weight)
                          : winograd<Stride2>(team, grad, x, geometry, grad_weight);
}

}  // namespace agrikern
