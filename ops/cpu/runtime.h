// Runs CPU kernels on torch's thread pool, with one instantiation for each instruction set.
#pragma once

#include <exception>
#include <new>
#include <type_traits>

#include "s2anet.h"

namespace s2anet {

extern s2anet_parallel_for thread_pool;
extern int32_t instruction_set;

using Task = void (*)(int64_t, int64_t, void*);

// The number of floats in one SIMD register.
template <int kCount>
using Lanes = std::integral_constant<int, kCount>;

#ifdef __GNUC__
using BaselineLanes = Lanes<4>;
#else
using BaselineLanes = Lanes<1>;  // other compilers lack vector types
#endif

template <class Body>
void run_baseline(int64_t begin, int64_t end, void* body) {
  (*static_cast<Body*>(body))(BaselineLanes(), begin, end);
}

#if defined(__x86_64__) && defined(__GNUC__)
// `flatten` inlines the whole body, so that all of it is compiled for the wider registers.
template <class Body>
__attribute__((target("avx2,fma"), flatten)) void run_avx2(int64_t begin, int64_t end, void* body) {
  (*static_cast<Body*>(body))(Lanes<8>(), begin, end);
}

template <class Body>
__attribute__((target("avx512f,fma"), flatten)) void run_avx512(int64_t begin, int64_t end,
                                                                void* body) {
  (*static_cast<Body*>(body))(Lanes<16>(), begin, end);
}

template <class Body>
Task select_task() {
  if (instruction_set == S2ANET_AVX512) return run_avx512<Body>;
  return instruction_set == S2ANET_AVX2 ? run_avx2<Body> : run_baseline<Body>;
}
#else
template <class Body>
Task select_task() {
  return run_baseline<Body>;
}
#endif

// Calls body(lanes, begin, end) on subranges of [0, count) that are at least `grain` long, unless
// `count` is smaller.
template <class Body>
void parallel_for_with_lanes(int64_t count, int64_t grain, Body body) {
  if (count <= 0) return;
  const Task task = select_task<Body>();
  if (!thread_pool || count <= grain) return task(0, count, &body);
  if (thread_pool(0, count, grain, task, &body) != 0) throw std::exception();
}

// The same for a body(begin, end) that relies on auto-vectorization.
template <class Body>
void parallel_for(int64_t count, int64_t grain, Body body) {
  parallel_for_with_lanes(count, grain,
                          [&](auto, int64_t begin, int64_t end) { body(begin, end); });
}

// Calls kernel(T()) for the call's float type. No exception crosses the C ABI.
template <class Kernel>
s2anet_error dispatch(const s2anet_call* call, Kernel kernel) {
  if (call->dtype != S2ANET_FLOAT32 && call->dtype != S2ANET_FLOAT64) return "unsupported dtype";
  try {
    call->dtype == S2ANET_FLOAT64 ? kernel(double()) : kernel(float());
    return nullptr;
  } catch (const std::bad_alloc&) {
    return "out of memory";
  } catch (...) {
    return "a thread failed";
  }
}

// The same for a kernel that supports only float32.
template <class Kernel>
s2anet_error dispatch_float(const s2anet_call* call, Kernel kernel) {
  if (call->dtype != S2ANET_FLOAT32) return "unsupported dtype";
  return dispatch(call, [&](auto) { kernel(); });
}

}  // namespace s2anet
