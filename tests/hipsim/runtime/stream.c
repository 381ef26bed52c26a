// Streams. Work runs as late as HIP allows: when something waits for it, on the waiting thread.
#include "hipsim.h"

// A loop that polls must end, so this many queries count as a wait.
enum { POLLS_BEFORE_PROGRESS = 100 };

// Streams are never freed, because events and other streams keep positions in them.
struct ihipStream_t {
  Work *first, *last;
  uint64_t enqueued, finished;
  unsigned flags, polls;
  bool destroyed;
  Stream *next;
};

typedef struct {
  Work work;
  Position position;
} Wait;

// Heads the list of the streams that are live or still hold work.
static Stream null_stream;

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
    counters.queued--;
    free(work);
  }
}

static Position append(Stream *stream, Work *work) {
  if (stream->first) stream->last->next = work;
  else stream->first = work;
  stream->last = work;
  stream->enqueued++;
  counters.queued++;
  return end_of(stream);
}

static void run_wait(Work *work) { run_until(((Wait *)work)->position); }

void enqueue_wait(Stream *stream, Position position) {
  if (is_reached(position)) return;
  Wait *wait = new_record(sizeof *wait);
  *wait = (Wait){{.run = run_wait}, position};
  append(stream, &wait->work);
}

// The null stream and the streams made without hipStreamNonBlocking wait for each other.
static void add_implicit_waits(Stream *stream) {
  if (stream == &null_stream) {
    for (Stream *other = null_stream.next; other; other = other->next)
      if (!(other->flags & hipStreamNonBlocking)) enqueue_wait(stream, end_of(other));
  } else if (!(stream->flags & hipStreamNonBlocking)) {
    enqueue_wait(stream, end_of(&null_stream));
  }
}

Position enqueue(Stream *stream, Work *work) {
  if (capture_work(stream, work)) return (Position){0};
  add_implicit_waits(stream);
  return append(stream, work);
}

hipError_t wait_for(Position position) {
  counters.waits++;
  run_until(position);
  return fault_status();
}

// Newest stream first: work that lacks a dependency on an older stream then runs too early.
hipError_t wait_for_device(void) {
  for (Stream *stream = null_stream.next; stream; stream = stream->next) run_until(end_of(stream));
  return wait_for(end_of(&null_stream));
}

hipError_t poll_position(Position position, unsigned *polls) {
  if (!is_reached(position) && !has_fault() && ++*polls < POLLS_BEFORE_PROGRESS)
    return hipErrorNotReady;
  run_until(position);
  return fault_status();
}

Stream *find_stream(hipStream_t handle) {
  if (!handle || handle == hipStreamLegacy) return &null_stream;
  for (Stream *stream = null_stream.next; stream; stream = stream->next)
    if (stream == handle && !stream->destroyed) return stream;
  // HIP 7 no longer checks a stream, and so would read freed memory.
  if (IS_ROCM_7) raise_fault(hipErrorIllegalAddress, "%p is not a live stream", handle);
  else refuse(hipErrorInvalidHandle, "%p is not a live stream", handle);
  return NULL;
}

static void unlist_finished_streams(void) {
  for (Stream **link = &null_stream.next; *link;) {
    if ((*link)->destroyed && !(*link)->first) *link = (*link)->next;
    else link = &(*link)->next;
  }
}

hipError_t hipStreamCreateWithFlags(hipStream_t *handle, unsigned flags) {
  LOCK_DEVICE;
  if (!handle || flags & ~hipStreamNonBlocking) return fail(hipErrorInvalidValue);
  Stream *stream = new_record(sizeof *stream);
  *stream = (Stream){.flags = flags, .next = null_stream.next};
  *handle = null_stream.next = stream;
  counters.live_streams++;
  return hipSuccess;
}

hipError_t hipStreamCreate(hipStream_t *handle) {
  return hipStreamCreateWithFlags(handle, hipStreamDefault);
}

// HIP does not promise that this waits, so the stream's work stays queued.
hipError_t hipStreamDestroy(hipStream_t handle) {
  LOCK_DEVICE;
  Stream *stream = find_stream(handle);
  if (!stream || stream == &null_stream) return fail(hipErrorInvalidHandle);
  stream->destroyed = true;
  counters.live_streams--;
  unlist_finished_streams();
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
  if (stream == &null_stream) add_implicit_waits(stream);
  return wait_for(end_of(stream));
}

hipError_t hipStreamQuery(hipStream_t handle) {
  LOCK_DEVICE;
  Stream *stream = find_stream(handle);
  if (!stream) return hipErrorInvalidHandle;
  if (stream == &null_stream) add_implicit_waits(stream);
  return poll_position(end_of(stream), &stream->polls);
}

hipError_t hipDeviceSynchronize(void) {
  LOCK_DEVICE;
  return forbid_in_capture(NULL, "a wait for the device") ?: wait_for_device();
}
