// Convolution as a GEMM over blocks of pixels. A 1×1 conv reads its sources in place; any other
// first gathers the block's patches into scratch that stays in L2.
#include "conv.h"

namespace agrikern {
namespace {

// May write up to a vector past the end, which the next copy overwrites or the row's padding takes.
// Reads whole vectors, which is faster, wherever that stays below `limit`.
AGRIKERN_INLINE void copy(const float* from, Index size, const float* limit, float* to) {
  if (limit - from >= size + kLanes)
    for (Index i = 0; i < size; i += kLanes) store(opaque(to + i), load(from + i));
  else
    std::copy_n(from, size, to);
}

// The GEMM of the fine or of the upsampled sources, over the pixels of `out`.
class Pass {
 public:
  Pass(Team& team, const Conv& conv, bool upsampled, const Map& out)
      : conv_(conv),
        upsampled_(upsampled),
        out_(out),
        depth_(conv.filter.depth()),
        pointwise_(is_pointwise({conv.filter.height, conv.filter.width}, conv.geometry)),
        grid_(out.pixels(), max_rows(), conv.panels(), team.threads),
        patches_(team.take_each(pointwise_ ? 0 : grid_.block_rows() * (depth_ + kLineFloats))),
        operands_(team.take_each<Columns>(conv.sources.size())) {}

  // For each block, calls before(pixels, first channel, channels), multiplies, and calls `after`
  // likewise. `before` returns true if it wrote values for the product to be added to.
  template <class Before, class After>
  void run(Team& team, Before before, After after) const {
    // A worker takes several blocks in a row, so that it knows which input to fetch next.
    const Index run = std::clamp<Index>(grid_.tasks() / (8 * team.threads), 1, 8);
    team.run(ceil_div(grid_.tasks(), run), [&](Index index, Index worker) {
      const Index end = std::min((index + 1) * run, grid_.tasks());
      for (Index task = index * run; task < end; ++task) {
        const Range pixels = grid_.rows(task), panels = grid_.panels(task);
        const Index first = panels.begin * kPanel;
        const Index channels = std::min(panels.end * kPanel, out_.channels) - first;
        const bool accumulate = before(pixels, first, channels);
        multiply_block(pixels, panels, accumulate, task + 1 < end ? grid_.rows(task + 1).begin : -1,
                       worker);
        after(pixels, first, channels);
      }
    });
  }

 private:
  // A block's input and output, and the next block's input, take half of L2. Panels of the filter
  // pass through the rest.
  Index max_rows() const {
    const Index fitting = machine.l2_bytes / 2 / (4 * (2 * depth_ + out_.channels));
    return std::clamp<Index>(fitting / kTileRows, 8, 32) * kTileRows;
  }

  void multiply_block(Range pixels, Range panels, bool accumulate, Index next_pixel,
                      Index worker) const {
    Columns* a = operands_[worker];
    Index parts = 0, skip = 0;
    if (!pointwise_) {
      gather(conv_.sources[0].map, {conv_.filter.height, conv_.filter.width}, conv_.geometry, out_,
             pixels.begin, pixels.size(), patches_[worker], depth_ + kLineFloats);
      a[parts++] = {patches_[worker], depth_ + kLineFloats, depth_};
    } else {
      for (const auto& [map, upsample] : conv_.sources)
        if (upsample == upsampled_)
          a[parts++] = {map.at(pixels.begin), map.stride, map.channels, std::exchange(skip, 0)};
        else
          skip += map.channels;
    }
    // A small filter stays in L2, so the prefetches go to the next block's input instead.
    const bool fetch_input = pointwise_ && next_pixel > pixels.begin &&
                             4 * depth_ * out_.channels <= machine.l2_bytes / 2;
    for (Index i = 0; parts && i < panels.size(); ++i) {
      const Index panel = panels.begin + i;
      Product product{a,
                      parts,
                      conv_.panel(panel),
                      out_.at(pixels.begin) + panel * kPanel,
                      out_.stride,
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
      multiply(product);
    }
  }

  const Conv& conv_;
  bool upsampled_;
  Map out_;
  Index depth_;
  bool pointwise_;
  Grid grid_;
  Team::PerWorker<float> patches_;
  Team::PerWorker<Columns> operands_;
};

}  // namespace

void gather(const Map& input, Pair kernel, const Geometry& geometry, const Map& out, Index first,
            Index count, float* rows, Index row_stride) {
  const Map map = input;
  const auto [stride, padding, dilation] = geometry;
  const Index taps_y = kernel[0], taps_x = kernel[1], channels = map.channels;
  const Index out_height = out.height, out_width = out.width;
  const Index height = map.height, width = map.width;
  const bool taps_adjoin = map.stride == channels && dilation[1] == 1;
  const Index run = taps_x * channels, down = dilation[0] * width * map.stride;
  const float* limit = map.at(map.pixels() - 1) + channels;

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
      const float* from = map.at(image, top, left);
      for (Index i = 0; i < taps_y; ++i, to += run, from += down)
        for (Index c = 0; c < run; c += kLanes) store(opaque(to + c), load(from + c));
    }
    for (Index i = 0; i < taps_y && !is_inside; ++i, to += taps_x * channels) {
      const Index row = top + i * dilation[0];
      if (row < 0 || row >= height) {
        std::fill_n(to, taps_x * channels, 0.f);
      } else if (one_run) {
        copy(map.at(image, row, left), taps_x * channels, limit, to);
      } else {
        for (Index j = 0; j < taps_x; ++j) {
          const Index column = left + j * dilation[1];
          if (column < 0 || column >= width)
            std::fill_n(to + j * channels, channels, 0.f);
          else
            copy(map.at(image, row, column), channels, limit, to + j * channels);
        }
      }
    }
    if (++x == out_width) {
      x = 0;
      if (++y == out_height) y = 0, ++image;
    }
  }
}

void direct_conv(Team& team, const Conv& conv) {
  const Map out = conv.out;
  const Pass fine(team, conv, false, out);
  // A 1×1 conv commutes with upsampling, so those sources' share costs a quarter.
  Map coarse{nullptr,        out.dtype,     out.batch,   out.channels,
             out.height / 2, out.width / 2, out.channels};
  if (std::any_of(conv.sources.begin(), conv.sources.end(), [](auto& s) { return s.upsample; })) {
    coarse.data = team.take(coarse.pixels() * coarse.stride);
    Pass(team, conv, true, coarse)
        .run(team, [](Range, Index, Index) { return false; }, [](Range, Index, Index) {});
  }
  const auto start = [=](Range pixels, Index first, Index channels) {
    for (Index p = pixels.begin; coarse && p < pixels.end; ++p)
      std::copy_n(coarse.at(p / out.width / 2 * coarse.width + p % out.width / 2) + first, channels,
                  out.at(p) + first);
    return bool(coarse);
  };
  with_epilogue(team, conv.epilogue, out.channels, [&](auto epilogue) {
    fine.run(team, start, [&](Range pixels, Index first, Index channels) {
      epilogue.template apply<float>(out.at(pixels.begin) + first, out.stride, conv.residual, out,
                                     {pixels.begin, pixels.size()}, first, channels);
    });
  });
}

}  // namespace agrikern
