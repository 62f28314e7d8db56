// y = act((z − mean) · γ / √(var + eps) + β), as in ops/norm.py.
#pragma once

#include "common.cuh"

// Parameters of any dtype, so that the launcher need not convert them.
struct Parameter {
  const void* data;
  int dtype;  // the position in cuda_launch.TYPES

  __device__ float at(long long i, float neutral = 0.f) const {
    if (!data) return neutral;
    if (dtype == 0) return static_cast<const float*>(data)[i];
    return dtype == 1 ? widen(static_cast<const Half*>(data)[i])
                      : widen(static_cast<const BFloat16*>(data)[i]);
  }
};

struct Epilogue {
  Parameter mean, var, weight, bias;
  float eps, slope;
  int activation;  // the position in ops.activation.KINDS
  int multiplies;  // by the residual, as gnconv does

  __device__ float scale(int c) const { return weight.at(c, 1.f) / sqrtf(var.at(c, 1.f) + eps); }

  __device__ float activate(float u) const {
    if (activation == 1) return u / (1.f + expf(-u));
    if (activation == 2) return u < 0.f ? 0.f : u;
    if (activation == 4) return 0.5f * u * (1.f + erff(u * 0.70710678f));
    return activation == 3 && u < 0.f ? u * slope : u;
  }
};
