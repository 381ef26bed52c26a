// Evaluates BODY at each position of some strided operands.
// Macros: OPERANDS and LANES are counts; LOADS, BODY and STORES are statements.

constexpr int MAX_RANK = 8;

struct Arguments {
  int64 count, rank, sizes[MAX_RANK], strides[OPERANDS][MAX_RANK];  // innermost axis first
  double alpha, beta, gamma;
  void* data[OPERANDS];
  double scalars[4];
};

KERNEL pointwise(Arguments arguments) {
  const Activation activation{Activation::ACTIVATION, Real(arguments.alpha), Real(arguments.beta),
                              Real(arguments.gamma)};
  for (Index item = first_item(); item < arguments.count; item += item_step()) {
    Index offsets[OPERANDS] = {}, rest = item;
#pragma unroll
    for (int axis = 0; axis < MAX_RANK; ++axis) {
      const bool last = axis + 1 >= arguments.rank;
      const Index outer = last ? 0 : rest / Index(arguments.sizes[axis]);
      const Index position = rest - outer * Index(arguments.sizes[axis]);
#pragma unroll
      for (int i = 0; i < OPERANDS; ++i) offsets[i] += position * Index(arguments.strides[i][axis]);
      rest = outer;
      if (last) break;
    }
    LOADS
#pragma unroll
    for (int lane = 0; lane < LANES; ++lane) {
      BODY
    }
    STORES
  }
}
