// NCHW to channels-last and back, through register transposes.
#include "kernels.h"

namespace agrikern {
namespace {

// A strip of 64 pixels reads or writes four whole cache lines of each plane.
constexpr Index kStrip = 4 * kLineFloats;

// Calls body(T{}, offset in the planes, pixel, channel, pixel count, channel count) per block.
template <class Body>
void for_each_block(Team& team, const Map& map, Body body) {
  const Index area = map.height * map.width, strips = ceil_div(area, kStrip);
  with_dtype(map.dtype, [&](auto zero) {
    team.split(map.batch * strips, kStrip * map.channels, [=](Range range) {
      for (Index strip = range.begin; strip < range.end; ++strip) {
        const Index image = strip / strips, first = strip % strips * kStrip;
        for_each_vector(map.channels, [&](Index c, int channels) AGRIKERN_LAMBDA {
          for_each_vector(std::min(kStrip, area - first), [&](Index p, int pixels) AGRIKERN_LAMBDA {
            body(zero, (image * map.channels + c) * area + first + p, image * area + first + p, c,
                 pixels, channels);
          });
        });
      }
    });
  });
}

}  // namespace

void planes_to_map(Team& team, const void* planes, Map out) {
  for_each_block(
      team, out,
      [=](auto zero, Index offset, Index p, Index c, int pixels, int channels) AGRIKERN_LAMBDA {
        using T = decltype(zero);
        transpose(static_cast<const T*>(planes) + offset, out.height * out.width, channels, pixels,
                  [&](int j, Vec v) AGRIKERN_LAMBDA { store(out.at<T>(p + j) + c, v, channels); });
      });
}

void map_to_planes(Team& team, Map x, void* planes) {
  for_each_block(
      team, x,
      [=](auto zero, Index offset, Index p, Index c, int pixels, int channels) AGRIKERN_LAMBDA {
        using T = decltype(zero);
        T* to = static_cast<T*>(planes) + offset;
        transpose(x.at<T>(p) + c, x.stride, pixels, channels, [&](int j, Vec v) AGRIKERN_LAMBDA {
          store(to + j * x.height * x.width, v, pixels);
        });
      });
}

}  // namespace agrikern
