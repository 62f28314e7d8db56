// The detection head's last step: one read of the conv's output gives the logits in anchor-major
// order and the decoded rows. With t = σ(logit): xy = (2t − ½ + cell) · stride, wh = (2t)² ·
// anchor.
#include "kernels.h"

namespace agrikern {

void decode_level(Team& team, Map x, const float* anchors, Index anchor_count,
                  const float* cell_size, void* logits, void* rows, Index rows_per_image) {
  const Index fields = x.channels / anchor_count, area = x.height * x.width;
  const float stride = *cell_size;
  with_dtype(x.dtype, [&](auto zero) {
    using T = decltype(zero);
    team.split(x.pixels(), x.channels, [=](Range pixels) {
      for (Index p = pixels.begin; p < pixels.end; ++p) {
        const Index image = p / area, cell = p % area;
        const Vec corner{cell % x.width - 0.5f, cell / x.width - 0.5f};
        for (Index a = 0; a < anchor_count; ++a) {
          const Vec size{0.f, 0.f, anchors[2 * a], anchors[2 * a + 1]};
          const T* from = x.at<T>(p) + a * fields;
          T* logit = static_cast<T*>(logits) + ((image * anchor_count + a) * area + cell) * fields;
          T* row = static_cast<T*>(rows) + (image * rows_per_image + a * area + cell) * fields;
          for_each_vector(fields, [&](Index f, int count) AGRIKERN_LAMBDA {
            const Vec z = load(from + f, count);
            Vec t = sigmoid(z);
            if (f == 0) {  // every vector has at least four lanes, so the box is in the first
              const Vec box = kLaneNumbers < 2 ? (2.f * t + corner) * stride : 4.f * t * t * size;
              t = kLaneNumbers < 4 ? box : t;
            }
            store(logit + f, z, count);
            store(row + f, t, count);
          });
        }
      }
    });
  });
}

}  // namespace agrikern
