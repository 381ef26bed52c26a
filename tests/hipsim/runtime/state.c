// The lock, the counters and the error state.
#include "hipsim.h"

#include <pthread.h>
#include <stdarg.h>

Counters counters[MAX_DEVICES];

static pthread_mutex_t device_mutex = PTHREAD_MUTEX_INITIALIZER;
static _Thread_local hipError_t last_error;
static hipError_t fault;
static char fault_message[1024];

int lock_device(void) { return pthread_mutex_lock(&device_mutex); }

void unlock_device(int *unused) { pthread_mutex_unlock(&device_mutex); }

void *new_record(size_t bytes) {
  void *record = calloc(1, bytes);
  if (!record) {
    fputs("hipsim: the host is out of memory\n", stderr);
    abort();
  }
  return record;
}

hipError_t fail(hipError_t error) { return last_error = error; }

hipError_t refuse(hipError_t error, const char *format, ...) {
  char message[1024];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message, sizeof message, format, arguments);
  va_end(arguments);
  fprintf(stderr, "hipsim: %s\n", message);
  return fail(error);
}

void raise_fault(hipError_t error, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(fault_message, sizeof fault_message, format, arguments);
  va_end(arguments);
  fprintf(stderr, "hipsim: %s\n", fault_message);
  fault = error;
}

bool has_fault(void) { return fault != hipSuccess; }

hipError_t fault_status(void) { return has_fault() ? fail(fault) : hipSuccess; }

hipError_t hipPeekAtLastError(void) {
  LOCK_DEVICE;
  return has_fault() ? fault : last_error;
}

hipError_t hipGetLastError(void) {
  hipError_t error = hipPeekAtLastError();
  last_error = hipSuccess;
  return error;
}

// For control.py.

// All at once, so that their total is that of one moment.
void hipsim_get_counters(Counters copy[MAX_DEVICES]) {
  LOCK_DEVICE;
  memcpy(copy, counters, sizeof counters);
}

void hipsim_clear_fault(char *message, size_t capacity) {
  LOCK_DEVICE;
  if (!has_fault()) return;
  snprintf(message, capacity, "%s", fault_message);
  wait_for_all_devices();  // drops the work that was queued behind the fault
  fault = last_error = hipSuccess;
}
