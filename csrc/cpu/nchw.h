// A view of a contiguous NCHW tensor. Gates read one as it is, since converting it and back would
// cost more than they do. A plane stays in cache from the pass that sums it to the one that scales.
#pragma once

#include "map.h"
#include "maths.h"
#include "team.h"

namespace agrikern {

struct Nchw {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
  Index batch = 0, channels = 0, height = 0, width = 0;

  explicit operator bool() const { return data != nullptr; }
  Index area() const { return height * width; }
  Index planes() const { return batch * channels; }

  template <class T>
  T* plane(Index index) const {  // numbered through the batch
    return static_cast<T*>(data) + index * area();
  }
};

// Calls body(T{}, plane, worker) for each.
template <class Body>
void for_each_plane(Team& team, const Nchw x, Body body) {
  const Index tasks = team.tasks_for(x.planes(), x.area());
  with_dtype(x.dtype, [&](auto zero) {
    team.run(tasks, [=](Index task, Index worker) {
      const Range planes(x.planes(), tasks, task);
      for (Index plane = planes.begin; plane < planes.end; ++plane) body(zero, plane, worker);
    });
  });
}

// Σ term(offset, count) over [0, size), in fp32 within a chunk and in fp64 across chunks.
template <class Term>
AGRIKERN_INLINE float sum_over(Index size, Term term) {
  constexpr Index kChunkSize = 32 * Quad::kSize;
  double total = 0;
  for (Index first = 0; first < size; first += kChunkSize) {
    Vec sum{};
    for_each_quad(std::min(kChunkSize, size - first), [&](Index i, auto count) AGRIKERN_LAMBDA {
      sum += add_parts(term(first + i, count), count);
    });
    total += sum_of_lanes(sum);
  }
  return total;
}

template <class T>
AGRIKERN_INLINE float mean_of(const T* plane, Index size) {
  const auto value = [=](Index i, auto count) AGRIKERN_LAMBDA { return load(plane + i, count); };
  return sum_over(size, value) / size;
}

// to = change(from), for a Vec or a Quad at a time.
template <class T, class Change>
AGRIKERN_INLINE void transform(const T* from, Index size, T* to, Change change) {
  for_each_quad(size, [&](Index i, auto count)
                          AGRIKERN_LAMBDA { store(to + i, change(load(from + i, count)), count); });
}

}  // namespace agrikern
