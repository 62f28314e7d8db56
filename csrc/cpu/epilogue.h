// y = act((z − mean) · γ / √(var + eps) + β) + residual: the end of every conv and norm kernel.
#pragma once

#include <cmath>

#include "activation.h"
#include "map.h"
#include "team.h"

namespace agrikern {

// What Python passes. A null vector stands for its neutral value.
struct EpilogueArgs {
  const float *mean, *var, *weight, *bias;
  float eps;
  int activation;
  float slope;
  const float* gains;  // one per pixel, for the activation's result
  const float* gate;   // NAM's [3][C]: the result y becomes y · σ((y − row 0) · row 1 + row 2)
  bool multiplies;     // by the residual, as gnconv does

  bool is_identity() const {
    return !(mean || var || weight || bias || activation || gains || gate);
  }
  float rstd(Index c) const { return var ? 1.f / std::sqrt(var[c] + eps) : 1.f; }
};

template <class V, class Row>
AGRIKERN_INLINE V nam_gated(V y, Row center, Row scale, Row shift) {
  return y * sigmoid((y - center) * scale + shift);
}

struct Pixels {
  Index first, count, step = 1;
};

template <class Act>
struct Epilogue {
  const float *center, *scale, *shift;  // padded to whole vectors
  const float *gains, *gate;
  bool multiplies;
  Act act;

  // `count` is that of the load that gave z.
  template <class V, class Count>
  AGRIKERN_INLINE V centered(V z, Index c, Count count) const {
    return z - load(center + c, count);
  }
  // Subtracting first keeps the precision of a channel whose mean dwarfs its spread.
  template <class V, class Count>
  AGRIKERN_INLINE V affine(V z, Index c, Count count) const {
    return centered(z, c, count) * load(scale + c, count) + load(shift + c, count);
  }

  // Finishes channels [first, first + channels) of some pixels. `z` points to the first of those
  // values, and may lie in `out`.
  template <class T, class Z>
  __attribute__((noinline)) void apply(const Z* z, Index z_stride, const Map residual,
                                       const Map out, Pixels pixels, Index first,
                                       Index channels) const {
    const Epilogue local{
        center + first, scale + first, shift + first, gains, gate, multiplies, act};
    const auto finish = [&](auto z, auto gain, auto other, Index c, auto lanes) AGRIKERN_LAMBDA {
      auto y = local.act(local.affine(z, c, lanes));
      if (local.gains) y = y * gain();
      if (local.gate) {
        const auto row = [&](int r) AGRIKERN_LAMBDA {
          return load(local.gate + r * out.channels + first + c, lanes);
        };
        y = nam_gated(y, row(0), row(1), row(2));
      }
      if (residual) y = local.multiplies ? y * other() : y + other();
      return y;
    };
    const auto one_pixel = [&](Index i) AGRIKERN_LAMBDA {
      const Index p = pixels.first + i * pixels.step;
      const Z* from = z + i * z_stride;
      T* to = out.at<T>(p) + first;
      for_each_quad(channels, [&](Index c, auto lanes) AGRIKERN_LAMBDA {
        const auto gain = [&]() AGRIKERN_LAMBDA { return local.gains[p]; };
        const auto other = [&]() AGRIKERN_LAMBDA {
          return load(residual.at<T>(p) + first + c, lanes);
        };
        store(to + c, finish(load(from + c, lanes), gain, other, c, lanes), lanes);
      });
    };
    // Too few channels for a Quad make one of four pixels instead.
    Index i = 0;
    for (; channels < Quad::kSize && channels % kLanes == 0 && i + 4 <= pixels.count; i += 4)
      for (Index c = 0; c < channels; c += kLanes) {
        const auto at = [&](int k) AGRIKERN_LAMBDA { return pixels.first + (i + k) * pixels.step; };
        const auto four = [](auto of) AGRIKERN_LAMBDA {
          return Quad{{of(0), of(1), of(2), of(3)}};
        };
        const auto gain = [&]() AGRIKERN_LAMBDA {
          return four([&](int k) AGRIKERN_LAMBDA { return splat(local.gains[at(k)]); });
        };
        const auto other = [&]() AGRIKERN_LAMBDA {
          return four([&](int k)
                          AGRIKERN_LAMBDA { return load(residual.at<T>(at(k)) + first + c); });
        };
        const Quad y =
            finish(four([&](int k) AGRIKERN_LAMBDA { return load(z + (i + k) * z_stride + c); }),
                   gain, other, c, kLanes);
        AGRIKERN_UNROLL
        for (int k = 0; k < 4; ++k) store(out.at<T>(at(k)) + first + c, y.part[k]);
      }
    for (; i < pixels.count; ++i) one_pixel(i);
  }

  // The same from fp32 sums, to the dtype of `out`.
  AGRIKERN_INLINE void finish_sums(const float* z, Index z_stride, const Map& residual,
                                   const Map& out, Pixels pixels, Index first,
                                   Index channels) const {
    with_dtype(out.dtype, [&](auto zero) {
      apply<decltype(zero)>(z, z_stride, residual, out, pixels, first, channels);
    });
  }
};

// Calls body(epilogue) with the Epilogue type of the chosen activation.
template <class Body>
void with_epilogue(Team& team, const EpilogueArgs& args, Index channels, Body&& body) {
  const Index padded = round_up(channels, kLanes);
  float* center = team.take(3 * padded);
  float *scale = center + padded, *shift = scale + padded;
  std::fill_n(center, 3 * padded, 0.f);
  if (args.mean) std::copy_n(args.mean, channels, center);
  if (args.bias) std::copy_n(args.bias, channels, shift);
  for (Index c = 0; c < channels; ++c)
    scale[c] = (args.weight ? args.weight[c] : 1.f) * args.rstd(c);

  with_activation(args.activation, args.slope, [&](auto act) {
    body(
        Epilogue<decltype(act)>{center, scale, shift, args.gains, args.gate, args.multiplies, act});
  });
}

}  // namespace agrikern
