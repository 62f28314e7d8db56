// Every kernel that Python calls. agrikern/ops/<op>/cpu.py holds the launcher of each.
#pragma once

#include <array>
#include <vector>

#include "epilogue.h"

namespace agrikern {

// layout.cpp. `planes` is a contiguous NCHW tensor of the map's shape and dtype.
void planes_to_map(Team& team, const void* planes, Map out);
void map_to_planes(Team& team, Map x, void* planes);

// norm_act.cpp. `statistics` is [3, C]: mean, biased and unbiased variance.
// `sums` is [2, C]: the gradients of γ and β.
void batch_statistics(Team& team, Map z, float* statistics);
void norm_act_forward(Team& team, Map z, EpilogueArgs args, Map residual, Map out);
void norm_act_backward(Team& team, Map grad, Map z, EpilogueArgs args, bool batch_statistics,
                       Map grad_z, float* sums);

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

Index packed_size(Filter filter);
void pack_filter(Team& team, Filter filter, float* packed);
// `packed` is pack_filter's result, or null to pack the filter now. Several sources, or an
// upsampled one, need a 1×1 filter with stride 1 and no padding.
void conv_forward(Team& team, std::vector<Source> sources, Filter filter, const float* packed,
                  Geometry geometry, bool winograd, EpilogueArgs args, Map residual, Map out);

// pyramid.cpp. With `cascade`, each level pools the one before it; otherwise each pools x.
void pyramid_pool_forward(Team& team, Map x, std::vector<Index> radii, bool cascade, Map out);
void pyramid_pool_backward(Team& team, Map grad, Map x, Map out, std::vector<Index> radii,
                           bool cascade, Map grad_x);

// max_pool.cpp
void max_pool_forward(Team& team, Map x, Map out);
void max_pool_backward(Team& team, Map grad, Map x, Map grad_x);

// decode.cpp. One level: `logits` is [B, anchors, H, W, fields], and `rows` points to the level's
// first row in a [B, rows_per_image, fields] tensor.
void decode_level(Team& team, Map x, const float* anchors, Index anchor_count, float stride,
                  void* logits, void* rows, Index rows_per_image);

}  // namespace agrikern
