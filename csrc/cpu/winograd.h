// One-dimensional Winograd algorithms that give 4 outputs of a 3-tap filter:
//   y = output(input(d) ⊙ filter(g)).
// Applying each transform along both axes gives a 4×4 tile of a 3×3 convolution.
#pragma once

#include "simd.h"

namespace agrikern {

constexpr int kTileSide = 4;
constexpr int kFilterPoints = 6;

// F(4,3): 6 products for 12. It interpolates at 0, ±a, ±b and ∞. These a and b are exact in
// binary, and round less than the usual 1 and 2.
struct Stride1 {
  static constexpr int kStride = 1, kPoints = 6;
  static constexpr float a = 0.625f, b = 1.5f, aa = a * a, bb = b * b;

  static constexpr int filter_point(int point) { return point; }

  static AGRIKERN_INLINE void input(const Vec (&d)[6], Vec (&t)[6]) {
    const Vec even_a = d[4] - bb * d[2], odd_a = d[3] - bb * d[1];
    const Vec even_b = d[4] - aa * d[2], odd_b = d[3] - aa * d[1];
    t[0] = d[4] - (aa + bb) * d[2] + aa * bb * d[0];
    t[1] = even_a + a * odd_a;
    t[2] = even_a - a * odd_a;
    t[3] = even_b + b * odd_b;
    t[4] = even_b - b * odd_b;
    t[5] = d[5] - (aa + bb) * d[3] + aa * bb * d[1];
  }

  static AGRIKERN_INLINE void filter(const Vec (&g)[3], Vec (&t)[6]) {
    constexpr float norm_a = 1 / (2 * aa * (aa - bb)), norm_b = 1 / (2 * bb * (bb - aa));
    const Vec even_a = norm_a * (g[0] + aa * g[2]), even_b = norm_b * (g[0] + bb * g[2]);
    t[0] = g[0] * (1 / (aa * bb));
    t[1] = even_a + norm_a * a * g[1];
    t[2] = even_a - norm_a * a * g[1];
    t[3] = even_b + norm_b * b * g[1];
    t[4] = even_b - norm_b * b * g[1];
    t[5] = g[2];
  }

  static AGRIKERN_INLINE void output(const Vec (&m)[6], Vec (&y)[4]) {
    const Vec even_a = m[1] + m[2], odd_a = m[1] - m[2];
    const Vec even_b = m[3] + m[4], odd_b = m[3] - m[4];
    y[0] = m[0] + even_a + even_b;
    y[1] = a * odd_a + b * odd_b;
    y[2] = aa * even_a + bb * even_b;
    y[3] = m[5] + aa * a * odd_a + bb * b * odd_b;
  }
};

// Stride 2: 9 products for 12. The even inputs meet the outer taps in F(4,2), at 0, ±1, c and ∞.
// The four odd inputs meet the middle tap alone, so they share one filter point.
struct Stride2 {
  static constexpr int kStride = 2, kPoints = 9;
  static constexpr float c = 0.5f;

  static constexpr int filter_point(int point) { return std::min(point, 5); }

  static AGRIKERN_INLINE void input(const Vec (&d)[9], Vec (&t)[9]) {
    const Vec low = d[4] - c * d[2], high = d[6] - c * d[4];
    t[3] = d[6] - d[2];
    t[0] = t[3] + c * (d[0] - d[4]);
    t[1] = high + low;
    t[2] = high - low;
    t[4] = d[8] - d[4] - c * t[3];
    t[5] = d[1], t[6] = d[3], t[7] = d[5], t[8] = d[7];
  }

  static AGRIKERN_INLINE void filter(const Vec (&g)[3], Vec (&t)[6]) {
    t[0] = g[0] * (1 / c);
    t[1] = (g[0] + g[2]) * (1 / (2 * (1 - c)));
    t[2] = (g[2] - g[0]) * (1 / (2 * (1 + c)));
    t[3] = (g[0] + c * g[2]) * (1 / (c * (c * c - 1)));
    t[4] = g[2];
    t[5] = g[1];
  }

  static AGRIKERN_INLINE void output(const Vec (&m)[9], Vec (&y)[4]) {
    const Vec even = m[1] + m[2], odd = m[1] - m[2];
    y[0] = m[5] + even + m[3] + m[0];
    y[1] = m[6] + odd + c * m[3];
    y[2] = m[7] + even + c * c * m[3];
    y[3] = m[8] + odd + c * c * c * m[3] + m[4];
  }
};

// Applies a transform of In values to Out along both axes: put(i, j, value) from get(i, j).
template <int In, int Out, void (*Transform)(const Vec (&)[In], Vec (&)[Out]), class Get, class Put>
AGRIKERN_INLINE void transform_2d(Get&& get, Put&& put) {
  Vec half[Out][In], from[In], to[Out];
  for (int j = 0; j < In; ++j) {
    AGRIKERN_UNROLL
    for (int i = 0; i < In; ++i) from[i] = get(i, j);
    Transform(from, to);
    AGRIKERN_UNROLL
    for (int i = 0; i < Out; ++i) half[i][j] = to[i];
  }
  for (int i = 0; i < Out; ++i) {
    Transform(half[i], to);
    AGRIKERN_UNROLL
    for (int j = 0; j < Out; ++j) put(i, j, to[j]);
  }
}

}  // namespace agrikern
