// y = act((z − mean) · γ / √(var + eps) + β), as in ops/norm.py.
#pragma once

#include "common.cuh"

enum Activation { kNone, kSilu, kRelu, kLeakyRelu, kGelu };  // ops.activation.KINDS

template <int Kind>
__device__ float activate(float u, float slope) {
  if (Kind == kSilu) return __fdividef(u, 1.f + __expf(-u));
  if (Kind == kRelu) return u < 0.f ? 0.f : u;
  if (Kind == kLeakyRelu) return u < 0.f ? u * slope : u;
  if (Kind == kGelu) return 0.5f * u * (1.f + erff(u * 0.70710678f));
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
