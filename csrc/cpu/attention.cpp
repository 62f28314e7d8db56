// softmax(scale · q kᵀ) v in fp32. Keys and values are packed once per head. A block of queries'
// scores stays in L2 between its products, and backward computes them again.
#include "matrix.h"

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

Matrix matrix(const Heads& x, Index head) {
  return {x.at(head), x.tokens, x.features, x.token_stride, x.feature_stride};
}

// The panels of a right operand.
struct Packed {
  float* data;
  Index depth, columns;

  static Index size(const Matrix& b) { return packed_size(b.as_filter(), DType::kFloat32); }
  static Packed at(float* data, const Matrix& b) { return {data, b.rows, b.columns}; }
  static Packed pack(float* data, const Matrix& b) {
    const Packed packed = at(data, b);
    for (Index first = 0; first < packed.columns; first += kPanel)
      pack_panel(b.as_filter(), first / kPanel, packed.panel(first));
    return packed;
  }

  float* panel(Index first) const { return data + first * depth; }
  int width(Index first) const { return std::min<Index>(kPanel, columns - first); }

  // c = a · this
  void times(const float* a, Index a_stride, Index rows, float* c, Index c_stride) const {
    const Columns left{a, a_stride, depth};
    for (Index first = 0; first < columns; first += kPanel)
      multiply({&left, 1, panel(first), c + first, c_stride, rows, width(first), false});
  }

  // c = aᵀ · this, or c += that. `spare` takes one panel of a.
  void transposed_times(const Matrix& a, float* spare, float* c, Index c_stride,
                        bool accumulate) const {
    const Columns left{spare, 1, depth};
    for (Index row = 0; row < a.columns; row += kPanel) {
      pack_panel(a.as_filter(), row / kPanel, spare);
      for (Index first = 0; first < columns; first += kPanel)
        multiply_panels({&left, 1, panel(first), c + row * c_stride + first, c_stride,
                         std::min<Index>(kPanel, a.columns - row), width(first), accumulate});
    }
  }
};

// The scores of a block of queries.
struct Block {
  Index pitch, most_rows;

  explicit Block(Index keys)
      : pitch(plane_pitch(round_up(keys, kLanes))),
        most_rows(std::clamp<Index>(machine.l2_bytes / 8 / pitch, 2 * kTileRows, 48)) {}
};

}  // namespace

void attention_forward(Team& team, Heads q, Heads k, Heads v, float scale, Heads out) {
  const Index heads = q.batch * q.heads;
  const Index key_size = Packed::size(matrix(k, 0).transposed());
  const Index value_size = Packed::size(matrix(v, 0));
  float* keys = team.take(heads * key_size);
  float* values = team.take(heads * value_size);
  const Block block(k.tokens);
  const Index blocks = ceil_div(q.tokens, block.most_rows);
  const auto scores = team.take_each(block.most_rows * block.pitch);
  const auto totals = team.take_each(block.most_rows);

  team.run(2 * heads, [&](Index task, Index) {
    const Index head = task / 2;
    task % 2 ? Packed::pack(values + head * value_size, matrix(v, head))
             : Packed::pack(keys + head * key_size, matrix(k, head).transposed());
  });

  team.run(heads * blocks, [&](Index task, Index worker) {
    const Index head = task / blocks;
    const Range rows(q.tokens, blocks, task % blocks);
    Packed::at(keys + head * key_size, matrix(k, head).transposed())
        .times(q.at(head, rows.begin), q.token_stride, rows.size(), scores[worker], block.pitch);
    for (Index r = 0; r < rows.size(); ++r)
      totals[worker][r] = exponentiate(scores[worker] + r * block.pitch, k.tokens, scale);

    float* result = out.at(head, rows.begin);
    Packed::at(values + head * value_size, matrix(v, head))
        .times(scores[worker], block.pitch, rows.size(), result, out.token_stride);
    for (Index r = 0; r < rows.size(); ++r, result += out.token_stride)
      for_each_vector(v.features, [&](Index f, int count) AGRIKERN_LAMBDA {
        store(result + f, load(result + f, count) / totals[worker][r], count);
      });
  });
}

// With P the weights, dP = g·vᵀ, and δ = Σ P ⊙ dP along each row:
//   dS = scale · P ⊙ (dP − δ),  dq = dS·k,  dk = dSᵀ·q,  dv = Pᵀ·g.
void attention_backward(Team& team, Heads grad, Heads q, Heads k, Heads v, float scale,
                        Heads grad_q, Heads grad_k, Heads grad_v) {
  const Index heads = q.batch * q.heads, parts = grad_k.batch / q.batch, keys = k.tokens;
  const Block block(keys);
  const Index pitch = block.pitch;
  const auto turned_keys = team.take_each(Packed::size(matrix(k, 0).transposed()));
  const auto turned_values = team.take_each(Packed::size(matrix(v, 0).transposed()));
  const auto plain_keys = team.take_each(Packed::size(matrix(k, 0)));
  const auto weights = team.take_each(block.most_rows * pitch);
  const auto grad_scores = team.take_each(block.most_rows * pitch);
  const auto spare = team.take_each(block.most_rows * kPanel);
  const auto right =
      team.take_each(block.most_rows * round_up(std::max(q.features, v.features), kPanel));

  team.run(parts * heads, [&](Index task, Index worker) {
    const Index head = task % heads;
    const Packed k_t = Packed::pack(turned_keys[worker], matrix(k, head).transposed());
    const Packed v_t = Packed::pack(turned_values[worker], matrix(v, head).transposed());
    const Packed k_plain = Packed::pack(plain_keys[worker], matrix(k, head));
    const Range part(q.tokens, parts, task / heads);
    const Index blocks = ceil_div(part.size(), block.most_rows);
    for (Index b = 0; b < blocks; ++b) {
      const Range range(part.size(), blocks, b);
      const Index first = part.begin + range.begin, rows = range.size();
      k_t.times(q.at(head, first), q.token_stride, rows, weights[worker], pitch);
      v_t.times(grad.at(head, first), grad.token_stride, rows, grad_scores[worker], pitch);
      for (Index r = 0; r < rows; ++r) {
        float* p = weights[worker] + r * pitch;
        float* d = grad_scores[worker] + r * pitch;
        const float share = 1 / exponentiate(p, keys, scale);
        const float delta = dot(p, d, keys) * share;
        for_each_quad(keys, [&](Index i, auto count) AGRIKERN_LAMBDA {
          const auto weight = load(p + i, count) * share;
          store(p + i, weight, count);
          store(d + i, weight * (load(d + i, count) - delta) * scale, count);
        });
      }
      k_plain.times(grad_scores[worker], pitch, rows, grad_q.at(head, first), grad_q.token_stride);
      const auto add_product = [&](float* scores, const Heads& x, const Heads& sum) {
        Packed::pack(right[worker], {x.at(head, first), rows, x.features, x.token_stride})
            .transposed_times({scores, rows, keys, pitch}, spare[worker], sum.at(task),
                              sum.token_stride, b > 0);
      };
      add_product(grad_scores[worker], q, grad_k);
      add_product(weights[worker], grad, grad_v);
    }
  });
}

}  // namespace agrikern
