// One-dimensional Winograd algorithms for a 3-tap filter:
//   y = output(input(d) ⊙ filter(g)).
// Applying each transform along both axes gives a square tile of a 3×3 convolution.
#pragma once

#include "kernels.h"

namespace agrikern {

constexpr int kFilterPoints = 6, kFilterPlanes = kFilterPoints * kFilterPoints;

// Dilation d splits the outputs into d interleaved phases, each an undilated convolution.
template <int Stride>
struct Forward {
  static constexpr int kOutputs = 4;
  static constexpr Index first_output(Index phase, Index) { return phase; }
  static constexpr Index first_input(Index output, Index padding) {
    return output * Stride - padding;
  }
};

// F(4,3): 6 products for 12. It interpolates at 0, ±a, ±b and ∞. These a and b are exact in
// binary, and round less than the usual 1 and 2.
struct Stride1 : Forward<1> {
  static constexpr int kInputs = 6, kPoints = 6;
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
struct Stride2 : Forward<2> {
  static constexpr int kInputs = 9, kPoints = 9;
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

  static AGRIKERN_INLINE void outer_taps(const Vec (&m)[9], Vec (&y)[4]) {
    const Vec even = m[1] + m[2], odd = m[1] - m[2];
    y[0] = even + m[3] + m[0];
    y[1] = odd + c * m[3];
    y[2] = even + c * c * m[3];
    y[3] = odd + c * c * c * m[3] + m[4];
  }

  static AGRIKERN_INLINE void output(const Vec (&m)[9], Vec (&y)[4]) {
    outer_taps(m, y);
    y[0] += m[5], y[1] += m[6], y[2] += m[7], y[3] += m[8];
  }
};

// The input gradient of stride 2, with a padding equal to an odd dilation. It has the same 9
// products: the middle tap gives the even outputs, and the outer taps the odd ones.
struct Transposed2 : Stride2 {
  static constexpr int kInputs = 5, kOutputs = 8;
  static constexpr Index first_output(Index phase, Index dilation) {
    return 2 * phase + 1 - dilation;
  }
  static constexpr Index first_input(Index output, Index) { return output / 2; }

  static AGRIKERN_INLINE void input(const Vec (&d)[5], Vec (&t)[9]) {
    Stride2::input({d[0], d[0], d[1], d[1], d[2], d[2], d[3], d[3], d[4]}, t);
  }

  static AGRIKERN_INLINE void output(const Vec (&m)[9], Vec (&y)[8]) {
    Vec odd[4];
    outer_taps(m, odd);
    AGRIKERN_UNROLL
    for (int i = 0; i < 4; ++i) y[2 * i] = m[5 + i], y[2 * i + 1] = odd[i];
  }
};

// The transpose of a transform, which gradients need. The compiler works out its matrix.
template <int In, int Out, void (*Transform)(const Vec (&)[In], Vec (&)[Out])>
AGRIKERN_INLINE void adjoint(const Vec (&from)[Out], Vec (&to)[In]) {
  AGRIKERN_UNROLL
  for (int i = 0; i < In; ++i) {
    Vec unit[In] = {}, column[Out];
    unit[i] = splat(1.f);
    Transform(unit, column);
    to[i] = splat(-0.f);  // adding this is free
    AGRIKERN_UNROLL
    for (int j = 0; j < Out; ++j)
      if (column[j][0] != 0.f) to[i] += column[j][0] * from[j];
  }
}

template <class F>
constexpr int filter_plane(int point) {
  return F::filter_point(point / F::kPoints) * kFilterPoints + F::filter_point(point % F::kPoints);
}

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

struct Tile {
  Index image, y, x;  // of its first output
};

// The tiles that cover an output.
template <class F>
class Tiling {
 public:
  Tiling(const Map& out, Pair dilation)
      : dilation_(dilation),
        images_(out.batch),
        down_(along(0, out.height)),
        across_(along(1, out.width)) {}

  Index size() const { return images_ * down_ * across_; }
  Tile operator[](Index i) const {
    return {i / across_ / down_, origin(0, i / across_ % down_), origin(1, i % across_)};
  }

 private:
  Index origin(int axis, Index i) const {
    const Index d = dilation_[axis];
    return d == 1 ? i * F::kOutputs : F::first_output(i % d, d) + i / d * F::kOutputs * d;
  }
  Index along(int axis, Index size) const {
    Index count = 0;
    while (origin(axis, count) < size) ++count;
    return count;
  }

  Pair dilation_;
  Index images_, down_, across_;
};

// Transforms the In × In pixels of a map that start at (y, x), and calls put(point, channel,
// vector). Pixels outside the map read `zeros`.
template <int In, int Out, void (*Transform)(const Vec (&)[In], Vec (&)[Out]), class T, class Put>
AGRIKERN_INLINE void transform_patch(const Map& map, Tile corner, Pair dilation, const T* zeros,
                                     Put&& put) {
  const T* pixels[In][In];
  for (int i = 0; i < In; ++i)
    for (int j = 0; j < In; ++j) {
      const Index y = corner.y + i * dilation[0], x = corner.x + j * dilation[1];
      const bool inside = y >= 0 && y < map.height && x >= 0 && x < map.width;
      pixels[i][j] = inside ? map.at<T>(corner.image, y, x) : zeros;
    }
  for_each_vector(map.channels, [&](Index c, int count) AGRIKERN_LAMBDA {
    transform_2d<In, Out, Transform>(
        [&](int i, int j) AGRIKERN_LAMBDA { return load(pixels[i][j] + c, count); },
        [&](int i, int j, Vec v) AGRIKERN_LAMBDA { put(i * Out + j, c, v); });
  });
}

template <class F, class T, class Put>
AGRIKERN_INLINE void transform_input(const Map& x, Tile tile, const Geometry& geometry,
                                     const T* zeros, Put&& put) {
  const Tile corner{tile.image, F::first_input(tile.y, geometry.padding[0]),
                    F::first_input(tile.x, geometry.padding[1])};
  transform_patch<F::kInputs, F::kPoints, F::input>(x, corner, geometry.dilation, zeros, put);
}

}  // namespace agrikern
