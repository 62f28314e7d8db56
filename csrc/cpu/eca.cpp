// ECA: y = a · x, with a = σ(a 1-D conv along the channels' means). Backward, with N pixels:
//   d logit = a(1 − a) · Σ_pixels g·x
//   dx = a·g + d mean / N
#include "gates.h"

namespace agrikern {
namespace {

// The channels of one image between size / 2 zeros on each side.
Index padded_size(const Map& x, ChannelConv conv) { return x.channels + conv.size - 1; }

// Zeroes the padding, and gives the first channel.
float* pad(float* padded, const Map& x, ChannelConv conv) {
  std::fill_n(padded, conv.size / 2, 0.f);
  std::fill_n(padded + conv.size / 2 + x.channels, conv.size / 2, 0.f);
  return padded + conv.size / 2;
}

// `padded` points to the first output's window.
AGRIKERN_INLINE Vec correlate(const float* padded, ChannelConv conv, bool flipped, int count) {
  Vec sum{};
  for (Index i = 0; i < conv.size; ++i)
    sum += load(padded + i, count) * conv.weight[flipped ? conv.size - 1 - i : i];
  return sum;
}

AGRIKERN_INLINE Vec add_spans(const float* partial, Index spans, Index channels, int count) {
  Vec sum{};
  for (Index span = 0; span < spans; ++span) sum += load(partial + span * channels, count);
  return sum;
}

// `sums` is [B][spans][C] of Σ g·x.
void product_sums(Team& team, Map grad, Map x, Index spans, float* sums) {
  constexpr Index kGroup = 8;  // pixels per visit to the running sums
  with_dtype(x.dtype, [&](auto zero) {
    using T = decltype(zero);
    team.each_span(x.batch, x.area(), spans, [=](Index, Index span, Range pixels) {
      float* mine = sums + span * x.channels;
      std::fill_n(mine, x.channels, 0.f);
      for (Index first = pixels.begin; first < pixels.end; first += kGroup)
        for_each_quad(x.channels, [&](Index c, auto count) AGRIKERN_LAMBDA {
          decltype(load(mine, count)) sum{};
          for (Index p = first; p < std::min(first + kGroup, pixels.end); ++p)
            sum = sum + load(grad.at<T>(p) + c, count) * load(x.at<T>(p) + c, count);
          store(mine + c, sum + load(mine + c, count), count);
        });
    });
  });
}

}  // namespace

void eca_forward(Team& team, Map x, ChannelConv conv, Index spans, float* means, float* gate,
                 Map out) {
  const Index channels = x.channels;
  float* partial = team.take(x.batch * spans * channels);
  float* padded = team.take(padded_size(x, conv));
  float* centre = pad(padded, x, conv);
  channel_sums(team, x, nullptr, spans, partial);
  for (Index image = 0; image < x.batch; ++image) {
    for_each_vector(channels, [&](Index c, int count) {
      const Vec sum = add_spans(partial + image * spans * channels + c, spans, channels, count);
      store(centre + c, sum / float(x.area()), count);
    });
    std::copy_n(centre, channels, means + image * channels);
    for_each_vector(channels, [&](Index c, int count) {
      const Vec logit = correlate(padded + c, conv, false, count) + (conv.bias ? *conv.bias : 0.f);
      store(gate + image * channels + c, sigmoid(logit), count);
    });
  }
  apply_gates(team, x, gate, nullptr, out);
}

void eca_backward(Team& team, Map grad, Map x, ChannelConv conv, Index spans, const float* means,
                  const float* gate, float* grad_weight, float* grad_bias, Map grad_x) {
  const Index channels = x.channels;
  float* partial = team.take(x.batch * spans * channels);
  float* from_means = team.take(x.batch * channels);
  float* padded = team.take(padded_size(x, conv));
  float* grad_logits = pad(padded, x, conv);
  product_sums(team, grad, x, spans, partial);
  std::fill_n(grad_weight, conv.size, 0.f);
  Vec total{};
  for (Index image = 0; image < x.batch; ++image) {
    for_each_vector(channels, [&](Index c, int count) {
      const Vec a = load(gate + image * channels + c, count);
      const Vec sum = add_spans(partial + image * spans * channels + c, spans, channels, count);
      const Vec grad_logit = sum * a * (1.f - a);
      store(grad_logits + c, grad_logit, count);
      total += grad_logit;
    });
    for_each_vector(channels, [&](Index c, int count) {
      const Vec grad_mean = correlate(padded + c, conv, true, count);
      store(from_means + image * channels + c, grad_mean / float(x.area()), count);
    });
    for (Index i = 0; i < conv.size; ++i)
      grad_weight[i] += dot(means + image * channels, padded + conv.size - 1 - i, channels);
  }
  if (grad_bias) *grad_bias = sum_of_lanes(total);
  if (!grad_x) return;
  for_each_row(team, x, [=](auto zero, Index image, Index, Range pixels) {
    using T = decltype(zero);
    const float* a = gate + image * channels;
    const float* from_mean = from_means + image * channels;
    for (Index p = pixels.begin; p < pixels.end; ++p) {
      const T* from = grad.at<T>(p);
      T* to = grad_x.at<T>(p);
      for_each_quad(channels, [&](Index c, auto count) AGRIKERN_LAMBDA {
        const auto direct = load(from + c, count) * load(a + c, count);
        store(to + c, direct + load(from_mean + c, count), count);
      });
    }
  });
}

}  // namespace agrikern
