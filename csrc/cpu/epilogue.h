// y = act((z − mean) · γ / √(var + eps) + β) + residual: the end of every conv and norm kernel.
#pragma once

#include <cmath>

#include "map.h"
#include "team.h"

namespace agrikern {

struct Identity {
  AGRIKERN_INLINE Vec operator()(Vec u) const { return u; }
  AGRIKERN_INLINE Vec backward(Vec, Vec g) const { return g; }
};

struct Silu {
  AGRIKERN_INLINE Vec operator()(Vec u) const { return u / (1.f + exp(-u)); }
  AGRIKERN_INLINE Vec backward(Vec u, Vec g) const {
    const Vec s = sigmoid(u);
    return g * s * (1.f + u * (1.f - s));
  }
};

struct Relu {
  AGRIKERN_INLINE Vec operator()(Vec u) const { return u < 0.f ? Vec{} : u; }
  AGRIKERN_INLINE Vec backward(Vec u, Vec g) const { return u <= 0.f ? Vec{} : g; }
};

struct LeakyRelu {
  float slope;
  AGRIKERN_INLINE Vec operator()(Vec u) const { return u > 0.f ? u : u * slope; }
  AGRIKERN_INLINE Vec backward(Vec u, Vec g) const { return u > 0.f ? g : g * slope; }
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

  AGRIKERN_INLINE Vec centered(Vec z, Index c) const { return z - load(center + c); }
  // Subtracting first keeps the precision of a channel whose mean dwarfs its spread.
  AGRIKERN_INLINE Vec affine(Vec z, Index c) const {
    return centered(z, c) * load(scale + c) + load(shift + c);
  }

  // `out` and `residual` (which may be null) point to channel 0 of the pixel.
  template <class T>
  AGRIKERN_INLINE void finish(Vec z, Index c, int count, const T* residual, T* out) const {
    Vec y = act(affine(z, c));
    if (residual) y += load(residual + c, count);
    store(out + c, y, count);
  }

  // Channels [first, first + channels) of some pixels. `z` may be `out`.
  template <class T>
  void apply(const Map z, const Map residual, const Map out, Range pixels, Index first,
             Index channels) const {
    const Epilogue self = *this;  // a local, which the stores below cannot alias
    for (Index p = pixels.begin; p < pixels.end; ++p) {
      const T* from = z.at<T>(p) + first;
      const T* add = residual ? residual.at<T>(p) : nullptr;
      T* to = out.at<T>(p);
      for_each_vector(channels, [&](Index c, int count) AGRIKERN_LAMBDA {
        self.finish(load(from + c, count), first + c, count, add, to);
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
  for (Index c = 0; c < channels; ++c) scale[c] = (args.weight ? args.weight[c] : 1.f) * args.rstd(c);

  const auto with = [&](auto act) { body(Epilogue<decltype(act)>{center, scale, shift, act}); };
  switch (args.activation) {
    case 0: return with(Identity{});
    case 1: return with(Silu{});
    case 2: return with(Relu{});
    default: return with(LeakyRelu{args.slope});
  }
}

}  // namespace agrikern
