// Copies many tensors in one launch, each to another dtype and layout.
#include "common.cuh"

constexpr int kMaxCopies = 120;  // a kernel's arguments may take 4 KB
constexpr int kPerThread = 8;    // loads in flight

// `count` values in matrices of [rows][columns], each of which becomes [columns][rows].
struct Copy {
  const void* from;
  void* to;
  unsigned count, rows, columns;
  unsigned first_block;
};

// The addresses travel in the arguments, so a CUDA graph holds them and nothing is uploaded.
struct CastArgs {
  Copy copies[kMaxCopies];
  int count;
};

template <class From, class To>
__global__ void cast_tensors(const CastArgs args) {
  int low = 0;
  for (int high = args.count; high - low > 1;) {
    const int middle = (low + high) / 2;
    if (args.copies[middle].first_block <= blockIdx.x)
      low = middle;
    else
      high = middle;
  }
  const Copy copy = args.copies[low];
  const unsigned first = (blockIdx.x - copy.first_block) * kPerThread * blockDim.x + threadIdx.x;

  unsigned sources[kPerThread];
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) sources[i] = min(first + i * blockDim.x, copy.count - 1);
  if (copy.columns > 1) {
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      const unsigned line = sources[i] / copy.rows, row = sources[i] % copy.rows;
      sources[i] = (line / copy.columns * copy.rows + row) * copy.columns + line % copy.columns;
    }
  }
  From values[kPerThread];
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) values[i] = static_cast<const From*>(copy.from)[sources[i]];
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) {
    const unsigned index = first + i * blockDim.x;
    if (index < copy.count) narrow(widen(values[i]), static_cast<To*>(copy.to)[index]);
  }
}
