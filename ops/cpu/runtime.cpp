// The CPU library's global configuration and version.
#include "runtime.h"

s2anet_parallel_for s2anet::thread_pool = nullptr;
int32_t s2anet::instruction_set = S2ANET_BASELINE;

int32_t s2anet_abi_version(void) { return S2ANET_ABI_VERSION; }

int64_t s2anet_get_workspace_bytes(int64_t) { return 0; }

void s2anet_configure(s2anet_parallel_for pool, int32_t instruction_set) {
  s2anet::thread_pool = pool;
  s2anet::instruction_set = instruction_set;
}
