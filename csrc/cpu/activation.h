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

// u · Φ(u), with Φ from Abramowitz and Stegun's 7.1.26: its error is under 3e-7.
struct Gelu {
  template <class V>
  static AGRIKERN_INLINE V bell(V u) {
    return exp2(u * u * (-0.5f * kLog2E));
  }
  template <class V>
  static AGRIKERN_INLINE V cdf(V u, V bell) {
    const V t = 1.f / (1.f + abs(u) * 0.231641888f);
    const V tail =
        bell * t *
        polynomial(t, 0.127414796f, -0.142248368f, 0.710706871f, -0.726576014f, 0.530702715f);
    return each([](Vec u, Vec tail) AGRIKERN_LAMBDA { return u > 0.f ? 1.f - tail : tail; }, u,
                tail);
  }
  template <class V>
  AGRIKERN_INLINE V operator()(V u) const {
    return u * cdf(u, bell(u));
  }
  template <class V>
  AGRIKERN_INLINE V backward(V u, V g) const {
    const V density = bell(u);
    return g * (cdf(u, density) + u * density * 0.39894228f);
  }
};

// ReLU6 and the hard sigmoid, or with `times_input` hard swish: a ramp from `low` to `low` + 6.
struct Ramp {
  float low, slope;
  bool times_input;
  template <class V>
  AGRIKERN_INLINE V ramp(V u) const {
    return each([](Vec v) AGRIKERN_LAMBDA { return clamp(v, 0.f, 6.f); }, u - low) * slope;
  }
  template <class V>
  AGRIKERN_INLINE V operator()(V u) const {
    return times_input ? u * ramp(u) : ramp(u);
  }
  template <class V>
  AGRIKERN_INLINE V backward(V u, V g) const {
    const auto on_ramp = [](Vec u, Vec g, Vec low) AGRIKERN_LAMBDA {
      return (u <= low) | (u >= low + 6.f) ? Vec{} : g;
    };
    const V rising = each(on_ramp, u, g * slope, low);
    return times_input ? g * ramp(u) + u * rising : rising;
  }
};

// u · tanh(softplus(u))
struct Mish {
  template <class V>
  static AGRIKERN_INLINE V gate(V u) {
    const V e = exp2(each([](Vec v) AGRIKERN_LAMBDA { return clamp(v, -90.f, 20.f); }, u) * kLog2E);
    const V n = e * (e + 2.f);
    return n / (n + 2.f);
  }
  template <class V>
  AGRIKERN_INLINE V operator()(V u) const {
    return u * gate(u);
  }
  template <class V>
  AGRIKERN_INLINE V backward(V u, V g) const {
    const V t = gate(u);
    return g * (t + u * sigmoid(u) * (1.f - t * t));
  }
};

// Calls body(activation). `kind` is a position in ops.activation.KINDS.
template <class Body>
void with_activation(int kind, float slope, Body&& body) {
  switch (kind) {
    case 0: return body(Identity{});
    case 1: return body(Silu{});
    case 2: return body(Relu{});
    case 3: return body(LeakyRelu{slope});
    case 4: return body(Gelu{});
    case 5: return body(Ramp{0.f, 1.f, false});
    case 6: return body(Ramp{-3.f, 1.f / 6, false});
    case 7: return body(Ramp{-3.f, 1.f / 6, true});
    default: return body(Mish{});
  }
}

}  // namespace agrikern
