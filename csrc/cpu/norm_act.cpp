// Batch normalisation with its activation and residual. Backward recomputes both from z.
#include "reduce.h"

namespace agrikern {
namespace {

template <class T>
void statistics_of(Team& team, const Map z, float* statistics) {
  // Squares are taken about a value of the chunk, so a large mean does not cancel the variance.
  // The totals are about the map's first pixel, in fp64.
  const double* totals = reduce(
      team, z,
      [=](Index begin, Index end, Index c, auto count, double* total, Index pitch) AGRIKERN_LAMBDA {
        const auto pivot = load(z.at<T>(begin) + c, count);
        std::decay_t<decltype(pivot)> sum{}, squares{};
        for (Index p = begin + 1; p < end; ++p) {
          const auto d = load(z.at<T>(p) + c, count) - pivot;
          sum = sum + d;
          squares = squares + d * d;
        }
        const auto origins = lanes_of(load(z.at<T>(0) + c, count)), pivots = lanes_of(pivot);
        const auto sums = lanes_of(sum), square_sums = lanes_of(squares);
        const double n = end - begin;
        for (size_t i = 0; i < sums.size(); ++i) {
          const double offset = double(pivots[i]) - origins[i];
          total[i] += sums[i] + n * offset;
          total[pitch + i] += square_sums[i] + offset * (2. * sums[i] + n * offset);
        }
      });
  const Index channels = z.channels, pitch = round_up(channels, kLanes);
  const double n = z.pixels();
  for (Index c = 0; c < channels; ++c) {
    const double offset = totals[c] / n;
    const double var = std::max(totals[pitch + c] / n - offset * offset, 0.);
    statistics[c] = load(z.at<T>(0) + c, 1)[0] + offset;
    statistics[channels + c] = var;
    statistics[2 * channels + c] = var * n / (n - 1);
  }
}

// With u the activation's input, g = grad · act′(u) and ẑ = (z − mean) · rstd:
//   dβ = Σg,  dγ = Σg·ẑ,  dz = γ·rstd·(g − dβ/n − ẑ·dγ/n).
// The last two terms come from the batch statistics, and vanish with running ones.
// NAM's z · σ(u) has g = grad · z · σ′(u), and adds grad · σ(u) to dz.
template <class T, bool Gated, class Act>
void backward(Team& team, const Map grad, const Map z, const EpilogueArgs& args,
              const Epilogue<Act> epilogue, bool batch_statistics, const Map grad_z, float* sums) {
  const Index channels = z.channels, pitch = round_up(channels, kLanes);
  float* mean_g = team.take(2 * pitch);
  float* slope = mean_g + pitch;
  std::fill_n(mean_g, 2 * pitch, 0.f);

  // In fp32 the first pass leaves g in grad_z, which spares the second its exponentials.
  constexpr bool kKeepsG = std::is_same_v<T, float> && !Gated;
  const auto read = [=](Index p, Index c, auto count) AGRIKERN_LAMBDA {
    const auto value = load(z.at<T>(p) + c, count);
    const auto u = epilogue.affine(value, c, count), upstream = load(grad.at<T>(p) + c, count);
    const auto centered = epilogue.centered(value, c, count);
    if constexpr (Gated) {
      const auto s = sigmoid(u);
      return std::array{upstream * value * s * (1.f - s), centered, upstream * s};
    } else {
      return std::array{epilogue.act.backward(u, upstream), centered, decltype(u){}};
    }
  };
  const double* totals = reduce(
      team, z,
      [=](Index begin, Index end, Index c, auto count, double* total, Index) AGRIKERN_LAMBDA {
        decltype(load(mean_g, count)) sum{}, moment{};
        for (Index p = begin; p < end; ++p) {
          const auto [g, centered, direct] = read(p, c, count);
          if constexpr (kKeepsG) store(grad_z.at<T>(p) + c, g, count);
          sum = sum + g;
          moment = moment + g * centered;
        }
        add_totals(moment, sum, total, pitch);
      });
  for (Index c = 0; c < channels; ++c) {
    sums[c] = totals[c] * args.rstd(c);
    sums[channels + c] = totals[pitch + c];
    if (batch_statistics) {
      mean_g[c] = totals[pitch + c] / z.pixels();
      // Its rounding adds up over all pixels in the gradient of an earlier norm's γ.
      slope[c] = totals[c] / ((double(args.var[c]) + args.eps) * z.pixels());
    }
  }
  team.split(z.pixels(), channels, [=](Range range) {
    for (Index p = range.begin; p < range.end; ++p)
      for_each_quad(channels, [&](Index c, auto count) AGRIKERN_LAMBDA {
        const auto value = load(z.at<T>(p) + c, count);
        const auto [g, centered, direct] =
            kKeepsG ? std::array{load(grad_z.at<T>(p) + c, count),
                                 epilogue.centered(value, c, count), decltype(value){}}
                    : read(p, c, count);
        const auto dz = load(epilogue.scale + c, count) *
                        (g - load(mean_g + c, count) - centered * load(slope + c, count));
        store(grad_z.at<T>(p) + c, Gated ? dz + direct : dz, count);
      });
  });
}

}  // namespace

void batch_statistics(Team& team, Map z, float* statistics, Tracking tracking) {
  with_dtype(z.dtype, [&](auto zero) { statistics_of<decltype(zero)>(team, z, statistics); });
  if (!tracking.mean) return;
  const float kept = 1 - tracking.momentum;
  for (Index c = 0; c < z.channels; ++c) {
    tracking.mean[c] = kept * tracking.mean[c] + tracking.momentum * statistics[c];
    tracking.var[c] = kept * tracking.var[c] + tracking.momentum * statistics[2 * z.channels + c];
  }
  ++*tracking.batches;
}

void norm_act_forward(Team& team, Map z, EpilogueArgs args, Map residual, Map out) {
  with_dtype(z.dtype, [&](auto zero) {
    with_epilogue(team, args, z.channels, [&](auto epilogue) {
      team.split(z.pixels(), z.channels, [&](Range range) {
        using T = decltype(zero);
        epilogue.template apply<T>(z.at<T>(range.begin), z.stride, residual, out,
                                   {range.begin, range.size()}, 0, z.channels);
      });
    });
  });
}

void norm_act_backward(Team& team, Map grad, Map z, EpilogueArgs args, bool batch_statistics,
                       bool gated, Map grad_z, float* sums) {
  with_dtype(z.dtype, [&](auto zero) {
    with_epilogue(team, args, z.channels, [&](auto epilogue) {
      using T = decltype(zero);
      if constexpr (std::is_same_v<decltype(epilogue.act), Identity>)
        if (gated)
          return backward<T, true>(team, grad, z, args, epilogue, batch_statistics, grad_z, sums);
      backward<T, false>(team, grad, z, args, epilogue, batch_statistics, grad_z, sums);
    });
  });
}

void nam_forward_nchw(Team& team, Nchw x, const float* gate, Nchw out) {
  for_each_plane(team, x, [=](auto zero, Index plane, Index) {
    using T = decltype(zero);
    const float* column = gate + plane % x.channels;
    const float center = column[0], scale = column[x.channels], shift = column[2 * x.channels];
    transform(x.plane<T>(plane), x.area(), out.plane<T>(plane),
              [=](auto value) AGRIKERN_LAMBDA { return nam_gated(value, center, scale, shift); });
  });
}

}  // namespace agrikern
