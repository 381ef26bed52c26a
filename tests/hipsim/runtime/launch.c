// Checks a kernel launch, captures its arguments and queues it.
#include "kernel.h"

enum { ARGUMENT_ALIGNMENT = 256 };

static void run_launch(Work *work) { execute((Launch *)work); }

static void release_launch(Work *work) {
  Launch *launch = (Launch *)work;
  free(launch->arguments);
  free(launch->argument_bytes.start);
  launch->function->module->queued_launches--;
  unmap_if_unused(launch->function->module);
}

static hipError_t check_shape(const Function *function, const size_t grid_threads[3],
                              const uint32_t block_threads[3], size_t shared_bytes) {
  size_t threads = 1;
  for (int axis = 0; axis < 3; axis++) {
    size_t grid = grid_threads[axis], block = block_threads[axis];
    if (!grid || !block || grid > UINT32_MAX || block > MAX_BLOCK_THREADS)
      return refuse(hipErrorInvalidConfiguration,
                    "%s: axis %d cannot have %zu threads in blocks of %zu", function->name, axis,
                    grid, block);
    threads *= block;
  }
  if (threads > function->kernel->max_block_threads)
    return refuse(hipErrorInvalidConfiguration, "%s: a block has %zu threads, but may have %zu",
                  function->name, threads, function->kernel->max_block_threads);
  if (shared_bytes > SHARED_MEMORY_BYTES)
    return refuse(hipErrorInvalidValue, "%s: %zu bytes of shared memory are too many",
                  function->name, shared_bytes);
  return hipSuccess;
}

// The offset of a parameter in the argument buffer, given where the previous one ends.
static size_t parameter_offset(const Kernel *kernel, size_t index, size_t previous_end) {
  return round_up(previous_end, kernel->parameters[index].alignment);
}

static size_t argument_size(const Kernel *kernel) {
  size_t end = 0;
  for (size_t i = 0; i < kernel->parameter_count; i++)
    end = parameter_offset(kernel, i, end) + kernel->parameters[i].size;
  return end;
}

static Range find_buffer(void **extra) {
  Range buffer = {0};
  for (; extra && *extra && *extra != HIP_LAUNCH_PARAM_END; extra += 2) {
    if (*extra == HIP_LAUNCH_PARAM_BUFFER_POINTER) buffer.start = extra[1];
    if (*extra == HIP_LAUNCH_PARAM_BUFFER_SIZE) buffer.size = *(size_t *)extra[1];
  }
  return buffer;
}

// Copies from `pointers` if there are any, else from `buffer`.
static void capture_arguments(Launch *launch, void **pointers, const char *buffer) {
  const Kernel *kernel = launch->function->kernel;
  size_t size = argument_size(kernel), end = 0;
  char *copy = aligned_alloc(ARGUMENT_ALIGNMENT, round_up(size + 1, ARGUMENT_ALIGNMENT));
  launch->argument_bytes = (Range){copy, size};
  launch->arguments = new_record((kernel->parameter_count + 1) * sizeof(void *));
  for (size_t i = 0; i < kernel->parameter_count; i++) {
    size_t offset = parameter_offset(kernel, i, end), bytes = kernel->parameters[i].size;
    launch->arguments[i] = memcpy(copy + offset, pointers ? pointers[i] : buffer + offset, bytes);
    end = offset + bytes;
  }
}

static hipError_t launch_on(hipStream_t handle, Function *function, const size_t grid_threads[3],
                            const uint32_t block_threads[3], size_t shared_bytes, void **pointers,
                            void **extra, hipEvent_t start, hipEvent_t stop) {
  LOCK_DEVICE;
  Stream *stream = find_stream(handle);
  if (!stream) return hipErrorInvalidHandle;
  if (!function || !function->module->live)
    return refuse(hipErrorInvalidHandle, "%p is not a function of a loaded module", function);
  int device = function->module->device;
  hipError_t status = check_stream_is_on(device, stream, hipErrorInvalidDevice, function->name)
                          ?: check_shape(function, grid_threads, block_threads, shared_bytes);
  if (status) return status;
  Range buffer = find_buffer(extra);
  if (pointers && buffer.size)
    return refuse(hipErrorInvalidValue, "%s: arguments were given in both forms", function->name);
  if (!pointers && buffer.size < argument_size(function->kernel))
    return refuse(hipErrorInvalidValue, "%s takes %zu bytes of arguments, but was given %zu",
                  function->name, argument_size(function->kernel), buffer.size);
  if (start && record_event(start, stream)) return hipErrorInvalidHandle;

  Launch *launch = new_record(sizeof *launch);
  *launch = (Launch){{run_launch, release_launch}, function};
  for (int axis = 0; axis < 3; axis++) {
    launch->grid_threads[axis] = grid_threads[axis];
    launch->block_threads[axis] = block_threads[axis];
  }
  capture_arguments(launch, pointers, buffer.start);
  function->module->queued_launches++;
  counters[device].launches++;
  enqueue(stream, &launch->work);
  return stop ? record_event(stop, stream) : hipSuccess;
}

hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned blocks_x, unsigned blocks_y,
                                 unsigned blocks_z, unsigned block_x, unsigned block_y,
                                 unsigned block_z, unsigned shared_bytes, hipStream_t stream,
                                 void **pointers, void **extra) {
  size_t grid[3] = {(size_t)blocks_x * block_x, (size_t)blocks_y * block_y,
                    (size_t)blocks_z * block_z};
  uint32_t block[3] = {block_x, block_y, block_z};
  return launch_on(stream, function, grid, block, shared_bytes, pointers, extra, NULL, NULL);
}

// MIOpen's way: the grid is counted in threads, and its last blocks may be partial.
hipError_t hipExtModuleLaunchKernel(hipFunction_t function, uint32_t grid_x, uint32_t grid_y,
                                    uint32_t grid_z, uint32_t block_x, uint32_t block_y,
                                    uint32_t block_z, size_t shared_bytes, hipStream_t stream,
                                    void **pointers, void **extra, hipEvent_t start,
                                    hipEvent_t stop, uint32_t flags) {
  size_t grid[3] = {grid_x, grid_y, grid_z};
  uint32_t block[3] = {block_x, block_y, block_z};
  return launch_on(stream, function, grid, block, shared_bytes, pointers, extra, start, stop);
}

hipError_t hipModuleLaunchCooperativeKernel(hipFunction_t function, unsigned blocks_x,
                                            unsigned blocks_y, unsigned blocks_z, unsigned block_x,
                                            unsigned block_y, unsigned block_z,
                                            unsigned shared_bytes, hipStream_t stream,
                                            void **pointers) {
  return refuse(hipErrorNotSupported, "cooperative launches are not simulated");
}
