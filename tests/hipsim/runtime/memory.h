// How device pointers are made.
//
// A device pointer is not a valid x86 address, so the host crashes if it follows one. It holds
// a slot number and an offset, which kernels and copies translate, checking bounds as they do:
//
//   bit 60: set    bits 36-55: slot    bits 0-35: SLOT_ORIGIN + offset in the allocation
#pragma once
#include "hipsim.h"

#define DEVICE_TAG ((uintptr_t)1 << 60)
#define SLOT_SPAN ((uintptr_t)1 << 36)
// Mid-span, so that a pointer before the start still names its allocation. The 256 keeps callers
// from relying on more alignment than hipMalloc promises.
#define SLOT_ORIGIN (SLOT_SPAN / 2 + 256)
enum { SLOT_COUNT = 1 << 20 };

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

// NULL unless the range lies within one live allocation.
static inline void *device_storage_of(const void *pointer, size_t bytes) {
  size_t slot = slot_of(pointer), offset = offset_of(pointer);
  if (slot >= SLOT_COUNT) return NULL;
  Allocation allocation = allocations[slot];
  if (offset >= allocation.size || bytes > allocation.size - offset) return NULL;
  return allocation.storage + offset;
}
