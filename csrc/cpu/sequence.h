// Kernel calls that are recorded once, and then run again in one call from Python, on other memory.
#pragma once

#include <functional>
#include <optional>
#include <tuple>
#include <vector>

#include "team.h"

namespace agrikern {

// How Python spells a Team: its threads, and the address and bytes of each of its scratches.
using Resources = std::tuple<int, uintptr_t, Index, uintptr_t, Index>;

inline Team team_of(const Resources& resources) {
  const auto [threads, shared, shared_bytes, of_workers, worker_bytes] = resources;
  return {threads, {shared, shared_bytes}, {of_workers, worker_bytes}};
}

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

  // From launch `first` on. Gives the launch that lacks scratch and what it lacks, or nothing.
  std::optional<std::tuple<Index, bool, Index>> run(const Resources& resources, Index first,
                                                    const std::vector<uintptr_t>& buffers) const {
    for (Index i = first; i < Index(launches.size()); ++i) {
      Team team = team_of(resources);
      try {
        launches[i].run(team, {&launches[i].relocations, buffers.data()});
      } catch (const Shortfall& shortfall) {
        return {{i, shortfall.of_workers, shortfall.bytes}};
      }
    }
    return {};
  }
};

}  // namespace agrikern
