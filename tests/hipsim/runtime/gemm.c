// Element types, and the choice of the type in which a product is summed.
#include "gemm.h"

// A tile of sums fills twelve of the sixteen vector registers.
enum { TILE_BYTES = 64, TILE_COLUMNS = 6 };

size_t size_of_type(Type type) {
  switch (type) {
    case I8: return 1;
    case F16:
    case BF16: return 2;
    case F32:
    case I32: return 4;
    case F64: return 8;
    default: return 0;
  }
}

static float from_bfloat16(uint16_t half) {
  uint32_t bits = (uint32_t)half << 16;
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

static uint16_t to_bfloat16(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  if (value != value) return bits >> 16 | 0x40;
  return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;  // to nearest, ties to even
}

static inline double load(const void *data, Type type, int64_t index) {
  switch (type) {
    case I8: return ((const int8_t *)data)[index];
    case I32: return ((const int32_t *)data)[index];
    case F16: return ((const _Float16 *)data)[index];
    case BF16: return from_bfloat16(((const uint16_t *)data)[index]);
    case F32: return ((const float *)data)[index];
    default: return ((const double *)data)[index];
  }
}

static inline void store(void *data, Type type, int64_t index, double value) {
  switch (type) {
    case I8: ((int8_t *)data)[index] = (int64_t)value; break;
    case I32: ((int32_t *)data)[index] = (int64_t)value; break;
    case F16: ((_Float16 *)data)[index] = (float)value; break;
    case BF16: ((uint16_t *)data)[index] = to_bfloat16(value); break;
    case F32: ((float *)data)[index] = value; break;
    default: ((double *)data)[index] = value;
  }
}

double read_scalar(const void *value, Type type) { return load(value, type, 0); }

static inline int64_t index_in(const Matrix *matrix, int64_t batch, int64_t row, int64_t column) {
  return batch * matrix->batch_step + row * matrix->row_step + column * matrix->column_step;
}

static inline double element(const Matrix *matrix, int64_t batch, int64_t row, int64_t column) {
  return load(matrix->data, matrix->type, index_in(matrix, batch, row, column));
}

static inline void finish(const Gemm *gemm, int64_t batch, int64_t row, int64_t column, double sum) {
  double value = gemm->alpha * sum;
  if (gemm->beta != 0) value += gemm->beta * element(&gemm->c, batch, row, column);
  store(gemm->d.data, gemm->d.type, index_in(&gemm->d, batch, row, column), value);
}

#define SUM float
#define MULTIPLY multiply_in_float
#include "gemm_tiles.h"

#define SUM double
#define MULTIPLY multiply_in_double
#include "gemm_tiles.h"

#define SUM int32_t
#define MULTIPLY multiply_in_int32
#include "gemm_tiles.h"

void multiply(const Gemm *gemm) {
  for (int64_t batch = 0; batch < gemm->batches; batch++) {
    if (gemm->a.type == I8) multiply_in_int32(gemm, batch);
    else if (gemm->a.type == F64) multiply_in_double(gemm, batch);
    else multiply_in_float(gemm, batch);
  }
}
