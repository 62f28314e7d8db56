// Criss-cross attention as small GEMMs over one row or column at a time. The rows go first; each
// column then carries on the same softmax from the row's maximum and sum, leaving out its own
// pixel.
#include "matrix.h"

namespace agrikern {
namespace {

// c = a · b, or c += a · b. The columns of `a` and of `c` adjoin.
void matmul(const Matrix& a, const Matrix& b, const Matrix& c, bool accumulate, float* panel) {
  const Filter filter = b.as_filter();
  const Columns left{a.data, a.row_stride, a.columns};
  for (Index first = 0; first < b.columns; first += kPanel) {
    pack_panel(filter, first / kPanel, panel);
    const int columns = std::min<Index>(kPanel, b.columns - first);
    multiply({&left, 1, panel, c.data + first, c.row_stride, a.rows, columns, accumulate});
  }
}

void transpose_square(const Matrix& from, const Matrix& to) {
  for_each_vector(from.rows, [&](Index i, int rows) AGRIKERN_LAMBDA {
    for_each_vector(from.rows, [&](Index j, int columns) AGRIKERN_LAMBDA {
      transpose(from[i] + j, from.row_stride, rows, columns,
                [&](int k, Vec v) AGRIKERN_LAMBDA { store(to[j + k] + i, v); });
    });
  });
}

// One row or column, and a worker's scratch for it.
struct Line {
  Index first, step, length;
  bool is_column;
  float *panel, *spare;

  Index pixel(Index i) const { return first + i * step; }
  Matrix of(const Map& map) const {
    return {map.at(first), length, map.channels, step * map.stride};
  }
  Matrix take(Index columns) {
    const Matrix matrix{spare, length, columns, round_up(columns, kLanes)};
    spare += length * matrix.row_stride;
    return matrix;
  }

  // q · kᵀ, with −∞ past the end of each row, and on a column's diagonal.
  Matrix logits(const Qkv& in) {
    const Matrix s = take(length);
    matmul(of(in.q), of(in.k).transposed(), s, false, panel);
    for (Index i = 0; i < length; ++i) {
      std::fill(s[i] + length, s[i] + s.row_stride, -kInfinity);
      if (is_column) s[i][i] = -kInfinity;
    }
    return s;
  }
};

// Calls body(line) for every row, and then for every column.
template <class Body>
void for_each_line(Team& team, const Qkv& in, Body body) {
  const Map& v = in.v;
  const Index longest = round_up(std::max(v.height, v.width), kLanes);
  const auto panels = team.take_each(std::max({longest, v.channels, in.q.channels}) * kPanel);
  const auto spare = team.take_each(longest * (3 * longest + round_up(v.channels, kLanes)));
  team.run(v.batch * v.height, [&](Index row, Index worker) {
    body(Line{row * v.width, 1, v.width, false, panels[worker], spare[worker]});
  });
  // Neighbouring columns share pages and prefetched lines, so a task takes a run of them.
  const Index columns = v.batch * v.width,
              tasks = std::min(columns, std::max<Index>(columns / 5, 4 * team.threads));
  team.run(tasks, [&](Index task, Index worker) {
    const Range run(columns, tasks, task);
    for (Index i = run.begin; i < run.end; ++i)
      body(Line{i / v.width * v.area() + i % v.width, v.width, v.height, true, panels[worker],
                spare[worker]});
  });
}

}  // namespace

void criss_cross_forward(Team& team, Qkv in, const float* gamma, Map residual, Map attended,
                         float* softmaxes, Map out) {
  const float scale = gamma ? *gamma : 1.f;
  for_each_line(team, in, [=](Line line) {
    const Matrix s = line.logits(in), carried = line.take(1);
    for (Index i = 0; i < line.length; ++i) {
      float* row = s[i];
      float* state = softmaxes + 2 * line.pixel(i);
      const float before = line.is_column ? state[0] : -kInfinity;
      Vec best = splat(before), sum{};
      for (Index j = 0; j < s.row_stride; j += kLanes) best = max(best, load(row + j));
      const float top = max_of_lanes(best);
      const float earlier = line.is_column ? state[1] * weight_of(splat(before - top))[0] : 0.f;
      for (Index j = 0; j < s.row_stride; j += kLanes) {
        const Vec weight = weight_of(load(row + j) - top);
        sum += weight;
        store(row + j, weight);
      }
      const float total = sum_of_lanes(sum) + earlier, share = 1 / total;
      for (Index j = 0; j < s.row_stride; j += kLanes) store(row + j, load(row + j) * share);
      state[0] = top, state[1] = total;
      *carried[i] = earlier * share;
    }
    if (!line.is_column) return matmul(s, line.of(in.v), line.of(attended), false, line.panel);

    const Matrix from_column = line.take(out.channels);
    matmul(s, line.of(in.v), from_column, false, line.panel);
    for (Index i = 0; i < line.length; ++i) {
      const Index p = line.pixel(i);
      const float *add = residual ? residual.at(p) : nullptr, *fresh = from_column[i],
                  carry = *carried[i];
      float *kept = attended.at(p), *to = out.at(p);
      for_each_quad(out.channels, [&](Index c, auto count) AGRIKERN_LAMBDA {
        const auto o = load(kept + c, count) * carry + load(fresh + c, count);
        if (kept != to) store(kept + c, o, count);
        store(to + c, add ? o * scale + load(add + c, count) : o * scale, count);
      });
    }
  });
}

// With P the weights and δ = g · o per pixel:
//   dS = γ·P ⊙ (g·vᵀ − δ),  dq = dS·k,  dk = dSᵀ·q,  dv = γ·Pᵀ·g.
void criss_cross_backward(Team& team, Map grad, Qkv in, const float* gamma, Map attended,
                          const float* softmaxes, float* deltas, Qkv grads) {
  const float scale = gamma ? *gamma : 1.f;
  for_each_line(team, in, [=](Line line) {
    const Matrix weights = line.logits(in), ds = line.take(line.length),
                 turned = line.take(line.length);
    matmul(line.of(grad), line.of(in.v).transposed(), ds, false, line.panel);
    for (Index i = 0; i < line.length; ++i) {
      const Index p = line.pixel(i);
      if (!line.is_column) deltas[p] = dot(grad.at(p), attended.at(p), grad.channels);
      const float delta = deltas[p], top = softmaxes[2 * p], share = scale / softmaxes[2 * p + 1];
      for_each_vector(line.length, [&](Index j, int count) AGRIKERN_LAMBDA {
        const Vec weight = weight_of(load(weights[i] + j) - top) * share;
        store(weights[i] + j, weight);
        store(ds[i] + j, weight * (load(ds[i] + j, count) - delta));
      });
    }
    matmul(ds, line.of(in.k), line.of(grads.q), line.is_column, line.panel);
    transpose_square(ds, turned);
    matmul(turned, line.of(in.q), line.of(grads.k), line.is_column, line.panel);
    transpose_square(weights, turned);
    matmul(turned, line.of(grad), line.of(grads.v), line.is_column, line.panel);
  });
}

}  // namespace agrikern
