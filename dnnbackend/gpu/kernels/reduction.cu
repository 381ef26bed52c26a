// Sums TERMS expressions over some axes, in double and in a fixed order, in two launches.
// Macros: OPERANDS and TERMS are counts; LOADS, BODY (which adds to `sums`) and FINISH are
// statements.

constexpr int THREADS = 256;

struct Arguments {
  Axes<OPERANDS> kept, summed;
  // A block is `columns` results wide and `rows` terms deep, and `splits` blocks share a result.
  int64 columns, rows, columns_adjoin, splits;
  ActivationParameters activation;
  void* data[OPERANDS];
  double scalars[MAX_SCALARS];
  double* partial;  // [splits][TERMS][kept.count]
};

KERNEL partial_sums(Arguments arguments) {
  __shared__ double shared[TERMS][THREADS];
  const Activation activation(Activation::ACTIVATION, arguments.activation);
  const int columns = arguments.columns, rows = arguments.rows, thread = threadIdx.x;
  const int column = arguments.columns_adjoin ? thread % columns : thread / rows;
  const int row = arguments.columns_adjoin ? thread / columns : thread % rows;
  const int row_step = arguments.columns_adjoin ? columns : 1;
  const Index results = arguments.kept.count, splits = arguments.splits;
  const Index tasks = (results + columns - 1) / columns * splits;

  for (Index task = blockIdx.x; task < tasks; task += gridDim.x) {
    const Index result = task / splits * columns + column, split = task % splits;
    double sums[TERMS] = {};
    if (result < results) {
      Index start[OPERANDS] = {};
      arguments.kept.advance(start, result);
      for (Index item = split * rows + row; item < arguments.summed.count; item += splits * rows) {
        Index offsets[OPERANDS];
#pragma unroll
        for (int i = 0; i < OPERANDS; ++i) offsets[i] = start[i];
        arguments.summed.advance(offsets, item);
        LOADS
        BODY
      }
    }
    for (int term = 0; term < TERMS; ++term) shared[term][thread] = sums[term];
    for (int half = rows / 2; half > 0; half /= 2) {
      __syncthreads();
      if (row < half)
        for (int term = 0; term < TERMS; ++term)
          shared[term][thread] += shared[term][thread + half * row_step];
    }
    if (row == 0 && result < results)
      for (int term = 0; term < TERMS; ++term)
        arguments.partial[(int64(split) * TERMS + term) * results + result] = shared[term][thread];
    __syncthreads();
  }
}

KERNEL finish_sums(Arguments arguments) {
  const Index results = arguments.kept.count;
  for (Index result = first_item(); result < results; result += item_step()) {
    double sums[TERMS] = {};
    for (int64 split = 0; split < arguments.splits; ++split)
      for (int term = 0; term < TERMS; ++term)
        sums[term] += arguments.partial[(split * TERMS + term) * results + result];
    Index offsets[OPERANDS] = {};
    arguments.kept.advance(offsets, result);
    LOADS
    FINISH
  }
}
