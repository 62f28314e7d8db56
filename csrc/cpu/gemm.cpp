#include "gemm.h"

#include <array>

namespace agrikern {
namespace {

constexpr int kUnroll = 4;

// A narrow tile takes more rows, so that enough sums are in flight to hide the FMA's latency. Each
// row's pointer needs one of x86's 15 registers.
constexpr int kMostRows = 12;
constexpr int most_rows(int vectors) {
  return std::min(kMostRows, kTileRows * kTileVectors / vectors);
}

// `ahead` moves on by `ahead_step` floats per kUnroll steps of depth, and is prefetched.
template <int Rows, int Vectors, int DepthStride, bool Pairs>
void tile(const Product& product, Index row, const float* ahead, Index ahead_step) {
  Vec sums[Rows][Vectors] = {};
  const float* b = product.b;
  for (const Columns* part = product.a; part != product.a + product.parts; ++part) {
    b += part->skip * kPanel;
    const float* a[Rows];
    AGRIKERN_UNROLL
    for (int r = 0; r < Rows; ++r) a[r] = part->data + (row + r) * part->row_stride;
    const auto advance = [&](int steps) AGRIKERN_LAMBDA {
      b += steps * kPanel;
      AGRIKERN_UNROLL
      for (int r = 0; r < Rows; ++r) a[r] = opaque(a[r] + steps * DepthStride);
    };
    const auto step = [&](int k) AGRIKERN_LAMBDA {
      Vec weights[Vectors];
      AGRIKERN_UNROLL
      for (int v = 0; v < Vectors; ++v) weights[v] = load(b + k * kPanel + v * kLanes);
      AGRIKERN_UNROLL
      for (int r = 0; r < Rows; ++r) {
        if constexpr (Pairs) {
          uint32_t pair;
          std::memcpy(&pair, a[r] + k * DepthStride, sizeof pair);
          AGRIKERN_UNROLL
          for (int v = 0; v < Vectors; ++v) dot_add(sums[r][v], Words{} + pair, (Words)weights[v]);
        } else {
          const Vec value = splat(a[r][k * DepthStride]);
          AGRIKERN_UNROLL
          for (int v = 0; v < Vectors; ++v) multiply_add(sums[r][v], value, weights[v]);
        }
      }
    };
    Index left = part->depth;
    for (; left >= kUnroll; left -= kUnroll, advance(kUnroll)) {
      __builtin_prefetch(ahead, 0, 2);
      ahead += ahead_step;
      AGRIKERN_UNROLL
      for (int k = 0; k < kUnroll; ++k) step(k);
    }
    for (; left > 0; --left, advance(1)) step(0);
  }

  float* const c = product.c + row * product.c_stride;
  const Index c_stride = product.c_stride;
  const bool accumulate = product.accumulate;
  const int last = product.columns - (Vectors - 1) * kLanes;
  AGRIKERN_UNROLL
  for (int r = 0; r < Rows; ++r) {
    AGRIKERN_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      float* to = c + r * c_stride + v * kLanes;
      const int count = v == Vectors - 1 ? last : kLanes;
      store(to, accumulate ? sums[r][v] + load(to, count) : sums[r][v], count);
    }
  }
}

template <int DepthStride, bool Pairs, int... I>
constexpr auto tile_table(std::integer_sequence<int, I...>) {
  return std::array{tile<std::min(I % kMostRows + 1, most_rows(I / kMostRows + 1)),
                         I / kMostRows + 1, DepthStride, Pairs>...};
}

template <int DepthStride, bool Pairs = false>
void run_tiles(const Product& product) {
  static constexpr auto kTiles =
      tile_table<DepthStride, Pairs>(std::make_integer_sequence<int, kMostRows * kTileVectors>{});
  const int vectors = ceil_div(product.columns, kLanes);
  const auto* tiles = &kTiles[(vectors - 1) * kMostRows];
  Index depth = 0;
  for (Index i = 0; i < product.parts; ++i) depth += product.a[i].depth;
  const Index count = ceil_div(product.rows, most_rows(vectors));
  const Index share = product.upcoming_floats / count;
  const Index ahead_step = std::min<Index>(kLineFloats, ceil_div(share * kUnroll, depth + !depth));
  const float* ahead = product.upcoming ? product.upcoming : product.b;
  // Even tiles: 25 rows run as five fives, since a lone last row could not fill the FMA units.
  const Index least = product.rows / count, longer = product.rows % count;
  for (Index i = 0, row = 0; i < count; ++i, ahead += share) {
    const Index rows = least + (i < longer);
    tiles[rows - 1](product, row, ahead, ahead_step);
    row += rows;
  }
}

}  // namespace

void multiply(const Product& product) { run_tiles<1>(product); }
void multiply_panels(const Product& product) { run_tiles<kPanel>(product); }
void multiply_pairs(const Product& product) { run_tiles<1, kCompilesDot>(product); }

}  // namespace agrikern
