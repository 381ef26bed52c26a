// The matrix product behind the rocBLAS stand-in.
#pragma once
#include "hipsim.h"

#pragma GCC visibility push(hidden)

// The values of rocblas_datatype.
typedef enum { F16 = 150, F32 = 151, F64 = 152, I8 = 160, I32 = 162, BF16 = 168 } Type;

typedef struct {
  char *data;
  Type type;
  int64_t row_step, column_step, batch_step;  // in elements
} Matrix;

// d = alpha a b + beta c, where a is m by k and b is k by n.
typedef struct {
  int64_t m, n, k, batches;
  double alpha, beta;
  Matrix a, b, c, d;
} Gemm;

// 0 for a type that is not supported.
size_t size_of_type(Type type);
double read_scalar(const void *value, Type type);
void multiply(const Gemm *gemm);

#pragma GCC visibility pop
