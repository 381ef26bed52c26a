// y = a @ b, or y += a @ b, with any strides. Each block computes a square tile of y.
// Macros: FACTOR is the element type of a and b, and RESULT that of y.

constexpr int TILE = 16;

struct Matrix { int64 row_stride, column_stride; };

struct Arguments {
  Axes<3> batch;  // of y, a and b
  int64 rows, columns, depth, accumulate;
  Matrix y, a, b;
  void *y_data, *a_data, *b_data;
};

template <class T = FACTOR>
DEVICE Lanes<T, 1>& element(void* data, Index start, const Matrix& m, Index row, Index column) {
  return Lanes<T, 1>::at(data, start + row * Index(m.row_stride) + column * Index(m.column_stride));
}

KERNEL matmul(Arguments p) {
  __shared__ Real a_tile[TILE][TILE + 1], b_tile[TILE][TILE + 1];
  const int i = threadIdx.x / TILE, j = threadIdx.x % TILE;
  const Index across = (p.columns + TILE - 1) / TILE, down = (p.rows + TILE - 1) / TILE;
  for (Index tile = blockIdx.x; tile < p.batch.count * down * across; tile += gridDim.x) {
    const Index row = tile / across % down * TILE + i, column = tile % across * TILE + j;
    Index starts[3] = {};
    p.batch.advance(starts, tile / across / down);
    Real sum = 0;
    for (Index k = 0; k < p.depth; k += TILE) {
      const bool in_a = row < p.rows && k + j < p.depth, in_b = k + i < p.depth && column < p.columns;
      a_tile[i][j] = in_a ? element(p.a_data, starts[1], p.a, row, k + j)[0] : 0;
      b_tile[i][j] = in_b ? element(p.b_data, starts[2], p.b, k + i, column)[0] : 0;
      __syncthreads();
      for (int at = 0; at < TILE; ++at) sum += a_tile[i][at] * b_tile[at][j];
      __syncthreads();
    }
    if (row < p.rows && column < p.columns) {
      auto& y = element<RESULT>(p.y_data, starts[0], p.y, row, column);
      y.set(0, p.accumulate ? y[0] + sum : sum);
    }
  }
}
