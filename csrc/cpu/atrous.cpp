// The passes around the two convolutions of switchable atrous convolution.
#include "reduce.h"

namespace agrikern {

void channel_sums(Team& team, Map x, const float* pixel_weights, Index spans, float* sums) {
  sum_spans(team, x, spans, sums, [=](auto zero, Index p, Index c, auto count) AGRIKERN_LAMBDA {
    return load(x.at<decltype(zero)>(p) + c, count) * (pixel_weights ? pixel_weights[p] : 1.f);
  });
}

void add_context(Team& team, Map x, const float* offsets, const float* direction,
                 const float* gains, float* projections, EpilogueArgs args, Map out) {
  with_dtype(x.dtype, [&](auto zero) {
    using T = decltype(zero);
    with_epilogue(team, args, x.channels, [&](auto epilogue) {
      team.split(x.pixels(), x.channels, [=](Range pixels) {
        for (Index p = pixels.begin; p < pixels.end; ++p) {
          const float* offset = offsets + p / x.area() * x.channels;
          Vec projection{};
          for_each_quad(x.channels, [&](Index c, auto count) AGRIKERN_LAMBDA {
            auto u = load(x.at<T>(p) + c, count) + load(offset + c, count);
            if (projections) projection += add_parts(u * load(direction + c, count));
            if (gains) u = u + load(direction + c, count) * gains[p];
            store(out.at<T>(p) + c, epilogue.act(epilogue.affine(u, c, count)), count);
          });
          if (projections) projections[p] = sum_of_lanes(projection);
        }
      });
    });
  });
}

void blend_forward(Team& team, Map near, Map far, const float* switches, Map out) {
  with_dtype(out.dtype, [&](auto zero) {
    using T = decltype(zero);
    team.split(out.pixels(), out.channels, [=](Range pixels) {
      for (Index p = pixels.begin; p < pixels.end; ++p)
        for_each_quad(out.channels, [&](Index c, auto count) AGRIKERN_LAMBDA {
          const float s = switches[p];
          store(out.at<T>(p) + c,
                load(near.at<T>(p) + c, count) * s + load(far.at<T>(p) + c, count) * (1 - s),
                count);
        });
    });
  });
}

void blend_backward(Team& team, Map grad, Map near, Map far, const float* switches, Map grad_near,
                    Map grad_far, float* grad_switches) {
  with_dtype(grad.dtype, [&](auto zero) {
    using T = decltype(zero);
    team.split(grad.pixels(), grad.channels, [=](Range pixels) {
      for (Index p = pixels.begin; p < pixels.end; ++p) {
        const float s = switches[p];
        Vec sum{};
        for_each_quad(grad.channels, [&](Index c, auto count) AGRIKERN_LAMBDA {
          const auto g = load(grad.at<T>(p) + c, count);
          sum += add_parts(g * (load(near.at<T>(p) + c, count) - load(far.at<T>(p) + c, count)));
          store(grad_near.at<T>(p) + c, g * s, count);
          store(grad_far.at<T>(p) + c, g * (1 - s), count);
        });
        grad_switches[p] = sum_of_lanes(sum);
      }
    });
  });
}

}  // namespace agrikern
