// An anchor-free head's last step. One read of a level's maps gives their logits as planes, and the
// decoded planes: the box, σ(classes), and any masks, keypoints or angle.
#include <cmath>

#include "kernels.h"

namespace agrikern {
namespace {

// A task's cells. It writes runs of four cache lines to each plane, and reads them back from L1.
constexpr Index kCells = 4 * kLineFloats;

// At most kLanes neighbouring cells of one image, in a [B, channels, cells] tensor.
template <class T>
struct Planes {
  T* data;
  Index cells;
  int count;

  Vec get(Index channel) const { return load(data + channel * cells, count); }
  void put(Index channel, Vec v) const { store(data + channel * cells, v, count); }
};

// Calls put(channel, its values) for `count` pixels of a map.
template <class T, class Put>
AGRIKERN_INLINE void each_channel(const Map& x, Index pixel, int count, Put&& put) {
  for_each_vector(x.channels, [&](Index first, int width) AGRIKERN_LAMBDA {
    transpose(opaque(x.at<T>(pixel) + first), x.stride, count, width,
              [&](int j, Vec v) AGRIKERN_LAMBDA { put(first + j, v); });
  });
}

// Σ softmax(logits) · bins, for one side of the box.
template <class T>
Vec expectation(const Planes<T>& logits, Index first, const float* bins, Index count) {
  Vec peak = logits.get(first);
  for (Index i = 1; i < count; ++i) peak = max(peak, logits.get(first + i));
  Vec total{}, sum{};
  for (Index i = 0; i < count; ++i) {
    const Vec weight = weight_of(logits.get(first + i) - peak);
    total += weight;
    sum += weight * bins[i];
  }
  return sum / total;
}

// `sides` are the distances from (x, y) to the left, top, right and bottom.
template <class T>
void put_box(const Planes<T>& out, const Vec (&sides)[4], Vec x, Vec y, Vec angle,
             const Decoding& how) {
  const float stride = *how.stride;
  if (how.form == Decoding::kCorners) {
    out.put(0, (x - sides[0]) * stride);
    out.put(1, (y - sides[1]) * stride);
    out.put(2, (x + sides[2]) * stride);
    out.put(3, (y + sides[3]) * stride);
    return;
  }
  Vec cos = splat(1.f), sin{};
  const Vec dx = 0.5f * (sides[2] - sides[0]), dy = 0.5f * (sides[3] - sides[1]);
  const bool turns = how.form == Decoding::kRotated;
  for (int i = 0; turns && i < out.count; ++i)
    cos[i] = std::cos(angle[i]), sin[i] = std::sin(angle[i]);
  out.put(0, (x + (turns ? dx * cos - dy * sin : dx)) * stride);
  out.put(1, (y + (turns ? dx * sin + dy * cos : dy)) * stride);
  out.put(2, (sides[0] + sides[2]) * stride);
  out.put(3, (sides[1] + sides[3]) * stride);
}

}  // namespace

void decode_cells(Team& team, Map boxes, Map classes, Map extras, Decoding how, void* box_logits,
                  void* class_logits, void* extra_logits, void* decoded, Index cells) {
  const Index area = boxes.area(), tiles = ceil_div(area, kCells), bins = boxes.channels / 4;
  const Index first_extra = 4 + classes.channels, fields = first_extra + extras.channels;
  with_dtype(boxes.dtype, [&](auto zero) {
    using T = decltype(zero);
    const auto decode = [=](Index image, Index cell, int count) {
      const auto planes = [&](void* data, Index channels) {
        return Planes<T>{static_cast<T*>(data) + image * channels * cells + cell, cells, count};
      };
      const Planes<T> out = planes(decoded, fields), sides = planes(box_logits, boxes.channels);
      const Planes<T> scores = planes(class_logits, classes.channels);
      const Index pixel = image * area + cell;
      Vec column{}, row{}, angle{};
      for (int i = 0; i < count; ++i)
        column[i] = (cell + i) % boxes.width, row[i] = (cell + i) / boxes.width;

      each_channel<T>(boxes, pixel, count, [&](Index c, Vec v) { sides.put(c, v); });
      each_channel<T>(classes, pixel, count, [&](Index c, Vec v) {
        scores.put(c, v);
        out.put(4 + c, sigmoid(v));
      });
      if (extras) {
        const Planes<T> raw = planes(extra_logits, extras.channels);
        each_channel<T>(extras, pixel, count, [&](Index c, Vec v) { raw.put(c, v); });
        angle = raw.get(0);
        for (Index c = 0; c < extras.channels; ++c) {
          Vec v = raw.get(c);
          if (how.keypoint_fields) {
            const Index field = c % how.keypoint_fields;
            const Vec origin = (field ? row : column) + how.keypoint_offset;
            v = field == 2 ? sigmoid(v) : (how.keypoint_gain * v + origin) * *how.stride;
          }
          out.put(first_extra + c, v);
        }
      }
      Vec distances[4];
      for (Index s = 0; s < 4; ++s)
        distances[s] = how.bins ? expectation(sides, s * bins, how.bins, bins) : sides.get(s);
      put_box(out, distances, column + 0.5f, row + 0.5f, angle, how);
    };
    team.split(boxes.batch * tiles, kCells * (boxes.channels + fields), [=](Range range) {
      for (Index tile = range.begin; tile < range.end; ++tile) {
        const Index first = tile % tiles * kCells, end = std::min(first + kCells, area);
        for (Index cell = first; cell < end; cell += kLanes)
          decode(tile / tiles, cell, int(std::min<Index>(kLanes, end - cell)));
      }
    });
  });
}

}  // namespace agrikern
