// ECA: y = a · x, with a = σ(a 1-D conv along the channels' means). Backward, with N pixels:
//   d logit = a(1 − a) · Σ_pixels g·x
//   dx = a·g + d mean / N
#include "gates.h"
#include "reduce.h"

namespace agrikern {
namespace {

// Rows of an image's channels, each between size / 2 zeros on both sides.
struct Rows {
  float* data;
  Index radius, pitch;

  Rows(Team& team, Index count, Index channels, ChannelConv conv)
      : radius(conv.size / 2), pitch(round_up(channels + conv.size - 1, kLineFloats)) {
    data = team.take(count * pitch);
    std::fill_n(data, count * pitch, 0.f);
  }
  float* padded(Index row) const { return data + row * pitch; }
  float* operator[](Index row) const { return padded(row) + radius; }
};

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

AGRIKERN_INLINE Vec gate_of(const float* padded_means, ChannelConv conv, int count) {
  return sigmoid(correlate(padded_means, conv, false, count) + (conv.bias ? *conv.bias : 0.f));
}

void conv_gradients(const Rows& grad_logits, const float* means, Index images, Index channels,
                    ChannelConv conv, float* grad_weight, float* grad_bias) {
  std::fill_n(grad_weight, conv.size, 0.f);
  Vec total{};
  for (Index image = 0; image < images; ++image) {
    const float* padded = grad_logits.padded(image);
    for (Index i = 0; i < conv.size; ++i)
      grad_weight[i] += dot(means + image * channels, padded + conv.size - 1 - i, channels);
    for_each_vector(channels,
                    [&](Index c, int count) { total += load(grad_logits[image] + c, count); });
  }
  if (grad_bias) *grad_bias = sum_of_lanes(total);
}

// A channel needs only its neighbours' sums, so NCHW is read from memory once. It takes
// reduce(T{}, plane) of each, a little ahead of finish(T{}, first plane, count, their window).
template <class Reduce, class Finish>
void slide_window(Team& team, const Nchw x, ChannelConv conv, Reduce reduce, Finish finish) {
  const Index wanted = std::min<Index>(team.tasks_for(x.planes(), x.area()), team.threads);
  const Index parts = ceil_div(wanted, x.batch);  // each repeats the sums at its ends
  const Rows rows(team, team.threads, x.channels, conv);
  const Index group = std::clamp<Index>(machine.l2_bytes / 16 / x.area(), 1, kLanes);
  with_dtype(x.dtype, [&](auto zero) {
    team.run(x.batch * parts, [=](Index task, Index worker) {
      const Index first = task / parts * x.channels;
      const Range channels(x.channels, parts, task % parts);
      Index summed = std::max<Index>(channels.begin - rows.radius, 0);
      for (Index c = channels.begin; c < channels.end; c += group) {
        const int count = std::min(group, channels.end - c);
        for (; summed < std::min(c + count + rows.radius, x.channels); ++summed)
          rows[worker][summed] = reduce(zero, first + summed);
        finish(zero, first + c, count, rows.padded(worker) + c);
      }
    });
  });
}

}  // namespace

void eca_forward(Team& team, Map x, ChannelConv conv, float* means, float* gate, Map out,
                 Index spans) {
  const Index channels = x.channels;
  float* partial = team.take(x.batch * spans * channels);
  const Rows row(team, 1, channels, conv);
  channel_sums(team, x, nullptr, spans, partial);
  for (Index image = 0; image < x.batch; ++image) {
    for_each_vector(channels, [&](Index c, int count) {
      const Vec sum = add_spans(partial + image * spans * channels + c, spans, channels, count);
      store(row[0] + c, sum / float(x.area()), count);
    });
    std::copy_n(row[0], channels, means + image * channels);
    for_each_vector(channels, [&](Index c, int count) {
      store(gate + image * channels + c, gate_of(row.padded(0) + c, conv, count), count);
    });
  }
  apply_gates(team, x, gate, nullptr, out);
}

void eca_forward_nchw(Team& team, Nchw x, ChannelConv conv, float* means, float* gate, Nchw out) {
  const auto mean = [=](auto zero, Index plane) {
    return mean_of(x.plane<decltype(zero)>(plane), x.area());
  };
  slide_window(team, x, conv, mean, [=](auto zero, Index first, int count, const float* window) {
    using T = decltype(zero);
    std::copy_n(window + conv.size / 2, count, means + first);
    store(gate + first, gate_of(window, conv, count), count);
    for (Index plane = first; plane < first + count; ++plane)
      transform(x.plane<T>(plane), x.area(), out.plane<T>(plane),
                [a = gate[plane]](auto value) AGRIKERN_LAMBDA { return value * a; });
  });
}

void eca_backward_nchw(Team& team, Nchw grad, Nchw x, ChannelConv conv, const float* means,
                       const float* gate, float* grad_weight, float* grad_bias, Nchw grad_x) {
  const Rows grad_logits(team, x.batch, x.channels, conv);
  const auto grad_logit = [=](auto zero, Index plane) {
    using T = decltype(zero);
    const T *g = grad.plane<T>(plane), *from = x.plane<T>(plane);
    const float sum = sum_over(x.area(), [=](Index i, auto count) AGRIKERN_LAMBDA {
      return load(g + i, count) * load(from + i, count);
    });
    return sum * gate[plane] * (1.f - gate[plane]);
  };
  const auto finish = [=](auto zero, Index first, int count, const float* window) {
    using T = decltype(zero);
    std::copy_n(window + conv.size / 2, count,
                grad_logits[first / x.channels] + first % x.channels);
    const Vec from_means = correlate(window, conv, true, count) / float(x.area());
    for (int i = 0; grad_x && i < count; ++i)
      transform(grad.plane<T>(first + i), x.area(), grad_x.plane<T>(first + i),
                [a = gate[first + i], b = from_means[i]](auto g)
                    AGRIKERN_LAMBDA { return g * a + b; });
  };
  slide_window(team, x, conv, grad_logit, finish);
  conv_gradients(grad_logits, means, x.batch, x.channels, conv, grad_weight, grad_bias);
}

void eca_backward(Team& team, Map grad, Map x, ChannelConv conv, const float* means,
                  const float* gate, float* grad_weight, float* grad_bias, Map grad_x,
                  Index spans) {
  const Index channels = x.channels;
  float* partial = team.take(x.batch * spans * channels);
  float* from_means = team.take(x.batch * channels);
  const Rows grad_logits(team, x.batch, channels, conv);
  sum_spans(team, x, spans, partial, [=](auto zero, Index p, Index c, auto count) AGRIKERN_LAMBDA {
    using T = decltype(zero);
    return load(grad.at<T>(p) + c, count) * load(x.at<T>(p) + c, count);
  });
  for (Index image = 0; image < x.batch; ++image) {
    for_each_vector(channels, [&](Index c, int count) {
      const Vec a = load(gate + image * channels + c, count);
      const Vec sum = add_spans(partial + image * spans * channels + c, spans, channels, count);
      store(grad_logits[image] + c, sum * a * (1.f - a), count);
    });
    for_each_vector(channels, [&](Index c, int count) {
      const Vec grad_mean = correlate(grad_logits.padded(image) + c, conv, true, count);
      store(from_means + image * channels + c, grad_mean / float(x.area()), count);
    });
  }
  conv_gradients(grad_logits, means, x.batch, channels, conv, grad_weight, grad_bias);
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
