// Detects data races, which running one thread at a time would hide.
//
// With -fsanitize=thread the compiler calls a hook before each memory access. The hooks here
// replace ThreadSanitizer's runtime. Two threads race if both access a byte, at least one writes
// it, and no barrier of a common block separates the accesses. Atomic functions are not
// instrumented.
#include "races.h"

#include <cstddef>
#include <cstdint>
#include <unordered_map>

// The linker defines these as the first and the past-the-end address of this library.
extern "C" __attribute__((visibility("hidden"))) char __ehdr_start[], _end[];

namespace {

constexpr unsigned kNone = ~0u, kMultiple = ~0u - 1;
constexpr uintptr_t kStackBytes = 128 << 10;

struct Access {
  unsigned block = kNone, thread = kNone, barrier_count = 0;
};

struct History {
  Access write, reads;
};

std::unordered_map<uintptr_t, History> histories;
Access current;
uintptr_t stack_top;
const char* race;
bool is_enabled;

// __shared__ arrays are static data of this library, which every block reuses.
bool is_shared_memory(uintptr_t address) {
  return address >= uintptr_t(__ehdr_start) && address < uintptr_t(_end);
}

bool races_with(const Access& previous, uintptr_t address) {
  if (previous.block == kNone) return false;
  if (previous.block != current.block) return !is_shared_memory(address);
  return previous.thread != current.thread && previous.barrier_count == current.barrier_count;
}

void record_read(Access& reads, uintptr_t address) {
  if (reads.block == current.block && reads.barrier_count == current.barrier_count) {
    if (reads.thread != current.thread) reads.thread = kMultiple;
  } else if (reads.block != kMultiple) {
    const bool is_other_block = reads.block != kNone && reads.block != current.block;
    reads = is_other_block && !is_shared_memory(address) ? Access{kMultiple} : current;
  }
}

// Array elements are always accessed entirely, so an element is identified by its first byte.
void record_access(const void* pointer, bool is_write) {
  const uintptr_t address = uintptr_t(pointer);
  if (!is_enabled || race || stack_top - address < kStackBytes) return;
  is_enabled = false;  // the linked unordered_map code may be an instrumented copy
  History& history = histories[address];
  if (races_with(history.write, address))
    race = "a data race: a thread uses a value that another has written";
  else if (is_write && races_with(history.reads, address))
    race = "a data race: a thread writes a value that another has read";
  is_write ? void(history.write = current) : record_read(history.reads, address);
  is_enabled = true;
}

}  // namespace

void begin_race_detection() {
  histories = decltype(histories)();  // clear() would keep, and zero, every bucket
  race = nullptr;
}

void set_current_thread(unsigned block, unsigned thread, unsigned barrier_count, const void* top) {
  current = {block, thread, barrier_count};
  stack_top = uintptr_t(top);
  is_enabled = true;
}

const char* end_race_detection() {
  is_enabled = false;
  return race;
}

#define DEFINE_HOOKS(size)                                                       \
  void __tsan_read##size(const void* address) { record_access(address, false); } \
  void __tsan_write##size(const void* address) { record_access(address, true); }

extern "C" {
DEFINE_HOOKS(1);
DEFINE_HOOKS(2);
DEFINE_HOOKS(4);
DEFINE_HOOKS(8);
DEFINE_HOOKS(16);
void __tsan_read_range(const void* address, size_t) { record_access(address, false); }
void __tsan_write_range(const void* address, size_t) { record_access(address, true); }
void __tsan_init() {}
void __tsan_func_entry(const void*) {}
void __tsan_func_exit() {}
}
