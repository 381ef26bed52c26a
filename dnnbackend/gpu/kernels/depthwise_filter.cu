// The filter gradient. It follows depthwise.cu, and reads dy where the forward pass has its result.
// A thread sums one band of the window over many tiles, and then a block adds its workers' sums.
// Macros: the window is WINDOW_DEPTH by WINDOW_ROWS, of which a band is 1 by Rows::TAPS. OVERHANGS
// says whether a tile may reach beyond dy.

struct Arguments {
  Grid grid;
  Image x_image, dy_image;
  Filter dw_strides;
  int64 shares, accumulate;  // if several blocks share a sum, each leaves its share in the scratch
  Sum* scratch;              // [shares][filter][GROUP_INS][window]
  const T *x, *dy;
  T* dw;
};

constexpr int BANDS_DOWN = WINDOW_ROWS / Rows::TAPS, BANDS = WINDOW_DEPTH * BANDS_DOWN;
constexpr int BAND_TAPS = Rows::TAPS * Columns::TAPS, SUMS = OUTS * GROUP_INS * BAND_TAPS;

DEVICE void add_tile(Sum (&sums)[SUMS], const Arguments& arguments, const Place& place,
                     const Tile& tile) {
  ResultRow dy_rows[RESULT_ROWS];
  UNROLLED(row, RESULT_ROWS)
    dy_rows[row].load(arguments.dy, arguments.dy_image, result_row(tile, place.first_out(), row));
  SourceRows rows(arguments.x, arguments.x_image, tile, place.first_in());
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
        UNROLLED(out, OUTS) UNROLLED(term, GROUP_INS) UNROLLED(tap, Columns::TAPS)
          sums[(out * GROUP_INS + term) * BAND_TAPS + row_tap * Columns::TAPS + tap] +=
              dy[row][column][out] * x[Columns::in(tap, column)][channel_in(out, term)];
    }
  }
}

// Stores the block's total of the sum `at` of a lane.
DEVICE void store(const Arguments& arguments, int lane, unsigned at, int band, int share, Sum total) {
  const int out = lane * OUTS + at / (GROUP_INS * BAND_TAPS), in = at / BAND_TAPS % GROUP_INS;
  const int tap = at % BAND_TAPS;
  if (arguments.shares > 1) {
    const int64 filter = share * arguments.grid.lane_count * OUTS + out;
    arguments.scratch[((filter * GROUP_INS + in) * BANDS + band) * BAND_TAPS + tap] = total;
    return;
  }
  const Filter& strides = arguments.dw_strides;
  const int row = band % BANDS_DOWN * Rows::TAPS + tap / Columns::TAPS;
  T& to = arguments.dw[strides.row_at(out, in, band / BANDS_DOWN, row) +
                       tap % Columns::TAPS * Index(strides.column_stride)];
  narrow(to, arguments.accumulate ? widen(to) + total : total);
}

// The sums cross shared memory in batches. Workers are added by teams, and then the teams.
constexpr int MAX_BATCH = 144 / sizeof(Sum), BATCH = ceil_div(SUMS, ceil_div(SUMS, MAX_BATCH));
constexpr int TEAM = 16;

KERNEL __launch_bounds__(THREADS, RESIDENT_BLOCKS) filter_gradient(const Arguments arguments) {
  __shared__ Sum shared[THREADS][BATCH | 1];
  const Grid& grid = arguments.grid;
  const Place place(grid);
  const int band = unsigned(place.block) % BANDS, share = unsigned(place.block) / BANDS;
  const int lanes = grid.lanes.value, workers = grid.workers.value;

  Sum sums[SUMS] = {};
  if (place.lane < place.lanes_used) {
    const int step = int(arguments.shares) * workers;
#pragma unroll 1
    for (int index = share * workers + place.worker; index < int(grid.tile_count); index += step) {
      Tile tile(grid, index);
      tile.depth.first_in += band / BANDS_DOWN * Depth::GAP_IN;
      tile.rows.first_in += band % BANDS_DOWN * Rows::TAPS * Rows::GAP_IN;
      add_tile(sums, arguments, place, tile);
    }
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
      UNROLLED(member, TEAM) if (team * TEAM + member < workers) total += shared[leader + member][at];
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
