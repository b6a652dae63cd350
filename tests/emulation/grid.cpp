// Runs a kernel launch one block at a time. Each thread is a coroutine that yields at barriers.
#include <ucontext.h>

#include <vector>

#include "cuda_runtime.h"
#include "races.h"

dim3 gridDim, blockIdx, threadIdx;

namespace {

constexpr size_t kStackBytes = 128 << 10;
constexpr const char* kDivergentBarrier = "only some threads of a block reached a barrier";

struct Thread {
  ucontext_t context;
  std::vector<char> stack;
  bool finished;
};

Thread threads[1024];
ucontext_t scheduler;
const std::function<void()>* kernel;
bool uses_coroutines, has_divergent_barrier;
unsigned barrier_count;  // passed by the current block

void run_thread() {
  (*kernel)();
  threads[threadIdx.x].finished = true;
}

void initialize_thread(unsigned index) {
  Thread& thread = threads[index];
  thread.stack.resize(kStackBytes);
  thread.finished = false;
  getcontext(&thread.context);
  thread.context.uc_stack = {};
  thread.context.uc_stack.ss_sp = thread.stack.data();
  thread.context.uc_stack.ss_size = kStackBytes;
  thread.context.uc_link = &scheduler;
  makecontext(&thread.context, run_thread, 0);
}

// Runs a thread until its next barrier or its end, and returns whether it has finished.
bool resume_thread(unsigned index) {
  threadIdx = index;
  set_current_thread(blockIdx.x, index, barrier_count, threads[index].stack.data() + kStackBytes);
  swapcontext(&scheduler, &threads[index].context);
  return threads[index].finished;
}

cudaError_t run_block(unsigned size) {
  uses_coroutines = true;
  barrier_count = 0;
  initialize_thread(0);
  if (resume_thread(0)) {
    // Thread 0 reached no barrier, so no other thread may reach one, and none needs a stack.
    uses_coroutines = has_divergent_barrier = false;
    for (threadIdx = 1; threadIdx.x < size; ++threadIdx.x) {
      set_current_thread(blockIdx.x, threadIdx.x, 0, __builtin_frame_address(0));
      (*kernel)();
    }
    return has_divergent_barrier ? kDivergentBarrier : cudaSuccess;
  }
  for (unsigned index = 1; index < size; ++index)
    if (initialize_thread(index), resume_thread(index)) return kDivergentBarrier;
  // The thread order is reversed at each barrier, so that a missing barrier fails in either
  // direction.
  for (bool is_reversed = true;; is_reversed = !is_reversed) {
    unsigned finished = 0;
    ++barrier_count;
    for (unsigned k = 0; k < size; ++k) finished += resume_thread(is_reversed ? size - 1 - k : k);
    if (finished) return finished == size ? cudaSuccess : kDivergentBarrier;
  }
}

}  // namespace

void __syncthreads() {
  if (uses_coroutines)
    swapcontext(&threads[threadIdx.x].context, &scheduler);
  else
    has_divergent_barrier = true;
}

cudaError_t run_grid(const cudaLaunchConfig_t& config, const std::function<void()>& thread) {
  if (config.gridDim.x == 0 || config.blockDim.x == 0 || config.blockDim.x > 1024)
    return "invalid configuration argument";
  gridDim = config.gridDim;
  kernel = &thread;
  cudaError_t error = cudaSuccess;
  begin_race_detection();
  for (unsigned block = gridDim.x; block-- > 0 && !error;) {  // a GPU guarantees no order
    blockIdx = block;
    error = run_block(config.blockDim.x);
  }
  const cudaError_t race = end_race_detection();
  return error ? error : race;
}
