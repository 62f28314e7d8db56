// Stride-1 max pools of one map, side by side. A block holds N channels of one whole image in
// shared memory. Each pool runs along rows and then along columns; taking the first maximum in both
// passes picks the first in row-major order, as PyTorch does.
#include "common.cuh"

constexpr int kMaxLevels = 4;

struct PyramidArgs {
  Map x, out, grad, grad_x;  // the last two for backward only
  int channels, height, width, levels;
  int cascade;  // each level pools the one before it; otherwise each pools x
  int radii[kMaxLevels];
};

// The pixels within `radius` of pixel p along one axis: p + i·step for i in [first, last].
struct Window {
  int first, last, step;

  __device__ Window(int position, int length, int step, int radius)
      : first(max(-radius, -position)), last(min(radius, length - 1 - position)), step(step) {}
};

template <int N>
struct Plane {
  using Values = Pack<float, N>;
  using Offsets = Pack<signed char, N>;

  int height, width, area, channel;
  long long origin;  // the image's first pixel

  __device__ explicit Plane(const PyramidArgs& args)
      : height(args.height), width(args.width), area(height * width) {
    // Neighbouring blocks take neighbouring channels, so they share sectors in L2.
    const int packs = args.channels / N;
    channel = blockIdx.x % packs * N;
    origin = static_cast<long long>(blockIdx.x / packs) * area;
  }

  __device__ Window row(int p, int radius) const { return Window(p % width, width, 1, radius); }
  __device__ Window column(int p, int radius) const {
    return Window(p / width, height, width, radius);
  }

  // A thread has the same pixels in every call, so only reading a neighbour needs a barrier.
  template <class Body>
  __device__ void each(Body body) const {
    for (int p = threadIdx.x; p < area; p += blockDim.x) body(p);
  }

  // The first of equal values stays, and a NaN always wins.
  __device__ static Values pool(const Values* from, int p, Window window, Offsets& winner) {
    Values best = from[p + window.first * window.step];
#pragma unroll
    for (int lane = 0; lane < N; ++lane) winner[lane] = window.first;
    for (int i = window.first + 1; i <= window.last; ++i) {
      const Values value = from[p + i * window.step];
#pragma unroll
      for (int lane = 0; lane < N; ++lane)
        if (value[lane] > best[lane] || value[lane] != value[lane])
          best[lane] = value[lane], winner[lane] = i;
    }
    return best;
  }

  // The gradient of `pool` as a gather, which needs no atomics: adds the windows that p won.
  __device__ static Values unpool(const Values* grad, const Offsets* winners, int p, Window window,
                                  Values sum) {
    for (int i = window.first; i <= window.last; ++i) {
      const Values value = grad[p + i * window.step];
      const Offsets winner = winners[p + i * window.step];
#pragma unroll
      for (int lane = 0; lane < N; ++lane) sum[lane] += winner[lane] == -i ? value[lane] : 0.f;
    }
    return sum;
  }
};

// A select per level: indexing the array at run time would copy the arguments to local memory.
__device__ inline int radius_of(const PyramidArgs& args, int level) {
  int radius = 0;
#pragma unroll
  for (int i = 0; i < kMaxLevels; ++i) radius = i == level ? args.radii[i] : radius;
  return radius;
}

// Shared memory: 8 bytes per pixel and channel.
template <class T, int N>
__global__ void pyramid_pool_forward(const PyramidArgs args) {
  SHARED_MEMORY(memory);
  const Plane<N> plane(args);
  auto* values = reinterpret_cast<Pack<float, N>*>(memory);
  auto* row_max = values + plane.area;
  Pack<signed char, N> unused;

  int reach = -1;  // `values` is x pooled with this radius
  for (int level = 0; level < args.levels; ++level) {
    // Radii add up, so a wide window's values come from a narrow pool of the level before.
    int radius = radius_of(args, level);
    if (reach < 0 || (!args.cascade && radius < reach)) {
      plane.each([&](int p) { values[p] = args.x.load<T, N>(plane.origin + p, plane.channel); });
      reach = 0;
    }
    if (!args.cascade) radius -= reach;
    reach += radius;
    __syncthreads();
    plane.each([&](int p) { row_max[p] = plane.pool(values, p, plane.row(p, radius), unused); });
    __syncthreads();
    plane.each([&](int p) {
      values[p] = plane.pool(row_max, p, plane.column(p, radius), unused);
      args.out.store<T, N>(plane.origin + p, level * args.channels + plane.channel, values[p]);
    });
  }
}

// Shared memory: 14 bytes per pixel and channel.
template <class T, int N>
__global__ void pyramid_pool_backward(const PyramidArgs args) {
  SHARED_MEMORY(memory);
  const Plane<N> plane(args);
  auto* values = reinterpret_cast<Pack<float, N>*>(memory);
  auto *half = values + plane.area, *total = half + plane.area;
  auto* row_winners = reinterpret_cast<Pack<signed char, N>*>(total + plane.area);
  auto* column_winners = row_winners + plane.area;

  plane.each([&](int p) { total[p] = {}; });
  for (int level = args.levels - 1; level >= 0; --level) {
    const int radius = radius_of(args, level), channel = level * args.channels + plane.channel;
    plane.each([&](int p) {
      values[p] = args.cascade && level
                      ? args.out.load<T, N>(plane.origin + p, channel - args.channels)
                      : args.x.load<T, N>(plane.origin + p, plane.channel);
    });
    __syncthreads();
    plane.each([&](int p) {
      Pack<signed char, N> winner;
      half[p] = plane.pool(values, p, plane.row(p, radius), winner);
      row_winners[p] = winner;
    });
    __syncthreads();
    plane.each([&](int p) {
      Pack<signed char, N> winner;
      plane.pool(half, p, plane.column(p, radius), winner);
      column_winners[p] = winner;
      Pack<float, N> grad = args.grad.load<T, N>(plane.origin + p, channel);
      if (args.cascade) {  // `total` is the gradient that the next level sent to this one's output
#pragma unroll
        for (int lane = 0; lane < N; ++lane) grad[lane] += total[p][lane];
        total[p] = {};
      }
      values[p] = grad;
    });
    __syncthreads();
    plane.each([&](int p) {
      half[p] = plane.unpool(values, column_winners, p, plane.column(p, radius), {});
    });
    __syncthreads();
    plane.each([&](int p) {
      total[p] = plane.unpool(half, row_winners, p, plane.row(p, radius), total[p]);
    });
  }
  plane.each([&](int p) { args.grad_x.store<T, N>(plane.origin + p, plane.channel, total[p]); });
}
