// The vector type of this build, with its loads, stores and maths. Every kernel is written over
// these, so one source serves each instruction set.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#if defined(__OPTIMIZE__)
#define AGRIKERN_LAMBDA __attribute__((always_inline))
#else  // a sanitizer build compiles many times faster without it
#define AGRIKERN_LAMBDA
#endif
#define AGRIKERN_INLINE inline AGRIKERN_LAMBDA
#define AGRIKERN_UNROLL _Pragma("GCC unroll 16")

namespace agrikern {

using Index = int64_t;

// AGRIKERN_WIDE gives any CPU the vector width and tiles of AVX-512, so that tests can run them.
#if defined(__AVX512F__) || defined(AGRIKERN_WIDE)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

constexpr float kInfinity = __builtin_inff();
constexpr int kLineFloats = 16;  // one 64-byte cache line

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = uint16_t __attribute__((vector_size(2 * kLanes)));

struct BFloat16 {
  uint16_t bits;
};

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

// Hides where a pointer came from. In unrolled loops GCC otherwise keeps one offset per access, and
// spills them.
template <class T>
AGRIKERN_INLINE T* opaque(T* pointer) {
  asm("" : "+r"(pointer));
  return pointer;
}

AGRIKERN_INLINE Vec splat(float x) { return x - Vec{}; }

// sum += a · b, in place. Left to itself, GCC moves accumulators between registers, and spills
// them.
AGRIKERN_INLINE void multiply_add(Vec& sum, Vec a, Vec b) {
#if defined(__FMA__) && !defined(AGRIKERN_WIDE)
  asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
  sum += a * b;
#endif
}

// Whether this build has the bf16 dot product. `Machine` says whether the CPU does.
#if defined(AGRIKERN_WIDE) || (defined(__AVX512F__) && (__GNUC__ >= 10 || __clang_major__ >= 9))
constexpr bool kCompilesDot = true;
#else
constexpr bool kCompilesDot = false;
#endif

// The same where each lane of a and b holds a pair of bf16 values: sum += a₀ · b₀ + a₁ · b₁.
AGRIKERN_INLINE void dot_add(Vec& sum, Words a, Words b) {
#if defined(__AVX512F__)
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
  sum += (Vec)(a & 0xffff0000) * (Vec)(b & 0xffff0000);
  sum += (Vec)(a << 16) * (Vec)(b << 16);
#endif
}

template <int... I>
constexpr Ints lane_numbers(std::integer_sequence<int, I...>) {
  return Ints{I...};
}
constexpr auto kEachLane = std::make_integer_sequence<int, kLanes>{};
constexpr Ints kLaneNumbers = lane_numbers(kEachLane);

// A load of `count` < kLanes elements fills the other lanes with zero. Neither a load nor a store
// touches memory past `count`, and neither needs alignment.

AGRIKERN_INLINE Vec load(const float* from, int count = kLanes) {
  Vec v{};
  if (count == kLanes) {
    std::memcpy(&v, from, sizeof v);
    return v;
  }
#if defined(__AVX512F__)
  return _mm512_maskz_loadu_ps((1u << count) - 1, from);
#elif defined(__AVX2__) && !defined(AGRIKERN_WIDE)
  return _mm256_maskload_ps(from, (__m256i)(kLaneNumbers < count));
#else
  std::memcpy(&v, from, count * sizeof(float));
  return v;
#endif
}

AGRIKERN_INLINE void store(float* to, Vec v, int count = kLanes) {
  if (count == kLanes) {
    std::memcpy(to, &v, sizeof v);
    return;
  }
#if defined(__AVX512F__)
  _mm512_mask_storeu_ps(to, (1u << count) - 1, v);
#elif defined(__AVX2__) && !defined(AGRIKERN_WIDE)
  _mm256_maskstore_ps(to, (__m256i)(kLaneNumbers < count), v);
#else
  std::memcpy(to, &v, count * sizeof(float));
#endif
}

AGRIKERN_INLINE Vec load(const BFloat16* from, int count = kLanes) {
  Shorts bits{};
  std::memcpy(&bits, from, count * sizeof(BFloat16));
  return (Vec)(__builtin_convertvector(bits, Words) << 16);
}

// Rounds to nearest, ties to even, and keeps NaN a NaN.
AGRIKERN_INLINE void store(BFloat16* to, Vec v, int count = kLanes) {
  const Words bits = (Words)v;
  const Words rounded = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  const Shorts narrow = __builtin_convertvector(v == v ? rounded : Words{} + 0x7fc0, Shorts);
  std::memcpy(to, &narrow, count * sizeof(BFloat16));
}

// Calls body(offset, count) over [0, size). `count` is a constant in all but the last call.
template <class Body>
AGRIKERN_INLINE void for_each_vector(Index size, Body&& body) {
  Index offset = 0;
  for (; offset + kLanes <= size; offset += kLanes) body(offset, kLanes);
  if (offset < size) body(offset, int(size - offset));
}

// PyTorch's rule for a running maximum: the first of equal values stays, and a NaN always wins.
AGRIKERN_INLINE Ints beats(Vec candidate, Vec best) {
  return (candidate > best) | (candidate != candidate);
}

template <int... I>
AGRIKERN_INLINE Vec shuffle(Vec a, Vec b) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, I...);
#else
  return __builtin_shuffle(a, b, Ints{I...});
#endif
}

template <int Step, class Combine, int... I>
AGRIKERN_INLINE float fold_lanes(Vec v, Combine combine, std::integer_sequence<int, I...> lanes) {
  v = combine(v, shuffle<(I ^ Step)...>(v, v));
  if constexpr (Step > 1) return fold_lanes<Step / 2>(v, combine, lanes);
  return v[0];
}

// Neither of these two promises to keep a NaN.
AGRIKERN_INLINE Vec max(Vec a, Vec b) { return a > b ? a : b; }
AGRIKERN_INLINE float max_of_lanes(Vec v) {
  return fold_lanes<kLanes / 2>(
      v, [](Vec a, Vec b) AGRIKERN_LAMBDA { return max(a, b); }, kEachLane);
}
AGRIKERN_INLINE float sum_of_lanes(Vec v) {
  return fold_lanes<kLanes / 2>(v, [](Vec a, Vec b) AGRIKERN_LAMBDA { return a + b; }, kEachLane);
}

// `v` in the first `count` lanes, and `rest` in the others.
AGRIKERN_INLINE Vec first_lanes(Vec v, int count, float rest) {
  return count == kLanes ? v : kLaneNumbers < count ? v : splat(rest);
}

// Swaps the off-diagonal Step × Step blocks, then those of half the size.
template <int Step, int... I>
AGRIKERN_INLINE void swap_blocks(Vec (&rows)[kLanes], std::integer_sequence<int, I...> lanes) {
  AGRIKERN_UNROLL
  for (int r = 0; r < kLanes; ++r) {
    if (r & Step) continue;
    const Vec a = rows[r], b = rows[r + Step];
    rows[r] = shuffle<(I & Step ? kLanes + I - Step : I)...>(a, b);
    rows[r + Step] = shuffle<(I & Step ? kLanes + I : I + Step)...>(a, b);
  }
  if constexpr (Step > 1) swap_blocks<Step / 2>(rows, lanes);
}

// Reads `rows` rows of `columns` elements, both at most kLanes, and calls put(j, column j).
template <class T, class Put>
AGRIKERN_INLINE void transpose(const T* from, Index row_stride, int rows, int columns, Put&& put) {
  Vec block[kLanes];
  AGRIKERN_UNROLL
  for (int r = 0; r < kLanes; ++r)
    block[r] = r < rows ? load(from + r * row_stride, columns) : Vec{};
  swap_blocks<kLanes / 2>(block, kEachLane);
  AGRIKERN_UNROLL
  for (int j = 0; j < kLanes; ++j)
    if (j < columns) put(j, block[j]);
}

}  // namespace agrikern
