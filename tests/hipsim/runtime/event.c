// Events.
#include "hipsim.h"

#include <time.h>

// Events are never freed, so that the use of a destroyed one can be reported.
typedef struct ihipEvent_t {
  bool live;
  int device;
  unsigned flags, polls;
  Position position;  // of the latest record; without a stream before the first
  CapturePoint captured;  // in its place, if that record was captured
  const Work *latest_record;
  double milliseconds;
} Event;

typedef struct {
  Work work;
  Event *event;
} Record;

static hipError_t check_event(Event *event) {
  if (event && event->live) return hipSuccess;
  return refuse(hipErrorInvalidHandle, "%p is not a live event", event);
}

static void run_record(Work *work) {
  Event *event = ((Record *)work)->event;
  if (event->latest_record != work) return;
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  event->milliseconds = now.tv_sec * 1e3 + now.tv_nsec / 1e6;
}

hipError_t record_event(Event *event, Stream *stream) {
  if (!stream || check_event(event)) return hipErrorInvalidHandle;
  if (check_stream_is_on(event->device, stream, hipErrorInvalidHandle, "the event"))
    return hipErrorInvalidHandle;
  if ((event->captured = capture_point(stream)).graph) return hipSuccess;
  Record *record = new_record(sizeof *record);
  *record = (Record){{.run = run_record}, event};
  event->latest_record = &record->work;
  event->position = enqueue(stream, &record->work);
  event->polls = 0;
  return hipSuccess;
}

hipError_t hipEventCreateWithFlags(hipEvent_t *event, unsigned flags) {
  LOCK_DEVICE;
  if (!event) return fail(hipErrorInvalidValue);
  *event = new_record(sizeof(Event));
  **event = (Event){.live = true, .device = current_device, .flags = flags};
  counters[current_device].live_events++;
  return hipSuccess;
}

hipError_t hipEventCreate(hipEvent_t *event) {
  return hipEventCreateWithFlags(event, hipEventDefault);
}

hipError_t hipEventDestroy(hipEvent_t event) {
  LOCK_DEVICE;
  if (check_event(event)) return hipErrorInvalidHandle;
  event->live = false;
  counters[event->device].live_events--;
  return hipSuccess;
}

hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream) {
  LOCK_DEVICE;
  return record_event(event, find_stream(stream));
}

static hipError_t check_for_host(Event *event) {
  if (check_event(event)) return hipErrorInvalidHandle;
  if (event->captured.graph) return refuse(hipErrorCapturedEvent, "%p is a captured event", event);
  return hipSuccess;
}

hipError_t hipEventSynchronize(hipEvent_t event) {
  LOCK_DEVICE;
  return check_for_host(event) ?: wait_for(event->position);
}

hipError_t hipEventQuery(hipEvent_t event) {
  LOCK_DEVICE;
  return check_for_host(event) ?: poll_position(event->position, &event->polls);
}

hipError_t hipStreamWaitEvent(hipStream_t handle, hipEvent_t event, unsigned flags) {
  LOCK_DEVICE;
  Stream *stream = find_stream(handle);
  if (!stream || check_event(event)) return hipErrorInvalidHandle;
  if (flags) return fail(hipErrorInvalidValue);
  if (event->captured.graph) return wait_in_capture(stream, event->captured);
  if (forbid_in_capture(stream, "a wait for outside work")) return hipErrorStreamCaptureUnsupported;
  enqueue_wait(stream, event->position);
  return hipSuccess;
}

static bool is_timed(Event *event) {
  return event->position.stream && !(event->flags & hipEventDisableTiming);
}

hipError_t hipEventElapsedTime(float *milliseconds, hipEvent_t start, hipEvent_t stop) {
  LOCK_DEVICE;
  if (!milliseconds) return fail(hipErrorInvalidValue);
  if (check_event(start) || check_event(stop)) return hipErrorInvalidHandle;
  if (start->device != stop->device)
    return refuse(hipErrorInvalidHandle, "the events belong to devices %d and %d", start->device,
                  stop->device);
  if (!is_timed(start) || !is_timed(stop)) return fail(hipErrorInvalidHandle);
  if (!is_reached(start->position) || !is_reached(stop->position)) return hipErrorNotReady;
  *milliseconds = stop->milliseconds - start->milliseconds;
  return fault_status();
}
