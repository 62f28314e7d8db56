// Runs a CUDA kernel on the host. Each CUDA thread is a real thread, and only one runs at a time: it
// goes on until its next barrier, then wakes its neighbour. That is the most lopsided schedule that
// CUDA allows, so a missing barrier gives a wrong result every time. Odd blocks go in reverse order.
#pragma once

#include <semaphore.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

#define __device__
#define __global__
#define __launch_bounds__(...)
#define __expf expf
#define SHARED_MEMORY(name) unsigned char* name = host::shared

using std::max;
using std::min;

struct Dim {
  unsigned x;
};
inline thread_local Dim threadIdx;
inline Dim blockIdx, blockDim, gridDim;

template <class To, class From>
To same_bits(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}
inline float __uint_as_float(unsigned x) { return same_bits<float>(x); }
inline unsigned __float_as_uint(float x) { return same_bits<unsigned>(x); }
inline float __fdividef(float x, float y) { return x / y; }
inline float rsqrtf(float x) { return 1 / std::sqrt(x); }
inline float half_to_float(unsigned short x) { return same_bits<_Float16>(x); }
inline unsigned short float_to_half(float x) { return same_bits<unsigned short>(_Float16(x)); }

namespace host {

inline unsigned char* shared;
inline std::vector<sem_t> turns;
inline thread_local unsigned place;  // in the order of running

inline void pass_turn() { sem_post(&turns[(place + 1) % turns.size()]); }
inline void await_turn() {
  while (sem_wait(&turns[place]) != 0) {
  }
}

template <class Args>
void launch(void (*kernel)(Args), unsigned blocks, unsigned threads, size_t shared_bytes,
            const void* packed, size_t packed_bytes) {
  if (packed_bytes != sizeof(Args) || threads > 1024) std::abort();
  Args args;
  std::memcpy(&args, packed, sizeof args);
  blockDim.x = threads, gridDim.x = blocks;
  shared = static_cast<unsigned char*>(std::malloc(shared_bytes));  // exact, for AddressSanitizer
  turns = std::vector<sem_t>(threads);
  for (unsigned i = 0; i < threads; ++i) sem_init(&turns[i], 0, i == 0);
  std::vector<std::thread> pool;
  for (unsigned i = 0; i < threads; ++i)
    pool.emplace_back([=] {
      place = i;
      for (unsigned block = blocks; block-- > 0; pass_turn()) {
        await_turn();
        if (i == 0) blockIdx.x = block, std::memset(shared, 0xff, shared_bytes);  // NaN
        threadIdx.x = block % 2 ? threads - 1 - i : i;
        kernel(args);
      }
    });
  for (auto& thread : pool) thread.join();
  std::free(shared);
}

}  // namespace host

inline void __syncthreads() {
  host::pass_turn();
  host::await_turn();
}
