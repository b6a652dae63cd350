// Emulates CUDA's bfloat16 storage type.
#pragma once

#include "cuda_runtime.h"

struct __nv_bfloat16 {
  uint16_t bits;

  __nv_bfloat16() = default;
  explicit __nv_bfloat16(float value) {  // to nearest, ties to even
    const uint32_t float_bits = bit_cast<uint32_t>(value);
    bits = std::isnan(value) ? 0x7fc0 : (float_bits + 0x7fff + (float_bits >> 16 & 1)) >> 16;
  }
  explicit operator float() const { return bit_cast<float>(uint32_t(bits) << 16); }
};
