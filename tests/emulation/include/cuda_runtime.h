// Emulates the subset of CUDA that ops/cuda uses, on one CPU thread. grid.cpp runs the launches.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>

#define __global__
#define __device__
#define __host__
#define __launch_bounds__(...)
#define __shared__ static  // blocks run sequentially

struct dim3 {
  unsigned x;
  dim3(unsigned size = 1) : x(size) {}
};
extern dim3 gridDim, blockIdx, threadIdx;
void __syncthreads();

// Threads yield only at barriers, so plain arithmetic is atomic. It is hidden from races.cpp.
#define UNINSTRUMENTED __attribute__((no_sanitize("thread"), noinline))
template <class T>
UNINSTRUMENTED void atomicAdd(T* target, T value) {
  *target += value;
}
template <class T>
UNINSTRUMENTED void atomicMax(T* target, T value) {
  if (value > *target) *target = value;
}
template <class T>
UNINSTRUMENTED T atomicExch(T* target, T value) {
  const T old = *target;
  *target = value;
  return old;
}

template <class To, class From>
To bit_cast(From value) {
  static_assert(sizeof(To) == sizeof(From));
  To result;
  std::memcpy(&result, &value, sizeof(To));
  return result;
}
inline unsigned __float_as_uint(float value) { return bit_cast<unsigned>(value); }
inline float __uint_as_float(unsigned bits) { return bit_cast<float>(bits); }
inline float __double2float_rd(double value) {
  return float(value) > value ? std::nextafter(float(value), -HUGE_VALF) : float(value);
}
inline float __double2float_ru(double value) { return -__double2float_rd(-value); }

using cudaError_t = const char*;
using cudaStream_t = void*;
constexpr cudaError_t cudaSuccess = nullptr;
inline const char* cudaGetErrorString(cudaError_t error) { return error; }

// torch's CPU tensors have the device index -1.
inline cudaError_t cudaSetDevice(int device) { return device < 1 ? nullptr : "invalid device"; }

inline cudaError_t cudaMemsetAsync(void* target, int byte, size_t size, cudaStream_t) {
  return std::memset(target, byte, size), cudaSuccess;
}

// With one multiprocessor, even small inputs exercise the grid-stride loops.
constexpr int cudaDevAttrMultiProcessorCount = 0;
inline cudaError_t cudaDeviceGetAttribute(int* value, int, int) { return *value = 1, cudaSuccess; }

struct cudaFuncAttributes {};
template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, Kernel*) {
  return cudaSuccess;
}

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};
cudaError_t run_grid(const cudaLaunchConfig_t& config, const std::function<void()>& thread);

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments... arguments) {
  return run_grid(*config, [&] { kernel(arguments...); });
}
