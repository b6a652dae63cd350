// The CUDA library's version, workspace size and device probe.
#include "prepared_boxes.cuh"

using namespace s2anet;

int32_t s2anet_abi_version(void) { return S2ANET_ABI_VERSION; }

// Prepared boxes, plus the best matches and maximum IoUs of matching or the mask of NMS. Each array
// is padded to 16 bytes.
int64_t s2anet_get_workspace_bytes(int64_t box_count) {
  return box_count * (sizeof(Box) + sizeof(FloatBounds) + 2 * sizeof(double)) +
         kNmsChunkSize * kNmsWordCount * sizeof(uint64_t) + 5 * 16;
}

s2anet_error s2anet_probe(int32_t device) {
  cudaFuncAttributes attributes;
  cudaError_t status = cudaSetDevice(device);
  if (status == cudaSuccess)
    status = cudaFuncGetAttributes(&attributes, prepare_boxes_kernel<float>);
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}
