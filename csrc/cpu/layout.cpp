// NCHW to channels-last and back, through register transposes.
#include "kernels.h"

namespace agrikern {
namespace {

// A block is transposed into 16 KB of L1 and copied out from there, so both sides move runs of four
// cache lines. Storing straight from registers would leave half-written lines to be evicted.
constexpr Index kSide = 4 * kLineFloats;

// to[j][i] = from[i][j], for at most kSide rows and columns.
template <class T>
void transpose_block(const T* from, Index from_stride, Index rows, Index columns, T* to,
                     Index to_stride) {
  alignas(64) float block[kSide][kSide];
  for_each_vector(rows, [&](Index i, int height) AGRIKERN_LAMBDA {
    for_each_vector(columns, [&](Index j, int width) AGRIKERN_LAMBDA {
      transpose(opaque(from + i * from_stride + j), from_stride, height, width,
                [&](int k, Vec v) AGRIKERN_LAMBDA { store(block[j + k] + i, v); });
    });
  });
  for (Index j = 0; j < columns; ++j)
    for_each_quad(rows, [&](Index i, auto count) AGRIKERN_LAMBDA {
      store(to + j * to_stride + i, load(block[j] + i, count), count);
    });
}

// Transposes each image's `rows` × `columns` matrix. A task writes whole rows of the result.
template <class T>
void transpose_images(Team& team, Index images, const T* from, Index from_stride, Index rows,
                      Index columns, T* to, Index to_stride) {
  const Index strips = ceil_div(columns, kSide), down = ceil_div(rows, kSide);
  team.split(images * strips * down, kSide * std::min(kSide, rows), [=](Range blocks) {
    for (Index b = blocks.begin; b < blocks.end; ++b) {
      const Index image = b / down / strips, i = b % down * kSide, j = b / down % strips * kSide;
      transpose_block(from + (image * rows + i) * from_stride + j, from_stride,
                      std::min(kSide, rows - i), std::min(kSide, columns - j),
                      to + (image * columns + j) * to_stride + i, to_stride);
    }
  });
}

// An image has too few channels for a register transpose.
template <class T>
void interleave_colours(Team& team, const T* planes, const Map out) {
  const Index area = out.area(), width = out.width, stride = out.stride;
  team.split(out.batch * out.height, 3 * width, [=](Range rows) {
    for (Index row = rows.begin; row < rows.end; ++row) {
      const T* __restrict from = planes + row / out.height * 2 * area + row * width;
      T* __restrict to = out.at<T>(row * width);
      for (Index x = 0; x < width; ++x)
        for (Index c = 0; c < 3; ++c) to[x * stride + c] = from[c * area + x];
    }
  });
}

}  // namespace

void planes_to_map(Team& team, const void* planes, Map out) {
  with_dtype(out.dtype, [&](auto zero) {
    using T = decltype(zero);
    if (out.channels == 3) return interleave_colours(team, static_cast<const T*>(planes), out);
    transpose_images(team, out.batch, static_cast<const T*>(planes), out.area(), out.channels,
                     out.area(), out.at<T>(0), out.stride);
  });
}

void map_to_planes(Team& team, Map x, void* planes) {
  with_dtype(x.dtype, [&](auto zero) {
    using T = decltype(zero);
    transpose_images<T>(team, x.batch, x.at<T>(0), x.stride, x.area(), x.channels,
                        static_cast<T*>(planes), x.area());
  });
}

}  // namespace agrikern
