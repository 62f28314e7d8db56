// The one GEMM micro-kernel: C = A · B for one panel of B.
#pragma once

#include "simd.h"

namespace agrikern {

// A tile's accumulators, one row of B and one broadcast fill the registers: 12 + 2 + 1 of 16, or
// 24 + 4 + 1 of 32.
constexpr int kTileRows = 6;
constexpr int kTileVectors = kRegisters / 8;
constexpr int kPanel = kTileVectors * kLanes;  // B is stored as panels of [depth][kPanel]

// Some columns of A. Several of these side by side make a concatenation that is never written.
struct Columns {
  const float* data;
  Index row_stride, depth;
  Index skip = 0;  // rows of B to pass over before these
};

struct Product {
  const Columns* a;
  Index parts;
  const float* b;
  float* c;
  Index c_stride;
  Index rows;
  int columns;  // at most kPanel
  bool accumulate;
  // Memory that the next product will need, fetched into L2 while this one computes.
  const float* upcoming = nullptr;
  Index upcoming_floats = 0;
};

void multiply(const Product& product);

// The same for one part of A that is itself a panel, [depth][kPanel], with A's rows as its columns.
void multiply_panels(const Product& product);

// `multiply` where each float of A and B stands for two bf16 values, which adjoin in depth. It
// needs `machine.has_dot`.
void multiply_pairs(const Product& product);

}  // namespace agrikern
