// Coordinate attention's passes over the map: y = x · a_row · a_column. Backward:
//   d logit_row = a_row(1 − a_row) · Σ_columns g·x·a_column, and a column's likewise
//   dx = g · a_row · a_column + d mean_row / W + d mean_column / H
#include "gates.h"

namespace agrikern {
namespace {

// Where the channels of one row or column begin, in strips.
template <class View>
Index row_at(const View& x, Index image, Index y) {
  return (image * x.height + y) * x.channels;
}
template <class View>
Index column_at(const View& x, Index image, Index i) {
  return (x.batch * x.height + image * x.width + i) * x.channels;
}

// Sums each row and each column in one read. A task takes a band of an image's rows, and the bands'
// sums of a column are then added in order. With kGradient the terms are g·x times the crossing
// strip's gate, and the results are the logits' gradients; otherwise they are the means of x.
template <bool kGradient, class T>
void reduce_strips(Team& team, const Map grad, const Map x, const float* gates, float* strips) {
  constexpr Index kGroup = 8;  // pixels per visit to a row's running sums
  const Index channels = x.channels;
  const Index tasks = team.tasks_for(x.batch * x.height, x.width * channels);
  const Index bands = ceil_div(std::min<Index>(tasks, team.threads), x.batch);
  const Index pitch = round_up(x.width * channels, kLineFloats);
  float* partial = team.take(x.batch * bands * pitch);

  const auto finish = [=](Index at, auto sum, Index length, auto count) AGRIKERN_LAMBDA {
    if constexpr (kGradient) {
      const auto a = load(gates + at, count);
      store(strips + at, sum * a * (1.f - a), count);
    } else {
      store(strips + at, sum / float(length), count);
    }
  };

  team.run(x.batch * bands, [=](Index task, Index) {
    const Index image = task / bands;
    const Range rows(x.height, bands, task % bands);
    float* columns = partial + task * pitch;
    std::fill_n(columns, x.width * channels, 0.f);
    for (Index y = rows.begin; y < rows.end; ++y) {
      const Index row = row_at(x, image, y);
      const Index start = (image * x.height + y) * x.width;
      std::fill_n(strips + row, channels, 0.f);
      for (Index first = 0; first < x.width; first += kGroup)
        for_each_quad(channels, [&](Index c, auto count) AGRIKERN_LAMBDA {
          decltype(load(strips, count)) sum{}, a_row{};
          if constexpr (kGradient) a_row = load(gates + row + c, count);
          for (Index i = first; i < std::min(first + kGroup, x.width); ++i) {
            auto term = load(x.at<T>(start + i) + c, count);
            if constexpr (kGradient) {
              term = term * load(grad.at<T>(start + i) + c, count);
              sum = sum + term * load(gates + column_at(x, image, i) + c, count);
              term = term * a_row;
            } else {
              sum = sum + term;
            }
            float* column = columns + i * channels + c;
            store(column, load(column, count) + term, count);
          }
          store(strips + row + c, load(strips + row + c, count) + sum, count);
        });
      for_each_vector(channels, [&](Index c, int count) AGRIKERN_LAMBDA {
        finish(row + c, load(strips + row + c, count), x.width, count);
      });
    }
  });

  team.split(x.batch * x.width, bands * channels, [=](Range columns) {
    for (Index column = columns.begin; column < columns.end; ++column) {
      const Index image = column / x.width;
      const Index i = column % x.width;
      const float* parts = partial + image * bands * pitch + i * channels;
      for_each_vector(channels, [&](Index c, int count) AGRIKERN_LAMBDA {
        Vec sum{};
        for (Index band = 0; band < bands; ++band) sum += load(parts + band * pitch + c, count);
        finish(column_at(x, image, i) + c, sum, x.height, count);
      });
    }
  });
}

// out = x · a_row · a_column, and with kGradient the share of the means' gradients.
template <bool kGradient>
void scale_by_strips(Team& team, const Map x, const float* gates, const float* grad_means,
                     const Map out) {
  const float per_row = 1.f / x.width;
  const float per_column = 1.f / x.height;
  for_each_row(team, x, [=](auto zero, Index image, Index y, Range pixels) {
    using T = decltype(zero);
    const Index row = row_at(x, image, y);
    for (Index i = 0; i < x.width; ++i) {
      const Index column = column_at(x, image, i);
      const T* from = x.at<T>(pixels.begin + i);
      T* to = out.at<T>(pixels.begin + i);
      for_each_quad(x.channels, [&](Index c, auto count) AGRIKERN_LAMBDA {
        auto value =
            load(from + c, count) * load(gates + row + c, count) * load(gates + column + c, count);
        if constexpr (kGradient)
          value = value + load(grad_means + row + c, count) * per_row +
                  load(grad_means + column + c, count) * per_column;
        store(to + c, value, count);
      });
    }
  });
}

template <class View>
void logits_to_gates(Team& team, const View& x, float* gates) {
  const Index channels = x.channels;
  team.split(x.batch * (x.height + x.width), channels, [=](Range strips) {
    float* mine = gates + strips.begin * channels;
    transform(mine, strips.size() * channels, mine,
              [](auto logit) AGRIKERN_LAMBDA { return sigmoid(logit); });
  });
}

// Where the values of a plane's first row and first column are, in strips.
Pair strips_of(const Nchw& x, Index plane) {
  const Index image = plane / x.channels, c = plane % x.channels;
  return {row_at(x, image, 0) + c, column_at(x, image, 0) + c};
}

}  // namespace

void strip_means(Team& team, Map x, float* means) {
  with_dtype(x.dtype,
             [&](auto zero) { reduce_strips<false, decltype(zero)>(team, {}, x, nullptr, means); });
}

void apply_strip_gates(Team& team, Map x, float* gates, Map out) {
  logits_to_gates(team, x, gates);
  scale_by_strips<false>(team, x, gates, nullptr, out);
}

void strip_means_nchw(Team& team, Nchw x, float* means) {
  const float per_row = 1.f / x.width;
  const float per_column = 1.f / x.height;
  const auto scratch = team.take_each(round_up(x.width, kLanes));
  for_each_plane(team, x, [=](auto zero, Index plane, Index worker) {
    const auto [rows, columns] = strips_of(x, plane);
    const auto* from = x.plane<decltype(zero)>(plane);
    float* sums = scratch[worker];
    std::fill_n(sums, round_up(x.width, kLanes), 0.f);
    for (Index y = 0; y < x.height; ++y, from += x.width) {
      Vec row{};
      for_each_vector(x.width, [&](Index i, int count) AGRIKERN_LAMBDA {
        const Vec value = load(from + i, count);
        row += value;
        store(sums + i, load(sums + i) + value);
      });
      means[rows + y * x.channels] = sum_of_lanes(row) * per_row;
    }
    for (Index i = 0; i < x.width; ++i) means[columns + i * x.channels] = sums[i] * per_column;
  });
}

void apply_strip_gates_nchw(Team& team, Nchw x, float* gates, Nchw out) {
  const auto scratch = team.take_each(x.width);  // first, since a call that lacks it is repeated
  logits_to_gates(team, x, gates);
  for_each_plane(team, x, [=](auto zero, Index plane, Index worker) {
    using T = decltype(zero);
    const auto [rows, columns] = strips_of(x, plane);
    const T* from = x.plane<T>(plane);
    T* to = out.plane<T>(plane);
    float* across = scratch[worker];
    for (Index i = 0; i < x.width; ++i) across[i] = gates[columns + i * x.channels];
    for (Index y = 0; y < x.height; ++y, from += x.width, to += x.width) {
      const float down = gates[rows + y * x.channels];
      for_each_vector(x.width, [&](Index i, int count) AGRIKERN_LAMBDA {
        store(to + i, load(from + i, count) * down * load(across + i, count), count);
      });
    }
  });
}

void strip_logit_gradient(Team& team, Map grad, Map x, const float* gates, float* grad_logits) {
  with_dtype(x.dtype, [&](auto zero) {
    reduce_strips<true, decltype(zero)>(team, grad, x, gates, grad_logits);
  });
}

void strip_input_gradient(Team& team, Map grad, const float* gates, const float* grad_means,
                          Map grad_x) {
  scale_by_strips<true>(team, grad, gates, grad_means, grad_x);
}

}  // namespace agrikern
