// The filter gradient. It follows tiles.cu, and reads dy where the forward pass has its result.
// A thread sums one band of the window over many tiles, and then a block adds its workers' sums.
// Macros: the window is WINDOW_DEPTH by WINDOW_ROWS, of which a band is 1 by Rows::TAPS, for
// the channels of one pass. OVERHANGS says whether a tile may reach beyond dy.

struct Arguments {
  Grid grid;
  Image x_image, dy_image;
  Filter dw_strides;
  int64 shares, accumulate;  // if several blocks share a sum, each leaves its share in the scratch
  Sum* scratch;              // [shares][filter][GROUP_INS][window]
  const T *x, *dy;
  T* dw;
};

constexpr int BANDS_DOWN = WINDOW_ROWS / Rows::TAPS, BANDS = PASSES * WINDOW_DEPTH * BANDS_DOWN;
constexpr int BAND_TAPS = Rows::TAPS * Columns::TAPS, SUMS = OUTS * TERMS * BAND_TAPS;

// Where in a filter a band starts.
struct Band {
  int in, depth, row;
  DEVICE Band(unsigned index)
      : in(index / (WINDOW_DEPTH * BANDS_DOWN) * TERMS), depth(index / BANDS_DOWN % WINDOW_DEPTH),
        row(index % BANDS_DOWN * Rows::TAPS) {}
};

DEVICE void add_tile(Sum (&sums)[SUMS], const Arguments& arguments, const Place& place,
                     Band band, Tile tile) {
  tile.depth.first_in += band.depth * Depth::GAP_IN;
  tile.rows.first_in += band.row * Rows::GAP_IN;
  ResultRow dy_rows[RESULT_ROWS];
  UNROLLED(row, RESULT_ROWS)
    dy_rows[row].load(arguments.dy, arguments.dy_image, result_row(tile, place.first_out(), row));
  SourceRows rows(arguments.x, arguments.x_image, tile, place.first_in() + band.in);
  ResultRow::Values dy[RESULT_ROWS];
  UNROLLED(row, RESULT_ROWS) dy_rows[row].unpack(dy[row]);
  UNROLLED(in, SourceRows::COUNT) {
    SourceRow::Values x;
    rows.take(x, in);
    UNROLLED(row, RESULT_ROWS) UNROLLED(column, Columns::COUNT_OUT) {
      const int row_tap = Rows::tap(in, row);
      // Beyond dy there is no term at all: a zero would turn an infinity of x into NaN.
      const bool exists =
          !OVERHANGS ||
          (within(tile.rows.first_out + row * Rows::GAP_OUT, arguments.dy_image.height) &
           within(tile.columns.first_out + column * Columns::GAP_OUT, arguments.dy_image.width));
      if (within(row_tap, Rows::TAPS) && exists)
        UNROLLED(out, OUTS) UNROLLED(term, TERMS) UNROLLED(tap, Columns::TAPS)
          sums[(out * TERMS + term) * BAND_TAPS + row_tap * Columns::TAPS + tap] +=
              dy[row][column][out] * x[Columns::in(tap, column)][channel_in(out, term)];
    }
  }
}

// Stores the block's total of the sum `at` of a lane.
DEVICE void store(const Arguments& arguments, int lane, unsigned at, Band band, int share,
                  Sum total) {
  const int out = lane * OUTS + at / (TERMS * BAND_TAPS), in = band.in + at / BAND_TAPS % TERMS;
  const int row = band.row + at / Columns::TAPS % Rows::TAPS, column = at % Columns::TAPS;
  if (arguments.shares > 1) {
    const int64 filter = share * arguments.grid.lane_count * OUTS + out;
    const int64 plane = (filter * GROUP_INS + in) * WINDOW_DEPTH + band.depth;
    arguments.scratch[(plane * WINDOW_ROWS + row) * Columns::TAPS + column] = total;
    return;
  }
  const Filter& strides = arguments.dw_strides;
  const Index row_start = strides.row_at(out, in, band.depth, row);
  T& to = arguments.dw[row_start + column * Index(strides.column_stride)];
  narrow(to, arguments.accumulate ? widen(to) + total : total);
}

// The sums cross shared memory in batches. Workers are added by teams, and then the teams.
constexpr int MAX_BATCH = 144 / sizeof(Sum), BATCH = ceil_div(SUMS, ceil_div(SUMS, MAX_BATCH));
constexpr int TEAM = 16;

KERNEL __launch_bounds__(THREADS, RESIDENT_BLOCKS) filter_gradient(const Arguments arguments) {
  __shared__ Sum shared[THREADS][BATCH | 1];
  const Grid& grid = arguments.grid;
  const Place place(grid);
  const Band band(unsigned(place.block) % BANDS);
  const int share = unsigned(place.block) / BANDS;
  const int lanes = grid.lanes.value, workers = grid.workers.value;

  Sum sums[SUMS] = {};
  if (place.lane < place.lanes_used) {
    const int step = int(arguments.shares) * workers;
#pragma unroll 1
    for (int index = share * workers + place.worker; index < int(grid.tile_count); index += step)
      add_tile(sums, arguments, place, band, Tile(grid, index));
  }

  const int teams = ceil_div(workers, TEAM);
  UNROLLED(batch, ceil_div(SUMS, BATCH)) {
    const int first = batch * BATCH, count = min(BATCH, SUMS - first);
    if (batch) __syncthreads();
    UNROLLED(at, count) shared[place.lane * workers + place.worker][at] = sums[first + at];
    __syncthreads();
#pragma unroll 1
    for (unsigned job = threadIdx.x; job < count * lanes * teams; job += blockDim.x) {
      Index team = job / count;
      const int at = job % count, lane = grid.lanes.take(team);
      const int leader = lane * workers + team * TEAM;
      Sum total = 0;
      UNROLLED(member, TEAM)
        if (team * TEAM + member < workers) total += shared[leader + member][at];
      shared[leader][at] = total;
    }
    __syncthreads();
#pragma unroll 1
    for (unsigned job = threadIdx.x; job < count * place.lanes_used; job += blockDim.x) {
      const int at = job % count, lane = job / count;
      Sum total = 0;
#pragma unroll 4
      for (int team = 0; team < teams; ++team) total += shared[lane * workers + team * TEAM][at];
      store(arguments, place.first_lane + lane, first + at, band, share, total);
    }
  }
}
