// The backward pass of CBAM and SE. With x₁ = a · x and (p_mean, p_max) the planes' gradients:
//   d logit = s(1 − s) · Σ_c g·x₁
//   g₁ = g·s + p_mean / C + p_max · [c is the maximum over channels]
//   da = Σ_pixels g₁·x
//   dx = a·g₁ + d mean / N + d max · [the pixel is the maximum over the image]
#include "gates.h"

namespace agrikern {
namespace {

// The rule for ties. Positions are floats, which the launcher keeps below 2²⁴.
struct Ties {
  bool shared;

  AGRIKERN_INLINE float none() const { return shared ? 0.f : kInfinity; }
  AGRIKERN_INLINE Vec note(Vec ties, Ints is_max, Vec position) const {
    return shared                         ? ties + (is_max ? splat(1.f) : Vec{})
           : (is_max & (position < ties)) ? position
                                          : ties;
  }
  // What this position takes of the maximum's gradient, which is already divided if shared.
  AGRIKERN_INLINE Vec take(Vec grad, Vec ties, Ints is_max, Vec position) const {
    return (shared ? is_max : position == ties) ? grad : Vec{};
  }
};

AGRIKERN_INLINE Vec channel_numbers(Index c) {
  return __builtin_convertvector(kLaneNumbers, Vec) + float(c);
}

// Calls body(pixel, channel, count, x, a, g₁) over some pixels of one image.
template <class T, class Body>
AGRIKERN_INLINE void for_each_inner_gradient(const GateGradient args, Index image, Range pixels,
                                             Body&& body) {
  const Map& x = args.x;
  const Spatial& spatial = args.spatial;
  const Padded padded(x, spatial.size);
  const Ties rule{spatial.share_ties};
  const float* gate = args.gate + image * x.channels;
  for_each_gated_pixel(pixels, spatial.logits, [&](Index p, float s) AGRIKERN_LAMBDA {
    float from_mean = 0, from_max = 0, best = 0, ties = -1;
    if (spatial.logits) {
      const Index cell = p - image * x.area(), max_plane = image * 2 + !spatial.max_first;
      best = spatial.planes[max_plane * padded.area() + padded.at(cell / x.width, cell % x.width)];
      ties = args.pixel_ties[p];
      from_mean = args.grad_planes[(max_plane ^ 1) * x.area() + cell] / x.channels;
      from_max = args.grad_planes[max_plane * x.area() + cell] / (rule.shared ? ties : 1.f);
    }
    const T *values = x.at<T>(p), *grads = args.grad.at<T>(p);
    for_each_vector(x.channels, [&](Index c, int count) AGRIKERN_LAMBDA {
      const Vec value = load(values + c, count), a = load(gate + c, count);
      const Vec routed =
          rule.take(splat(from_max), splat(ties), a * value == best, channel_numbers(c));
      body(p, c, count, value, a, load(grads + c, count) * s + from_mean + routed);
    });
  });
}

}  // namespace

void logit_gradient(Team& team, Map grad, Map x, const float* gate, Spatial spatial,
                    float* grad_logits, float* ties) {
  const Padded padded(x, spatial.size);
  const Ties rule{spatial.share_ties};
  for_each_row(team, x, [=](auto zero, Index image, Index y, Range pixels) {
    using T = decltype(zero);
    const float* maxima =
        spatial.planes + (image * 2 + !spatial.max_first) * padded.area() + padded.at(y, 0);
    for_each_gated_pixel(pixels, spatial.logits, [&](Index p, float s) AGRIKERN_LAMBDA {
      const float best = maxima[p - pixels.begin];
      Vec sum{}, found = splat(rule.none());
      for_each_vector(x.channels, [&](Index c, int count) AGRIKERN_LAMBDA {
        const Vec inner = load(x.at<T>(p) + c, count) * load(gate + image * x.channels + c, count);
        sum += inner * load(grad.at<T>(p) + c, count);
        found = rule.note(found, (inner == best) & (kLaneNumbers < count), channel_numbers(c));
      });
      grad_logits[p] = s * (1 - s) * sum_of_lanes(sum);
      ties[p] = rule.shared ? sum_of_lanes(found) : -max_of_lanes(-found);
    });
  });
}

void spatial_conv_gradient(Team& team, Map x, Spatial spatial, const float* grad_logits,
                           float* grad_planes, float* partial) {
  const Padded padded(x, spatial.size);
  const Index size = spatial.size, taps = size * size;
  team.run(x.batch * 2 * size, [=](Index task, Index) {
    // A task takes a band of one plane's rows, and one row of its taps.
    const Index plane = task / size, i = task % size;
    const float* grads = grad_logits + plane / 2 * padded.area();
    const Range rows(x.height, size, i);
    for (Index y = rows.begin; y < rows.end; ++y) {
      float* out = grad_planes + plane * x.area() + y * x.width;
      std::fill_n(out, x.width, 0.f);
      correlate_row(grads + y * padded.width, padded.width, spatial.weight + plane % 2 * taps, size,
                    true, x.width, out);
    }
    // The gradient's zero borders let a plane be read as one run.
    const Index run = padded.at(x.height - 1, x.width) - padded.at(0, 0);
    for (Index j = 0; j < size; ++j)
      partial[task * size + j] =
          dot(grads + padded.at(0, 0),
              spatial.planes + plane * padded.area() + i * padded.width + j, run);
  });
}

void gate_gradient(Team& team, GateGradient args, Index spans, float* grad_gate, float* ties) {
  const Map x = args.x;
  const Ties rule{args.share_ties};
  with_dtype(x.dtype, [&](auto zero) {
    team.each_span(x.batch, x.area(), spans, [=](Index image, Index span, Range pixels) {
      float *sums = grad_gate + span * x.channels, *found = ties + span * x.channels;
      const float* maxima = args.pooled + (image * 2 + 1) * x.channels;
      std::fill_n(sums, x.channels, 0.f);
      std::fill_n(found, x.channels, rule.none());
      for_each_inner_gradient<decltype(zero)>(
          args, image, pixels,
          [&](Index p, Index c, int count, Vec value, Vec, Vec inner) AGRIKERN_LAMBDA {
            store(sums + c, load(sums + c, count) + inner * value, count);
            store(found + c,
                  rule.note(load(found + c, count), value == load(maxima + c, count),
                            splat(p - image * x.area())),
                  count);
          });
    });
  });
}

void gated_input_gradient(Team& team, GateGradient args, const float* grad_pooled,
                          const float* ties, Map grad_x) {
  const Map x = args.x;
  const Ties rule{args.share_ties};
  for_each_row(team, x, [=](auto zero, Index image, Index, Range pixels) {
    using T = decltype(zero);
    const float *from_mean = grad_pooled + image * 2 * x.channels,
                *from_max = from_mean + x.channels;
    const float *maxima = args.pooled + (image * 2 + 1) * x.channels,
                *found = ties + image * x.channels;
    for_each_inner_gradient<T>(
        args, image, pixels,
        [&](Index p, Index c, int count, Vec value, Vec a, Vec inner) AGRIKERN_LAMBDA {
          const Vec routed =
              rule.take(load(from_max + c, count), load(found + c, count),
                        value == load(maxima + c, count), splat(p - image * x.area()));
          store(grad_x.at<T>(p) + c, a * inner + load(from_mean + c, count) + routed, count);
        });
  });
}

}  // namespace agrikern
