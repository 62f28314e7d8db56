// y = act((z − mean) · γ / √(var + eps) + β) + residual: the end of every conv and norm kernel.
#pragma once

#include <cmath>

#include "map.h"
#include "maths.h"
#include "team.h"

namespace agrikern {

// Each activation takes a Vec or a Quad. backward(u, g) is g · act′(u).

struct Identity {
  template <class V>
  AGRIKERN_INLINE V operator()(V u) const {
    return u;
  }
  template <class V>
  AGRIKERN_INLINE V backward(V, V g) const {
    return g;
  }
};

struct Silu {
  template <class V>
  AGRIKERN_INLINE V operator()(V u) const {
    return u / (1.f + exp2(u * -kLog2E));
  }
  template <class V>
  AGRIKERN_INLINE V backward(V u, V g) const {
    const V s = sigmoid(u);
    return g * s * (1.f + u * (1.f - s));
  }
};

struct Relu {
  template <class V>
  AGRIKERN_INLINE V operator()(V u) const {
    return backward(u, u);
  }
  template <class V>
  AGRIKERN_INLINE V backward(V u, V g) const {
    return each([](Vec u, Vec g) AGRIKERN_LAMBDA { return u <= 0.f ? Vec{} : g; }, u, g);
  }
};

struct LeakyRelu {
  float slope;
  template <class V>
  AGRIKERN_INLINE V operator()(V u) const {
    return backward(u, u);
  }
  template <class V>
  AGRIKERN_INLINE V backward(V u, V g) const {
    return each([](Vec u, Vec g, Vec slope) AGRIKERN_LAMBDA { return u > 0.f ? g : g * slope; }, u,
                g, slope);
  }
};

// What Python passes. A null vector stands for its neutral value.
struct EpilogueArgs {
  const float *mean, *var, *weight, *bias;
  float eps;
  int activation;  // the position in ops.activation.KINDS
  float slope;

  float rstd(Index c) const { return var ? 1.f / std::sqrt(var[c] + eps) : 1.f; }
};

template <class Act>
struct Epilogue {
  const float *center, *scale, *shift;  // padded to whole vectors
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

  // Finishes channels [first, first + channels) of `count` pixels from `pixel` on. `z` points to
  // the first of those values, and may lie in `out`.
  template <class T>
  __attribute__((noinline)) void apply(const T* z, Index z_stride, const Map residual,
                                       const Map out, Index pixel, Index count, Index first,
                                       Index channels) const {
    const Epilogue local{center + first, scale + first, shift + first, act};
    for (Index p = pixel; p < pixel + count; ++p, z += z_stride) {
      const T* add = residual ? residual.at<T>(p) + first : nullptr;
      T* to = out.at<T>(p) + first;
      for_each_quad(channels, [&](Index c, auto lanes) AGRIKERN_LAMBDA {
        const auto y = local.act(local.affine(load(z + c, lanes), c, lanes));
        store(to + c, add ? y + load(add + c, lanes) : y, lanes);
      });
    }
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

  const auto with = [&](auto act) { body(Epilogue<decltype(act)>{center, scale, shift, act}); };
  switch (args.activation) {
    case 0: return with(Identity{});
    case 1: return with(Silu{});
    case 2: return with(Relu{});
    default: return with(LeakyRelu{args.slope});
  }
}

}  // namespace agrikern
