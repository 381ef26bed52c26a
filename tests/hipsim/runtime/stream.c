// Streams. Work runs as late as HIP allows: when something waits for it, on the waiting thread.
#include "hipsim.h"

// A loop that polls must end, so this many queries count as a wait.
enum { POLLS_BEFORE_PROGRESS = 100 };

// Streams are never freed, because events and other streams keep positions in them.
struct ihipStream_t {
  Work *first, *last;
  uint64_t enqueued, finished;
  int device;
  unsigned flags, polls;
  bool destroyed;
  Stream *next;
};

typedef struct {
  Work work;
  Position position;
} Wait;

// Each heads the list of its device's streams that are live or still hold work.
static Stream null_streams[MAX_DEVICES];

__attribute__((constructor)) static void number_null_streams(void) {
  for (int device = 0; device < MAX_DEVICES; device++) null_streams[device].device = device;
}

int device_of_stream(const Stream *stream) { return stream->device; }

bool is_null_stream(const Stream *stream) { return stream == &null_streams[stream->device]; }

hipError_t check_stream_is_on(int device, const Stream *stream, hipError_t error, const char *what) {
  if (stream->device == device) return hipSuccess;
  return refuse(error, "%s belongs to device %d, but the stream to device %d", what, device,
                stream->device);
}

static Position end_of(Stream *stream) { return (Position){stream, stream->enqueued}; }

bool is_reached(Position position) {
  return !position.stream || position.stream->finished >= position.count;
}

static void run_until(Position position) {
  Stream *stream = position.stream;
  while (!is_reached(position)) {
    Work *work = stream->first;
    if (work->run && !has_fault()) work->run(work);
    if (work->release) work->release(work);
    stream->first = work->next;
    stream->finished++;
    stream->polls = 0;
    counters[stream->device].queued--;
    free(work);
  }
}

static Position append(Stream *stream, Work *work) {
  if (stream->first) stream->last->next = work;
  else stream->first = work;
  stream->last = work;
  stream->enqueued++;
  counters[stream->device].queued++;
  return end_of(stream);
}

static void run_wait(Work *work) { run_until(((Wait *)work)->position); }

void enqueue_wait(Stream *stream, Position position) {
  if (is_reached(position)) return;
  Wait *wait = new_record(sizeof *wait);
  *wait = (Wait){{.run = run_wait}, position};
  append(stream, &wait->work);
}

// A device's null stream and its streams made without hipStreamNonBlocking wait for each other.
static void add_implicit_waits(Stream *stream) {
  if (is_null_stream(stream)) {
    for (Stream *other = stream->next; other; other = other->next)
      if (!(other->flags & hipStreamNonBlocking)) enqueue_wait(stream, end_of(other));
  } else if (!(stream->flags & hipStreamNonBlocking)) {
    enqueue_wait(stream, end_of(&null_streams[stream->device]));
  }
}

Position enqueue(Stream *stream, Work *work) {
  if (capture_work(stream, work)) return (Position){0};
  add_implicit_waits(stream);
  return append(stream, work);
}

hipError_t wait_for(Position position) {
  counters[position.stream ? position.stream->device : current_device].waits++;
  run_until(position);
  return fault_status();
}

// Newest stream first: work that lacks a dependency on an older stream then runs too early.
static void run_all_work(int device) {
  Stream *null_stream = &null_streams[device];
  for (Stream *stream = null_stream->next; stream; stream = stream->next) run_until(end_of(stream));
  run_until(end_of(null_stream));
}

hipError_t wait_for_device(int device) {
  counters[device].waits++;
  run_all_work(device);
  return fault_status();
}

hipError_t wait_for_all_devices(void) {
  counters[current_device].waits++;
  for (int device = 0; device < MAX_DEVICES; device++) run_all_work(device);
  return fault_status();
}

hipError_t poll_position(Position position, unsigned *polls) {
  if (!is_reached(position) && !has_fault() && ++*polls < POLLS_BEFORE_PROGRESS)
    return hipErrorNotReady;
  run_until(position);
  return fault_status();
}

Stream *find_stream(hipStream_t handle) {
  if (!handle || handle == hipStreamLegacy) return &null_streams[current_device];
  for (int device = 0; device < MAX_DEVICES; device++)
    for (Stream *stream = null_streams[device].next; stream; stream = stream->next)
      if (stream == handle && !stream->destroyed) return stream;
  // HIP 7 no longer checks a stream, and so would read freed memory.
  if (IS_ROCM_7) raise_fault(hipErrorIllegalAddress, "%p is not a live stream", handle);
  else refuse(hipErrorInvalidHandle, "%p is not a live stream", handle);
  return NULL;
}

static void unlist_finished_streams(int device) {
  for (Stream **link = &null_streams[device].next; *link;) {
    if ((*link)->destroyed && !(*link)->first) *link = (*link)->next;
    else link = &(*link)->next;
  }
}

hipError_t hipStreamCreateWithFlags(hipStream_t *handle, unsigned flags) {
  LOCK_DEVICE;
  if (!handle || flags & ~hipStreamNonBlocking) return fail(hipErrorInvalidValue);
  if (check_device(current_device)) return hipErrorNoDevice;
  Stream *stream = new_record(sizeof *stream), *null_stream = &null_streams[current_device];
  *stream = (Stream){.device = current_device, .flags = flags, .next = null_stream->next};
  *handle = null_stream->next = stream;
  counters[current_device].live_streams++;
  return hipSuccess;
}

hipError_t hipStreamCreate(hipStream_t *handle) {
  return hipStreamCreateWithFlags(handle, hipStreamDefault);
}

// HIP does not promise that this waits, so the stream's work stays queued.
hipError_t hipStreamDestroy(hipStream_t handle) {
  LOCK_DEVICE;
  Stream *stream = find_stream(handle);
  if (!stream || is_null_stream(stream)) return fail(hipErrorInvalidHandle);
  stream->destroyed = true;
  counters[stream->device].live_streams--;
  unlist_finished_streams(stream->device);
  return hipSuccess;
}

hipError_t hipStreamGetFlags(hipStream_t handle, unsigned *flags) {
  LOCK_DEVICE;
  Stream *stream = find_stream(handle);
  if (!stream) return hipErrorInvalidHandle;
  if (!flags) return fail(hipErrorInvalidValue);
  *flags = stream->flags;
  return hipSuccess;
}

hipError_t hipStreamSynchronize(hipStream_t handle) {
  LOCK_DEVICE;
  Stream *stream = find_stream(handle);
  if (!stream) return hipErrorInvalidHandle;
  hipError_t status = forbid_in_capture(stream, "a wait") ?: forbid_unless_relaxed("a wait");
  if (status) return status;
  if (is_null_stream(stream)) add_implicit_waits(stream);
  return wait_for(end_of(stream));
}

hipError_t hipStreamQuery(hipStream_t handle) {
  LOCK_DEVICE;
  Stream *stream = find_stream(handle);
  if (!stream) return hipErrorInvalidHandle;
  if (is_null_stream(stream)) add_implicit_waits(stream);
  return poll_position(end_of(stream), &stream->polls);
}

// It waits for one device, but HIP lets it spoil the captures on all of them.
hipError_t hipDeviceSynchronize(void) {
  LOCK_DEVICE;
  return forbid_in_capture(NULL, "a wait for the device") ?: wait_for_device(current_device);
}
