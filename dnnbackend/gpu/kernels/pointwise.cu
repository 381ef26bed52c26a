// Evaluates BODY at each position of some strided operands.
// Macros: OPERANDS and LANES are counts; LOADS, BODY and STORES are statements.

struct Arguments {
  Axes<OPERANDS> axes;
  ActivationParameters activation;
  void* data[OPERANDS];
  double scalars[MAX_SCALARS];
};

KERNEL pointwise(Arguments arguments) {
  const Activation activation(Activation::ACTIVATION, arguments.activation);
  for (Index item = first_item(); item < arguments.axes.count; item += item_step()) {
    Index offsets[OPERANDS] = {};
    arguments.axes.advance(offsets, item);
    LOADS
#pragma unroll
    for (int lane = 0; lane < LANES; ++lane) {
      BODY
    }
    STORES
  }
}
