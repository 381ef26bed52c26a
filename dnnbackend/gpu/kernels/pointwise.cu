// Evaluates BODY at each position of some strided operands, for each of up to JOBS independent jobs.
// Positions are numbered in the first operand's memory order. A thread takes LANES of them,
// LANE_STEP apart, and the same ones again in each of REPEATS parts of the second axis.
// Macros: OPERANDS and SCALARS are counts, and RANK is the FIXED_RANK of the axes. HAS_TAIL says
// whether some positions may be left over. LOADS, BODY and STORES are statements.

#ifdef __CUDA_ARCH__
#define TABLE const __grid_constant__  // so that indexing it makes no copy
#else
#define TABLE const
#pragma clang fp contract(on)  // only within a statement; see `rounded`
#endif

// The part of a job that is fixed with the plan.
struct Geometry {
  Axes<OPERANDS, RANK> axes;  // with only the first part of the second axis
  int64 items;                // groups of LANES positions; the rest are taken one by one
  int64 rows;                 // the whole size of the second axis
};

struct Given {
  void* data[OPERANDS];
  double scalars[SCALARS];
};

struct Arguments {
  ActivationParameters activation;
  int64 first_blocks[JOBS + 1];  // and then the number of blocks, in all the remaining entries
  Geometry geometries[JOBS];
  Given given[JOBS];
};

// A value as a separate kernel would have stored it. No product merges with a later sum, either.
template <class T> DEVICE Real rounded(Real x) {
  T stored;
  narrow(stored, x);
  x = widen(stored);
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(Real) == 8) return __dadd_rn(x, -0.0);
  if constexpr (sizeof(T) == 4) return __fadd_rn(x, -0.0f);
#endif
  return x;
}

// Where an operand's elements for one thread lie. A row is the innermost axis.
enum Access {
  DENSE,      // side by side, at their positions
  VECTOR,     // side by side in one row
  ONE_ROW,    // one value serves the whole row
  TWO_ROWS,   // likewise, but the lanes may run on into the next row
  SCATTERED,  // anywhere
};

// An operand's elements in each of R parts. If it has one for all, so has what derives from it.
template <class T, int N, int R> struct Loaded {
  Lanes<T, N> parts[R];
  DEVICE Real operator()(int part, int lane) const { return parts[R > 1 ? part : 0][lane]; }
};

// The N positions of one thread. The compiler drops the offsets that no access needs.
template <int N> struct Positions {
  const Geometry& geometry;
  const Given& given;
  const Index first;
  Index offsets[N][OPERANDS] = {};

  DEVICE Positions(const Geometry& geometry, const Given& given, Index first)
      : geometry(geometry), given(given), first(first) {
#pragma unroll
    for (int lane = 0; lane < N; ++lane) {
      geometry.axes.advance(offsets[lane], first + lane * LANE_STEP);
    }
  }

  // How many rows after the first a part lies, or 0 if that is past the end.
  DEVICE Index rows_to(int part) const {
    const auto& axes = geometry.axes.axes;
    const auto& second = axes[REPEATS > 1].size;
    Index position = first;
    axes[0].size.take(position);
    const Index rows = part * Index(second.value);
    return second.take(position) + rows < Index(geometry.rows) ? rows : 0;
  }

  template <class T, Access ACCESS> DEVICE T* address(int operand, int part, int lane) const {
    const Index offset = ACCESS == DENSE && N > 1 ? first : offsets[lane][operand];
    const Index pitch = geometry.axes.axes[REPEATS > 1].strides[operand];
    return (T*)given.data[operand] + (offset + rows_to(part) * pitch);
  }

  DEVICE Index left_in_row() const {
    const auto& row = geometry.axes.axes[0].size;
    Index position = first;
    return Index(row.value) - row.take(position);
  }

  template <class T, Access ACCESS> DEVICE Lanes<T, N> load_part(int operand, int part) const {
    const auto at = [&](int lane) { return address<T, ACCESS>(operand, part, lane); };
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

  template <class T, Access ACCESS, int R> DEVICE Loaded<T, N, R> load(int operand) const {
    Loaded<T, N, R> loaded;
#pragma unroll
    for (int part = 0; part < R; ++part) loaded.parts[part] = load_part<T, ACCESS>(operand, part);
    return loaded;
  }

  template <class T, Access ACCESS>
  DEVICE void store(int operand, int part, Lanes<T, N> values) const {
    if (ACCESS == DENSE || ACCESS == VECTOR) {
      *(Lanes<T, N>*)address<T, ACCESS>(operand, part, 0) = values;
      return;
    }
#pragma unroll
    for (int lane = 0; lane < N; ++lane) {
      *address<T, ACCESS>(operand, part, lane) = values.lane[lane];
    }
  }
};

template <int N> DEVICE void evaluate(const Arguments& arguments, int job, Index first) {
  const Activation activation(Activation::ACTIVATION, arguments.activation);
  const Given& given = arguments.given[job];
  const Positions<N> positions(arguments.geometries[job], given, first);
  LOADS
#pragma unroll
  for (int part = 0; part < REPEATS; ++part) {
    if (part && !positions.rows_to(part)) break;
#pragma unroll
    for (int lane = 0; lane < N; ++lane) {
      BODY
    }
    STORES
  }
}

KERNEL pointwise(TABLE Arguments arguments) {
  using Count = decltype(Index() + 0u);  // unsigned if 32 bits, so that dividing is one shift
  int job = 0;
  Count thread = first_item(), threads = item_step();
#if JOBS > 1
  const auto first_block = [&](int at) { return unsigned(arguments.first_blocks[at]); };
#pragma unroll
  for (int left = JOBS; left > 1; left -= left / 2) {
    if (first_block(job + left / 2) <= blockIdx.x) job += left / 2;
  }
  thread = Count(blockIdx.x - first_block(job)) * blockDim.x + threadIdx.x;
  threads = Count(first_block(job + 1) - first_block(job)) * blockDim.x;
#endif
  const Count items = arguments.geometries[job].items;
  WAIT_FOR_EARLIER_KERNELS();
  LET_NEXT_KERNEL_START();
#pragma unroll 1
  for (Count item = thread; item < items; item += threads) {
    const Count column = item % LANE_STEP;
    evaluate<LANES>(arguments, job, (item - column) * LANES + column);
  }
#if HAS_TAIL
  // The last threads take it, as they are the likeliest to have had nothing to do.
  const Count count = arguments.geometries[job].axes.count;
#pragma unroll 1
  for (Count from_end = threads - 1 - thread; from_end < count - items * LANES; from_end += threads) {
    evaluate<1>(arguments, job, count - 1 - from_end);
  }
#endif
}
