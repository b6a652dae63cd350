// Emulates CUDA's float16 storage type.
#pragma once

#include "cuda_runtime.h"

// Both conversions round to nearest, ties to even.
struct __half {
  uint16_t bits;

  __half() = default;
  explicit __half(float value) {
    const float magnitude = std::fabs(value);
    const int exponent = magnitude < 0x1p-14f || !(magnitude < 65520) ? -14 : std::ilogb(magnitude);
    if (magnitude < 65520)
      bits = uint16_t(((exponent + 14) << 10) + std::lrint(std::ldexp(magnitude, 10 - exponent)));
    else
      bits = std::isnan(value) ? 0x7e00 : 0x7c00;
    bits |= std::signbit(value) << 15;
  }
  explicit operator float() const {
    const int exponent = bits >> 10 & 31, fraction = bits & 1023;
    const float magnitude = exponent == 31 ? (fraction ? NAN : HUGE_VALF)
                            : exponent     ? std::ldexp(float(1024 + fraction), exponent - 25)
                                           : std::ldexp(float(fraction), -24);
    return bits >> 15 ? -magnitude : magnitude;
  }
};
