// The activations that kernels fuse.
#pragma once

#include "maths.h"

namespace agrikern {

// Each activation takes a Vec or a Quad. backward(u, g) is g · act′(u).

struct Identity {
  template <class V>
  AGRIKERN_INLINE V operator()(V u) const {
    return u;
  }
  template <class V>
  AGRIKERN_INLINE V backward(V, V g) const {
    return g;
  }
};

struct Silu {
  template <class V>
  AGRIKERN_INLINE V operator()(V u) const {
    return u / (1.f + exp2(u * -kLog2E));
  }
  template <class V>
  AGRIKERN_INLINE V backward(V u, V g) const {
    const V s = sigmoid(u);
    return g * s * (1.f + u * (1.f - s));
  }
};

struct Relu {
  template <class V>
  AGRIKERN_INLINE V operator()(V u) const {
    return backward(u, u);
  }
  template <class V>
  AGRIKERN_INLINE V backward(V u, V g) const {
    return each([](Vec u, Vec g) AGRIKERN_LAMBDA { return u <= 0.f ? Vec{} : g; }, u, g);
  }
};

struct LeakyRelu {
  float slope;
  template <class V>
  AGRIKERN_INLINE V operator()(V u) const {
    return backward(u, u);
  }
  template <class V>
  AGRIKERN_INLINE V backward(V u, V g) const {
    return each([](Vec u, Vec g, Vec slope) AGRIKERN_LAMBDA { return u > 0.f ? g : g * slope; }, u,
                g, slope);
  }
};

// Calls body(activation). `kind` is a position in ops.activation.KINDS.
template <class Body>
void with_activation(int kind, float slope, Body&& body) {
  switch (kind) {
    case 0: return body(Identity{});
    case 1: return body(Silu{});
    case 2: return body(Relu{});
    default: return body(LeakyRelu{slope});
  }
}

}  // namespace agrikern
