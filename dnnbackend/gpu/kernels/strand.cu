// What reduction.cu and held.cu share: a thread's elements, and a result's variables.
// It follows registers.cu.
//
// A block takes a tile of WIDTH results. Its threads form COLUMNS across the tile, and ROWS along
// the summed axes. Each loads a batch of UNROLL vectors at once, so as to wait for memory once.
//
// Macros, apart from those:
//   HELD            whether the kernel is that of held.cu
//   COLUMNS_ADJOIN  whether adjacent threads, and a vector's LANES, run across results
//   CONTIGUOUS      whether each result's elements lie side by side in every operand
//   RAGGED          whether such a run may begin and end between vectors
//   TERMS, TALLIES  the number of sums for each result, and for each position among its elements
//   PEAKS, CENTRES  whether the pivot is the largest of some values, or their mean
//   SPREADS         whether there is a second pass
//   the others      counts of operands and axes, and the statements of `Reduction` in reduction.py

constexpr int THREADS = COLUMNS * ROWS;
constexpr int OWNED = COLUMNS_ADJOIN ? LANES : 1;  // results for each thread
constexpr int WIDTH = COLUMNS * OWNED;
constexpr int TOTALS = TERMS + (PEAKS && !HELD);  // a running peak comes after the sums
constexpr int SLOTS = TOTALS ? TOTALS : 1;        // an array cannot be empty

DEVICE int own_column() { return COLUMNS_ADJOIN ? threadIdx.x % COLUMNS : threadIdx.x / ROWS; }
DEVICE int own_row() { return COLUMNS_ADJOIN ? threadIdx.x / COLUMNS : threadIdx.x % ROWS; }

// A peak starts here. Terms subtract it, and -inf would make NaN of the elements that are -inf.
DEVICE Real lowest_peak() {
  return !TERMS ? -infinity() : sizeof(Real) == 4 ? -0x1.fffffep127 : -0x1.fffffffffffffp1023;
}

DEVICE Real centre_near(Real value) { return isfinite(value) ? value : 0; }

struct Result;

struct Arguments {
  Axes<OPERANDS, KEPT_RANK> kept;
  Axes<ELEMENT_OPERANDS, SUMMED_RANK> summed;  // the operands with the full shape come first
  Radix tiles;
  int64 tasks, splits, batches, count;
  double share;
  ActivationParameters activation;
  void* data[OPERANDS];
  double scalars[MAX_SCALARS];
  // What the first launch hands to the second, which may overwrite the inputs as it goes.
  double* partial;  // [splits][totals][kept.count]
  Result* started;  // [kept.count]
};

template <int N> struct Vectors { VECTORS };

#define NAMES                                                                \
  const Activation activation(Activation::ACTIVATION, arguments.activation); \
  SCALARS

// The variables of one result, and the statements that can see them.
struct Result {
  VARIABLES

  DEVICE void start(const Arguments& arguments, Index index) {
    Index offsets[OPERANDS] = {};
    arguments.kept.advance(offsets, index);
    if (PEAKS) pivot = lowest_peak();
    NAMES
    START
  }
  template <int N> DEVICE Real pivot_term(const Vectors<N>& in, int lane) const { PIVOT_TERM }
  template <int N, class Sum>
  DEVICE void add(const Arguments& arguments, const Vectors<N>& in, int lane, Index position,
                  Sum* sums) const {
    NAMES
    ADD
  }
  template <class Sum> DEVICE void finish(const Arguments& arguments, const Sum* sums) {
    const Sum share = arguments.share;
    NAMES
    FINISH
  }
  DEVICE void store(const Arguments& arguments, Index index) const {
    Index offsets[OPERANDS] = {};
    arguments.kept.advance(offsets, index);
    STORE
  }
  template <int N>
  DEVICE void spread(const Arguments& arguments, const Vectors<N>& in, int lane, Index position,
                     Vectors<N>& out, Real* tallies) const {
    NAMES
    SPREAD
  }
};

// Where one vector of each operand is. `step` is its place in the batch, and `position` in its sum.
template <int N> struct Piece {
  int step;
  Index position, offsets[ELEMENT_OPERANDS];

  DEVICE Index position_of(int lane) const { return COLUMNS_ADJOIN ? position : position + lane; }

  DEVICE void load(Vectors<N>& in, const Arguments& arguments) const { LOAD_VECTORS }

  DEVICE void seek(const Vectors<N>& in, const Result* results, Real* pivots) const {
    FOR(lane, N) {
      const Real term = results[lane % OWNED].pivot_term(in, lane);
      Real& pivot = pivots[lane % OWNED];
      pivot = PEAKS ? larger(pivot, term) : pivot + term;
    }
  }

  template <class Sum>
  DEVICE void add(const Vectors<N>& in, const Arguments& arguments, const Result* results,
                  Sum* sums) const {
    FOR(lane, N) {
      const int own = lane % OWNED;
      results[own].add(arguments, in, lane, position_of(lane), sums + own * SLOTS);
    }
  }

  DEVICE void spread(const Vectors<N>& in, const Arguments& arguments, const Result* results,
                     Real* tallies) const {
    Vectors<N> out;
    FOR(lane, N) {
      Real* own = tallies + (step * LANES + lane) * TALLIES;
      results[lane % OWNED].spread(arguments, in, lane, position_of(lane), out, own);
    }
    STORE_VECTORS
  }
};

// A macro, since NVRTC 13.0 has no generic lambdas.
#define EACH_PIECE(action, ...)                                           \
  FOR(step, UNROLL) if (item(batch, step) < depth)                        \
    whole_piece(arguments, batch, step).action(whole[step], __VA_ARGS__); \
  if (RAGGED && batch == 0 && row < loose_count) loose_piece().action(loose, __VA_ARGS__)

// One thread's elements: every ROWS-th vector of a column, a batch at a time.
struct Strand {
  Index origin[OPERANDS], row, depth;
  Index head = 0, loose_count = 0;  // the elements before the first vector; and those outside any
  Vectors<LANES> whole[UNROLL];
  Vectors<1> loose;

  DEVICE Strand(const Arguments& arguments, Index result) : origin(), row(own_row()) {
    const bool exists = result < Index(arguments.kept.count);
    depth = exists ? arguments.summed.count : 0;
    arguments.kept.advance(origin, exists ? result : 0);
    if (RAGGED && exists) {
      head = -origin[0] & (LANES - 1);
      depth = (Index(arguments.count) - head) / LANES;
      loose_count = Index(arguments.count) - depth * LANES;
    }
  }

  DEVICE void load(const Arguments& arguments, Index batch) { EACH_PIECE(load, arguments); }

  // Adds each result's terms for the pivot to its entry of `pivots`, or raises that to their peak.
  DEVICE void seek(const Arguments& arguments, Index batch, const Result* results, Real* pivots) {
    EACH_PIECE(seek, results, pivots);
  }

  // `sums` is [OWNED][SLOTS].
  template <class Sum>
  DEVICE void add(const Arguments& arguments, Index batch, const Result* results, Sum* sums) {
    EACH_PIECE(add, arguments, results, sums);
  }

  // `tallies` is [UNROLL][LANES][TALLIES].
  DEVICE void spread(const Arguments& arguments, Index batch, const Result* results,
                     Real* tallies = nullptr) {
    EACH_PIECE(spread, arguments, results, tallies);
  }

 private:
  DEVICE Index item(Index batch, int step) const { return (batch * UNROLL + step) * ROWS + row; }

  DEVICE Piece<LANES> whole_piece(const Arguments& arguments, Index batch, int step) const {
    Piece<LANES> piece = {step, head + item(batch, step) * (LANES / OWNED)};
    FOR(i, ELEMENT_OPERANDS) piece.offsets[i] = origin[i] + (CONTIGUOUS ? piece.position : 0);
    if (!CONTIGUOUS) arguments.summed.advance(piece.offsets, item(batch, step));
    return piece;
  }

  DEVICE Piece<1> loose_piece() const {
    Piece<1> piece = {0, row < head ? row : row + depth * LANES};
    FOR(i, ELEMENT_OPERANDS) piece.offsets[i] = origin[i] + piece.position;
    return piece;
  }
};
