// SIMD vector types, for loops that the compiler does not keep in registers by itself.
#pragma once

#include "runtime.h"

namespace s2anet {

#ifdef __GNUC__
#define S2ANET_VECTOR_OF(lanes) __attribute__((vector_size(lanes * sizeof(float))))
#define S2ANET_UNALIGNED __attribute__((aligned(sizeof(float)), may_alias))
#define S2ANET_UNROLL _Pragma("GCC unroll 6")
#else
#define S2ANET_VECTOR_OF(lanes)
#define S2ANET_UNALIGNED
#define S2ANET_UNROLL
#endif

template <int kLanes>
struct Register {
  typedef float Type S2ANET_VECTOR_OF(kLanes);
};

template <int kLanes>
using Vector = typename Register<kLanes>::Type;

// Vectors are passed by reference because their by-value ABI differs between instruction sets.
// memcpy is avoided because GCC splits it into two half-width moves.
template <class V>
inline void load(V& vector, const float* values) {
  typedef V Unaligned S2ANET_UNALIGNED;
  vector = *(const Unaligned*)values;
}

template <class V>
inline void store(const V& vector, float* values) {
  typedef V Unaligned S2ANET_UNALIGNED;
  *(Unaligned*)values = vector;
}

// Calls visit(lanes, first) to cover [0, count). The last vector may overlap the previous one.
template <int kLanes, class Visit>
void for_each_vector(Lanes<kLanes> lanes, int64_t count, Visit visit) {
  if (count < kLanes) {
    for (int64_t first = 0; first < count; ++first) visit(Lanes<1>(), first);
    return;
  }
  for (int64_t first = 0; first < count; first += kLanes)
    visit(lanes, first + kLanes > count ? count - kLanes : first);
}

}  // namespace s2anet
