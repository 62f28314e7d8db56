// SimAM: y = x · σ(d² / 4v + ½), where d is x less its plane's mean and v is the plane's variance.
// Images go one at a time, so that the second pass finds each in cache.
#include "reduce.h"

namespace agrikern {
namespace {

template <class V, class Rate>
AGRIKERN_INLINE V gate_of(V d, Rate rate) {
  return sigmoid(d * d * rate + 0.5f);
}

struct Plane {
  const float *mean, *rate;  // per channel; `rate` is 1 / 4v

  // x, d and the gate.
  template <class T, class Count>
  AGRIKERN_INLINE auto read(const T* pixel, Index c, Count count) const {
    const auto x = load(pixel + c, count), d = x - load(mean + c, count);
    return std::array{x, d, gate_of(d, load(rate + c, count))};
  }
};

Plane plane_of(Team& team, const float* statistics, Index channels) {
  float* rate = team.take(channels);
  for (Index c = 0; c < channels; ++c) rate[c] = 0.25f / statistics[channels + c];
  return {statistics, rate};
}

template <class T>
void forward(Team team, const Map x, float lambda, float* statistics, const Map out) {
  const Index channels = x.channels;
  float* moments = team.take(3 * channels);
  batch_statistics(team, x, moments);
  for (Index c = 0; c < channels; ++c) {
    statistics[c] = moments[c];
    statistics[channels + c] = (x.area() > 1 ? moments[2 * channels + c] : 0.f) + lambda;
  }
  const Plane plane = plane_of(team, statistics, channels);
  team.split(x.area(), channels, [=](Range pixels) {
    for (Index p = pixels.begin; p < pixels.end; ++p)
      for_each_quad(channels, [&](Index c, auto count) AGRIKERN_LAMBDA {
        const auto [value, d, s] = plane.read(x.at<T>(p), c, count);
        store(out.at<T>(p) + c, value * s, count);
      });
  });
}

// With t = g·x·s(1 − s) and n = N − 1:  dx = g·s + (t·d − Σt·d / N) / 2v − d · Σt·d² / (2n·v²).
template <class T>
void backward(Team team, const Map grad, const Map x, const float* statistics, const Map grad_x) {
  const Index channels = x.channels, pitch = round_up(channels, kLanes);
  const Plane plane = plane_of(team, statistics, channels);
  float *offset = team.take(channels), *slope = team.take(channels);
  // d, t·d, and the part of dx that needs no sum.
  const auto read = [=](Index p, Index c, auto count) AGRIKERN_LAMBDA {
    const auto [value, d, s] = plane.read(x.at<T>(p), c, count);
    const auto direct = load(grad.at<T>(p) + c, count) * s, td = direct * value * (1.f - s) * d;
    return std::array{d, td, direct + 2.f * load(plane.rate + c, count) * td};
  };
  constexpr bool kKeepsLocal = std::is_same_v<T, float>;  // spares the second pass its exponentials
  const double* totals = reduce(
      team, x,
      [=](Index begin, Index end, Index c, auto count, double* total, Index) AGRIKERN_LAMBDA {
        decltype(load(offset, count)) first{}, second{};
        for (Index p = begin; p < end; ++p) {
          const auto [d, td, local] = read(p, c, count);
          if constexpr (kKeepsLocal) store(grad_x.at<T>(p) + c, local, count);
          first = first + td, second = second + td * d;
        }
        add_totals(first, second, total, pitch);
      });
  for (Index c = 0; c < channels; ++c) {
    const double rate = plane.rate[c];
    offset[c] = 2 * rate * totals[c] / x.area();
    slope[c] = 8 * rate * rate * totals[pitch + c] / std::max<Index>(x.area() - 1, 1);
  }
  team.split(x.area(), channels, [=](Range pixels) {
    for (Index p = pixels.begin; p < pixels.end; ++p)
      for_each_quad(channels, [&](Index c, auto count) AGRIKERN_LAMBDA {
        const auto d = load(x.at<T>(p) + c, count) - load(plane.mean + c, count);
        const auto local = kKeepsLocal ? load(grad_x.at<T>(p) + c, count) : read(p, c, count)[2];
        store(grad_x.at<T>(p) + c, local - load(offset + c, count) - d * load(slope + c, count),
              count);
      });
  });
}

}  // namespace

void simam_forward(Team& team, Map x, float lambda, float* statistics, Map out) {
  with_dtype(x.dtype, [&](auto zero) {
    using T = decltype(zero);
    for (Index i = 0; i < x.batch; ++i)
      forward<T>(team, x.image<T>(i), lambda, statistics + 2 * i * x.channels, out.image<T>(i));
  });
}

void simam_forward_nchw(Team& team, Nchw x, float lambda, Nchw out) {
  for_each_plane(team, x, [=](auto zero, Index plane, Index) {
    using T = decltype(zero);
    const T* from = x.plane<T>(plane);
    const float mean = mean_of(from, x.area());
    const float squares = sum_over(x.area(), [=](Index i, auto count) AGRIKERN_LAMBDA {
      const auto d = load(from + i, count) - mean;
      return d * d;
    });
    const float rate = 0.25f / (squares / std::max<Index>(x.area() - 1, 1) + lambda);
    transform(from, x.area(), out.plane<T>(plane),
              [=](auto value) AGRIKERN_LAMBDA { return value * gate_of(value - mean, rate); });
  });
}

void simam_backward(Team& team, Map grad, Map x, const float* statistics, Map grad_x) {
  with_dtype(x.dtype, [&](auto zero) {
    using T = decltype(zero);
    for (Index i = 0; i < x.batch; ++i)
      backward<T>(team, grad.image<T>(i), x.image<T>(i), statistics + 2 * i * x.channels,
                  grad_x.image<T>(i));
  });
}

}  // namespace agrikern
