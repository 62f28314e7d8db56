// Elementary functions of vectors.
#pragma once

#include "simd.h"

namespace agrikern {

// Four vectors that go through each operation together. An exponential is one long dependency
// chain, and the CPU's scheduler cannot look far enough ahead to overlap several by itself.
struct Quad {
  static constexpr int kSize = 4 * kLanes;
  Vec part[4];
};

// body(vector, ...) of each part. Vec and float arguments are the same for every part.
AGRIKERN_INLINE Vec part_of(const Quad& x, int i) { return x.part[i]; }
AGRIKERN_INLINE Vec part_of(Vec x, int) { return x; }
AGRIKERN_INLINE Vec part_of(float x, int) { return splat(x); }

template <class Body, class... Args>
AGRIKERN_INLINE auto each(Body body, const Args&... args) {
  if constexpr ((std::is_same_v<Args, Quad> || ...))
    return Quad{{body(part_of(args, 0)...), body(part_of(args, 1)...), body(part_of(args, 2)...),
                 body(part_of(args, 3)...)}};
  else
    return body(part_of(args, 0)...);
}

#define AGRIKERN_QUAD_OPERATOR(op)                                                        \
  template <class A, class B,                                                             \
            class = std::enable_if_t<std::is_same_v<A, Quad> || std::is_same_v<B, Quad>>> \
  AGRIKERN_INLINE Quad operator op(const A& a, const B& b) {                              \
    return each([](Vec x, Vec y) AGRIKERN_LAMBDA { return x op y; }, a, b);               \
  }
AGRIKERN_QUAD_OPERATOR(+)
AGRIKERN_QUAD_OPERATOR(-)
AGRIKERN_QUAD_OPERATOR(*)
AGRIKERN_QUAD_OPERATOR(/)

// As the count of a load or a store, a whole Quad.
struct Four {};

template <class T>
AGRIKERN_INLINE Quad load(const T* from, Four) {
  return {{load(from), load(from + kLanes), load(from + 2 * kLanes), load(from + 3 * kLanes)}};
}

template <class T>
AGRIKERN_INLINE void store(T* to, const Quad& v, Four) {
  AGRIKERN_UNROLL
  for (int i = 0; i < 4; ++i) store(to + i * kLanes, v.part[i]);
}

// As for_each_vector, with Four for a count wherever four vectors are left.
template <class Body>
AGRIKERN_INLINE void for_each_quad(Index size, Body&& body) {
  Index done = 0;
  for (; done + Quad::kSize <= size; done += Quad::kSize) body(done, Four{});
  for_each_vector(size - done, [&](Index i, int count) AGRIKERN_LAMBDA { body(done + i, count); });
}

// A Vec or a Quad folded into one vector, on the way to a sum or a maximum over its lanes.
AGRIKERN_INLINE Vec add_parts(Vec v) { return v; }
AGRIKERN_INLINE Vec add_parts(const Quad& v) {
  return (v.part[0] + v.part[1]) + (v.part[2] + v.part[3]);
}
AGRIKERN_INLINE Vec add_parts(Vec v, int count) { return first_lanes(v, count, 0.f); }
AGRIKERN_INLINE Vec add_parts(const Quad& v, Four) { return add_parts(v); }
AGRIKERN_INLINE Vec max_of_parts(Vec v, int count) { return first_lanes(v, count, -kInfinity); }
AGRIKERN_INLINE Vec max_of_parts(const Quad& v, Four) {
  return max(max(v.part[0], v.part[1]), max(v.part[2], v.part[3]));
}

AGRIKERN_INLINE float dot(const float* a, const float* b, Index size) {
  Vec sum{};
  for_each_quad(size, [&](Index i, auto count) AGRIKERN_LAMBDA {
    sum += add_parts(load(a + i, count) * load(b + i, count));
  });
  return sum_of_lanes(sum);
}

// Keeps NaN. GCC compiles the plain form to a compare and a blend for each bound.
AGRIKERN_INLINE Vec clamp(Vec x, float low, float high) {
#if defined(__AVX2__) && !defined(__AVX512F__) && !defined(AGRIKERN_WIDE)
  return _mm256_max_ps(splat(low), _mm256_min_ps(splat(high), x));
#else
  x = x > high ? splat(high) : x;
  return x < low ? splat(low) : x;
#endif
}

// 2^x of a Vec or a Quad, with a relative error under 3e-7 from −126 to 127.5. Below that it gives
// 0 or a denormal, and above that perhaps +inf.
template <class V>
AGRIKERN_INLINE V exp2(V x) {
  const auto near_one = [](V f) AGRIKERN_LAMBDA {  // 2^f on [−½, ½], minimax in relative error
    V p = f * 1.32764720e-3f + 9.67554133e-3f;
    p = p * f + 5.55071327e-2f;
    p = p * f + 2.40221197e-1f;
    p = p * f + 6.93146967e-1f;
    return p * f + 1.00000007f;
  };
#if defined(__AVX512F__)
  // These instructions split x and scale by 2ⁿ with no need of a clamp.
  const V f = each([](Vec v) AGRIKERN_LAMBDA { return (Vec)_mm512_reduce_ps(v, 8); }, x);
  const auto scale = [](Vec p, Vec n)
                         AGRIKERN_LAMBDA { return (Vec)_mm512_maskz_scalef_ps(0xffff, p, n); };
  return each(scale, near_one(f), x - f);
#else
  x = each([](Vec v) AGRIKERN_LAMBDA { return clamp(v, -127.f, 128.f); }, x);
  // Adding 1.5 · 2²³ rounds x to an integer n, and leaves n + 127 in the low bits of the sum.
  constexpr float kRounder = 12582912.f + 127.f;
  const V shifted = x + kRounder;
  return near_one(x - (shifted - kRounder)) *
         each([](Vec v) AGRIKERN_LAMBDA { return (Vec)((Words)v << 23); }, shifted);
#endif
}

constexpr float kLog2E = 1.44269504f;

// A softmax's e^x, and 0 where the products that follow would be slow denormals.
template <class V>
AGRIKERN_INLINE V weight_of(V x) {
  const auto flush = [](Vec x, Vec weight) AGRIKERN_LAMBDA { return x < -60.f ? Vec{} : weight; };
  return each(flush, x, exp2(x * kLog2E));
}

template <class V>
AGRIKERN_INLINE V sigmoid(V x) {
  return 1.f / (1.f + exp2(x * -kLog2E));
}

template <class V>
AGRIKERN_INLINE V abs(V x) {
  return each([](Vec v) AGRIKERN_LAMBDA { return (Vec)((Words)v & 0x7fffffff); }, x);
}

// Horner's rule, from the constant term up.
template <class V, class... Floats>
AGRIKERN_INLINE V polynomial(V x, float first, float second, Floats... rest) {
  if constexpr (sizeof...(rest) == 0)
    return x * second + first;
  else
    return x * polynomial(x, second, rest...) + first;
}

// ln(1 + x) = 2·atanh(x / (2 + x)) for x in [0, 1], with a relative error under 3e-7.
template <class V>
AGRIKERN_INLINE V log1p(V x) {
  const V s = x / (2.f + x);
  return s * polynomial(s * s, 2.f, 2.f / 3, 2.f / 5, 2.f / 7, 2.f / 9, 2.f / 11, 2.f / 13);
}

// For a positive normal x, with an error under 3e-7 · max(1, |log₂ x|).
template <class V>
AGRIKERN_INLINE V log2(V x) {
  const auto exponent = [](Vec v) AGRIKERN_LAMBDA {
    return __builtin_convertvector(((Ints)v >> 23) - 127, Vec);
  };
  const auto mantissa = [](Vec v)
                            AGRIKERN_LAMBDA { return (Vec)(((Words)v & 0x7fffff) | 0x3f800000); };
  return each(exponent, x) + log1p(each(mantissa, x) - 1.f) * kLog2E;
}

// With a relative error under 3e-7. The polynomial is a least-squares fit on [0, 1].
AGRIKERN_INLINE Vec atan(Vec x) {
  const Vec size = abs(x), t = size > 1.f ? 1.f / size : size;
  const Vec near =
      t * polynomial(t * t, 1.f, -0.33333172f, 0.199942006f, -0.142144128f, 0.106788045f,
                     -0.0757871949f, 0.0435167322f, -0.0165510791f, 0.00296551599f);
  const Vec angle = size > 1.f ? 1.57079633f - near : near;
  return x < 0.f ? -angle : angle;
}

}  // namespace agrikern
