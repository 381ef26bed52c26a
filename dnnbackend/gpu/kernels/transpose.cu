// y = scale * x, where x is contiguous along one axis and y along another. A block moves a tile
// through shared memory, so that both its loads and its stores are coalesced.
// Macros: X and Y are the types. X_SPAN and Y_SPAN are a tile's sizes along the axes on which x
// and y are contiguous, and X_LANES and Y_LANES the lengths of their vectors. MOVES_BITS leaves out
// the product, which would change a NaN's bits.

constexpr int THREADS = 256;
enum Operand { OF_Y, OF_X };

struct Arguments {
  Axes<4, TILE_RANK> tiles;  // a tile's offsets in y and x, and then its positions along their axes
  int64 sizes[2];       // of the axis on which each operand is contiguous
  int64 pitches[2];     // each operand's stride along the other's axis
  void *y, *x;
  double scale;
};

// Calls `visit(step, along, across, offset)` for each of this thread's vectors of an operand.
template <Operand OF, int SPAN, int LANES, class Visit>
DEVICE void each_vector(const Arguments& a, const Index (&corner)[4], Visit visit) {
  constexpr int VECTORS = X_SPAN * Y_SPAN / LANES, OTHER = 1 - OF;
#pragma unroll
  for (int step = 0; step * THREADS < VECTORS; ++step) {
    const unsigned at = (step * THREADS + threadIdx.x) * LANES;
    const int along = at % SPAN, across = at / SPAN;
    const bool inside = along < Index(a.sizes[OF]) - corner[2 + OF] &&
                        across < Index(a.sizes[OTHER]) - corner[2 + OTHER];
    if (inside && at < X_SPAN * Y_SPAN)
      visit(step, along, across, corner[OF] + across * Index(a.pitches[OF]) + along);
  }
}

KERNEL __launch_bounds__(THREADS) transpose(const Arguments a) {
  __shared__ Real tile[Y_SPAN][X_SPAN + 1];  // an odd pitch spreads a column over the banks
  using Loaded = Lanes<X, X_LANES>;
  using Stored = Lanes<Y, Y_LANES>;
  for (Index task = blockIdx.x; task < Index(a.tiles.count); task += gridDim.x) {
    Index corner[4] = {};
    a.tiles.advance(corner, task);
    Loaded held[X_SPAN * Y_SPAN / X_LANES / THREADS + 1];  // so that all loads are in flight at once
    each_vector<OF_X, X_SPAN, X_LANES>(a, corner, [&](int step, int, int, Index offset) {
      held[step] = Loaded::at(a.x, offset);
    });
    each_vector<OF_X, X_SPAN, X_LANES>(a, corner, [&](int step, int along, int across, Index) {
#pragma unroll
      for (int lane = 0; lane < X_LANES; ++lane) tile[across][along + lane] = held[step][lane];
    });
    __syncthreads();
    each_vector<OF_Y, Y_SPAN, Y_LANES>(a, corner, [&](int, int along, int across, Index offset) {
      Stored y;
#pragma unroll
      for (int lane = 0; lane < Y_LANES; ++lane) {
        const Real x = tile[along + lane][across];
        y.set(lane, MOVES_BITS ? x : Real(a.scale) * x);
      }
      Stored::at(a.y, offset) = y;
    });
    __syncthreads();
  }
}
