// The 2×2 max pool with stride 2. Backward finds each winner again, so no indices are stored.
#include "kernels.h"

namespace agrikern {
namespace {

// Calls body(T{}, output pixel, the window's four pixels, channel, count, maximum, winner 0..3).
template <class Body>
void for_each_window(Team& team, const Map x, Body body) {
  const Index height = x.height / 2, width = x.width / 2;
  with_dtype(x.dtype, [&](auto zero) {
    using T = decltype(zero);
    team.split(x.batch * height, 2 * x.width * x.channels, [=](Range rows) {
      for (Index row = rows.begin; row < rows.end; ++row) {
        const Index top = (row / height * x.height + row % height * 2) * x.width;
        for (Index column = 0; column < width; ++column) {
          const Index p = top + 2 * column, window[4] = {p, p + 1, p + x.width, p + x.width + 1};
          for_each_vector(x.channels, [&](Index c, int count) AGRIKERN_LAMBDA {
            Vec best = load(x.at<T>(p) + c, count);
            Ints winner{};
            AGRIKERN_UNROLL
            for (int i = 1; i < 4; ++i) {
              const Vec value = load(x.at<T>(window[i]) + c, count);
              const Ints wins = beats(value, best);
              best = wins ? value : best;
              winner = wins ? Ints{} + i : winner;
            }
            body(zero, row * width + column, window, c, count, best, winner);
          });
        }
      }
    });
  });
}

}  // namespace

void max_pool_forward(Team& team, Map x, Map out) {
  for_each_window(team, x,
                  [=](auto zero, Index p, const Index*, Index c, int count, Vec best, Ints)
                      AGRIKERN_LAMBDA { store(out.at<decltype(zero)>(p) + c, best, count); });
}

// The last row or column of an odd map is in no window, and is left as it is.
void max_pool_backward(Team& team, Map grad, Map x, Map grad_x) {
  for_each_window(team, x,
                  [=](auto zero, Index p, const Index* window, Index c, int count, Vec, Ints winner)
                      AGRIKERN_LAMBDA {
                        using T = decltype(zero);
                        const Vec g = load(grad.at<T>(p) + c, count);
                        AGRIKERN_UNROLL
                        for (int i = 0; i < 4; ++i)
                          store(grad_x.at<T>(window[i]) + c, winner == i ? g : Vec{}, count);
                      });
}

}  // namespace agrikern
