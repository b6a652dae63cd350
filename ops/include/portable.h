// Macros for the code that is compiled for both the CPU and CUDA.
#pragma once

#ifdef __CUDACC__
#define S2ANET_INLINE __host__ __device__ __forceinline__
#define S2ANET_SIMD_LOOP _Pragma("unroll")
#else
#define S2ANET_INLINE inline
#define S2ANET_SIMD_LOOP _Pragma("omp simd")
#endif
