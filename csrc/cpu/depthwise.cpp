// Depthwise convolution and both its gradients. A task stages a band of rows in scratch, as one
// zero-padded fp32 plane per vector of channels, so the stencils have no edges, tails or dtypes.
#include "kernels.h"

namespace agrikern {
namespace {

constexpr int kStrip = 8;            // outputs in registers, beside one row of up to 7 taps
constexpr Index kSlabChannels = 64;  // four cache lines of each pixel

// How the rows of `out` are cut into tasks, and the size of what one stages.
struct Bands {
  Index size, stride, slabs, columns, per_image, rows, plane;

  Bands(const Team& team, const Map& out, Index size, Index stride)
      : size(size),
        stride(stride),
        slabs(ceil_div(out.channels, kSlabChannels)),
        columns((round_up(out.width, kStrip) - 1) * stride + size) {
    const Index row_bytes = 4 * columns * std::min(kSlabChannels, out.channels);
    const Index fitting =
        std::max<Index>((machine.l2_bytes / 2 / row_bytes - size) / stride + 1, 4);
    const Index wanted = ceil_div(2 * team.threads, out.batch * slabs);
    per_image = std::min(std::max(ceil_div(out.height, fitting), wanted), out.height);
    rows = ceil_div(out.height, per_image);
    plane = ((rows - 1) * stride + size) * columns | 1;  // odd, against cache-set conflicts
  }

  struct Task {
    Index image, channel, channels;
    Range rows;
  };
  Index tasks(const Map& out) const { return out.batch * per_image * slabs; }
  Task task(const Map& out, Index i) const {
    const Index channel = i % slabs * kSlabChannels;
    return {i / slabs / per_image, channel, std::min(kSlabChannels, out.channels - channel),
            Range(out.height, per_image, i / slabs % per_image)};
  }
};

// Stages `rows` × `columns` pixels from (top, left) on. With `spread` 1, the map's pixels lie two
// apart with zeros between them, which makes the gradient of stride 2 a stride-1 stencil.
template <class T>
void stage(const Map map, const Bands::Task& task, Index top, Index left, Index rows, Index columns,
           int spread, Vec* planes, Index plane) {
  for (Index y = top; y < top + rows; ++y)
    for (Index x = left; x < left + columns; ++x, ++planes) {
      const bool inside = (y | x) >= 0 && !((y | x) & spread) && y >> spread < map.height &&
                          x >> spread < map.width;
      if (inside) {
        const T* from = map.at<T>(task.image, y >> spread, x >> spread) + task.channel;
        Vec* to = planes;
        for_each_vector(task.channels, [&](Index c, int count) AGRIKERN_LAMBDA {
          *to = load(from + c, count), to += plane;
        });
      } else {
        for (Index v = 0; v * kLanes < task.channels; ++v) planes[v * plane] = Vec{};
      }
    }
}

// One row of outputs for one vector of channels. `z` has kSlabChannels floats per pixel. Meanwhile
// it fetches one line per pixel, from `ahead` on.
template <int Size, int Stride>
void correlate(const Vec* in, Index columns, const Vec* taps, Index width, float* z,
               const char* ahead, Index ahead_step) {
  for (Index x = 0; x < width; x += kStrip, in += kStrip * Stride, z += kStrip * kSlabChannels) {
    AGRIKERN_UNROLL
    for (int s = 0; s < kStrip; ++s, ahead += ahead_step) __builtin_prefetch(ahead, 1, 2);
    Vec sums[kStrip] = {};
#pragma GCC unroll 1
    for (int i = 0; i < Size; ++i) {
      const Vec* row = opaque(in + i * columns);
      Vec weights[Size];
      AGRIKERN_UNROLL
      for (int j = 0; j < Size; ++j) weights[j] = taps[i * Size + j];
#pragma GCC unroll 32
      for (int column = 0; column < (kStrip - 1) * Stride + Size; ++column) {
        const Vec value = row[column];
        AGRIKERN_UNROLL
        for (int s = 0; s < kStrip; ++s)
          if (const int j = column - s * Stride; j >= 0 && j < Size)
            multiply_add(sums[s], value, weights[j]);
      }
    }
    AGRIKERN_UNROLL
    for (int s = 0; s < kStrip; ++s) store(z + s * kSlabChannels, sums[s]);
  }
}

// taps[i][j] = Σ grad[y][x] · in[y·Stride + i][x·Stride + j], over an even `width`.
template <int Size, int Stride>
void tap_gradients(const Vec* in, Index columns, const Vec* grad, Index rows, Index width,
                   Vec* taps) {
  for (int i = 0; i < Size; ++i) {
    Vec even[Size] = {}, odd[Size] = {};  // two chains per tap hide the FMA's latency
    for (Index y = 0; y < rows; ++y) {
      const Vec *row = in + (y * Stride + i) * columns, *g = grad + y * width;
      for (Index x = 0; x < width; x += 2, row = opaque(row + 2 * Stride)) {
        AGRIKERN_UNROLL
        for (int j = 0; j < Size; ++j)
          even[j] += g[x] * row[j], odd[j] += g[x + 1] * row[j + Stride];
      }
    }
    for (int j = 0; j < Size; ++j) taps[i * Size + j] = even[j] + odd[j];
  }
}

constexpr std::array kCorrelate{correlate<3, 1>, correlate<3, 2>, correlate<5, 1>,
                                correlate<5, 2>, correlate<7, 1>, correlate<7, 2>};
constexpr std::array kTapGradients{tap_gradients<3, 1>, tap_gradients<3, 2>, tap_gradients<5, 1>,
                                   tap_gradients<5, 2>, tap_gradients<7, 1>, tap_gradients<7, 2>};
constexpr Index variant(Index size, Index stride) { return size - 3 + stride - 1; }

}  // namespace

void depthwise_forward(Team& team, Map x, Stencil stencil, bool transposed, EpilogueArgs args,
                       Map residual, Map out, Map copy_residual, Map copy) {
  const Index size = stencil.size, area = size * size, stride = transposed ? 1 : stencil.stride;
  const Bands bands(team, out, size, stride);
  Vec* taps = team.take<Vec>(ceil_div(x.channels, kLanes) * area);
  const auto staged = team.take_each<Vec>(kSlabChannels / kLanes * bands.plane);
  const auto sums = team.take_each(round_up(out.width, kStrip) * kSlabChannels);
  for_each_vector(x.channels, [&](Index c, int channels) {
    for_each_vector(area, [&](Index first, int count) {
      transpose(stencil.weight + c * area + first, area, channels, count, [&](int j, Vec v) {
        taps[c / kLanes * area + (transposed ? area - 1 - first - j : first + j)] = v;
      });
    });
  });

  with_dtype(x.dtype, [&](auto zero) {
    using T = decltype(zero);
    with_epilogue(team, args, x.channels, [&](auto epilogue) {
      team.run(bands.tasks(out), [&](Index index, Index worker) {
        const Bands::Task task = bands.task(out, index);
        stage<T>(x, task, task.rows.begin * stride - size / 2, -(size / 2),
                 (task.rows.size() - 1) * stride + size, bands.columns,
                 transposed && stencil.stride == 2, staged[worker], bands.plane);
        for (Index y = 0; y < task.rows.size(); ++y) {
          const Vec* row = staged[worker] + y * stride * bands.columns;
          const Index first = (task.image * out.height + task.rows.begin + y) * out.width;
          for (Index v = 0; v * kLanes < task.channels; ++v) {
            const Map& written = copy && v % 2 ? copy : out;
            kCorrelate[variant(size, stride)](
                row + v * bands.plane, bands.columns, taps + (task.channel / kLanes + v) * area,
                out.width, sums[worker] + v * kLanes,
                reinterpret_cast<const char*>(written.at<T>(first) + task.channel + v * kLanes),
                written.stride * sizeof(T));
          }
          epilogue.template apply<T>(sums[worker], kSlabChannels, residual, out, {first, out.width},
                                     task.channel, task.channels);
          for (Index p = first; copy && p < first + out.width; ++p) {
            const T* from = x.at<T>(p) + task.channel;
            const T* add = copy_residual ? copy_residual.at<T>(p) + task.channel : nullptr;
            T* to = copy.at<T>(p) + task.channel;
            for_each_quad(task.channels, [&](Index c, auto count) AGRIKERN_LAMBDA {
              store(to + c,
                    add ? load(from + c, count) + load(add + c, count) : load(from + c, count),
                    count);
            });
          }
        }
      });
    });
  });
}

void depthwise_weight_gradient(Team& team, Map grad, Map x, Stencil stencil, float* grad_weight) {
  const Index size = stencil.size, area = size * size, stride = stencil.stride;
  constexpr Index kVectors = kSlabChannels / kLanes;
  const Bands bands(team, grad, size, stride);
  const Index width = round_up(grad.width, 2), grad_plane = bands.rows * width | 1,
              tasks = bands.tasks(grad);
  const auto inputs = team.take_each<Vec>(kVectors * bands.plane),
             grads = team.take_each<Vec>(kVectors * grad_plane);
  Vec* partial = team.take<Vec>(tasks * kVectors * area);

  with_dtype(x.dtype, [&](auto zero) {
    using T = decltype(zero);
    team.run(tasks, [&](Index index, Index worker) {
      const Bands::Task task = bands.task(grad, index);
      const Index rows = task.rows.size();
      stage<T>(x, task, task.rows.begin * stride - size / 2, -(size / 2),
               (rows - 1) * stride + size, bands.columns, 0, inputs[worker], bands.plane);
      stage<T>(grad, task, task.rows.begin, 0, rows, width, 0, grads[worker], grad_plane);
      for (Index v = 0; v * kLanes < task.channels; ++v)
        kTapGradients[variant(size, stride)](inputs[worker] + v * bands.plane, bands.columns,
                                             grads[worker] + v * grad_plane, rows, width,
                                             partial + (index * kVectors + v) * area);
    });
  });
  for_each_vector(x.channels, [&](Index c, int count) {
    for (Index tap = 0; tap < area; ++tap) {
      Vec sum{};
      for (Index band = 0; band < tasks / bands.slabs; ++band)
        sum += partial[(band * bands.slabs * kVectors + c / kLanes) * area + tap];
      for (int lane = 0; lane < count; ++lane) grad_weight[(c + lane) * area + tap] = sum[lane];
    }
  });
}

}  // namespace agrikern
