// Loaded code and its launches.
#pragma once
#include "hipsim.h"

#pragma GCC visibility push(hidden)

// What compiler/retarget.py emits for each kernel, under the name NAME.kernel.
typedef struct Kernel {
  void (*entry)(void **arguments);
  size_t max_block_threads;
  size_t parameter_count;
  struct {
    size_t size, alignment;
  } parameters[];
} Kernel;

typedef struct ihipModuleSymbol_t {
  char *name;
  const Kernel *kernel;
  struct ihipModule_t *module;
  struct ihipModuleSymbol_t *next;
} Function;

typedef struct {
  char *start;
  size_t size;
} Range;

// Modules and functions are never freed, so that the use of an unloaded one can be reported.
typedef struct ihipModule_t {
  bool live;
  int device;
  size_t queued_launches;  // these keep the image mapped after an unload
  Range image, shared_memory;
  Function *functions;
} Module;

typedef struct {
  Work work;
  Function *function;
  uint32_t grid_threads[3], block_threads[3];
  void **arguments;
  Range argument_bytes;
} Launch;

// The running thread's place in its launch.
typedef struct {
  const Launch *launch;
  Range stacks, image, arguments;  // the host memory that a kernel may touch
  uint32_t block[3];
  const uint32_t *thread;
  unsigned index_in_block;
  size_t first_slot;  // of the launch's device
} Place;
extern Place place;

// loader.c
hipError_t load_object(Module *module, const char *object);

// module.c
void unmap_if_unused(Module *module);

// execute.c
void execute(const Launch *launch);
void wait_for_block(void);
void wait_for_warp(void);
_Noreturn void abandon_launch(void);

#pragma GCC visibility pop
