// Launches grid-stride kernels on the caller's device and stream.
//
// tests/emulation compiles this directory for the CPU, so the code uses only plain C++ and the CUDA
// features that are emulated there: no triple chevrons and no warp intrinsics.
#pragma once

#include <cuda_runtime.h>

#include "s2anet.h"

namespace s2anet {

constexpr int kBlockSize = 256;
constexpr int kBlocksPerMultiprocessor = 32;

// A minimum of one block per multiprocessor lets the compiler use enough registers not to spill.
#define S2ANET_KERNEL __global__ void __launch_bounds__(kBlockSize, 1)

__host__ __device__ inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

__device__ inline int64_t get_global_thread_index() {
  return int64_t(blockIdx.x) * kBlockSize + threadIdx.x;
}
__device__ inline int64_t get_grid_stride() { return int64_t(gridDim.x) * kBlockSize; }

// Issues the launches of one call. After an error it launches nothing more, and stores the error.
class Launcher {
 public:
  explicit Launcher(const s2anet_call& call)
      : stream_(static_cast<cudaStream_t>(call.stream)),
        workspace_(static_cast<char*>(call.workspace)),
        status_(cudaSetDevice(call.device)) {
    if (status_ == cudaSuccess)
      status_ = cudaDeviceGetAttribute(&multiprocessor_count_, cudaDevAttrMultiProcessorCount,
                                       call.device);
  }

  // The grid is capped and may have fewer than `block_count` blocks. An empty grid is not launched.
  template <class... Parameters, class... Arguments>
  void launch(void (*kernel)(Parameters...), int64_t block_count, Arguments... arguments) {
    if (status_ != cudaSuccess || block_count <= 0) return;
    const int64_t max_blocks = int64_t(multiprocessor_count_) * kBlocksPerMultiprocessor;
    cudaLaunchConfig_t config = {};
    config.gridDim = dim3(unsigned(block_count < max_blocks ? block_count : max_blocks));
    config.blockDim = dim3(kBlockSize);
    config.stream = stream_;
    status_ = cudaLaunchKernelEx(&config, kernel, arguments...);
  }

  // Sets every bit, which is -1 for signed integers.
  template <class T>
  void fill_with_minus_one(T* values, int64_t count) {
    if (status_ == cudaSuccess && count > 0)
      status_ = cudaMemsetAsync(values, 0xff, count * sizeof(T), stream_);
  }

  template <class T>
  T* allocate_from_workspace(int64_t count) {
    T* allocation = reinterpret_cast<T*>(workspace_);
    workspace_ += ceil_div(count * sizeof(T), 16) * 16;
    return allocation;
  }

  s2anet_error get_error() const {
    return status_ == cudaSuccess ? nullptr : cudaGetErrorString(status_);
  }

 private:
  cudaStream_t stream_;
  char* workspace_;
  cudaError_t status_;
  int multiprocessor_count_ = 0;
};

// Calls body(launcher, T()), where T is the call's dtype: float or double.
template <class Body>
s2anet_error dispatch(const s2anet_call* call, Body body) {
  if (call->dtype != S2ANET_FLOAT32 && call->dtype != S2ANET_FLOAT64) return "unsupported dtype";
  Launcher launcher(*call);
  call->dtype == S2ANET_FLOAT64 ? body(launcher, double()) : body(launcher, float());
  return launcher.get_error();
}

}  // namespace s2anet
