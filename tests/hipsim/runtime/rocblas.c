// The rocBLAS functions that MIOpen calls. Matrices are column-major.
#include "gemm.h"

typedef enum { SUCCESS = 0, INVALID_HANDLE = 1, NOT_IMPLEMENTED = 2, INVALID_SIZE = 4 } Status;
enum { NOT_TRANSPOSED = 111, ATOMICS_ALLOWED = 1 };

typedef struct {
  hipStream_t stream;
  int atomics_mode;
} Handle;

typedef struct {
  Work work;
  Gemm gemm;
} QueuedGemm;

// Replaces the matrix's device pointer by its storage. A bad range is a fault, as in a kernel.
static bool resolve(Matrix *matrix, int64_t rows, int64_t columns, int64_t batches,
                    const char *verb) {
  if (rows == 0 || columns == 0) return true;
  int64_t last = (rows - 1) * matrix->row_step + (columns - 1) * matrix->column_step +
                 (batches - 1) * matrix->batch_step;
  size_t bytes = (last + 1) * size_of_type(matrix->type);
  char *storage = storage_of(matrix->data, bytes);
  if (!storage)
    raise_fault(hipErrorIllegalAddress, "a GEMM %s %s", verb,
                describe_bad_range(matrix->data, bytes));
  matrix->data = storage;
  return storage;
}

static void run_gemm(Work *work) {
  Gemm copy = ((QueuedGemm *)work)->gemm, *gemm = &copy;  // a graph runs the same work again
  if (resolve(&gemm->a, gemm->m, gemm->k, gemm->batches, "reads") &&
      resolve(&gemm->b, gemm->k, gemm->n, gemm->batches, "reads") &&
      (gemm->beta == 0 || resolve(&gemm->c, gemm->m, gemm->n, gemm->batches, "reads")) &&
      resolve(&gemm->d, gemm->m, gemm->n, gemm->batches, "writes"))
    multiply(gemm);
}

static Status enqueue_gemm(Handle *handle, Gemm gemm) {
  LOCK_DEVICE;
  Stream *stream = handle ? find_stream(handle->stream) : NULL;
  if (!stream) return INVALID_HANDLE;
  if (gemm.m < 0 || gemm.n < 0 || gemm.k < 0 || gemm.batches < 0) return INVALID_SIZE;
  if (!gemm.m || !gemm.n || !gemm.batches) return SUCCESS;
  if (gemm.alpha == 0) gemm.k = 0;  // the factors are then not read
  QueuedGemm *queued = new_record(sizeof *queued);
  *queued = (QueuedGemm){{.run = run_gemm}, gemm};
  counters.launches++;
  enqueue(stream, &queued->work);
  return SUCCESS;
}

static Matrix matrix(void *data, Type type, int operation, int leading, int64_t batch_step) {
  if (operation == NOT_TRANSPOSED) return (Matrix){data, type, 1, leading, batch_step};
  return (Matrix){data, type, leading, 1, batch_step};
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

Status rocblas_gemm_strided_batched_ex(
    Handle *handle, int a_operation, int b_operation, int m, int n, int k, const void *alpha,
    void *a, Type a_type, int lda, int64_t a_step, void *b, Type b_type, int ldb, int64_t b_step,
    const void *beta, void *c, Type c_type, int ldc, int64_t c_step, void *d, Type d_type, int ldd,
    int64_t d_step, int batches, Type compute_type, int algorithm, int solution, uint32_t flags) {
  if (a_type != b_type || c_type != d_type || !is_supported(a_type, d_type, compute_type))
    return NOT_IMPLEMENTED;
  if (lda < (a_operation == NOT_TRANSPOSED ? m : k) ||
      ldb < (b_operation == NOT_TRANSPOSED ? k : n) || ldc < m || ldd < m)
    return INVALID_SIZE;
  Gemm gemm = {
      .m = m, .n = n, .k = k, .batches = batches,
      .alpha = read_scalar(alpha, compute_type),
      .beta = read_scalar(beta, compute_type),
      .a = matrix(a, a_type, a_operation, lda, a_step),
      .b = matrix(b, b_type, b_operation, ldb, b_step),
      .c = matrix(c, c_type, NOT_TRANSPOSED, ldc, c_step),
      .d = matrix(d, d_type, NOT_TRANSPOSED, ldd, d_step),
  };
  return enqueue_gemm(handle, gemm);
}

Status rocblas_gemm_ex(Handle *handle, int a_operation, int b_operation, int m, int n, int k,
                       const void *alpha, void *a, Type a_type, int lda, void *b, Type b_type,
                       int ldb, const void *beta, void *c, Type c_type, int ldc, void *d,
                       Type d_type, int ldd, Type compute_type, int algorithm, int solution,
                       uint32_t flags) {
  return rocblas_gemm_strided_batched_ex(handle, a_operation, b_operation, m, n, k, alpha, a,
                                         a_type, lda, 0, b, b_type, ldb, 0, beta, c, c_type, ldc, 0,
                                         d, d_type, ldd, 0, 1, compute_type, algorithm, solution,
                                         flags);
}

Status rocblas_sgemv(Handle *handle, int operation, int m, int n, const float *alpha, void *a,
                     int lda, void *x, int x_step, const float *beta, void *y, int y_step) {
  if (x_step <= 0 || y_step <= 0) return NOT_IMPLEMENTED;
  Gemm gemm = {
      .m = operation == NOT_TRANSPOSED ? m : n, .n = 1,
      .k = operation == NOT_TRANSPOSED ? n : m, .batches = 1,
      .alpha = *alpha, .beta = *beta,
      .a = matrix(a, F32, operation, lda, 0),
      .b = {x, F32, x_step},
      .c = {y, F32, y_step},
      .d = {y, F32, y_step},
  };
  return enqueue_gemm(handle, gemm);
}

Status rocblas_create_handle(Handle **handle) {
  *handle = new_record(sizeof **handle);
  (*handle)->atomics_mode = ATOMICS_ALLOWED;
  return SUCCESS;
}

Status rocblas_destroy_handle(Handle *handle) {
  free(handle);
  return SUCCESS;
}

Status rocblas_set_stream(Handle *handle, hipStream_t stream) {
  handle->stream = stream;
  return SUCCESS;
}

Status rocblas_get_atomics_mode(Handle *handle, int *mode) {
  *mode = handle->atomics_mode;
  return SUCCESS;
}

Status rocblas_set_atomics_mode(Handle *handle, int mode) {
  handle->atomics_mode = mode;
  return SUCCESS;
}
