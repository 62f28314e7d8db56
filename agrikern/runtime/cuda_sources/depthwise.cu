// Depthwise convolution and both its gradients. A block owns a slab of `packs` packs of N channels.
// Neighbouring threads take neighbouring packs, so a warp reads whole lines of each pixel, and each
// thread slides a window along a row in registers.
#include "epilogue.cuh"

constexpr int kStrip = 4;  // outputs per thread: 32 accumulators at 8 channels

struct DepthwiseArgs {
  Map x, residual, out;
  Map copy_residual, copy;  // where given, copy = x + copy_residual: the other half of a Ghost conv
  Parameter weight;
  Epilogue epilogue;
  int batch, channels, height, width, out_height, out_width, packs;
  int flipped;  // read the taps in reverse, as the input gradient does
  int spread;   // 1: the pixels of x lie two apart with zeros between, for the gradient of stride 2
};

template <class T, int N>
__device__ Pack<float, N> with_residual(Pack<float, N> y, const Map& residual, long long pixel,
                                        int channel, bool multiplies = false) {
  if (residual.data) {
    const Pack<float, N> add = residual.load<T, N>(pixel, channel);
#pragma unroll
    for (int lane = 0; lane < N; ++lane)
      y[lane] = multiplies ? y[lane] * add[lane] : y[lane] + add[lane];
  }
  return y;
}

// Shared memory: Size² + 3 floats per channel of the slab.
template <class T, int N, int Size, int Stride>
__global__ void depthwise_forward(const DepthwiseArgs args) {
  using Values = Pack<float, N>;
  constexpr int kTaps = Size * Size;
  SHARED_MEMORY(memory);
  const int slab_channels = args.packs * N,
            slabs = (args.channels + slab_channels - 1) / slab_channels;
  const int first_channel = blockIdx.x % slabs * slab_channels;

  // [tap][channel], then the epilogue's center, scale and shift.
  float* table = reinterpret_cast<float*>(memory);
  const int own_channels = min(slab_channels, args.channels - first_channel);
  for (int i = threadIdx.x; i < own_channels * kTaps; i += blockDim.x) {
    const int tap = args.flipped ? kTaps - 1 - i % kTaps : i % kTaps;
    table[tap * slab_channels + i / kTaps] =
        args.weight.at(static_cast<long long>(first_channel) * kTaps + i);
  }
  for (int i = threadIdx.x; i < own_channels; i += blockDim.x) {
    table[kTaps * slab_channels + i] = args.epilogue.mean.at(first_channel + i);
    table[(kTaps + 1) * slab_channels + i] = args.epilogue.scale(first_channel + i);
    table[(kTaps + 2) * slab_channels + i] = args.epilogue.bias.at(first_channel + i);
  }
  __syncthreads();

  const int pack = threadIdx.x % args.packs, channel = first_channel + pack * N;
  const int strips = (args.out_width + kStrip - 1) / kStrip;
  const long long strip = static_cast<long long>(blockIdx.x / slabs) * (blockDim.x / args.packs) +
                          threadIdx.x / args.packs;
  const long long row = strip / strips, image = row / args.out_height;
  if (channel >= args.channels || image >= args.batch) return;
  const int out_y = row - image * args.out_height, out_x = (strip - row * strips) * kStrip;
  const Values* mine = reinterpret_cast<const Values*>(table) + pack;

  Values sums[kStrip] = {};
#pragma unroll 1
  for (int i = 0; i < Size; ++i) {
    const int y = out_y * Stride + i - Size / 2;
    if (y < 0 || (y & args.spread) || y >> args.spread >= args.height) continue;
    const long long line = (image * args.height + (y >> args.spread)) * args.width;
#pragma unroll
    for (int column = 0; column < (kStrip - 1) * Stride + Size; ++column) {
      const int x = out_x * Stride + column - Size / 2;
      const bool inside = x >= 0 && !(x & args.spread) && x >> args.spread < args.width;
      const Values value =
          inside ? args.x.load<T, N>(line + (x >> args.spread), channel) : Values{};
#pragma unroll
      for (int s = 0; s < kStrip; ++s) {
        const int j = column - s * Stride;
        if (j < 0 || j >= Size) continue;
        const Values weight = mine[(i * Size + j) * args.packs];
#pragma unroll
        for (int lane = 0; lane < N; ++lane) sums[s][lane] += value[lane] * weight[lane];
      }
    }
  }

  const Values center = mine[kTaps * args.packs], scale = mine[(kTaps + 1) * args.packs],
               shift = mine[(kTaps + 2) * args.packs];
#pragma unroll
  for (int s = 0; s < kStrip; ++s) {
    if (out_x + s >= args.out_width) continue;
    const long long pixel = row * args.out_width + out_x + s;
    Values y;
#pragma unroll
    for (int lane = 0; lane < N; ++lane)
      y[lane] = args.epilogue.activate((sums[s][lane] - center[lane]) * scale[lane] + shift[lane]);
    args.out.store<T, N>(
        pixel, channel,
        with_residual<T, N>(y, args.residual, pixel, channel, args.epilogue.multiplies));
    if (args.copy.data)
      args.copy.store<T, N>(pixel, channel,
                            with_residual<T, N>(args.x.load<T, N>(pixel, channel),
                                                args.copy_residual, pixel, channel));
  }
}

struct WeightGradientArgs {
  Map x, grad;
  float* partial;  // [blocks per slab][channel][Size][Size]
  int batch, channels, height, width, out_height, out_width, packs;
};

// A thread takes one row of taps for one pack, over its share of the output rows. The block then
// adds up its threads in a fixed order. Shared memory: Size · N floats per thread.
template <class T, int N, int Size, int Stride>
__global__ void depthwise_weight_gradient(const WeightGradientArgs args) {
  using Values = Pack<float, N>;
  SHARED_MEMORY(memory);
  const int slab_channels = args.packs * N,
            slabs = (args.channels + slab_channels - 1) / slab_channels;
  const int channel = blockIdx.x % slabs * slab_channels + threadIdx.x % args.packs * N;
  const int team = args.packs * Size, teams = blockDim.x / team,
            i = threadIdx.x / args.packs % Size;
  const int block = blockIdx.x / slabs;
  const long long rows = static_cast<long long>(args.batch) * args.out_height;

  Values sums[Size] = {};
  for (long long row = block * teams + threadIdx.x / team; row < rows && channel < args.channels;
       row += gridDim.x / slabs * teams) {
    const int y = row % args.out_height * Stride + i - Size / 2;
    if (y < 0 || y >= args.height) continue;
    const long long line = (row / args.out_height * args.height + y) * args.width;
    const auto read = [&](int x) {
      return x >= 0 && x < args.width ? args.x.load<T, N>(line + x, channel) : Values{};
    };
    Values window[Size] = {};
#pragma unroll
    for (int j = Stride; j < Size; ++j) window[j] = read(j - Stride - Size / 2);
    for (int x = 0; x < args.out_width; ++x) {
      const Values grad = args.grad.load<T, N>(row * args.out_width + x, channel);
#pragma unroll
      for (int j = 0; j < Size; ++j) {
        window[j] =
            j + Stride < Size ? window[(j + Stride) % Size] : read(x * Stride + j - Size / 2);
#pragma unroll
        for (int lane = 0; lane < N; ++lane) sums[j][lane] += grad[lane] * window[j][lane];
      }
    }
  }

  Values* gathered = reinterpret_cast<Values*>(memory);
#pragma unroll
  for (int j = 0; j < Size; ++j) gathered[j * blockDim.x + threadIdx.x] = sums[j];
  __syncthreads();
  if (channel >= args.channels) return;
  for (int j = threadIdx.x / team; j < Size; j += teams) {
    Values total = {};
    for (int other = threadIdx.x % team; other < int(blockDim.x); other += team) {
      const Values part = gathered[j * blockDim.x + other];
#pragma unroll
      for (int lane = 0; lane < N; ++lane) total[lane] += part[lane];
    }
#pragma unroll
    for (int lane = 0; lane < N; ++lane)
      args.partial[((static_cast<long long>(block) * args.channels + channel + lane) * Size + i) *
                       Size +
                   j] = total[lane];
  }
}
