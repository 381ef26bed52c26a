// How device pointers are made.
//
// A device pointer is not a valid x86 address, so the host crashes if it follows one. It holds
// a slot number and an offset, which kernels and copies translate, checking bounds as they do:
//
//   bit 60: set    bits 36-56: slot    bits 0-35: SLOT_ORIGIN + offset in the allocation
//
// Each device has its own run of slots, so one comparison checks both the slot and the device.
#pragma once
#include "hipsim.h"

#define DEVICE_TAG ((uintptr_t)1 << 60)
#define SLOT_SPAN ((uintptr_t)1 << 36)
// Mid-span, so that a pointer before the start still names its allocation. The 256 keeps callers
// from relying on more alignment than hipMalloc promises.
#define SLOT_ORIGIN (SLOT_SPAN / 2 + 256)
enum { SLOTS_PER_DEVICE = 1 << 20, SLOT_COUNT = MAX_DEVICES * SLOTS_PER_DEVICE };

typedef struct {
  char *storage;
  size_t size;  // 0 once freed
} Allocation;

extern __attribute__((visibility("hidden"))) Allocation allocations[SLOT_COUNT];

static inline size_t slot_of(const void *pointer) {
  return ((uintptr_t)pointer - DEVICE_TAG) / SLOT_SPAN;
}

static inline size_t offset_of(const void *pointer) {
  return (uintptr_t)pointer % SLOT_SPAN - SLOT_ORIGIN;
}

static inline size_t first_slot_of(int device) { return (size_t)device * SLOTS_PER_DEVICE; }

// NULL unless the range lies within one live allocation of the device with this first slot.
static inline void *device_storage_of(size_t first_slot, const void *pointer, size_t bytes) {
  size_t slot = slot_of(pointer), offset = offset_of(pointer);
  if (slot - first_slot >= SLOTS_PER_DEVICE) return NULL;
  Allocation allocation = allocations[slot];
  if (offset >= allocation.size || bytes > allocation.size - offset) return NULL;
  return allocation.storage + offset;
}
