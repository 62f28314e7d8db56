// What the forward and backward passes of CBAM share.
#pragma once

#include "kernels.h"

namespace agrikern {

// The zero-padded planes that the spatial conv reads.
struct Padded {
  Index radius, height, width;

  Padded(const Map& x, Index size)
      : radius(size / 2), height(x.height + size - 1), width(x.width + size - 1) {}
  Index area() const { return height * width; }
  Index at(Index y, Index x) const { return (y + radius) * width + x + radius; }
};

// Adds one row of a plane's correlation with size × size taps to `out`. `in` points to the top left
// of the first output's window.
inline void correlate_row(const float* in, Index pitch, const float* taps, Index size, bool flipped,
                          Index width, float* out) {
  for_each_quad(width, [&](Index x, auto count) AGRIKERN_LAMBDA {
    auto sum = load(out + x, count);
    for (Index i = 0; i < size; ++i) {
      decltype(sum) row{};  // a chain of its own, so that rows overlap
      for (Index j = 0; j < size; ++j) {
        const Index tap = i * size + j;
        row =
            row + load(in + i * pitch + x + j, count) * taps[flipped ? size * size - 1 - tap : tap];
      }
      sum = sum + row;
    }
    store(out + x, sum, count);
  });
}

// Calls body(pixel, σ(logits[pixel])), or body(pixel, 1) without logits.
template <class Body>
AGRIKERN_INLINE void for_each_gated_pixel(Range pixels, const float* logits, Body&& body) {
  for (Index p = pixels.begin; p < pixels.end; p += kLanes) {
    const int count = std::min<Index>(kLanes, pixels.end - p);
    const Vec gates = logits ? sigmoid(load(logits + p, count)) : splat(1.f);
    for (int i = 0; i < count; ++i) body(p + i, gates[i]);
  }
}

// Calls body(T{}, image, y, the row's pixels) for each row of a map.
template <class Body>
void for_each_row(Team& team, const Map x, Body body) {
  with_dtype(x.dtype, [&](auto zero) {
    team.split(x.batch * x.height, x.width * x.channels, [=](Range rows) {
      for (Index row = rows.begin; row < rows.end; ++row)
        body(zero, row / x.height, row % x.height, Range(x.pixels(), x.batch * x.height, row));
    });
  });
}

}  // namespace agrikern
