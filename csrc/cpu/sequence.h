// Kernel calls that are recorded once, and then run again in one call from Python, on other memory.
#pragma once

#include <functional>
#include <tuple>
#include <vector>

#include "team.h"

namespace agrikern {

// Recorded addresses from `begin` to `end` now lie at `offset` in the buffer with this number.
using Relocation = std::tuple<uintptr_t, uintptr_t, Index, Index>;

// Translates a recorded address. One in none of the ranges is null, or a constant.
struct Relocator {
  const std::vector<Relocation>* relocations = nullptr;
  const uintptr_t* buffers = nullptr;

  uintptr_t operator()(uintptr_t address) const {
    if (relocations)
      for (const auto& [begin, end, buffer, offset] : *relocations)
        if (address >= begin && address < end) return buffers[buffer] + offset + (address - begin);
    return address;
  }
};

struct Launch {
  std::function<void(Team&, const Relocator&)> run;
  std::vector<Relocation> relocations;
};

struct Sequence {
  std::vector<Launch> launches;

  void extend(const Sequence& recorded, const std::vector<Relocation>& relocations) {
    for (const Launch& launch : recorded.launches) launches.push_back({launch.run, relocations});
  }

  // From launch `first` on. Gives the launch that lacks scratch and the bytes it needs, or 0 bytes.
  std::pair<Index, Index> run(int threads, uintptr_t scratch, Index bytes, Index first,
                              const std::vector<uintptr_t>& buffers) const {
    for (Index i = first; i < Index(launches.size()); ++i) {
      Team team(threads, reinterpret_cast<void*>(scratch), bytes);
      try {
        launches[i].run(team, {&launches[i].relocations, buffers.data()});
      } catch (const Shortfall& shortfall) {
        return {i, shortfall.bytes};
      }
    }
    return {0, 0};
  }
};

}  // namespace agrikern
