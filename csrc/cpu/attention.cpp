// softmax(scale · q kᵀ) v in fp32, without gradients. Keys and values are packed once per head. A
// task's block of scores stays in L2 between its two products.
#include "conv.h"

namespace agrikern {
namespace {

// Turns a row of scores into e^(scale · (score − peak)), and gives their sum. `scale` is positive.
float exponentiate(float* scores, Index size, float scale) {
  Vec peaks = splat(-kInfinity), total{};
  for_each_quad(size, [&](Index i, auto count) AGRIKERN_LAMBDA {
    peaks = max(peaks, max_of_parts(load(scores + i, count), count));
  });
  const float peak = max_of_lanes(peaks);
  // The row is padded to whole vectors, with scores of no weight.
  std::fill(scores + size, scores + round_up(size, kLanes), -kInfinity);
  for_each_quad(round_up(size, kLanes), [&](Index i, auto count) AGRIKERN_LAMBDA {
    const auto weights = weight_of((load(scores + i, count) - peak) * scale);
    store(scores + i, weights, count);
    total += add_parts(weights);
  });
  return sum_of_lanes(total);
}

}  // namespace

void attention_forward(Team& team, Heads q, Heads k, Heads v, float scale, Heads out) {
  const Index heads = q.batch * q.heads, keys = k.tokens;
  const Index key_panels = ceil_div(keys, kPanel), value_panels = ceil_div(v.features, kPanel);
  const Index key_size = k.features * kPanel, value_size = keys * kPanel;
  float* packed_keys = team.take(heads * key_panels * key_size);
  float* packed_values = team.take(heads * value_panels * value_size);
  const Index pitch = plane_pitch(round_up(keys, kLanes));
  const Index most_rows = std::clamp<Index>(machine.l2_bytes / 8 / pitch, 2 * kTileRows, 48);
  const Index blocks = ceil_div(q.tokens, most_rows);
  const auto scores = team.take_each(most_rows * pitch), totals = team.take_each(most_rows);

  team.run(2 * heads, [&](Index task, Index) {
    const Index head = task / 2;
    const Filter key{k.at(head),       keys, k.features, 1,    1, k.token_stride,
                     k.feature_stride, 0,    0,          false};
    const Filter value{v.at(head),       v.features,     keys, 1, 1,
                       v.feature_stride, v.token_stride, 0,    0, false};
    for (Index panel = 0; task % 2 == 0 && panel < key_panels; ++panel)
      pack_panel(key, panel, packed_keys + (head * key_panels + panel) * key_size);
    for (Index panel = 0; task % 2 == 1 && panel < value_panels; ++panel)
      pack_panel(value, panel, packed_values + (head * value_panels + panel) * value_size);
  });

  team.run(heads * blocks, [&](Index task, Index worker) {
    const Index head = task / blocks;
    const Range rows(q.tokens, blocks, task % blocks);
    const Columns queries{q.at(head) + rows.begin * q.token_stride, q.token_stride, q.features};
    for (Index panel = 0; panel < key_panels; ++panel)
      multiply({&queries, 1, packed_keys + (head * key_panels + panel) * key_size,
                scores[worker] + panel * kPanel, pitch, rows.size(),
                int(std::min<Index>(kPanel, keys - panel * kPanel)), false});
    for (Index r = 0; r < rows.size(); ++r)
      totals[worker][r] = exponentiate(scores[worker] + r * pitch, keys, scale);

    const Columns weights{scores[worker], pitch, keys};
    float* result = out.at(head) + rows.begin * out.token_stride;
    for (Index panel = 0; panel < value_panels; ++panel)
      multiply({&weights, 1, packed_values + (head * value_panels + panel) * value_size,
                result + panel * kPanel, out.token_stride, rows.size(),
                int(std::min<Index>(kPanel, v.features - panel * kPanel)), false});
    for (Index r = 0; r < rows.size(); ++r, result += out.token_stride)
      for_each_vector(v.features, [&](Index f, int count) AGRIKERN_LAMBDA {
        store(result + f, load(result + f, count) / totals[worker][r], count);
      });
  });
}

}  // namespace agrikern
