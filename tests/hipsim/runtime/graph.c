// Graphs. The captured work is kept, and each launch runs it again in the order of its capture.
//
// A stream joins a capture by waiting for an event that was recorded in it. The first stream must
// in turn wait for all the work of those that joined, before the capture ends.
#include "hipsim.h"

typedef struct ihipGraph {
  Work *first, *last;
  int device;  // of the stream that began the capture
  unsigned members;
  size_t references;  // its own handle, its executables and their queued launches
  bool live, spoiled;
} Graph;

// Graphs and executables are never freed, so that the use of a destroyed one can be reported.
typedef struct hipGraphExec {
  Graph *graph;
  int device;
} Executable;

typedef struct {
  Work work;
  Graph *graph;
} Replay;

// One stream's part in a capture. The first stream is member 0.
typedef struct Capture {
  Stream *stream;
  Graph *graph;
  hipStreamCaptureMode mode;
  struct Capture *next;
  unsigned member;
  CapturePoint point;
} Capture;

static Capture *captures;
static _Thread_local hipStreamCaptureMode thread_mode = hipStreamCaptureModeGlobal;

static Capture **link_of(Stream *stream) {
  Capture **link = &captures;
  while (*link && (*link)->stream != stream) link = &(*link)->next;
  return link;
}

static void drop(Graph *graph) {
  if (--graph->references) return;
  for (Work *work; (work = graph->first); free(work)) {
    graph->first = work->next;
    if (work->release) work->release(work);
  }
  counters[graph->device].live_graphs--;
}

bool capture_work(Stream *stream, Work *work) {
  Capture *capture = *link_of(stream);
  if (!capture) return false;
  Graph *graph = capture->graph;
  *(graph->first ? &graph->last->next : &graph->first) = work;
  graph->last = work;
  capture->point.work_seen[capture->member]++;
  return true;
}

CapturePoint capture_point(Stream *stream) {
  Capture *capture = *link_of(stream);
  return capture ? capture->point : (CapturePoint){0};
}

static Capture *add_member(Stream *stream, Graph *graph, hipStreamCaptureMode mode) {
  Capture *capture = new_record(sizeof *capture);
  *capture = (Capture){stream, graph, mode, captures, graph->members++, {graph}};
  return captures = capture;
}

hipError_t wait_in_capture(Stream *stream, CapturePoint point) {
  Capture *source = captures, *capture = *link_of(stream);
  while (source && source->graph != point.graph) source = source->next;
  if (!source) return refuse(hipErrorCapturedEvent, "this event's capture has ended");
  bool can_join = !is_null_stream(stream) && source->graph->members < MAX_CAPTURED_STREAMS;
  if (capture ? capture->graph != source->graph : !can_join)
    return forbid_in_capture(source->stream, "a wait by a stream that cannot join");
  if (!capture) capture = add_member(stream, source->graph, source->mode);
  for (unsigned i = 0; i < MAX_CAPTURED_STREAMS; i++)
    if (capture->point.work_seen[i] < point.work_seen[i])
      capture->point.work_seen[i] = point.work_seen[i];
  return hipSuccess;
}

static hipError_t spoil(Capture *capture, const char *what) {
  capture->graph->spoiled = true;
  return refuse(hipErrorStreamCaptureUnsupported, "%s spoils a capture", what);
}

hipError_t forbid_in_capture(Stream *stream, const char *what) {
  Capture *capture = stream ? *link_of(stream) : captures;
  return capture ? spoil(capture, what) : hipSuccess;
}

hipError_t forbid_in_capture_on(int device, const char *what) {
  for (Capture *capture = captures; capture; capture = capture->next)
    if (device_of_stream(capture->stream) == device) return spoil(capture, what);
  return hipSuccess;
}

hipError_t forbid_unless_relaxed(const char *what) {
  for (Capture *capture = captures; capture; capture = capture->next)
    if (capture->mode != hipStreamCaptureModeRelaxed && thread_mode != hipStreamCaptureModeRelaxed)
      return spoil(capture, what);
  return hipSuccess;
}

hipError_t hipThreadExchangeStreamCaptureMode(hipStreamCaptureMode *mode) {
  hipStreamCaptureMode previous = thread_mode;
  thread_mode = *mode;
  *mode = previous;
  return hipSuccess;
}

hipError_t hipStreamBeginCapture(hipStream_t handle, hipStreamCaptureMode mode) {
  LOCK_DEVICE;
  Stream *stream = find_stream(handle);
  if (!stream) return hipErrorInvalidHandle;
  if (is_null_stream(stream) || *link_of(stream))
    return refuse(hipErrorStreamCaptureUnsupported, "this stream cannot begin a capture");
  Graph *graph = new_record(sizeof *graph);
  *graph = (Graph){.device = device_of_stream(stream), .references = 1, .live = true};
  add_member(stream, graph, mode);
  counters[graph->device].live_graphs++;
  return hipSuccess;
}

hipError_t hipStreamIsCapturing(hipStream_t handle, hipStreamCaptureStatus *status) {
  LOCK_DEVICE;
  Stream *stream = find_stream(handle);
  if (!stream) return hipErrorInvalidHandle;
  Capture *capture = *link_of(stream);
  *status = !capture                  ? hipStreamCaptureStatusNone
            : capture->graph->spoiled ? hipStreamCaptureStatusInvalidated
                                      : hipStreamCaptureStatusActive;
  return hipSuccess;
}

hipError_t hipStreamEndCapture(hipStream_t handle, hipGraph_t *result) {
  LOCK_DEVICE;
  Capture *first = *link_of(find_stream(handle));
  if (!first || first->member) return refuse(hipErrorInvalidValue, "%p began no capture", handle);
  Graph *graph = first->graph;
  CapturePoint end = first->point;
  for (Capture **link = &captures, *capture; (capture = *link);) {
    if (capture->graph != graph) {
      link = &capture->next;
      continue;
    }
    if (end.work_seen[capture->member] < capture->point.work_seen[capture->member])
      spoil(capture, "a stream that is not waited for");
    *link = capture->next;
    free(capture);
  }
  *result = graph->spoiled ? NULL : graph;
  if (!graph->spoiled) return hipSuccess;
  drop(graph);
  return fail(hipErrorStreamCaptureInvalidated);
}

static hipError_t check_graph(Graph *graph) {
  if (graph && graph->live) return hipSuccess;
  return refuse(hipErrorInvalidValue, "%p is not a live graph", graph);
}

static hipError_t check_executable(Executable *executable) {
  if (executable && executable->graph) return hipSuccess;
  return refuse(hipErrorInvalidValue, "%p is not a live executable graph", executable);
}

hipError_t hipGraphInstantiateWithFlags(hipGraphExec_t *result, hipGraph_t graph,
                                        unsigned long long flags) {
  LOCK_DEVICE;
  if (check_graph(graph)) return hipErrorInvalidValue;
  *result = new_record(sizeof(Executable));
  **result = (Executable){graph, current_device};
  graph->references++;
  return hipSuccess;
}

hipError_t hipGraphDestroy(hipGraph_t graph) {
  LOCK_DEVICE;
  if (check_graph(graph)) return hipErrorInvalidValue;
  graph->live = false;
  drop(graph);
  return hipSuccess;
}

hipError_t hipGraphExecDestroy(hipGraphExec_t executable) {
  LOCK_DEVICE;
  if (check_executable(executable)) return hipErrorInvalidValue;
  drop(executable->graph);
  executable->graph = NULL;
  return hipSuccess;
}

static void run_replay(Work *replay) {
  for (Work *work = ((Replay *)replay)->graph->first; work && !has_fault(); work = work->next)
    if (work->run) work->run(work);
}

static void release_replay(Work *replay) { drop(((Replay *)replay)->graph); }

hipError_t hipGraphLaunch(hipGraphExec_t executable, hipStream_t handle) {
  LOCK_DEVICE;
  Stream *stream = find_stream(handle);
  if (!stream) return hipErrorInvalidHandle;
  hipError_t status = check_executable(executable) ?: forbid_in_capture(stream, "a graph's launch");
  if (status) return status;
  int device = executable->graph->device;
  if (check_stream_is_on(device, stream, hipErrorInvalidValue, "the graph") ||
      check_stream_is_on(executable->device, stream, hipErrorInvalidValue, "the executable graph"))
    return hipErrorInvalidValue;
  Replay *replay = new_record(sizeof *replay);
  *replay = (Replay){{run_replay, release_replay}, executable->graph};
  executable->graph->references++;
  counters[device].launches++;
  enqueue(stream, &replay->work);
  return hipSuccess;
}
