// A view of a channels-last feature map. Python has checked its shape, dtype and strides.
#pragma once

#include "simd.h"

namespace agrikern {

enum class DType { kFloat32, kBFloat16 };

// Pixels are evenly spaced, `stride` elements apart, so a map may be a channel slice of a wider
// one.
struct Map {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
  Index batch = 0, channels = 0, height = 0, width = 0, stride = 0;

  explicit operator bool() const { return data != nullptr; }
  Index area() const { return height * width; }
  Index pixels() const { return batch * height * width; }

  template <class T>
  Map image(Index index) const {
    return {at<T>(index * area()), dtype, 1, channels, height, width, stride};
  }

  template <class T = float>
  T* at(Index pixel) const {
    return static_cast<T*>(data) + pixel * stride;
  }
  template <class T = float>
  T* at(Index image, Index y, Index x) const {
    return at<T>((image * height + y) * width + x);
  }
};

// Calls body(T{}), where T is the element type.
template <class Body>
void with_dtype(DType dtype, Body&& body) {
  dtype == DType::kFloat32 ? body(float{}) : body(BFloat16{});
}

}  // namespace agrikern
