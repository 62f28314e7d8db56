// Every kernel that Python calls. agrikern/ops/<op>/cpu.py holds the launcher of each.
#pragma once

#include <array>
#include <vector>

#include "epilogue.h"
#include "nchw.h"

namespace agrikern {

// layout.cpp. `planes` is a contiguous NCHW tensor of the map's shape and dtype.
void planes_to_map(Team& team, const void* planes, Map out);
void map_to_planes(Team& team, Map x, void* planes);

// norm_act.cpp. `statistics` is [3, C]: mean, biased and unbiased variance.
// `sums` is [2, C]: the gradients of γ and β. `gated` is for NAM's z · σ(norm(z)).
struct Tracking {  // a module's running state, or nulls
  float *mean, *var;
  int64_t* batches;
  float momentum;
};
void batch_statistics(Team& team, Map z, float* statistics, Tracking tracking = {});
void norm_act_forward(Team& team, Map z, EpilogueArgs args, Map residual, Map out);
void norm_act_backward(Team& team, Map grad, Map z, EpilogueArgs args, bool batch_statistics,
                       bool gated, Map grad_z, float* sums);
// `gate` is as in EpilogueArgs.
void nam_forward_nchw(Team& team, Nchw x, const float* gate, Nchw out);

// conv.cpp
using Pair = std::array<Index, 2>;  // (y, x)

struct Filter {
  const float* data;
  Index out_channels, in_channels, height, width;
  Index out_stride, in_stride, y_stride, x_stride;
  bool flipped;  // read the taps in reverse, as the input gradient does

  Index taps() const { return height * width; }
  Index depth() const { return taps() * in_channels; }
};

struct Source {
  Map map;
  bool upsample;
};

struct Geometry {
  Pair stride, padding, dilation;
};

// Winograd takes one source and a 3×3 filter, at stride 1 or 2. Its transposed form is the input
// gradient of stride 2, with a padding equal to a dilation of 1 or 3.
enum Algorithm { kDirect, kWinograd, kTransposedWinograd };

// For maps of `dtype`. The filter is always fp32; beside bf16 maps, its values are those of bf16.
Index packed_size(Filter filter, DType dtype);
void pack_filter(Team& team, Filter filter, DType dtype, float* packed);
// `packed` is pack_filter's result, or null to pack the filter now. Several sources, or an
// upsampled one, need a 1×1 filter with stride 1 and no padding.
void conv_forward(Team& team, std::vector<Source> sources, Filter filter, const float* packed,
                  Geometry geometry, int algorithm, EpilogueArgs args, Map residual, Map out);

// conv_weight_gradient.cpp, in fp32. The result is [out][in][y][x] from Winograd, and otherwise
// [out][y][x][in].
void conv_weight_gradient(Team& team, Map grad, Map x, Geometry geometry, Pair kernel,
                          bool winograd, float* grad_weight);

// attention.cpp. Features adjoin, but for those of `k` and `v`.
struct Heads {  // [batch][head][token][feature], in fp32
  float* data;
  Index batch, heads, tokens, features;
  Index batch_stride, head_stride, token_stride, feature_stride;

  float* at(Index head, Index token = 0) const {  // heads are numbered through the batch
    return data + head / heads * batch_stride + head % heads * head_stride + token * token_stride;
  }
};
void attention_forward(Team& team, Heads q, Heads k, Heads v, float scale, Heads out);
// The queries are cut into parts, and `grad_k` and `grad_v` have a batch for each, to be summed.
void attention_backward(Team& team, Heads grad, Heads q, Heads k, Heads v, float scale,
                        Heads grad_q, Heads grad_k, Heads grad_v);

// depthwise.cpp. `weight` is [C][size][size], with size 3, 5 or 7, and the padding is size / 2.
struct Stencil {
  const float* weight;
  Index size, stride;
};
// `transposed` gives the input's gradient from the output's. Where `copy` is a map, it takes
// x + `copy_residual`: the other half of a Ghost conv.
void depthwise_forward(Team& team, Map x, Stencil stencil, bool transposed, EpilogueArgs args,
                       Map residual, Map out, Map copy_residual, Map copy);
void depthwise_weight_gradient(Team& team, Map grad, Map x, Stencil stencil, float* grad_weight);

// gates.cpp. Sums over an image are split into `spans`.
struct Mlp {
  const float *first, *first_bias, *second, *second_bias;  // without `second`, one linear layer
  Index hidden;
  float slope;
  bool with_max, hard_sigmoid;
};
// `pooled` is [B][2][C]: the mean and the maximum. `gate` is [B][C].
void channel_gate(Team& team, Map x, Mlp mlp, Index spans, float* pooled, float* gate);

// The spatial half. `planes` is [B][2][H + size − 1][W + size − 1], with zero borders, and holds
// the mean and the maximum of gate · x over the channels. `logits` is [B][H][W], or null for no
// such half.
struct Spatial {
  const float *weight, *bias;  // [2][size][size], and one value or null
  Index size;
  bool max_first, share_ties;
  float *planes, *logits;
};
void spatial_logits(Team& team, Map x, const float* gate, Spatial spatial);
void apply_gates(Team& team, Map x, const float* gate, const float* logits, Map out);

// gates_backward.cpp. A tie is the first position of a maximum or, if shared, the number of them.
void logit_gradient(Team& team, Map grad, Map x, const float* gate, Spatial spatial,
                    float* grad_logits, float* ties);
// `grad_logits` is padded as `planes` is. `grad_planes` is [B][2][H][W], and `partial` is
// [B][2][size][size].
void spatial_conv_gradient(Team& team, Map x, Spatial spatial, const float* grad_logits,
                           float* grad_planes, float* partial);
struct GateGradient {
  Map grad, x;
  const float *gate, *pooled;
  Spatial spatial;
  const float *grad_planes, *pixel_ties;
  bool share_ties;  // of the maximum over an image
};
// Both results are [B][spans][C].
void gate_gradient(Team& team, GateGradient args, Index spans, float* grad_gate, float* ties);
// `grad_pooled` is already divided by the pixels, and by any shared ties.
void gated_input_gradient(Team& team, GateGradient args, const float* grad_pooled,
                          const float* ties, Map grad_x);

// eca.cpp. `means` and `gate` are [B][C]. `grad_bias` and `grad_x` may be absent.
struct ChannelConv {
  const float *weight, *bias;  // [size], with size odd, and one value or null
  Index size;
};
void eca_forward(Team& team, Map x, ChannelConv conv, float* means, float* gate, Map out,
                 Index spans);
void eca_backward(Team& team, Map grad, Map x, ChannelConv conv, const float* means,
                  const float* gate, float* grad_weight, float* grad_bias, Map grad_x, Index spans);
void eca_forward_nchw(Team& team, Nchw x, ChannelConv conv, float* means, float* gate, Nchw out);
void eca_backward_nchw(Team& team, Nchw grad, Nchw x, ChannelConv conv, const float* means,
                       const float* gate, float* grad_weight, float* grad_bias, Nchw grad_x);

// coordinate.cpp. Each array holds strips, [B·H + B·W][C]: every image's rows, then their columns.
void strip_means(Team& team, Map x, float* means);
// `gates` comes as the logits, and leaves as their sigmoids.
void apply_strip_gates(Team& team, Map x, float* gates, Map out);
void strip_means_nchw(Team& team, Nchw x, float* means);
void apply_strip_gates_nchw(Team& team, Nchw x, float* gates, Nchw out);
void strip_logit_gradient(Team& team, Map grad, Map x, const float* gates, float* grad_logits);
void strip_input_gradient(Team& team, Map grad, const float* gates, const float* grad_means,
                          Map grad_x);

// criss_cross.cpp. out = γ · attended + residual; `attended` may be `out`. A null γ is 1.
// `softmaxes` has each pixel's largest logit and its sum of weights. As one log-sum-exp, unscaled
// logits would leave the sum too few bits.
struct Qkv {
  Map q, k, v;
};
void criss_cross_forward(Team& team, Qkv in, const float* gamma, Map residual, Map attended,
                         float* softmaxes, Map out);
// `deltas` takes Σ grad · attended of each pixel.
void criss_cross_backward(Team& team, Map grad, Qkv in, const float* gamma, Map attended,
                          const float* softmaxes, float* deltas, Qkv grads);

// bifpn.cpp. `normalization` is a position in ops.bifpn.reference.NORMALIZATIONS.
struct Weighting {
  const float* weights;
  int normalization;
  float eps;
  int activation;
  float slope;
};
void weighted_sum_forward(Team& team, std::vector<Source> sources, Weighting weighting, Map out);
// `dots` takes the gradient of each normalised weight.
void weighted_sum_backward(Team& team, Map grad, std::vector<Source> sources, Weighting weighting,
                           std::vector<Map> grads, float* dots);

// atrous.cpp. `sums` is [B][spans][C] of Σ weight · x, where a null `pixel_weights` is all ones.
void channel_sums(Team& team, Map x, const float* pixel_weights, Index spans, float* sums);
// out = epilogue(x + offsets[image] + gains[pixel] · direction), and projections[pixel] =
// (x + offsets[image]) · direction. Each of the last three may be null.
void add_context(Team& team, Map x, const float* offsets, const float* direction,
                 const float* gains, float* projections, EpilogueArgs args, Map out);
// out = far + switch · (near − far)
void blend_forward(Team& team, Map near, Map far, const float* switches, Map out);
void blend_backward(Team& team, Map grad, Map near, Map far, const float* switches, Map grad_near,
                    Map grad_far, float* grad_switches);

// pyramid.cpp. With `cascade`, each level pools the one before it; otherwise each pools x.
void pyramid_pool_forward(Team& team, Map x, std::vector<Index> radii, bool cascade, Map out);
void pyramid_pool_backward(Team& team, Map grad, Map x, Map out, std::vector<Index> radii,
                           bool cascade, Map grad_x);

// max_pool.cpp
void max_pool_forward(Team& team, Map x, Map out);
void max_pool_backward(Team& team, Map grad, Map x, Map grad_x);

// decode.cpp. One level: `logits` is [B, anchors, H, W, fields], and `rows` points to the level's
// first row in a [B, rows_per_image, fields] tensor.
void decode_level(Team& team, Map x, const float* anchors, Index anchor_count,
                  const float* cell_size, void* logits, void* rows, Index rows_per_image);

// anchor_free.cpp. One level. Each output points to the level's first cell in a
// [B, channels, cells] tensor. `extras` may be absent.
struct Decoding {
  enum { kCentres, kCorners, kRotated };
  const float* bins;  // null where the box's four channels are the distances themselves
  const float* stride;
  int form;
  Index keypoint_fields;  // 2 or 3, or 0 where the extras are copied
  float keypoint_gain, keypoint_offset;
};
void decode_cells(Team& team, Map boxes, Map classes, Map extras, Decoding how, void* box_logits,
                  void* class_logits, void* extra_logits, void* decoded, Index cells);

// simam.cpp. `statistics` is [B][2][C]: each plane's mean, and its unbiased variance plus λ.
void simam_forward(Team& team, Map x, float lambda, float* statistics, Map out);
void simam_forward_nchw(Team& team, Nchw x, float lambda, Nchw out);
void simam_backward(Team& team, Map grad, Map x, const float* statistics, Map grad_x);

// encoding.cpp. Matrices are [pixel][code]. `distances` comes as x · codeword, and leaves as
// ‖x − codeword‖². `weights` takes softmax(scale · distance).
void soft_assign(Team& team, Map x, Index codes, const float* code_norms, const float* scale,
                 float* distances, float* weights);
// `products` comes as x · grad, and leaves as the terms of the scale's gradient. `offsets` is
// [B][code] of codeword · grad. `mixed` is [pixel][2][code]: the weights, and the gradient of the
// distances. `grad_x` takes 2x times the sum of the latter.
void soft_assign_backward(Team& team, Map x, Index codes, const float* offsets, const float* scale,
                          const float* distances, const float* weights, float* products,
                          float* mixed, Map grad_x);

// box_loss.cpp. Boxes and `slopes`, the loss's gradient in `boxes`, are [count][4]. `kind` is a
// position in ops.box_loss.reference.KINDS.
void box_loss(Team& team, const float* boxes, const float* targets, Index count, int kind,
              float* losses, float* slopes);

// focal.cpp
struct Focus {
  float gamma, positive, negative, pos_weight;  // `positive` is α, and `negative` is 1 − α
};
void focal_loss(Team& team, const float* logits, const float* targets, Index count, Focus focus,
                float* losses, float* slopes);

}  // namespace agrikern
