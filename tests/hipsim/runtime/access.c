// Translates and checks the memory accesses of kernels. compiler/retarget.py inserts the calls.
#include "kernel.h"
#include "memory.h"

// These run once per access, so they leave the kernel's registers as they are.
#define KEEPS_REGISTERS __attribute__((preserve_all))

static bool contains(Range range, const void *pointer) {
  return (uintptr_t)pointer - (uintptr_t)range.start < range.size;
}

// Local variables, shared memory, constants and arguments have plain host addresses.
static bool belongs_to_launch(const void *pointer) {
  return contains(place.arguments, pointer) || contains(place.stacks, pointer) ||
         contains(place.image, pointer);
}

// This one calls ordinary functions, so it has to save every register. Keep common cases out.
KEEPS_REGISTERS __attribute__((noinline)) static void *outside_allocations(void *pointer,
                                                                          size_t bytes,
                                                                          const char *verb) {
  if (bytes == 0 || is_pinned(pointer, bytes)) return pointer;
  const Function *function = place.launch->function;
  raise_fault(hipErrorIllegalAddress, "kernel %s %s %s, in block (%u, %u, %u), thread (%u, %u, %u)",
              function->name, verb, describe_bad_range(function->module->device, pointer, bytes),
              place.block[0], place.block[1], place.block[2], place.thread[0], place.thread[1],
              place.thread[2]);
  abandon_launch();
}

__attribute__((always_inline)) static void *translate(void *pointer, size_t bytes,
                                                      const char *verb) {
  void *storage = device_storage_of(place.first_slot, pointer, bytes);
  if (storage) return storage;
  return belongs_to_launch(pointer) ? pointer : outside_allocations(pointer, bytes, verb);
}

KEEPS_REGISTERS void *hipsim_read(void *pointer, size_t bytes) {
  return translate(pointer, bytes, "reads");
}

KEEPS_REGISTERS void *hipsim_write(void *pointer, size_t bytes) {
  return translate(pointer, bytes, "writes");
}
