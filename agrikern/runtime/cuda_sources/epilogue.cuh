// y = act((z − mean) · γ / √(var + eps) + β), as in ops/norm.py.
#pragma once

#include "common.cuh"

// ops.activation.KINDS
enum Activation { kNone, kSilu, kRelu, kLeakyRelu, kGelu, kRelu6, kHardsigmoid, kHardswish, kMish };

__device__ inline float relu6(float u) { return u < 0.f ? 0.f : u > 6.f ? 6.f : u; }

template <int Kind>
__device__ float activate(float u, float slope) {
  if (Kind == kSilu) return __fdividef(u, 1.f + __expf(-u));
  if (Kind == kRelu) return u < 0.f ? 0.f : u;
  if (Kind == kLeakyRelu) return u < 0.f ? u * slope : u;
  if (Kind == kGelu) return 0.5f * u * (1.f + erff(u * 0.70710678f));
  if (Kind == kRelu6) return relu6(u);
  if (Kind == kHardsigmoid) return relu6(u + 3.f) * (1.f / 6);
  if (Kind == kHardswish) return u * relu6(u + 3.f) * (1.f / 6);
  if (Kind == kMish) {  // tanh(softplus(u)) is n / (n + 2)
    const float e = __expf(u > 20.f ? 20.f : u);
    const float n = e * (e + 2.f);
    return u * __fdividef(n, n + 2.f);
  }
  return u;
}

// Of one channel.
struct Coefficients {
  float center, scale, shift;

  __device__ float operator()(float z) const { return (z - center) * scale + shift; }
};

struct Epilogue {
  const void *mean, *var, *weight, *bias;  // all of one dtype; null is the neutral value
  float eps, slope;

  template <class Vector>
  __device__ Coefficients at(int channel) const {
    const auto read = [channel](const void* vector, float neutral) {
      return vector ? widen(static_cast<const Vector*>(vector)[channel]) : neutral;
    };
    const float rstd = var ? rsqrtf(read(var, 1.f) + eps) : 1.f;
    return {read(mean, 0.f), read(weight, 1.f) * rstd, read(bias, 0.f)};
  }
};
