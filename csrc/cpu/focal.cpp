// Binary cross-entropy of logits with focal weighting, and its derivative, in one pass.
#include "kernels.h"

namespace agrikern {

void focal_loss(Team& team, const float* logits, const float* targets, Index count, Focus focus,
                float* losses, float* slopes) {
  const auto if_positive = [](auto test, auto yes, auto no) AGRIKERN_LAMBDA {
    return each([](Vec x, Vec a, Vec b) AGRIKERN_LAMBDA { return x > 0.f ? a : b; }, test, yes, no);
  };
  team.split(count, 4, [=](Range range) {
    for_each_quad(range.size(), [&](Index offset, auto lanes) AGRIKERN_LAMBDA {
      const Index i = range.begin + offset;
      const auto z = load(logits + i, lanes), t = load(targets + i, lanes);
      // p = σ(z) and q = 1 − p, neither of them by a subtraction.
      const auto e = exp2(abs(z) * -kLog2E), larger = 1.f / (1.f + e), soft = log1p(e);
      const auto p = if_positive(z, larger, e * larger), q = if_positive(z, e * larger, larger);
      const auto yes = t * focus.pos_weight, no = 1.f - t;
      auto loss = yes * (soft - if_positive(z, 0.f, z)) + no * (soft + if_positive(z, z, 0.f));
      auto slope = no * p - yes * q;
      if (focus.gamma != 0.f) {
        const auto miss = t * q + no * p;
        const auto factor = if_positive(miss, exp2(log2(miss) * focus.gamma), 0.f);
        const auto of_log = if_positive(miss, (no - t) * p * q / miss, 0.f) * focus.gamma;
        slope = factor * (slope + loss * of_log);
        loss = factor * loss;
      }
      const auto balance = t * focus.positive + no * focus.negative;
      store(losses + i, loss * balance, lanes);
      store(slopes + i, slope * balance, lanes);
    });
  });
}

}  // namespace agrikern
