// Runs a launch, one block after another and one thread at a time.
//
// A thread that waits at a barrier keeps its stack, and the next thread starts on a fresh one.
// A thread that ends hands its stack straight to the next, so a block without barriers is a loop.
#include "kernel.h"
#include "memory.h"

#include <sys/mman.h>

enum { STACK_BYTES = 256 << 10, SAVED_REGISTERS = 6 };
#define ALL_STACKS_BYTES ((size_t)MAX_BLOCK_THREADS * STACK_BYTES)

typedef enum { ENDED, AT_WARP_BARRIER, AT_BLOCK_BARRIER } State;

typedef struct {
  uint32_t id[3];
  State state;
  void *stack_pointer;
} Thread;

Place place;

static Thread threads[MAX_BLOCK_THREADS];
static unsigned thread_count, started_count, waiting_count[3];
static char *stacks;
static void *scheduler_stack_pointer;
static bool abandoned;

// Saves the registers that a call must preserve, and returns on the other stack.
__attribute__((naked, noinline)) static void switch_stack(void **save, void *resume) {
  __asm__(
      "push %rbx\n push %rbp\n push %r12\n push %r13\n push %r14\n push %r15\n"
      "mov %rsp, (%rdi)\n"
      "mov %rsi, %rsp\n"
      "pop %r15\n pop %r14\n pop %r13\n pop %r12\n pop %rbp\n pop %rbx\n"
      "ret\n");
}

static void select_thread(unsigned index) {
  place.index_in_block = index;
  place.thread = threads[index].id;
}

static _Noreturn void leave_stack(void) {
  void *unused;
  switch_stack(&unused, scheduler_stack_pointer);
  __builtin_unreachable();
}

static void suspend(State state) {
  Thread *thread = &threads[place.index_in_block];
  thread->state = state;
  waiting_count[state]++;
  switch_stack(&thread->stack_pointer, scheduler_stack_pointer);
}

void wait_for_block(void) { suspend(AT_BLOCK_BARRIER); }

void wait_for_warp(void) { suspend(AT_WARP_BARRIER); }

void abandon_launch(void) {
  abandoned = true;
  leave_stack();
}

static _Noreturn void start_threads(void) {
  void (*entry)(void **) = place.launch->function->kernel->entry;
  while (started_count < thread_count) {
    select_thread(started_count++);
    entry(place.launch->arguments);
  }
  leave_stack();
}

// A stack on which switch_stack returns into start_threads, aligned as after a call.
static void *fresh_stack(unsigned index) {
  // Staggered, or the tops of all stacks would compete for the same cache lines.
  size_t stagger = 1024 + index % 256 * 320;
  void **return_address = (void **)(stacks + (size_t)(index + 1) * STACK_BYTES - stagger);
  *return_address = start_threads;
  return return_address - SAVED_REGISTERS;
}

static void resume_threads(State state) {
  waiting_count[state] = 0;
  for (unsigned i = 0; i < thread_count && !abandoned; i++) {
    if (threads[i].state != state) continue;
    threads[i].state = ENDED;  // unless it waits again
    select_thread(i);
    switch_stack(&scheduler_stack_pointer, threads[i].stack_pointer);
  }
}

static void run_block(void) {
  started_count = waiting_count[AT_WARP_BARRIER] = waiting_count[AT_BLOCK_BARRIER] = 0;
  while (started_count < thread_count && !abandoned)
    switch_stack(&scheduler_stack_pointer, fresh_stack(started_count));
  while (!abandoned) {
    if (waiting_count[AT_WARP_BARRIER]) resume_threads(AT_WARP_BARRIER);
    else if (waiting_count[AT_BLOCK_BARRIER]) resume_threads(AT_BLOCK_BARRIER);
    else break;
  }
}

static void list_threads(const uint32_t shape[3]) {
  thread_count = 0;
  for (uint32_t z = 0; z < shape[2]; z++)
    for (uint32_t y = 0; y < shape[1]; y++)
      for (uint32_t x = 0; x < shape[0]; x++) threads[thread_count++] = (Thread){{x, y, z}};
}

// Moves to the next block, x fastest. False after the last one.
static bool advance_block(const Launch *launch) {
  for (int axis = 0; axis < 3; axis++) {
    if ((size_t)++place.block[axis] * launch->block_threads[axis] < launch->grid_threads[axis])
      return true;
    place.block[axis] = 0;
  }
  return false;
}

static bool map_stacks(void) {
  void *mapping = mmap(NULL, ALL_STACKS_BYTES, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapping == MAP_FAILED) return false;
  madvise(mapping, ALL_STACKS_BYTES, MADV_NOHUGEPAGE);
  stacks = mapping;
  return true;
}

void execute(const Launch *launch) {
  if (!stacks && !map_stacks()) {
    raise_fault(hipErrorOutOfMemory, "the host has no room for the threads' stacks");
    return;
  }
  const Module *module = launch->function->module;
  memset(module->shared_memory.start, POISON, module->shared_memory.size);
  place = (Place){launch, {stacks, ALL_STACKS_BYTES}, module->image, launch->argument_bytes};
  place.first_slot = first_slot_of(module->device);
  abandoned = false;

  uint32_t listed_shape[3] = {0};
  do {
    uint32_t shape[3];
    for (int axis = 0; axis < 3; axis++) {
      uint32_t full = launch->block_threads[axis];
      uint32_t remaining = launch->grid_threads[axis] - place.block[axis] * full;
      shape[axis] = remaining < full ? remaining : full;
    }
    if (memcmp(shape, listed_shape, sizeof shape)) {
      memcpy(listed_shape, shape, sizeof shape);
      list_threads(shape);
    }
    run_block();
  } while (!abandoned && advance_block(launch));
}
