// Renders mosaics from a pool of decoded tiles.
#include "patch_warp.h"
#include "runtime.h"

using namespace s2anet;

s2anet_error s2anet_warp_patches(const s2anet_call* call, const s2anet_patches* patches,
                                 uint8_t* images) {
  return dispatch_float(call, [&] {
    const s2anet_patches layout = *patches;  // a local copy cannot alias the output
    const int64_t size = layout.image_size;
    parallel_for(layout.image_count * size, 16, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row)
        for (int64_t x = 0; x < size; ++x)
          warp_pixel(layout, row / size, row % size, x, images + 3 * (row * size + x));
    });
  });
}
