// Depthwise convolution and both its gradients. A thread takes N channels of a strip of pixels in
// one row, and neighbouring threads take neighbouring channels. Nothing is staged: the taps come as
// [Size²][channels] in the map's dtype, so a thread reads them like pixels, through L1. Loops are
// unrolled, so that many loads are in flight.
#include "epilogue.cuh"

// The pixels of the conv's input that a strip spans. At 4 channels that is 32 accumulators.
constexpr int kSpan = 8;

struct Sizes {
  int batch, channels, height, width, out_height, out_width;
};

// Where a strip starts, in a map whose rows are cut into strips of `Length`.
template <int Length>
struct Strip {
  int image, y, left;
  long long pixel;

  __device__ Strip(unsigned index, int height, int width) {
    const unsigned across = (width + Length - 1) / Length, row = index / across;
    image = row / unsigned(height);
    y = row - unsigned(image) * height;
    left = (index - row * across) * Length;
    pixel = static_cast<long long>(row) * width + left;
  }
};

// Length pixels of row y from column `left` on, with zeros outside the map. `left` + Margin is a
// column of the map, and the one 64-bit address; the others are 32-bit offsets from it.
template <class T, int N, int Length, int Margin>
struct Window {
  Pack<float, N> pixels[Length];

  __device__ Window(const Map& map, int height, int width, int image, int y, int left,
                    int channel) {
    const bool has_row = unsigned(y) < unsigned(height);
    const long long row = static_cast<long long>(image) * height + (has_row ? y : 0);
    const T* anchor = &map.at<T, 1>(row * width + left + Margin, channel)[0];
#pragma unroll
    for (int j = 0; j < Length; ++j)
      pixels[j] = load_if<N>(has_row && unsigned(left + j) < unsigned(width), anchor,
                             (j - Margin) * int(map.stride));
  }
};

template <int N>
__device__ void multiply_add(Pack<float, N>& sum, const Pack<float, N>& a, const Pack<float, N>& b) {
#pragma unroll
  for (int lane = 0; lane < N; ++lane) sum[lane] += a[lane] * b[lane];
}

// What the forward kernel makes of y, the epilogue's result.
enum Ending {
  kPlain,     // out = y
  kResidual,  // out = y + residual
  kGhost,     // the same, and second_out = x + second_residual: the other half of a Ghost conv
  kGated,     // out = y · residual, and where given, second_out = second_residual · residual
};

struct ForwardArgs {
  Map x, residual, out, second_residual, second_out;
  const void* taps;
  Epilogue epilogue;
  Sizes sizes;
  int flipped;  // read the taps in reverse, as the input gradient of stride 1 does
};

// The vectors of the epilogue have the type `Vector`.
template <class T, class Vector, int N, int Size, int Stride, int Kind, int End>
__global__ void __launch_bounds__(128) depthwise_forward(const ForwardArgs args) {
  using Values = Pack<float, N>;
  constexpr int kLength = kSpan / Stride, kHalf = Size / 2;
  const Sizes& sizes = args.sizes;
  const unsigned index = blockIdx.x * blockDim.x + threadIdx.x, packs = sizes.channels / N;
  const Strip<kLength> strip(index / packs, sizes.out_height, sizes.out_width);
  if (strip.image >= sizes.batch) return;
  const int channel = index % packs * N;
  const int tap_step = args.flipped ? -sizes.channels : sizes.channels;
  const T* center_tap =
      static_cast<const T*>(args.taps) + Size * Size / 2 * sizes.channels + channel;

  Values sums[kLength] = {};
#pragma unroll
  for (int i = 0; i < Size; ++i) {
    const Window<T, N, (kLength - 1) * Stride + Size, kHalf> window(
        args.x, sizes.height, sizes.width, strip.image, strip.y * Stride + i - kHalf,
        strip.left * Stride - kHalf, channel);
#pragma unroll
    for (int j = 0; j < Size; ++j) {
      const Values tap = load_if<N>(true, center_tap, (i * Size + j - Size * Size / 2) * tap_step);
#pragma unroll
      for (int s = 0; s < kLength; ++s) multiply_add(sums[s], window.pixels[s * Stride + j], tap);
    }
  }

  Coefficients norm[N];
#pragma unroll
  for (int lane = 0; lane < N; ++lane) norm[lane] = args.epilogue.at<Vector>(channel + lane);

  // All loads come before the first store, which the compiler may not move them past.
  const auto read = [&](const Map& map, int s) {
    const bool inside = map.data && strip.left + s < sizes.out_width;
    return load_if<N>(inside, map.address<T>(strip.pixel, channel), s * int(map.stride));
  };
  Values seconds[kLength];
#pragma unroll
  for (int s = 0; s < kLength; ++s) {
    const Values residual = End == kPlain ? Values{} : read(args.residual, s);
    const Values x = End == kGhost ? read(args.x, s) : Values{};
    seconds[s] = End == kGhost || End == kGated ? read(args.second_residual, s) : Values{};
#pragma unroll
    for (int lane = 0; lane < N; ++lane) {
      const float y = activate<Kind>(norm[lane](sums[s][lane]), args.epilogue.slope);
      sums[s][lane] = End == kPlain ? y : End == kGated ? y * residual[lane] : y + residual[lane];
      seconds[s][lane] =
          End == kGated ? seconds[s][lane] * residual[lane] : seconds[s][lane] + x[lane];
    }
  }
#pragma unroll
  for (int s = 0; s < kLength; ++s) {
    if (strip.left + s >= sizes.out_width) continue;
    args.out.store<T, N>(strip.pixel + s, channel, sums[s]);
    if (End == kGhost || (End == kGated && args.second_out.data))
      args.second_out.store<T, N>(strip.pixel + s, channel, seconds[s]);
  }
}

struct StridedGradientArgs {
  Map grad, grad_x;
  const void* taps;
  Sizes sizes;
};

// The input gradient of stride 2: dx[y][x] = Σ grad[(y + Size/2 − i) / 2][(x + Size/2 − j) / 2] ·
// tap[i][j], over the quarter of the taps for which both halvings are exact.
template <class T, int N, int Size>
__global__ void __launch_bounds__(128) depthwise_strided_gradient(const StridedGradientArgs args) {
  using Values = Pack<float, N>;
  constexpr int kHalf = Size / 2, kMargin = kHalf / 2;
  const Sizes& sizes = args.sizes;
  const unsigned index = blockIdx.x * blockDim.x + threadIdx.x, packs = sizes.channels / N;
  const Strip<kSpan> strip(index / packs, sizes.height, sizes.width);
  if (strip.image >= sizes.batch) return;
  const int channel = index % packs * N;
  const T* taps = static_cast<const T*>(args.taps) + channel;

  Values sums[kSpan] = {};
#pragma unroll
  for (int pair = 0; pair <= kHalf; ++pair) {
    const int i = 2 * pair + (strip.y + kHalf) % 2;
    const int y = i < Size ? (strip.y + kHalf) / 2 - pair : -1;
    const Window<T, N, kMargin + (kSpan - 1 + kHalf) / 2 + 1, kMargin> window(
        args.grad, sizes.out_height, sizes.out_width, strip.image, y, strip.left / 2 - kMargin,
        channel);
#pragma unroll
    for (int j = 0; j < Size; ++j) {
      const Values tap = load_if<N>(i < Size, taps, (i * Size + j) * sizes.channels);
#pragma unroll
      for (int s = (j + kHalf) % 2; s < kSpan; s += 2)
        multiply_add(sums[s], window.pixels[(s + kHalf - j) / 2 + kMargin], tap);
    }
  }
#pragma unroll
  for (int s = 0; s < kSpan; ++s)
    if (strip.left + s < sizes.width) args.grad_x.store<T, N>(strip.pixel + s, channel, sums[s]);
}

struct WeightGradientArgs {
  Map x, grad;
  float* partial;  // [blocks per slab][Size² + WithBias][channels]; the last row is the bias's
  Sizes sizes;
  int packs;  // of a block's slab of channels
};

// A thread takes one row of taps for one pack, over its share of the strips. The block then adds up
// its threads in a fixed order. Shared memory: (Size + WithBias) · N floats per thread.
template <class T, int N, int Size, int Stride, int WithBias>
__global__ void __launch_bounds__(512) depthwise_weight_gradient(const WeightGradientArgs args) {
  using Values = Pack<float, N>;
  constexpr int kLength = kSpan / Stride, kHalf = Size / 2, kSums = Size + WithBias;
  SHARED_MEMORY(memory);
  const Sizes& sizes = args.sizes;
  const int slab = args.packs * N, slabs = (sizes.channels + slab - 1) / slab;
  const int block = blockIdx.x / slabs;
  const int channel = blockIdx.x % slabs * slab + threadIdx.x % args.packs * N;
  const int team = args.packs * Size, teams = blockDim.x / team;
  const int i = threadIdx.x / args.packs % Size;

  Values sums[kSums] = {};
  for (unsigned index = block * teams + threadIdx.x / team; channel < sizes.channels;
       index += gridDim.x / slabs * teams) {
    const Strip<kLength> strip(index, sizes.out_height, sizes.out_width);
    if (strip.image >= sizes.batch) break;
    const int y = strip.y * Stride + i - kHalf;
    if (unsigned(y) >= unsigned(sizes.height)) continue;
    const Window<T, N, (kLength - 1) * Stride + Size, kHalf> window(
        args.x, sizes.height, sizes.width, strip.image, y, strip.left * Stride - kHalf, channel);
    const T* grads = &args.grad.at<T, 1>(strip.pixel, channel)[0];
#pragma unroll
    for (int s = 0; s < kLength; ++s) {
      const Values grad =
          load_if<N>(strip.left + s < sizes.out_width, grads, s * int(args.grad.stride));
#pragma unroll
      for (int j = 0; j < Size; ++j) multiply_add(sums[j], grad, window.pixels[s * Stride + j]);
#pragma unroll
      for (int lane = 0; lane < N * WithBias; ++lane) sums[kSums - 1][lane] += grad[lane];
    }
  }

  Values* gathered = reinterpret_cast<Values*>(memory);
#pragma unroll
  for (int j = 0; j < kSums; ++j) gathered[j * blockDim.x + threadIdx.x] = sums[j];
  __syncthreads();
  if (channel >= sizes.channels) return;
  // Only the middle row of taps meets every pixel of the gradient, so the bias's sum is its own.
  for (int j = threadIdx.x / team; j < (i == kHalf ? kSums : Size); j += teams) {
    Values total = {};
    for (int other = threadIdx.x % team; other < int(blockDim.x); other += team) {
      const Values part = gathered[j * blockDim.x + other];
#pragma unroll
      for (int lane = 0; lane < N; ++lane) total[lane] += part[lane];
    }
    const int row = block * (Size * Size + WithBias) + (j < Size ? i * Size + j : Size * Size);
    Map{args.partial, sizes.channels}.store<float, N>(row, channel, total);
  }
}

struct SumArgs {
  const float* partial;
  void* grad_weight;
  float* grad_bias;  // or null
  int blocks, channels, size;
  int channel_stride, row_stride, column_stride;  // of grad_weight
};

// Adds up the blocks of the kernel above, in a fixed order. A warp takes 32 neighbouring sums from
// its share of them. Shared memory: one float per thread.
template <class Weight>
__global__ void depthwise_sum_blocks(const SumArgs args) {
  SHARED_MEMORY(memory);
  const int taps = args.size * args.size, count = (taps + !!args.grad_bias) * args.channels;
  const int index = blockIdx.x * 32 + threadIdx.x % 32, warps = blockDim.x / 32;
  float sum = 0.f;
  if (index < count) {
#pragma unroll 8
    for (int block = threadIdx.x / 32; block < args.blocks; block += warps)
      sum += args.partial[static_cast<long long>(block) * count + index];
  }
  float* gathered = reinterpret_cast<float*>(memory);
  gathered[threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.x >= 32 || index >= count) return;
  for (int warp = 1; warp < warps; ++warp) sum += gathered[warp * 32 + threadIdx.x];
  const int tap = index / args.channels, channel = index % args.channels;
  const int offset = channel * args.channel_stride + tap / args.size * args.row_stride +
                     tap % args.size * args.column_stride;
  if (tap < taps)
    narrow(sum, static_cast<Weight*>(args.grad_weight)[offset]);
  else
    args.grad_bias[channel] = sum;
}
