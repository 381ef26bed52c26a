// Convolution in narrow groups, forward or backward data. A block holds its groups' whole filters.
// The products' rows are pixels, and their columns filters.
// Macro: with TRANSPOSED, w's first axis is for x's channels.

// Filters are held as w holds them: a row for each index of its first axis.
constexpr int W_ROWS = TRANSPOSED ? GROUP_CHANNELS : GROUP_FILTERS;
constexpr int TAP_PIECES = (TRANSPOSED ? GROUP_FILTERS : GROUP_CHANNELS) / PIECE;
constexpr int W_PITCH = TAPS * TAP_PIECES | 1, WARP_PIXELS = TILE_PIXELS / (THREADS / 32);

struct Inputs {
  Piece zeros;  // the other half of the last product, if the depth is odd
  Piece w[BLOCK_GROUPS * W_ROWS][W_PITCH];
  Piece patch[1];  // and on to the end of shared memory
};

DEVICE void load_filters(const Operands& a, const Tile& tile, Inputs& inputs) {
  const Strides& strides = a.w_strides;
#pragma unroll 4
  for (unsigned at = threadIdx.x; at < tile.groups * W_ROWS * TAPS * TAP_PIECES; at += THREADS) {
    const int row = at / (TAPS * TAP_PIECES), piece = at % (TAPS * TAP_PIECES);
    const int tap = piece / TAP_PIECES, channel = piece % TAP_PIECES * PIECE;
    const int offset = a.w_start + (tile.first_group * W_ROWS + row) * strides.outer +
                       channel * strides.channel + tap / WINDOW_W * strides.spatial[0] +
                       tap % WINDOW_W * strides.spatial[1];
    fetch<W_RUN, SMALL_W>(inputs.w[row][piece], a.w + offset, strides.channel, PIECE);
  }
}

// The first tile's blocks ask for their filters while the kernel before this one ends.
DEVICE void prefetch_filters(const Arguments& a, const Tile& tile) {
  constexpr int LINE = 128 / sizeof(T);
  const int size = W_ROWS * a.operands.w_strides.outer;
  if (W_RUN && tile.top == 0 && tile.left == 0)
#pragma unroll 1
    for (int at = threadIdx.x * LINE; at < tile.groups * size; at += THREADS * LINE)
      prefetch(a.operands.w + tile.first_group * size + at);
}

// The row that this lane names, to load the first eight filters at a piece of the depth.
DEVICE const Piece* filter_row(const Inputs& inputs, int piece) {
  if (!TRANSPOSED) return &inputs.w[lane() % 8][piece];
  return &inputs.w[piece % GROUP_PIECES * 8 + lane() % 8][piece / GROUP_PIECES * TAP_PIECES];
}

KERNEL __launch_bounds__(THREADS) grouped(const __grid_constant__ Arguments a) {
  constexpr int DOWN = WARP_PIXELS / 16, ACROSS = GROUP_FILTERS / 8;
  extern __shared__ Piece shared[];
  Inputs& inputs = *(Inputs*)shared;
  const Tile tile(a, blockIdx.x);
  prefetch_filters(a, tile);
  WAIT_FOR_EARLIER_KERNELS();
  load_patch(a, tile, inputs.patch);
  load_filters(a.operands, tile, inputs);
  if (threadIdx.x == 0) inputs.zeros = {};
  end_batch();

  using Sums = TileSums<TILE_PIXELS, BLOCK_GROUPS * GROUP_FILTERS>;
  const int first = tile.first_group * GROUP_FILTERS, end = a.groups * GROUP_FILTERS;
  const auto bias = Sums::bias(a.operands, first, end);
  const int first_pixel = warp() * WARP_PIXELS;
  const Piece* corners[DOWN];
  UNROLLED (int i = 0; i < DOWN; ++i)
    corners[i] = inputs.patch + tile.corner(a, first_pixel + 16 * i + lane() % 16);
  wait_for_batches<0>();
  __syncthreads();

  Sum products[BLOCK_GROUPS][DOWN][ACROSS][4] = {};
  UNROLLED (int piece = 0; piece < DEPTH; piece += 2) {
    const bool x_is_second = lane() / 16, w_is_second = lane() / 8 % 2, is_odd = piece + 1 == DEPTH;
    const int shift = x_is_second ? shift_of(a, piece + 1) : shift_of(a, piece);
    const Piece* w = w_is_second ? filter_row(inputs, piece + 1) : filter_row(inputs, piece);
    UNROLLED (int group = 0; group < BLOCK_GROUPS; ++group) {
      unsigned rows[DOWN][4];
      UNROLLED (int i = 0; i < DOWN; ++i)
        load_matrices(rows[i], is_odd && x_is_second ? inputs.zeros : corners[i][shift + group * GROUP_PIECES]);
      UNROLLED (int j = 0; j < ACROSS; ++j) {
        const int at = group * W_ROWS * W_PITCH + (TRANSPOSED ? j : 8 * j * W_PITCH);
        const Piece& row = is_odd && w_is_second ? inputs.zeros : w[at];
        unsigned columns[2];
        TRANSPOSED ? load_transposed(columns, row) : load_matrices(columns, row);
        UNROLLED (int i = 0; i < DOWN; ++i) multiply_add(products[group][i][j], rows[i], columns);
      }
    }
  }
  __syncthreads();

  Sums& sums = *(Sums*)shared;
  UNROLLED (int group = 0; group < BLOCK_GROUPS; ++group)
    UNROLLED (int i = 0; i < DOWN; ++i)
      UNROLLED (int j = 0; j < ACROSS; ++j)
        sums.keep(products[group][i][j], first_pixel + 16 * i, group * GROUP_FILTERS + 8 * j);
  sums.store(a.operands, first, end, bias, [&](int pixel) { return tile.y_offset(a, pixel); });
}
