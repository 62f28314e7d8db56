// The work between the matmuls of EVC's encoding: one softmax over the codewords at each pixel.
#include "kernels.h"

namespace agrikern {

void soft_assign(Team& team, Map x, Index codes, const float* code_norms, const float* scale,
                 float* distances, float* weights) {
  team.split(x.pixels(), x.channels + codes, [=](Range pixels) {
    for (Index p = pixels.begin; p < pixels.end; ++p) {
      float *distance = distances + p * codes, *weight = weights + p * codes;
      const float norm = dot(x.at(p), x.at(p), x.channels);
      Vec best = splat(-kInfinity), sum{};
      for_each_vector(codes, [&](Index k, int count) AGRIKERN_LAMBDA {
        const Vec d = norm + (load(code_norms + k, count) - 2.f * load(distance + k, count));
        store(distance + k, d, count);
        best = max(best, first_lanes(d * load(scale + k, count), count, -kInfinity));
      });
      const float top = max_of_lanes(best);
      for_each_vector(codes, [&](Index k, int count) AGRIKERN_LAMBDA {
        const Vec w = weight_of(load(distance + k, count) * load(scale + k, count) - top);
        store(weight + k, w, count);
        sum += first_lanes(w, count, 0.f);
      });
      const float share = 1 / sum_of_lanes(sum);
      for_each_vector(codes, [&](Index k, int count) AGRIKERN_LAMBDA {
        store(weight + k, load(weight + k, count) * share, count);
      });
    }
  });
}

// dA = x·G − D·G,  dL = A ⊙ (dA − Σ A·dA),  dδ = dL ⊙ s,  ds = Σ dL ⊙ δ.
void soft_assign_backward(Team& team, Map x, Index codes, const float* offsets, const float* scale,
                          const float* distances, const float* weights, float* products,
                          float* mixed, Map grad_x) {
  team.split(x.pixels(), x.channels + codes, [=](Range pixels) {
    for (Index p = pixels.begin; p < pixels.end; ++p) {
      const float *offset = offsets + p / x.area() * codes, *weight = weights + p * codes;
      float *product = products + p * codes, *to = mixed + 2 * p * codes;
      for_each_vector(codes, [&](Index k, int count) AGRIKERN_LAMBDA {
        store(product + k, load(product + k, count) - load(offset + k, count), count);
      });
      const float expected = dot(weight, product, codes);
      Vec sum{};
      for_each_vector(codes, [&](Index k, int count) AGRIKERN_LAMBDA {
        const Vec a = load(weight + k, count), of_logit = a * (load(product + k, count) - expected);
        const Vec of_distance = of_logit * load(scale + k, count);
        store(product + k, of_logit * load(distances + p * codes + k, count), count);
        store(to + k, a, count);
        store(to + codes + k, of_distance, count);
        sum += of_distance;
      });
      const float gain = 2 * sum_of_lanes(sum);
      for_each_quad(x.channels, [&](Index c, auto count) AGRIKERN_LAMBDA {
        store(grad_x.at(p) + c, load(x.at(p) + c, count) * gain, count);
      });
    }
  });
}

}  // namespace agrikern
