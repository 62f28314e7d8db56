// Stride-1 max pools of one map, side by side. A task holds one vector of channels of one image in
// scratch. Each pool runs along rows and then along columns; taking the first maximum in both
// passes picks the first in row-major order, as PyTorch does.
#include "kernels.h"

namespace agrikern {
namespace {

// One direction of a plane: `lines` lines, each of `length` pixels that lie `step` apart.
struct Axis {
  Index lines, line_step, length, step;
};

// Calls put(pixel, window maximum, the maximum's position along the axis).
template <class Put>
AGRIKERN_INLINE void pool(const Vec* plane, Axis axis, Index radius, Put&& put) {
  for (Index i = 0; i < axis.length; ++i) {
    const Index first = std::max<Index>(i - radius, 0),
                last = std::min(i + radius, axis.length - 1);
    for (Index line = 0; line < axis.lines; ++line) {
      const Vec* values = plane + line * axis.line_step;
      Vec best = values[first * axis.step];
      Ints winner = Ints{} + int32_t(first);
      for (Index j = first + 1; j <= last; ++j) {
        const Ints wins = beats(values[j * axis.step], best);
        best = wins ? values[j * axis.step] : best;
        winner = wins ? Ints{} + int32_t(j) : winner;
      }
      put(line * axis.line_step + i * axis.step, best, winner);
    }
  }
}

// The gradient of `pool`, as a gather: calls put(pixel, sum over the windows that it won).
template <class Put>
AGRIKERN_INLINE void unpool(const Vec* grad, const Ints* winners, Axis axis, Index radius,
                            Put&& put) {
  for (Index i = 0; i < axis.length; ++i) {
    const Index first = std::max<Index>(i - radius, 0),
                last = std::min(i + radius, axis.length - 1);
    for (Index line = 0; line < axis.lines; ++line) {
      Vec sum{};
      for (Index j = first; j <= last; ++j) {
        const Index p = line * axis.line_step + j * axis.step;
        sum += winners[p] == int32_t(i) ? grad[p] : Vec{};
      }
      put(line * axis.line_step + i * axis.step, sum);
    }
  }
}

// One task's pixels and channels.
template <class T>
struct Slice {
  Index area, first_pixel, channel;
  int count;
  Axis rows, columns;

  Vec get(const Map& map, Index offset, Index p) const {
    return load(map.at<T>(first_pixel + p) + offset + channel, count);
  }
  void put(const Map& map, Index offset, Index p, Vec v) const {
    store(map.at<T>(first_pixel + p) + offset + channel, v, count);
  }
  void read(const Map& map, Index offset, Vec* plane) const {
    for (Index p = 0; p < area; ++p) plane[p] = get(map, offset, p);
  }
};

// Calls body(slice, scratch for `planes` planes).
template <class Body>
void for_each_slice(Team& team, const Map& x, int planes, Body&& body) {
  const Index area = x.height * x.width, vectors = ceil_div(x.channels, kLanes);
  const Axis rows{x.height, x.width, x.width, 1}, columns{x.width, 1, x.height, x.width};
  const auto scratch = team.take_each<Vec>(planes * area);
  // Neighbouring vectors share cache lines, so a task takes a run of them.
  const Index slices = x.batch * vectors, tasks = team.tasks_for(slices, 8 * area * kLanes);
  with_dtype(x.dtype, [&](auto zero) {
    team.run(tasks, [&](Index task, Index worker) {
      const Range range(slices, tasks, task);
      for (Index i = range.begin; i < range.end; ++i) {
        const Index c = i % vectors * kLanes;
        const int count = std::min<Index>(kLanes, x.channels - c);
        body(Slice<decltype(zero)>{area, i / vectors * area, c, count, rows, columns},
             scratch[worker]);
      }
    });
  });
}

}  // namespace

void pyramid_pool_forward(Team& team, Map x, std::vector<Index> radii, bool cascade, Map out) {
  for_each_slice(team, x, 2, [&](const auto slice, Vec* plane) {
    Vec* row_max = plane + slice.area;
    Index reach = -1;  // `plane` is x pooled with this radius
    for (Index level = 0; level < Index(radii.size()); ++level) {
      // Radii add up, so a wide window's values come from a narrow pool of the level before.
      if (reach < 0 || (!cascade && radii[level] < reach)) slice.read(x, 0, plane), reach = 0;
      const Index radius = cascade ? radii[level] : radii[level] - reach;
      pool(plane, slice.rows, radius, [&](Index p, Vec best, Ints) { row_max[p] = best; });
      pool(row_max, slice.columns, radius, [&](Index p, Vec best, Ints) { plane[p] = best; });
      for (Index p = 0; p < slice.area; ++p) slice.put(out, level * x.channels, p, plane[p]);
      reach += radius;
    }
  });
}

void pyramid_pool_backward(Team& team, Map grad, Map x, Map out, std::vector<Index> radii,
                           bool cascade, Map grad_x) {
  for_each_slice(team, x, 5, [&](const auto slice, Vec* plane) {
    Vec *half = plane + slice.area, *total = half + slice.area;
    Ints* row_winners = reinterpret_cast<Ints*>(total + slice.area);
    Ints* column_winners = row_winners + slice.area;
    std::fill_n(total, slice.area, Vec{});
    for (Index level = radii.size(); level-- > 0;) {
      const Index radius = radii[level];
      cascade&& level ? slice.read(out, (level - 1) * x.channels, plane) : slice.read(x, 0, plane);
      pool(plane, slice.rows, radius,
           [&](Index p, Vec best, Ints winner) { half[p] = best, row_winners[p] = winner; });
      pool(half, slice.columns, radius,
           [&](Index p, Vec, Ints winner) { column_winners[p] = winner; });

      slice.read(grad, level * x.channels, plane);
      if (cascade)  // `total` is the gradient that the next level sent to this one's output
        for (Index p = 0; p < slice.area; ++p) plane[p] += std::exchange(total[p], Vec{});
      unpool(plane, column_winners, slice.columns, radius,
             [&](Index p, Vec sum) { half[p] = sum; });
      unpool(half, row_winners, slice.rows, radius, [&](Index p, Vec sum) { total[p] += sum; });
    }
    for (Index p = 0; p < slice.area; ++p) slice.put(grad_x, 0, p, total[p]);
  });
}

}  // namespace agrikern
