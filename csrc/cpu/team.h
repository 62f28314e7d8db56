// What one kernel call may use: PyTorch's threads, and scratch memory that PyTorch allocated.
#pragma once

#include <atomic>
#include <chrono>
#include <stdexcept>
#include <vector>

#include "simd.h"

namespace agrikern {

// torch_parallel_for, from PyTorch's stable C interface.
using ParallelFor = int32_t (*)(int64_t begin, int64_t end, int64_t grain,
                                void (*body)(int64_t begin, int64_t end, void* context),
                                void* context);

// Set once, when the module is loaded.
struct Machine {
  ParallelFor parallel_for = nullptr;
  Index l2_bytes = 0;
  bool has_dot = false;  // of bf16 pairs, in this CPU and this build
};
inline Machine machine;

// Shows how work would spread over more threads than a machine has. While a thread has one, it runs
// all tasks itself, and each parallel region adds the times at which it began and each task ended.
struct TaskLog {
  std::vector<std::vector<double>> regions;

  __attribute__((noinline)) void note(bool begins_region) {
    if (begins_region) regions.emplace_back();
    const auto now = std::chrono::steady_clock::now().time_since_epoch();
    regions.back().push_back(std::chrono::duration<double>(now).count());
  }
};
inline thread_local TaskLog* task_log = nullptr;

struct Memory {
  uintptr_t address;
  Index bytes;
};

// Thrown when a scratch is too small. Kernels are pure, so Python grows it and calls again.
struct Shortfall {
  bool of_workers;  // or of the shared one
  Index bytes;
};

// Waking a thread costs about as much as streaming this many elements.
constexpr Index kMinTaskElements = 16384;

// Part `part` of [0, size) cut into `parts` nearly equal ranges.
struct Range {
  Index begin, end;
  Range(Index size, Index parts, Index part)
      : begin(size * part / parts), end(size * (part + 1) / parts) {}
  Index size() const { return end - begin; }
};

class Team {
 public:
  // Each worker has the same part of `of_workers` in every kernel. Writing to a line that another
  // core holds costs more than the arithmetic on it, where the two share no cache.
  Team(int threads, Memory shared, Memory of_workers)
      : threads(threads),
        shared_(shared),
        first_worker_{of_workers.address, of_workers.bytes / threads / 64 * 64} {}

  const int threads;

  // Uninitialised memory, aligned to a cache line, that lasts until the call returns.
  template <class T = float>
  T* take(Index count) {
    const Index start = std::exchange(used_, used_ + round_up(count * Index(sizeof(T)), 64));
    if (used_ > shared_.bytes) throw Shortfall{false, used_};
    return reinterpret_cast<T*>(shared_.address + start);
  }

  template <class T>
  struct PerWorker {
    uintptr_t first;
    Index pitch;
    T* operator[](Index worker) const { return reinterpret_cast<T*>(first + worker * pitch); }
  };

  template <class T = float>
  PerWorker<T> take_each(Index count) {
    const Index start = used_by_each_;
    used_by_each_ += round_up(count * Index(sizeof(T)), 64);
    if (used_by_each_ > first_worker_.bytes) throw Shortfall{true, used_by_each_ * threads};
    return {first_worker_.address + start, first_worker_.bytes};
  }

  // How many tasks to cut `items` into, when each streams `elements`.
  Index tasks_for(Index items, Index elements) const {
    const Index worthwhile = std::min(items, items * elements / kMinTaskElements);
    return std::clamp<Index>(worthwhile, 1, 4 * threads);
  }

  // Calls body(task, worker) once per task. Each worker starts on its own share, whose pixels the
  // kernel before left in its cache, and then helps the others. So a result must depend on the task
  // alone; `worker` only picks scratch.
  template <class Body>
  void run(Index tasks, Body&& body) const {
    const Index workers = std::min<Index>(tasks, threads), shares = std::min(workers, kMaxShares);
    struct alignas(64) Counter {
      std::atomic<Index> next;
    } counters[kMaxShares];
    for (Index i = 0; i < shares; ++i)
      counters[i].next.store(Range(tasks, shares, i).begin, std::memory_order_relaxed);
    TaskLog* const log = task_log;
    if (log) log->note(true);
    auto work = [&](Index worker) {
      for (Index i = 0; i < shares; ++i) {
        const Index share = (worker + i) % shares, end = Range(tasks, shares, share).end;
        std::atomic<Index>& next = counters[share].next;
        while (next.load(std::memory_order_relaxed) < end)
          if (const Index task = next.fetch_add(1, std::memory_order_relaxed); task < end) {
            body(task, worker);
            if (log) log->note(false);
          }
      }
    };
    if (workers <= 1 || log) return work(0);
    const auto enter = [](int64_t worker, int64_t, void* context) {
      (*static_cast<decltype(work)*>(context))(worker);
    };
    if (machine.parallel_for(0, workers, 1, enter, &work) != 0)
      throw std::runtime_error("PyTorch's thread pool failed to run an agrikern kernel");
  }

  // Calls body(range) over [0, items), where each item streams `elements`.
  template <class Body>
  void split(Index items, Index elements, Body&& body) const {
    const Index tasks = tasks_for(items, elements);
    run(tasks, [&](Index task, Index) { body(Range(items, tasks, task)); });
  }

  // Calls body(image, span, its pixels), numbering spans through the batch. A kernel that sums over
  // an image writes one partial result per span.
  template <class Body>
  void each_span(Index images, Index area, Index spans, Body&& body) const {
    run(images * spans, [&](Index task, Index) {
      Range pixels(area, spans, task % spans);
      pixels.begin += task / spans * area, pixels.end += task / spans * area;
      body(task / spans, task, pixels);
    });
  }

 private:
  static constexpr Index kMaxShares = 64;

  Memory shared_, first_worker_;
  Index used_ = 0, used_by_each_ = 0;
};

}  // namespace agrikern
