// Evaluates BODY at each position of some strided operands. Positions are numbered in the first
// operand's memory order, and a thread takes LANES of them, LANE_STEP apart.
// Macros: OPERANDS is a count, and RANK is the FIXED_RANK of the axes. HAS_TAIL says whether some
// positions may be left over. LOADS, BODY and STORES are statements.

struct Arguments {
  Axes<OPERANDS, RANK> axes;
  ActivationParameters activation;
  void* data[OPERANDS];
  double scalars[MAX_SCALARS];
};

// Where an operand's elements for one thread lie. A row is the innermost axis.
enum Access {
  DENSE,      // side by side, at their positions
  VECTOR,     // side by side in one row
  ONE_ROW,    // one value serves the whole row
  TWO_ROWS,   // likewise, but the lanes may run on into the next row
  SCATTERED,  // anywhere
};

// The N positions of one thread. The compiler drops the offsets that no access needs.
template <int N> struct Positions {
  const Arguments& arguments;
  const Index first;
  Index offsets[N][OPERANDS] = {};

  DEVICE Positions(const Arguments& arguments, Index first) : arguments(arguments), first(first) {
#pragma unroll
    for (int lane = 0; lane < N; ++lane) {
      arguments.axes.advance(offsets[lane], first + lane * LANE_STEP);
    }
  }

  template <class T, Access ACCESS> DEVICE T* address(int operand, int lane) const {
    return (T*)arguments.data[operand] + (ACCESS == DENSE ? first : offsets[lane][operand]);
  }

  DEVICE Index left_in_row() const {
    const auto& row = arguments.axes.axes[0].size;
    Index position = first;
    return Index(row.value) - row.take(position);
  }

  template <class T, Access ACCESS> DEVICE Lanes<T, N> load(int operand) const {
    const auto at = [&](int lane) { return address<T, ACCESS>(operand, lane); };
    if (ACCESS == DENSE || ACCESS == VECTOR) return *(Lanes<T, N>*)at(0);
    const T head = *at(0), last = ACCESS == TWO_ROWS ? *at(N - 1) : head;
    Lanes<T, N> values;
#pragma unroll
    for (int lane = 0; lane < N; ++lane) {
      if (ACCESS == SCATTERED) values.lane[lane] = *at(lane);
      else values.lane[lane] = ACCESS == ONE_ROW || lane < left_in_row() ? head : last;
    }
    return values;
  }

  template <class T, Access ACCESS> DEVICE void store(int operand, Lanes<T, N> values) const {
    if (ACCESS == DENSE || ACCESS == VECTOR) {
      *(Lanes<T, N>*)address<T, ACCESS>(operand, 0) = values;
      return;
    }
#pragma unroll
    for (int lane = 0; lane < N; ++lane) *address<T, ACCESS>(operand, lane) = values.lane[lane];
  }
};

template <int N> DEVICE void evaluate(const Arguments& arguments, Index first) {
  const Activation activation(Activation::ACTIVATION, arguments.activation);
  const Positions<N> positions(arguments, first);
  LOADS
#pragma unroll
  for (int lane = 0; lane < N; ++lane) {
    BODY
  }
  STORES
}

KERNEL pointwise(Arguments arguments) {
  using Count = decltype(Index() + 0u);  // unsigned if 32 bits, so that dividing is one shift
  const Count count = arguments.axes.count, tail = count % (LANES * LANE_STEP);
  for (Count item = first_item(); item < (count - tail) / LANES; item += item_step()) {
    const Count column = item % LANE_STEP;
    evaluate<LANES>(arguments, (item - column) * LANES + column);
  }
#if HAS_TAIL
  // The grid's last threads take it, as they are the likeliest to have had nothing to do.
  const Count from_end = item_step() - 1 - first_item();
  if (from_end < tail) evaluate<1>(arguments, count - 1 - from_end);
#endif
}
