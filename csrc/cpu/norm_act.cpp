// Batch normalisation with its activation and residual. Backward recomputes both from z.
#include "kernels.h"

namespace agrikern {
namespace {

// Sums run in fp32 over a chunk of this many pixels, and in fp64 across chunks.
constexpr Index kChunk = 32;

// Two sums per channel over all pixels, as [2][padded channels]. For each chunk,
// add(first pixel, end, channel, count, totals of the channel, pitch) adds to its task's totals,
// and tasks are added in order, so the result does not depend on timing.
template <class Add>
const double* reduce(Team& team, const Map& map, Add add) {
  const Index pitch = round_up(map.channels, kLanes), pixels = map.pixels();
  const Index tasks = team.tasks_for(pixels, map.channels);
  double* totals = team.take<double>(tasks * 2 * pitch);
  team.run(tasks, [=](Index task, Index) {
    double* mine = totals + task * 2 * pitch;
    std::fill_n(mine, 2 * pitch, 0.);
    const Range range(pixels, tasks, task);
    for (Index p = range.begin; p < range.end; p += kChunk)
      for_each_quad(map.channels, [&](Index c, auto count) AGRIKERN_LAMBDA {
        add(p, std::min(p + kChunk, range.end), c, count, mine + c, pitch);
      });
  });
  for (Index task = 1; task < tasks; ++task)
    for (Index i = 0; i < 2 * pitch; ++i) totals[i] += totals[task * 2 * pitch + i];
  return totals;
}

// A Vec or a Quad, lane by lane.
template <class V>
AGRIKERN_INLINE auto lanes_of(const V& v) {
  std::array<float, sizeof(V) / sizeof(float)> lanes;
  std::memcpy(lanes.data(), &v, sizeof v);
  return lanes;
}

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
template <class T, class Act>
void backward(Team& team, const Map grad, const Map z, const EpilogueArgs& args,
              const Epilogue<Act> epilogue, bool batch_statistics, const Map grad_z, float* sums) {
  const Index channels = z.channels, pitch = round_up(channels, kLanes);
  float* mean_g = team.take(2 * pitch);
  float* slope = mean_g + pitch;
  std::fill_n(mean_g, 2 * pitch, 0.f);

  // In fp32 the first pass leaves g in grad_z, which spares the second its exponentials.
  constexpr bool kKeepsG = std::is_same_v<T, float>;
  const auto read = [=](Index p, Index c, auto count) AGRIKERN_LAMBDA {
    const auto value = load(z.at<T>(p) + c, count);
    const auto g =
        epilogue.act.backward(epilogue.affine(value, c, count), load(grad.at<T>(p) + c, count));
    return std::pair(g, epilogue.centered(value, c, count));
  };
  const double* totals = reduce(
      team, z,
      [=](Index begin, Index end, Index c, auto count, double* total, Index) AGRIKERN_LAMBDA {
        decltype(load(mean_g, count)) sum{}, moment{};
        for (Index p = begin; p < end; ++p) {
          const auto [g, centered] = read(p, c, count);
          if constexpr (kKeepsG) store(grad_z.at<T>(p) + c, g, count);
          sum = sum + g;
          moment = moment + g * centered;
        }
        const auto moments = lanes_of(moment), plain = lanes_of(sum);
        for (size_t i = 0; i < plain.size(); ++i)
          total[i] += moments[i], total[pitch + i] += plain[i];
      });
  for (Index c = 0; c < channels; ++c) {
    sums[c] = totals[c] * args.rstd(c);
    sums[channels + c] = totals[pitch + c];
    if (batch_statistics) {
      mean_g[c] = totals[pitch + c] / z.pixels();
      slope[c] = double(sums[c]) * args.rstd(c) / z.pixels();
    }
  }
  team.split(z.pixels(), channels, [=](Range range) {
    for (Index p = range.begin; p < range.end; ++p)
      for_each_quad(channels, [&](Index c, auto count) AGRIKERN_LAMBDA {
        const auto [g, centered] =
            kKeepsG ? std::pair(load(grad_z.at<T>(p) + c, count),
                                epilogue.centered(load(z.at<T>(p) + c, count), c, count))
                    : read(p, c, count);
        const auto dz = load(epilogue.scale + c, count) *
                        (g - load(mean_g + c, count) - centered * load(slope + c, count));
        store(grad_z.at<T>(p) + c, dz, count);
      });
  });
}

}  // namespace

void batch_statistics(Team& team, Map z, float* statistics) {
  with_dtype(z.dtype, [&](auto zero) { statistics_of<decltype(zero)>(team, z, statistics); });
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
                       Map grad_z, float* sums) {
  with_dtype(z.dtype, [&](auto zero) {
    with_epilogue(team, args, z.channels, [&](auto epilogue) {
      backward<decltype(zero)>(team, grad, z, args, epilogue, batch_statistics, grad_z, sums);
    });
  });
}

}  // namespace agrikern
