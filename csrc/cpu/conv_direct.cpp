// Convolution as a GEMM over blocks of pixels. It reads its sources in place, unless they are bf16
// that must be widened, or the map is narrow, or the filter large. It then first gathers the
// block's patches into scratch that stays in L2. Sums are always fp32.
#include "conv.h"

namespace agrikern {
namespace {

// May write up to a vector past the end, which the next copy overwrites or the row's padding takes.
// Reads whole vectors, which is faster, wherever that stays below `limit`.
template <class T>
AGRIKERN_INLINE void copy(const T* from, Index size, const T* limit, float* to) {
  if (limit - from >= size + kLanes)
    for (Index i = 0; i < size; i += kLanes) store(opaque(to + i), load(from + i));
  else
    for_each_vector(size, [&](Index i, int count) { store(to + i, load(from + i, count)); });
}

void widen(const Map map, Range pixels, float* rows, Index row_stride) {
  const BFloat16* limit = map.at<BFloat16>(map.pixels() - 1) + map.channels;
  for (Index p = pixels.begin; p < pixels.end; ++p, rows += row_stride)
    copy(map.at<BFloat16>(p), map.channels, limit, rows);
}

// The fp32 sums of some pixels, for the channels [first, first + channels).
struct Block {
  Range pixels;
  Index first, channels;
  float* sums;
  Index stride;
};

// The GEMM of the fine or of the upsampled sources, over the pixels of `out`.
class Pass {
 public:
  Pass(Team& team, const Conv& conv, bool upsampled, const Map& out)
      : conv_(conv),
        upsampled_(upsampled),
        out_(out),
        depth_(conv.filter.depth()),
        pointwise_(is_pointwise({conv.filter.height, conv.filter.width}, conv.geometry)),
        in_place_(conv.sources[0].map.dtype == DType::kFloat32 &&
                  (pointwise_ || (out.width >= kWideMap && filter_stays_in_l2()))),
        grid_(out.pixels(), max_rows(), conv.panels(), team.threads),
        patches_(team.take_each(in_place_ ? 0 : grid_.block_rows() * (depth_ + kLineFloats))),
        sums_(team.take_each(out.dtype == DType::kFloat32 ? 0 : grid_.block_rows() * out.channels)),
        operands_(team.take_each<Columns>(conv.sources.size() * conv.filter.taps())) {}

  // For each Block, calls `before`, multiplies, and calls `after`. `before` returns true if it
  // wrote values for the product to be added to. An fp32 `out` holds the sums itself.
  template <class Before, class After>
  void run(Team& team, Before before, After after) const {
    team.run(grid_.tasks(), [&](Index task, Index worker) {
      const Range pixels = grid_.rows(task), panels = grid_.panels(task);
      const Index first = panels.begin * kPanel;
      const Index channels = std::min(panels.end * kPanel, out_.channels) - first;
      const Block block =
          out_.dtype == DType::kFloat32
              ? Block{pixels, first, channels, out_.at(pixels.begin) + first, out_.stride}
              : Block{pixels, first, channels, sums_[worker], channels};
      const bool accumulate = before(block);
      if (in_place_ && !pointwise_)
        multiply_patches(block, panels, operands_[worker]);
      else
        multiply_block(block, panels, accumulate,
                       task + 1 < grid_.tasks() ? grid_.rows(task + 1).begin : -1, worker);
      after(block);
    });
  }

 private:
  // Read in place, a pixel at the left or right edge is a product of its own, which costs as much
  // as up to eight others, and far more if it must fetch the filter.
  static constexpr Index kWideMap = 40;

  bool filter_stays_in_l2() const { return 4 * depth_ * out_.channels <= machine.l2_bytes / 2; }

  // A block's input and output, and the next block's input, take half of L2. Panels of the filter
  // pass through the rest. The count suits tiles of every height.
  Index max_rows() const {
    const Index fitting = machine.l2_bytes / 2 / (4 * (2 * depth_ + out_.channels));
    return std::clamp<Index>(fitting / 24, 2, 32) * 24;
  }

  // Along a row of the output, patches lie evenly spaced in the map. So the taps that are inside it
  // are parts of A, and those that adjoin are one part.
  void multiply_patches(const Block& block, Range panels, Columns* a) const {
    const Map& map = conv_.sources[0].map;
    const auto [stride, padding, dilation] = conv_.geometry;
    const Index reach = (conv_.filter.width - 1) * dilation[1];
    const Index row_stride = stride[1] * map.stride;
    for (Index pixel = block.pixels.begin, count; pixel < block.pixels.end; pixel += count) {
      const Index line = pixel / out_.width, x = pixel % out_.width, image = line / out_.height;
      const Index top = line % out_.height * stride[0] - padding[0];
      const Index left = x * stride[1] - padding[1];
      const Index inside = left < 0 ? 0 : ceil_div(map.width - reach - left, stride[1]);
      count = std::clamp<Index>(inside, 1, std::min(out_.width - x, block.pixels.end - pixel));

      Index parts = 0, skip = 0;
      for (Index i = 0; i < conv_.filter.height; ++i)
        for (Index j = 0; j < conv_.filter.width; ++j) {
          const Index row = top + i * dilation[0], column = left + j * dilation[1];
          if (row < 0 || row >= map.height || column < 0 || column >= map.width) {
            skip += map.channels;
            continue;
          }
          const float* tap = map.at(image, row, column);
          if (parts && !skip && a[parts - 1].data + a[parts - 1].depth == tap)
            a[parts - 1].depth += map.channels;
          else
            a[parts++] = {tap, row_stride, map.channels, std::exchange(skip, 0)};
        }
      float* sums = block.sums + (pixel - block.pixels.begin) * block.stride;
      for (Index panel = panels.begin; panel < panels.end; ++panel, sums += kPanel) {
        const Product product{
            a, parts, conv_.panel(panel), sums, block.stride, count, conv_.columns(panel), false};
        conv_.pairs ? multiply_pairs(product) : multiply(product);
      }
    }
  }

  void multiply_block(const Block& block, Range panels, bool accumulate, Index next_pixel,
                      Index worker) const {
    const Range pixels = block.pixels;
    const Index patch_stride = depth_ + kLineFloats;
    Columns* a = operands_[worker];
    float* patch = patches_[worker];
    Index parts = 0, skip = 0;
    if (!pointwise_) {
      gather(conv_.sources[0].map, {conv_.filter.height, conv_.filter.width}, conv_.geometry, out_,
             pixels.begin, pixels.size(), patch, patch_stride);
      a[parts++] = {patch, patch_stride, depth_};
    } else {
      for (const auto& [map, upsample] : conv_.sources) {
        if (upsample != upsampled_) {
          skip += map.channels;
        } else if (in_place_) {
          a[parts++] = {map.at(pixels.begin), map.stride, map.channels, std::exchange(skip, 0)};
        } else {
          widen(map, pixels, patch, patch_stride);
          a[parts++] = {patch, patch_stride, map.channels, std::exchange(skip, 0)};
          patch += map.channels;
        }
      }
    }
    // A small filter stays in L2, so the prefetches go to the next block's input instead.
    const bool fetch_input = in_place_ && next_pixel > pixels.begin && filter_stays_in_l2();
    for (Index i = 0; parts && i < panels.size(); ++i) {
      const Index panel = panels.begin + i;
      Product product{a,
                      parts,
                      conv_.panel(panel),
                      block.sums + i * kPanel,
                      block.stride,
                      pixels.size(),
                      conv_.columns(panel),
                      accumulate,
                      conv_.panel(panels.begin + (i + 1) % panels.size()),
                      depth_ * kPanel};
      if (fetch_input) {
        const Columns& part = a[i % parts];
        const Range share(pixels.size(), ceil_div(panels.size() - i % parts, parts), i / parts);
        product.upcoming = part.data + (next_pixel - pixels.begin + share.begin) * part.row_stride;
        product.upcoming_floats = share.size() * part.row_stride;
      }
      conv_.pairs ? multiply_pairs(product) : multiply(product);
    }
  }

  const Conv& conv_;
  bool upsampled_;
  Map out_;
  Index depth_;
  bool pointwise_, in_place_;
  Grid grid_;
  Team::PerWorker<float> patches_, sums_;
  Team::PerWorker<Columns> operands_;
};

template <class T>
void gather_from(const Map map, Pair kernel, const Geometry& geometry, const Map& out, Index first,
                 Index count, float* rows, Index row_stride) {
  const auto [stride, padding, dilation] = geometry;
  const Index taps_y = kernel[0], taps_x = kernel[1], channels = map.channels;
  const Index out_height = out.height, out_width = out.width;
  const Index height = map.height, width = map.width;
  const bool taps_adjoin = map.stride == channels && dilation[1] == 1;
  const Index run = taps_x * channels, down = dilation[0] * width * map.stride;
  const T* limit = map.at<T>(map.pixels() - 1) + channels;

  Index x = first % out_width, y = first / out_width % out_height;
  Index image = first / out_width / out_height;
  for (Index p = 0; p < count; ++p) {
    const Index top = y * stride[0] - padding[0], left = x * stride[1] - padding[1];
    const bool one_run = taps_adjoin && left >= 0 && left + taps_x <= width;
    float* to = rows + p * row_stride;
    // Nearly every patch of a stem is inside the image, with rows of a few vectors.
    const bool is_inside =
        one_run && top >= 0 && top + taps_y * dilation[0] < height && down >= kLanes;
    if (is_inside) {
      const T* from = map.at<T>(image, top, left);
      for (Index i = 0; i < taps_y; ++i, to += run, from += down)
        for (Index c = 0; c < run; c += kLanes) store(opaque(to + c), load(from + c));
    }
    for (Index i = 0; i < taps_y && !is_inside; ++i, to += taps_x * channels) {
      const Index row = top + i * dilation[0];
      if (row < 0 || row >= height) {
        std::fill_n(to, taps_x * channels, 0.f);
      } else if (one_run) {
        copy(map.at<T>(image, row, left), taps_x * channels, limit, to);
      } else {
        for (Index j = 0; j < taps_x; ++j) {
          const Index column = left + j * dilation[1];
          if (column < 0 || column >= width)
            std::fill_n(to + j * channels, channels, 0.f);
          else
            copy(map.at<T>(image, row, column), channels, limit, to + j * channels);
        }
      }
    }
    if (++x == out_width) {
      x = 0;
      if (++y == out_height) y = 0, ++image;
    }
  }
}

}  // namespace

void gather(const Map& x, Pair kernel, const Geometry& geometry, const Map& out, Index first,
            Index count, float* rows, Index row_stride) {
  with_dtype(x.dtype, [&](auto zero) {
    gather_from<decltype(zero)>(x, kernel, geometry, out, first, count, rows, row_stride);
  });
}

void direct_conv(Team& team, const Conv& conv) {
  const Map out = conv.out;
  const Pass fine(team, conv, false, out);
  // A 1×1 conv commutes with upsampling, so those sources' share costs a quarter.
  Map coarse{nullptr,        DType::kFloat32, out.batch,   out.channels,
             out.height / 2, out.width / 2,   out.channels};
  if (std::any_of(conv.sources.begin(), conv.sources.end(), [](auto& s) { return s.upsample; })) {
    coarse.data = team.take(coarse.pixels() * coarse.stride);
    Pass(team, conv, true, coarse)
        .run(
            team, [](const Block&) { return false; }, [](const Block&) {});
  }
  const auto start = [=](const Block& block) {
    float* to = block.sums;
    for (Index p = block.pixels.begin; coarse && p < block.pixels.end; ++p, to += block.stride)
      std::copy_n(coarse.at(p / out.width / 2 * coarse.width + p % out.width / 2) + block.first,
                  block.channels, to);
    return bool(coarse);
  };
  const bool sums_are_final =
      out.dtype == DType::kFloat32 && conv.epilogue.is_identity() && !conv.residual;
  with_epilogue(team, conv.epilogue, out.channels, [&](auto epilogue) {
    fine.run(team, start, [&](const Block& block) {
      if (sums_are_final) return;
      epilogue.finish_sums(block.sums, block.stride, conv.residual, out,
                           {block.pixels.begin, block.pixels.size()}, block.first, block.channels);
    });
  });
}

}  // namespace agrikern
