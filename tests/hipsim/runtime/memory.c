// Device memory and pinned host memory.
#include "memory.h"

#include <sys/mman.h>
#include <unistd.h>

enum { ALIGNMENT = 256, POISON_CHUNK = 16 << 20 };

typedef struct Pinned {
  char *start;
  size_t size;
  struct Pinned *next;
} Pinned;

Allocation allocations[SLOT_COUNT];
static Pinned *pinned_blocks;
static uint64_t allocations_until_failure;  // 0: none is to fail

// Storage.

static int poison_file(void) {
  static int file = -1;
  if (file >= 0) return file;
  int created = memfd_create("hipsim-poison", MFD_CLOEXEC);
  if (created < 0) return -1;
  char block[1 << 16];
  memset(block, POISON, sizeof block);
  for (size_t written = 0; written < POISON_CHUNK; written += sizeof block) {
    if (write(created, block, sizeof block) != sizeof block) {
      close(created);
      return -1;
    }
  }
  return file = created;
}

// Large blocks are copy-on-write views of one file of poison, so unwritten pages cost nothing.
static char *map_poison(size_t size) {
  int flags = MAP_PRIVATE | MAP_NORESERVE;
  char *storage = mmap(NULL, size, PROT_NONE, flags | MAP_ANONYMOUS, -1, 0);
  if (storage == MAP_FAILED) return NULL;
  for (size_t offset = 0; offset < size; offset += POISON_CHUNK) {
    size_t length = size - offset < POISON_CHUNK ? size - offset : POISON_CHUNK;
    if (mmap(storage + offset, length, PROT_READ | PROT_WRITE, flags | MAP_FIXED, poison_file(),
             0) == MAP_FAILED) {
      munmap(storage, size);
      return NULL;
    }
  }
  return storage;
}

static char *new_storage(size_t size) {
  if (size >= POISON_CHUNK) return map_poison(size);
  char *storage = aligned_alloc(ALIGNMENT, round_up(size, ALIGNMENT));
  return storage ? memset(storage, POISON, size) : NULL;
}

static void free_storage(char *storage, size_t size) {
  if (size >= POISON_CHUNK) munmap(storage, size);
  else free(storage);
}

// Looking pointers up.

bool is_device_pointer(const void *pointer) { return slot_of(pointer) < SLOT_COUNT; }

int device_of_pointer(const void *pointer) { return slot_of(pointer) / SLOTS_PER_DEVICE; }

static bool is_allocated(const void *pointer) {
  return is_device_pointer(pointer) && storage_of(device_of_pointer(pointer), pointer, 1);
}

bool is_pinned(const void *pointer, size_t bytes) {
  for (Pinned *block = pinned_blocks; block; block = block->next) {
    size_t offset = (uintptr_t)pointer - (uintptr_t)block->start;
    if (offset < block->size && bytes <= block->size - offset) return true;
  }
  return false;
}

void *storage_of(int device, const void *pointer, size_t bytes) {
  if (is_pinned(pointer, bytes)) return (void *)pointer;
  return device_storage_of(first_slot_of(device), pointer, bytes);
}

const char *describe_bad_range(int device, const void *pointer, size_t bytes) {
  static char text[160];
  if (!is_device_pointer(pointer))
    snprintf(text, sizeof text, "%zu bytes at %p, which is not device memory", bytes, pointer);
  else if (device_of_pointer(pointer) != device)
    snprintf(text, sizeof text, "%zu bytes of device %d's memory from device %d", bytes,
             device_of_pointer(pointer), device);
  else if (!allocations[slot_of(pointer)].size)
    snprintf(text, sizeof text, "%zu bytes at %p, which has been freed", bytes, pointer);
  else
    snprintf(text, sizeof text, "%zu bytes at offset %td of an allocation of %zu bytes", bytes,
             (ptrdiff_t)offset_of(pointer), allocations[slot_of(pointer)].size);
  return text;
}

// Device memory.

// Slots are used in turn, so a freed pointer stays invalid for the next million allocations.
static size_t next_free_slot(int device) {
  static size_t last[MAX_DEVICES];
  do last[device] = (last[device] + 1) % SLOTS_PER_DEVICE;
  while (allocations[first_slot_of(device) + last[device]].size);
  return first_slot_of(device) + last[device];
}

hipError_t hipMalloc(void **pointer, size_t size) {
  LOCK_DEVICE;
  if (!pointer) return fail(hipErrorInvalidValue);
  *pointer = NULL;
  if (size == 0) return hipSuccess;
  if (check_device(current_device)) return hipErrorNoDevice;
  if (forbid_unless_relaxed("an allocation")) return hipErrorStreamCaptureUnsupported;
  if (allocations_until_failure && --allocations_until_failure == 0)
    return fail(hipErrorOutOfMemory);
  Counters *own = &counters[current_device];
  if (size > DEVICE_MEMORY_BYTES - own->live_bytes || own->live_allocations == SLOTS_PER_DEVICE)
    return fail(hipErrorOutOfMemory);
  char *storage = new_storage(size);
  if (!storage) return fail(hipErrorOutOfMemory);

  size_t slot = next_free_slot(current_device);
  allocations[slot] = (Allocation){storage, size};
  own->allocations++;
  own->live_allocations++;
  own->live_bytes += size;
  *pointer = (void *)(DEVICE_TAG + slot * SLOT_SPAN + SLOT_ORIGIN);
  return hipSuccess;
}

hipError_t hipFree(void *pointer) {
  if (!is_device_pointer(pointer)) return hipHostFree(pointer);  // HIP accepts either kind
  LOCK_DEVICE;
  if (!is_allocated(pointer) || offset_of(pointer) != 0)
    return refuse(hipErrorInvalidValue, "cannot free %p: not a live allocation", pointer);
  int device = device_of_pointer(pointer);  // whichever is current
  if (forbid_in_capture_on(device, "a free") || forbid_unless_relaxed("a free"))
    return hipErrorStreamCaptureUnsupported;
  hipError_t status = wait_for_device(device);
  Allocation *allocation = &allocations[slot_of(pointer)];
  counters[device].live_allocations--;
  counters[device].live_bytes -= allocation->size;
  free_storage(allocation->storage, allocation->size);
  *allocation = (Allocation){0};
  return status;
}

hipError_t hipMemGetInfo(size_t *available, size_t *total) {
  LOCK_DEVICE;
  if (available) *available = DEVICE_MEMORY_BYTES - counters[current_device].live_bytes;
  if (total) *total = DEVICE_MEMORY_BYTES;
  return hipSuccess;
}

hipError_t hipMemPtrGetInfo(void *pointer, size_t *size) {
  LOCK_DEVICE;
  if (!size || (pointer && !is_allocated(pointer))) return fail(hipErrorInvalidValue);
  *size = pointer ? allocations[slot_of(pointer)].size : 0;
  return hipSuccess;
}

// For control.py.
void hipsim_fail_allocation(uint64_t nth) {
  LOCK_DEVICE;
  allocations_until_failure = nth;
}

// Pinned host memory.

hipError_t hipHostMalloc(void **pointer, size_t size, unsigned flags) {
  LOCK_DEVICE;
  if (!pointer) return fail(hipErrorInvalidValue);
  *pointer = NULL;
  if (size == 0) return hipSuccess;
  // MIOpen retries here when hipMalloc fails, and must not get what the device cannot hold.
  if (size > DEVICE_MEMORY_BYTES || !(*pointer = new_storage(size)))
    return fail(hipErrorOutOfMemory);
  Pinned *block = new_record(sizeof *block);
  *block = (Pinned){*pointer, size, pinned_blocks};
  pinned_blocks = block;
  return hipSuccess;
}

hipError_t hipHostFree(void *pointer) {
  LOCK_DEVICE;
  if (!pointer) return hipSuccess;
  Pinned **link = &pinned_blocks;
  while (*link && (*link)->start != pointer) link = &(*link)->next;
  if (!*link) return refuse(hipErrorInvalidValue, "cannot free %p: not a live allocation", pointer);
  hipError_t status = wait_for_all_devices();
  Pinned *block = *link;
  *link = block->next;
  free_storage(block->start, block->size);
  free(block);
  return status;
}
