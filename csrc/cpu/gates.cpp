// CBAM and SE: y = s · a · x, with a per channel and s per pixel. a · x is never stored.
#include "gates.h"

namespace agrikern {
namespace {

// Pixels are taken a few at a time, so that the running sums and maxima are touched rarely.
template <class T>
void pool_span(const Map x, Range pixels, float* sums, float* maxima) {
  constexpr Index kGroup = 8;
  std::fill_n(sums, x.channels, 0.f);
  std::fill_n(maxima, x.channels, -kInfinity);
  for (Index first = pixels.begin; first < pixels.end; first += kGroup)
    for_each_quad(x.channels, [&](Index c, auto count) AGRIKERN_LAMBDA {
      auto sum = load(x.at<T>(first) + c, count), best = sum;
      const auto larger = [](Vec a, Vec b) AGRIKERN_LAMBDA { return max(a, b); };
      for (Index p = first + 1; p < std::min(first + kGroup, pixels.end); ++p) {
        const auto value = load(x.at<T>(p) + c, count);
        sum = sum + value, best = each(larger, value, best);
      }
      store(sums + c, sum + load(sums + c, count), count);
      store(maxima + c, each(larger, best, load(maxima + c, count)), count);
    });
}

// The second layer is linear, so the two pools' hidden vectors are added before it.
void run_mlp(const Mlp& mlp, const float* pooled, Index channels, float* hidden, float* gate) {
  const int pools = 1 + mlp.with_max;
  for (Index h = 0; h < mlp.hidden; ++h) {
    hidden[h] = 0;
    for (int pool = 0; pool < pools; ++pool) {
      const float u = dot(mlp.first + h * channels, pooled + pool * channels, channels) +
                      (mlp.first_bias ? mlp.first_bias[h] : 0.f);
      hidden[h] += mlp.second && u < 0 ? u * mlp.slope : u;
    }
  }
  for (Index c = 0; c < channels; ++c)
    gate[c] = !mlp.second ? hidden[c]
                          : dot(mlp.second + c * mlp.hidden, hidden, mlp.hidden) +
                                (mlp.second_bias ? pools * mlp.second_bias[c] : 0.f);
  for_each_vector(channels, [&](Index c, int count) {
    const Vec logit = load(gate + c, count);
    store(gate + c, mlp.hard_sigmoid ? clamp(logit / 6.f + 0.5f, 0.f, 1.f) : sigmoid(logit), count);
  });
}

}  // namespace

void channel_gate(Team& team, Map x, Mlp mlp, Index spans, float* pooled, float* gate) {
  const Index channels = x.channels, pitch = round_up(channels, kLineFloats);
  float* partial = team.take(x.batch * spans * 2 * pitch);
  const auto hidden = team.take_each(mlp.hidden);
  with_dtype(x.dtype, [&](auto zero) {
    team.each_span(x.batch, x.area(), spans, [&](Index, Index span, Range pixels) {
      pool_span<decltype(zero)>(x, pixels, partial + span * 2 * pitch,
                                partial + (span * 2 + 1) * pitch);
    });
  });
  team.run(x.batch, [&](Index image, Index worker) {
    float* mine = pooled + image * 2 * channels;
    for_each_vector(channels, [&](Index c, int count) {
      Vec sum{}, best = splat(-kInfinity);
      for (Index span = image * spans; span < (image + 1) * spans; ++span) {
        sum += load(partial + span * 2 * pitch + c, count);
        best = max(best, load(partial + (span * 2 + 1) * pitch + c, count));
      }
      store(mine + c, sum / float(x.area()), count);
      store(mine + channels + c, best, count);
    });
    run_mlp(mlp, mine, channels, hidden[worker], gate + image * channels);
  });
}

void spatial_logits(Team& team, Map x, const float* gate, Spatial spatial) {
  const Padded padded(x, spatial.size);
  std::fill_n(spatial.planes, x.batch * 2 * padded.area(), 0.f);
  for_each_row(team, x, [=](auto zero, Index image, Index y, Range pixels) {
    float* row = spatial.planes + image * 2 * padded.area() + padded.at(y, 0);
    float *means = row + spatial.max_first * padded.area(),
          *maxima = row + !spatial.max_first * padded.area();
    const float* a = gate + image * x.channels;
    for (Index i = 0; i < x.width; ++i) {
      const auto* from = x.at<decltype(zero)>(pixels.begin + i);
      Vec sum{}, best = splat(-kInfinity);
      for_each_quad(x.channels, [&](Index c, auto count) AGRIKERN_LAMBDA {
        const auto value = load(from + c, count) * load(a + c, count);
        sum += add_parts(value), best = max(best, max_of_parts(value, count));
      });
      means[i] = sum_of_lanes(sum) / x.channels, maxima[i] = max_of_lanes(best);
    }
  });
  const Index taps = spatial.size * spatial.size;
  team.split(x.batch * x.height, 2 * taps * x.width, [=](Range rows) {
    for (Index row = rows.begin; row < rows.end; ++row) {
      float* out = spatial.logits + row * x.width;
      std::fill_n(out, x.width, spatial.bias ? *spatial.bias : 0.f);
      for (Index plane = 0; plane < 2; ++plane) {
        const float* in = spatial.planes + (row / x.height * 2 + plane) * padded.area() +
                          row % x.height * padded.width;
        correlate_row(in, padded.width, spatial.weight + plane * taps, spatial.size, false, x.width,
                      out);
      }
    }
  });
}

void apply_gates(Team& team, Map x, const float* gate, const float* logits, Map out) {
  for_each_row(team, x, [=](auto zero, Index image, Index, Range pixels) {
    using T = decltype(zero);
    const float* a = gate + image * x.channels;
    for_each_gated_pixel(pixels, logits, [&](Index p, float s) AGRIKERN_LAMBDA {
      const T* from = x.at<T>(p);
      T* to = out.at<T>(p);
      for_each_quad(x.channels, [&](Index c, auto count) AGRIKERN_LAMBDA {
        store(to + c, load(from + c, count) * load(a + c, count) * s, count);
      });
    });
  });
}

}  // namespace agrikern
