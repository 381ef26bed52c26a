// A reduction whose elements are one batch, so that they stay in registers from the load to the
// last pass. It follows strand.cu. Every thread of a column works out the result for itself.
//
// Macros: LOOPS says whether a block may take several tiles, which costs registers. With
// LOADS_AHEAD it loads the next one while it works.

constexpr int WARP = 32;  // a wavefront of 64 serves as two

// SIZE threads, STRIDE apart, that combine up to ROOM values at a time. All get the same bits.
template <int SIZE, int STRIDE, int ROOM> struct Team {
  static constexpr int IN_WARP = STRIDE >= WARP ? 1 : SIZE * STRIDE < WARP ? SIZE : WARP / STRIDE;
  static constexpr int WARPS = SIZE / IN_WARP;
  int member, team, turn = 0;

  template <int N, bool LARGEST = false> DEVICE void combine(Real* values) {
    const auto both = [](Real a, Real b) { return LARGEST ? larger(a, b) : a + b; };
#pragma unroll
    for (int mask = STRIDE; mask < STRIDE * IN_WARP; mask *= 2) {
      FOR(i, N) values[i] = both(values[i], exchanged(values[i], mask));
    }
    if constexpr (WARPS > 1) {
      auto& board = next_board();
      if (member % IN_WARP == 0) FOR(i, N) board[i][member / IN_WARP][team] = values[i];
      __syncthreads();
      FOR(i, N) {
        values[i] = board[i][0][team];
        FOR(warp, WARPS - 1) values[i] = both(values[i], board[i][warp + 1][team]);
      }
    }
  }

 private:
  // Two take turns, so that no thread writes one while another still reads it.
  using Board = Real[ROOM][WARPS][THREADS / SIZE];
  DEVICE Board& next_board() {
    __shared__ Board boards[2];
    return boards[turn ^= 1];
  }
};

using Column = Team<ROWS, COLUMNS_ADJOIN ? COLUMNS : 1, OWNED * SLOTS>;

// A thread's share of one tile. Making it starts the loads.
struct Share {
  Index index;
  Strand strand;
  Result owned[OWNED] = {};

  DEVICE Share(const Arguments& arguments, Index tile)
      : index(tile * WIDTH + own_column() * OWNED), strand(arguments, index) {
    WAIT_FOR_EARLIER_KERNELS();
    LET_NEXT_KERNEL_START();
    strand.load(arguments, 0);
    if (exists(arguments)) FOR(i, OWNED) owned[i].start(arguments, index + i);
  }

  DEVICE bool exists(const Arguments& arguments) const {
    return index < Index(arguments.kept.count);
  }

  DEVICE void work(const Arguments& arguments, Column& column, Real* tallies) {
    if (PEAKS || CENTRES) {
      Real pivots[OWNED];
      FOR(i, OWNED) pivots[i] = PEAKS ? lowest_peak() : 0;
      strand.seek(arguments, 0, owned, pivots);
      column.combine<OWNED, PEAKS>(pivots);
      FOR(i, OWNED) {
        owned[i].pivot = PEAKS ? pivots[i] : centre_near(pivots[i] * Real(arguments.share));
      }
    }
    Real sums[OWNED * SLOTS] = {};
    strand.add(arguments, 0, owned, sums);
    if (TERMS) column.combine<OWNED * SLOTS>(sums);
    FOR(i, OWNED) owned[i].finish(arguments, sums + i * SLOTS);
    if (strand.row == 0 && exists(arguments)) FOR(i, OWNED) owned[i].store(arguments, index + i);
    if (SPREADS) strand.spread(arguments, 0, owned, tallies);
  }
};

// Adds up the columns' tallies, and stores them as this block's part.
DEVICE void store_tallies(const Arguments& arguments, Real* tallies) {
  Team<COLUMNS, ROWS, LANES> row = {own_column(), own_row()};
  FOR(step, UNROLL) {
    const Index item = step * ROWS + own_row();
    Index offsets[ELEMENT_OPERANDS];
    FOR(i, ELEMENT_OPERANDS) offsets[i] = Index(blockIdx.x) * Index(arguments.count);
    const bool stores = own_column() == 0 && item < Index(arguments.summed.count);
    arguments.summed.advance(offsets, stores ? item : 0);
    FOR(tally, TALLIES) {
      Lanes<Real, LANES> values;
      FOR(lane, LANES) values.lane[lane] = tallies[(step * LANES + lane) * TALLIES + tally];
      row.combine<LANES>(values.lane);
      if (stores) { STORE_TALLY }
    }
  }
}

// Left to itself, NVRTC may spill the tallies so that more blocks fit.
#if defined(__CUDA_ARCH__) && TALLIES
#define BOUNDS __launch_bounds__(THREADS, 1)
#else
#define BOUNDS __launch_bounds__(THREADS)
#endif

KERNEL BOUNDS reduce_held(const Arguments arguments) {
  Column column = {own_row(), own_column()};
  Real tallies[TALLIES ? UNROLL * LANES * TALLIES : 1] = {};
#if LOADS_AHEAD
  Share next(arguments, blockIdx.x);
#endif
  Index tile = blockIdx.x;
  do {
#if LOADS_AHEAD
    Share share = next;
    next = Share(arguments, tile + gridDim.x);
#else
    Share share(arguments, tile);
#endif
    share.work(arguments, column, tallies);
  } while (LOOPS && (tile += gridDim.x) < Index(arguments.tasks));
  if (TALLIES) store_tallies(arguments, tallies);
}
