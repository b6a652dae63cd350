// Renders mosaics from a pool of decoded tiles, with one thread for each pixel.
#include "launch.cuh"
#include "patch_warp.h"

namespace s2anet {
namespace {

S2ANET_KERNEL warp_patches_kernel(s2anet_patches patches, uint8_t* images) {
  const int64_t size = patches.image_size;
  for (int64_t i = get_global_thread_index(); i < patches.image_count * size * size;
       i += get_grid_stride())
    warp_pixel(patches, i / size / size, i / size % size, i % size, images + 3 * i);
}

}  // namespace
}  // namespace s2anet

using namespace s2anet;

s2anet_error s2anet_warp_patches(const s2anet_call* call, const s2anet_patches* patches,
                                 uint8_t* images) {
  if (call->dtype != S2ANET_FLOAT32) return "unsupported dtype";
  Launcher launcher(*call);
  const int64_t pixel_count = patches->image_count * patches->image_size * patches->image_size;
  launcher.launch(warp_patches_kernel, ceil_div(pixel_count, kBlockSize), *patches, images);
  return launcher.get_error();
}
