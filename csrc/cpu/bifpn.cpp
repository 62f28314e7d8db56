// BiFPN's fusion: act(Σ ŵᵢ·xᵢ), reading a coarse source through the upsampling.
#include "kernels.h"

namespace agrikern {
namespace {

constexpr int kMaxSources = 8;  // as in ops/bifpn

class Terms {
 public:
  Terms(const std::vector<Source>& sources, const Weighting& weighting) : count(sources.size()) {
    enum { kNone, kLinear, kRelu, kSilu, kSoftmax };
    const float* raw = weighting.weights;
    const int kind = weighting.normalization;
    float total = 0;
    for (int i = 0; i < count; ++i) {
      const float w = raw[i];
      sources_[i] = sources[i];
      weights[i] = kind == kSoftmax         ? std::exp(w - *std::max_element(raw, raw + count))
                   : kind == kRelu && w < 0 ? 0.f
                                            : w;
      total += kind == kSilu ? w / (1 + std::exp(-w)) : weights[i];
    }
    if (kind != kSoftmax) total += weighting.eps;  // last, since the weights may cancel
    for (int i = 0; i < count && kind != kNone; ++i) weights[i] /= total;
  }

  const int count;
  float weights[kMaxSources];

  bool is_coarse(int i) const { return sources_[i].upsample; }

  template <class T>
  void locate(Index image, Index y, Index x, const T* (&pixels)[kMaxSources]) const {
    for (int i = 0; i < count; ++i)
      pixels[i] = sources_[i].map.at<T>(image, y >> is_coarse(i), x >> is_coarse(i));
  }

  template <class T, class Count>
  AGRIKERN_INLINE auto sum(const T* const (&pixels)[kMaxSources], Index c, Count lanes) const {
    auto total = load(pixels[0] + c, lanes) * weights[0];
    for (int i = 1; i < count; ++i) total = total + load(pixels[i] + c, lanes) * weights[i];
    return total;
  }

 private:
  Source sources_[kMaxSources];
};

}  // namespace

void weighted_sum_forward(Team& team, std::vector<Source> sources, Weighting weighting, Map out) {
  const Terms terms(sources, weighting);
  with_dtype(out.dtype, [&](auto zero) {
    using T = decltype(zero);
    with_activation(weighting.activation, weighting.slope, [&](auto act) {
      team.split(out.batch * out.height, out.width * out.channels, [=](Range rows) {
        for (Index row = rows.begin; row < rows.end; ++row)
          for (Index x = 0; x < out.width; ++x) {
            const T* pixels[kMaxSources];
            terms.locate(row / out.height, row % out.height, x, pixels);
            T* to = out.at<T>(row * out.width + x);
            for_each_quad(out.channels, [&](Index c, auto lanes) AGRIKERN_LAMBDA {
              store(to + c, act(terms.sum(pixels, c, lanes)), lanes);
            });
          }
      });
    });
  });
}

// With g = grad · act′(sum): dxᵢ = ŵᵢ·g, summed over its square if coarse, and dŵᵢ = Σ g·xᵢ.
void weighted_sum_backward(Team& team, Map grad, std::vector<Source> sources, Weighting weighting,
                           std::vector<Map> grads, float* dots) {
  const Terms terms(sources, weighting);
  const Index side =
      1 + std::any_of(sources.begin(), sources.end(), [](auto& s) { return s.upsample; });
  const Index height = grad.height / side, channels = grad.channels;
  const Index tasks = team.tasks_for(grad.batch * height, side * grad.width * channels);
  double* partial = team.take<double>(tasks * kMaxSources);
  const auto squares = team.take_each(channels);
  std::fill_n(partial, tasks * kMaxSources, 0.);

  with_dtype(grad.dtype, [&](auto zero) {
    using T = decltype(zero);
    with_activation(weighting.activation, weighting.slope, [&](auto act) {
      team.run(tasks, [&, terms](Index task, Index worker) {
        const Range rows(grad.batch * height, tasks, task);
        float* square = squares[worker];  // Σ g over the square so far
        for (Index cell = rows.begin * (grad.width / side); cell < rows.end * (grad.width / side);
             ++cell) {
          const Index row = cell / (grad.width / side), image = row / height;
          Vec products[kMaxSources] = {};
          for (Index corner = 0; corner < side * side; ++corner) {
            const Index y = row % height * side + corner / 2,
                        x = cell % (grad.width / side) * side + corner % 2;
            const T *pixels[kMaxSources], *upstream = grad.at<T>(image, y, x);
            terms.locate(image, y, x, pixels);
            T* to[kMaxSources];
            for (int i = 0; i < terms.count; ++i)
              to[i] = terms.is_coarse(i) ? grads[i].at<T>(cell) : grads[i].at<T>(image, y, x);
            for_each_quad(channels, [&](Index c, auto lanes) AGRIKERN_LAMBDA {
              const auto g = act.backward(terms.sum(pixels, c, lanes), load(upstream + c, lanes));
              const auto so_far = corner ? g + load(square + c, lanes) : g;
              store(square + c, so_far, lanes);
              for (int i = 0; i < terms.count; ++i) {
                products[i] += add_parts(g * load(pixels[i] + c, lanes));
                store(to[i] + c, (terms.is_coarse(i) ? so_far : g) * terms.weights[i], lanes);
              }
            });
          }
          for (int i = 0; i < terms.count; ++i)
            partial[task * kMaxSources + i] += sum_of_lanes(products[i]);
        }
      });
    });
  });
  for (int i = 0; i < terms.count; ++i) {
    for (Index task = 1; task < tasks; ++task) partial[i] += partial[task * kMaxSources + i];
    dots[i] = partial[i];
  }
}

}  // namespace agrikern
