// The rocBLAS functions that MIOpen and the backend call. Matrices are column-major.
//
// The arithmetic is gemm.c's, not AMD's. The declarations are the real header's, and the rules
// that a real handle imposes are enforced.
#include "gemm.h"

#include <rocblas/rocblas.h>

// Streams may take turns at a handle without waiting only if it allocates in stream order.
#define KEEPS_WORKSPACE (ROCBLAS_VERSION_MAJOR * 100 + ROCBLAS_VERSION_MINOR < 501)

struct _rocblas_handle {
  int device;
  hipStream_t stream;
  rocblas_atomics_mode atomics_mode;
  Position last_gemm;
};

typedef struct {
  Work work;
  Gemm gemm;
  bool uses_atomics;
  int device;
  Position workspace_free;
} QueuedGemm;

// rocBLAS requires a handle's device to be current from its creation to its destruction.
static bool is_current(rocblas_handle handle) {
  if (handle->device == current_device) return true;
  refuse(hipErrorInvalidDevice, "a rocBLAS handle of device %d is used while device %d is current",
         handle->device, current_device);
  return false;
}

// Replaces the matrix's device pointer by its storage. A bad range is a fault, as in a kernel.
static bool resolve(int device, Matrix *matrix, int64_t rows, int64_t columns, int64_t batches,
                    const char *verb) {
  if (rows == 0 || columns == 0) return true;
  int64_t last = (rows - 1) * matrix->row_step + (columns - 1) * matrix->column_step +
                 (batches - 1) * matrix->batch_step;
  size_t bytes = (last + 1) * size_of_type(matrix->type);
  char *storage = storage_of(device, matrix->data, bytes);
  if (!storage)
    raise_fault(hipErrorIllegalAddress, "a GEMM %s %s", verb,
                describe_bad_range(device, matrix->data, bytes));
  matrix->data = storage;
  return storage;
}

// Atomics add in any order. Here, about half of the products take their terms from the last.
static void vary_order(Gemm *gemm) {
  static unsigned seed;
  if (rand_r(&seed) < RAND_MAX / 2) return;
  gemm->a.data += (gemm->k - 1) * gemm->a.column_step * size_of_type(gemm->a.type);
  gemm->b.data += (gemm->k - 1) * gemm->b.row_step * size_of_type(gemm->b.type);
  gemm->a.column_step *= -1;
  gemm->b.row_step *= -1;
}

static void run_gemm(Work *work) {
  QueuedGemm *queued = (QueuedGemm *)work;
  Gemm copy = queued->gemm, *gemm = &copy;  // a graph runs the same work again
  if (!is_reached(queued->workspace_free)) {
    raise_fault(hipErrorIllegalAddress, "two streams use one rocBLAS handle's workspace at once");
    return;
  }
  int device = queued->device;
  if (resolve(device, &gemm->a, gemm->m, gemm->k, gemm->batches, "reads") &&
      resolve(device, &gemm->b, gemm->k, gemm->n, gemm->batches, "reads") &&
      (gemm->beta == 0 || resolve(device, &gemm->c, gemm->m, gemm->n, gemm->batches, "reads")) &&
      resolve(device, &gemm->d, gemm->m, gemm->n, gemm->batches, "writes")) {
    if (queued->uses_atomics) vary_order(gemm);
    multiply(gemm);
  }
}

static rocblas_status enqueue_gemm(rocblas_handle handle, Gemm gemm) {
  LOCK_DEVICE;
  Stream *stream = handle && is_current(handle) ? find_stream(handle->stream) : NULL;
  if (!stream || check_stream_is_on(handle->device, stream, hipErrorInvalidDevice, "a rocBLAS handle"))
    return rocblas_status_invalid_handle;
  if (gemm.m < 0 || gemm.n < 0 || gemm.k < 0 || gemm.batches < 0)
    return rocblas_status_invalid_size;
  if (!gemm.m || !gemm.n || !gemm.batches) return rocblas_status_success;
  if (gemm.alpha == 0) gemm.k = 0;  // the factors are then not read
  QueuedGemm *queued = new_record(sizeof *queued);
  *queued = (QueuedGemm){{.run = run_gemm}, gemm, handle->atomics_mode == rocblas_atomics_allowed};
  queued->device = handle->device;
  counters[handle->device].launches++;
  Position position = enqueue(stream, &queued->work);
  if (KEEPS_WORKSPACE && position.stream) {  // a graph's turns are its user's to order
    queued->workspace_free = handle->last_gemm;
    handle->last_gemm = position;
  }
  return rocblas_status_success;
}

static Matrix matrix(const void *data, rocblas_datatype type, rocblas_operation operation,
                     int leading, int64_t batch_step) {
  if (operation == rocblas_operation_none)
    return (Matrix){(char *)data, (Type)type, 1, leading, batch_step};
  return (Matrix){(char *)data, (Type)type, leading, 1, batch_step};
}

static bool is_supported(Type input, Type output, Type compute) {
  switch (input) {
    case I8: return output == I32 && compute == I32;
    case F16: return compute == F16 ? output == F16 : compute == F32 && (output == F16 || output == F32);
    case BF16: return compute == F32 && (output == BF16 || output == F32);
    case F32:
    case F64: return output == input && compute == input;
    default: return false;
  }
}

// These two are in parentheses, since the header also has macros of their names.
rocblas_status(rocblas_gemm_strided_batched_ex)(
    rocblas_handle handle, rocblas_operation a_operation, rocblas_operation b_operation, int m,
    int n, int k, const void *alpha, const void *a, rocblas_datatype a_type, int lda, int64_t a_step,
    const void *b, rocblas_datatype b_type, int ldb, int64_t b_step, const void *beta,
    const void *c, rocblas_datatype c_type, int ldc, int64_t c_step, void *d,
    rocblas_datatype d_type, int ldd, int64_t d_step, int batches, rocblas_datatype compute_type,
    rocblas_gemm_algo algorithm, int32_t solution, uint32_t flags) {
  if (a_type != b_type || c_type != d_type ||
      !is_supported((Type)a_type, (Type)d_type, (Type)compute_type))
    return rocblas_status_not_implemented;
  if (lda < (a_operation == rocblas_operation_none ? m : k) ||
      ldb < (b_operation == rocblas_operation_none ? k : n) || ldc < m || ldd < m)
    return rocblas_status_invalid_size;
  if (c == d && ldc != ldd) return rocblas_status_invalid_size;
  if (m && n && batches && !d) return rocblas_status_invalid_pointer;
  Gemm gemm = {
      .m = m, .n = n, .k = k, .batches = batches,
      .alpha = read_scalar(alpha, (Type)compute_type),
      .beta = read_scalar(beta, (Type)compute_type),
      .a = matrix(a, a_type, a_operation, lda, a_step),
      .b = matrix(b, b_type, b_operation, ldb, b_step),
      .c = matrix(c, c_type, rocblas_operation_none, ldc, c_step),
      .d = matrix(d, d_type, rocblas_operation_none, ldd, d_step),
  };
  return enqueue_gemm(handle, gemm);
}

rocblas_status(rocblas_gemm_ex)(
    rocblas_handle handle, rocblas_operation a_operation, rocblas_operation b_operation, int m,
    int n, int k, const void *alpha, const void *a, rocblas_datatype a_type, int lda, const void *b,
    rocblas_datatype b_type, int ldb, const void *beta, const void *c, rocblas_datatype c_type,
    int ldc, void *d, rocblas_datatype d_type, int ldd, rocblas_datatype compute_type,
    rocblas_gemm_algo algorithm, int32_t solution, uint32_t flags) {
  return rocblas_gemm_strided_batched_ex(handle, a_operation, b_operation, m, n, k, alpha, a,
                                         a_type, lda, 0, b, b_type, ldb, 0, beta, c, c_type, ldc, 0,
                                         d, d_type, ldd, 0, 1, compute_type, algorithm, solution,
                                         flags);
}

rocblas_status rocblas_sgemv(rocblas_handle handle, rocblas_operation operation, int m, int n,
                             const float *alpha, const float *a, int lda, const float *x,
                             int x_step, const float *beta, float *y, int y_step) {
  if (x_step <= 0 || y_step <= 0) return rocblas_status_not_implemented;
  Gemm gemm = {
      .m = operation == rocblas_operation_none ? m : n, .n = 1,
      .k = operation == rocblas_operation_none ? n : m, .batches = 1,
      .alpha = *alpha, .beta = *beta,
      .a = matrix(a, rocblas_datatype_f32_r, operation, lda, 0),
      .b = {(char *)x, F32, x_step},
      .c = {(char *)y, F32, y_step},
      .d = {(char *)y, F32, y_step},
  };
  return enqueue_gemm(handle, gemm);
}

rocblas_status rocblas_create_handle(rocblas_handle *handle) {
  LOCK_DEVICE;
  if (KEEPS_WORKSPACE && forbid_unless_relaxed("a new rocBLAS handle, which allocates,"))
    return rocblas_status_memory_error;
  const char *chosen = getenv("ROCBLAS_DEFAULT_ATOMICS_MODE");
  bool allows_atomics = chosen ? strtoul(chosen, NULL, 0) : ROCBLAS_VERSION_MAJOR < 5;
  *handle = new_record(sizeof **handle);
  (*handle)->device = current_device;
  (*handle)->atomics_mode = allows_atomics ? rocblas_atomics_allowed : rocblas_atomics_not_allowed;
  return rocblas_status_success;
}

rocblas_status rocblas_destroy_handle(rocblas_handle handle) {
  if (handle && !is_current(handle)) return rocblas_status_invalid_handle;
  free(handle);
  return rocblas_status_success;
}

// It asks HIP whether the new stream is being captured, and the previous one too.
rocblas_status rocblas_set_stream(rocblas_handle handle, hipStream_t stream) {
  hipStreamCaptureStatus status;
  if (!is_current(handle)) return rocblas_status_invalid_handle;
  if (stream == handle->stream) return rocblas_status_success;
  if (hipStreamIsCapturing(stream, &status)) return rocblas_status_invalid_value;
  (void)hipStreamIsCapturing(handle->stream, &status);
  handle->stream = stream;
  return rocblas_status_success;
}

rocblas_status rocblas_get_atomics_mode(rocblas_handle handle, rocblas_atomics_mode *mode) {
  *mode = handle->atomics_mode;
  return rocblas_status_success;
}

rocblas_status rocblas_set_atomics_mode(rocblas_handle handle, rocblas_atomics_mode mode) {
  handle->atomics_mode = mode;
  return rocblas_status_success;
}

rocblas_status rocblas_get_version_string(char *text, size_t capacity) {
  size_t length = snprintf(text, capacity, "%d.%d.%d.", ROCBLAS_VERSION_MAJOR,
                           ROCBLAS_VERSION_MINOR, ROCBLAS_VERSION_PATCH);
  return length < capacity ? rocblas_status_success : rocblas_status_invalid_size;
}
