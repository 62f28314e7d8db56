// What the CUDA kernels share. It includes no header, so NVRTC needs no toolkit on disk.
#pragma once

struct Half {
  unsigned short bits;
};
struct BFloat16 {
  unsigned short bits;
};

#ifdef __CUDACC__
#define SHARED_MEMORY(name) extern __shared__ __align__(16) unsigned char name[]

__device__ inline float widen(Half x) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}
__device__ inline void narrow(float x, Half& to) {
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(to.bits) : "f"(x));
}
__device__ inline void widen_pair(Half, unsigned word, float& low, float& high) {
  asm("{.reg .f16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b;}"
      : "=f"(low), "=f"(high)
      : "r"(word));
}
#else  // compiled for the host, by the tests
inline float widen(Half x) { return half_to_float(x.bits); }
inline void narrow(float x, Half& to) { to.bits = float_to_half(x); }
inline void widen_pair(Half, unsigned word, float& low, float& high) {
  low = half_to_float(word & 0xffff);
  high = half_to_float(word >> 16);
}
#endif

__device__ inline float widen(float x) { return x; }
__device__ inline void narrow(float x, float& to) { to = x; }

__device__ inline float widen(BFloat16 x) { return __uint_as_float(unsigned(x.bits) << 16); }
__device__ inline void widen_pair(BFloat16, unsigned word, float& low, float& high) {
  low = __uint_as_float(word << 16);
  high = __uint_as_float(word & 0xffff0000);
}
// Rounds to nearest, ties to even, and keeps NaN a NaN.
__device__ inline void narrow(float x, BFloat16& to) {
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(to.bits) : "f"(x));
#else
  const unsigned bits = __float_as_uint(x);
  to.bits = x == x ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : 0x7fc0;
#endif
}

// N channels of one pixel, aligned so that one instruction moves them.
template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  T lanes[N];
  __device__ T& operator[](int i) { return lanes[i]; }
  __device__ const T& operator[](int i) const { return lanes[i]; }
};

// The N values at `offset` from `base`, or zeros. Half types are loaded as whole words: a Pack of
// them costs one more instruction per value.
template <int N, class T>
__device__ Pack<float, N> load_if(bool inside, const T* base, int offset) {
  Pack<float, N> wide;
  if constexpr (sizeof(T) == 2 && N > 1) {
    Pack<unsigned, N / 2> words = {};
    if (inside) words = *reinterpret_cast<const Pack<unsigned, N / 2>*>(base + offset);
#pragma unroll
    for (int i = 0; i < N / 2; ++i) widen_pair(T{}, words[i], wide[2 * i], wide[2 * i + 1]);
  } else {
    Pack<T, N> stored = {};
    if (inside) stored = *reinterpret_cast<const Pack<T, N>*>(base + offset);
#pragma unroll
    for (int i = 0; i < N; ++i) wide[i] = widen(stored[i]);
  }
  return wide;
}

// A channels-last map whose pixels lie `stride` elements apart.
struct Map {
  void* data;
  long long stride;

  // Null for a map that is absent.
  template <class T>
  __device__ const T* address(long long pixel, int channel) const {
    return data ? static_cast<const T*>(data) + pixel * stride + channel : nullptr;
  }

  template <class T, int N>
  __device__ Pack<T, N>& at(long long pixel, int channel) const {
    return *reinterpret_cast<Pack<T, N>*>(static_cast<T*>(data) + pixel * stride + channel);
  }

  template <class T, int N>
  __device__ Pack<float, N> load(long long pixel, int channel) const {
    const Pack<T, N> stored = at<T, N>(pixel, channel);
    Pack<float, N> wide;
#pragma unroll
    for (int i = 0; i < N; ++i) wide[i] = widen(stored[i]);
    return wide;
  }

  template <class T, int N>
  __device__ void store(long long pixel, int channel, const Pack<float, N>& wide) const {
    Pack<T, N> stored;
#pragma unroll
    for (int i = 0; i < N; ++i) narrow(wide[i], stored[i]);
    at<T, N>(pixel, channel) = stored;
  }
};
