// CIoU and SIoU with their analytic gradients, one box to a lane. ops/box_loss/reference.py has the
// formulas.
#include "kernels.h"

namespace agrikern {
namespace {

constexpr float kEps = 1e-7f;
enum Kind { kCiou, kSiou };

// ∂max(a, b) / ∂a. A tie is shared, as in torch.maximum.
AGRIKERN_INLINE Vec leads(Vec a, Vec b) { return a > b ? splat(1.f) : a == b ? splat(.5f) : Vec{}; }
AGRIKERN_INLINE Vec sign(Vec x) { return 2.f * leads(x, Vec{}) - 1.f; }
AGRIKERN_INLINE Vec decay(Vec x) { return exp2(x * -kLog2E); }

// What a loss reads along one axis, and the loss's derivative in each.
struct Axis {
  Vec size, other, overlap, hull, offset;
  Vec of_size{}, of_overlap{}, of_hull{}, of_offset{};
  Vec starts_last, ends_first, meets;

  Axis(Vec low, Vec high, Vec other_low, Vec other_high)
      : size(high - low),
        other(other_high - other_low),
        overlap(-max(-high, -other_high) - max(low, other_low)),
        hull(max(high, other_high) + max(-low, -other_low)),
        offset(((other_low - low) + (other_high - high)) * .5f),
        starts_last(leads(low, other_low)),
        ends_first(leads(other_high, high)),
        meets(overlap < 0.f ? Vec{} : splat(1.f)) {
    overlap *= meets;
  }

  Vec of_edge(Vec inner) const {
    return of_size + inner * meets * of_overlap + (1.f - inner) * of_hull;
  }
  Vec of_low() const { return -of_edge(starts_last) - .5f * of_offset; }
  Vec of_high() const { return of_edge(ends_first) - .5f * of_offset; }
};

// Each term returns its value, and adds the loss's derivatives to the axes. The loss has −IoU.
Vec iou_term(Axis& x, Axis& y) {
  const Vec shared = x.overlap * y.overlap;
  const Vec rate = 1.f / (x.size * y.size + x.other * y.other - shared + kEps), iou = shared * rate;
  for (auto [a, b] : {std::pair(&x, &y), std::pair(&y, &x)}) {
    a->of_overlap = -(1.f + iou) * rate * b->overlap;
    a->of_size = iou * rate * b->size;
  }
  return iou;
}

Vec ciou_term(Axis& x, Axis& y, Vec iou) {
  const Vec rate = 1.f / (x.hull * x.hull + y.hull * y.hull + kEps);
  const Vec distance = (x.offset * x.offset + y.offset * y.offset) * rate;
  for (Axis* a : {&x, &y}) {
    a->of_offset = 2.f * a->offset * rate;
    a->of_hull = -2.f * a->hull * distance * rate;
  }
  constexpr float kFourOverPiSquared = 0.405284735f;
  const Vec height = y.size + kEps, turn = atan(x.other / (y.other + kEps)) - atan(x.size / height);
  const Vec v = kFourOverPiSquared * turn * turn, alpha = v / (1.f - iou + v + kEps);
  const Vec of_turn = 2.f * kFourOverPiSquared * alpha * turn / (x.size * x.size + height * height);
  x.of_size -= of_turn * height;
  y.of_size += of_turn * x.size;
  return distance + alpha * v;
}

Vec siou_term(Axis& x, Axis& y) {
  const Vec rate = 1.f / (x.offset * x.offset + y.offset * y.offset + kEps);
  const Vec angle = 2.f * abs(x.offset * y.offset) * rate, gamma = 2.f - angle;
  Vec total{}, of_angle{};
  for (Axis* a : {&x, &y}) {
    const Vec per_hull = 1.f / (a->hull + kEps), r = a->offset * per_hull,
              far = decay(gamma * r * r);
    of_angle -= .5f * far * r * r;
    a->of_offset = far * gamma * r * per_hull;
    a->of_hull = -a->of_offset * r;

    const Vec per_size = 1.f / (max(a->size, a->other) + kEps);
    const Vec omega = abs(a->size - a->other) * per_size, kept = decay(omega), shape = 1.f - kept;
    const Vec cube = shape * shape * shape;
    a->of_size += 2.f * cube * kept * per_size *
                  (sign(a->size - a->other) - omega * leads(a->size, a->other));
    total += 1.f - far + cube * shape;
  }
  for (auto [a, b] : {std::pair(&x, &y), std::pair(&y, &x)})
    a->of_offset += of_angle * 2.f * rate * (sign(a->offset) * abs(b->offset) - angle * a->offset);
  return .5f * total;
}

}  // namespace

void box_loss(Team& team, const float* boxes, const float* targets, Index count, int kind,
              float* losses, float* slopes) {
  team.split(count, 64, [=](Range range) {  // a box costs about as much as streaming 64 elements
    for_each_vector(range.size(), [&](Index offset, int lanes) {
      const Index first = range.begin + offset;
      Vec a[4], b[4];
      transpose(boxes + 4 * first, 4, lanes, 4, [&](int j, Vec v) { a[j] = v; });
      transpose(targets + 4 * first, 4, lanes, 4, [&](int j, Vec v) { b[j] = v; });
      Axis x(a[0], a[2], b[0], b[2]), y(a[1], a[3], b[1], b[3]);
      const Vec iou = iou_term(x, y);
      store(losses + first, 1.f - iou + (kind == kCiou ? ciou_term(x, y, iou) : siou_term(x, y)),
            lanes);
      float edges[4][kLanes];
      store(edges[0], x.of_low()), store(edges[1], y.of_low());
      store(edges[2], x.of_high()), store(edges[3], y.of_high());
      transpose(edges[0], kLanes, 4, lanes,
                [&](int i, Vec v) { store(slopes + 4 * (first + i), v, 4); });
    });
  });
}

}  // namespace agrikern
