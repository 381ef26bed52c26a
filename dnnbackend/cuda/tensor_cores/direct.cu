// y = activation(x w' + bias + side_input) for small products, whose time is the latency of memory.
//
// A block's WARPS share out the depth of one small tile. Each loads its operands straight into
// registers, many at once, so most products wait for memory only once.
//
// Macros: a tile has TILE_ROWS by TILE_COLUMNS. IN_PIECES says that the rows of x and w are whole,
// aligned pieces. A warp loads AT_ONCE steps before it multiplies.

constexpr int STEP = 4 * PIECE, THREADS = 32 * WARPS, RESULTS = TILE_ROWS * TILE_COLUMNS;
constexpr int MY_RESULTS = (RESULTS + THREADS - 1) / THREADS;

struct Steps { int64 row, column; };

struct Arguments {
  int64 rows, columns, depth;
  Radix row_tiles;
  Steps x_steps, w_steps, y_steps, side_steps;
  int64 bias_step;
  ActivationParameters activation;
  const T *x, *w;
  T* y;
  const T *bias, *side_input;
};

// The piece of a row from `start` on, with zeros for what does not exist.
DEVICE Piece piece_of(const T* matrix, Steps steps, int row, int rows, int start, int depth) {
  const T* from = matrix + row * int(steps.row);
  const int count = row < rows ? depth - start : 0;
  if (IN_PIECES) return count > 0 ? *(const Piece*)(from + start) : Piece{};
  unsigned pairs[4] = {};
  UNROLLED (int i = 0; i < PIECE; ++i)
    pairs[i / 2] |= unsigned(i < count ? from[(start + i) * int(steps.column)].bits : 0) << i % 2 * 16;
  return {pairs[0], pairs[1], pairs[2], pairs[3]};
}

KERNEL __launch_bounds__(THREADS) direct(const Arguments a) {
  __shared__ alignas(8) float shares[WARPS][TILE_ROWS][TILE_COLUMNS | 8];
  const int rows = a.rows, columns = a.columns, depth = a.depth;
  int tile = blockIdx.x;
  const int top = a.row_tiles.take(tile) * TILE_ROWS, left = tile * TILE_COLUMNS;
  const auto for_my_results = [&](auto visit) {
    UNROLLED (int i = 0; i < MY_RESULTS; ++i) {
      const int at = i * THREADS + threadIdx.x, down = at / TILE_COLUMNS, across = at % TILE_COLUMNS;
      if (at < RESULTS && top + down < rows && left + across < columns) visit(i, down, across);
    }
  };
  const auto offset = [&](Steps steps, int down, int across) {
    return (top + down) * int(steps.row) + (left + across) * int(steps.column);
  };

  // The weights come into the L2 cache while the kernel before this one ends.
  if (IN_PIECES && top == 0)
    for (int row = warp(); row < min(TILE_COLUMNS, columns - left); row += WARPS)
      for (int start = lane() * 32; start < min(depth, 4096); start += 32 * 32)
        asm volatile("prefetch.global.L2 [%0];" :: "l"(a.w + (left + row) * int(a.w_steps.row) + start));
  WAIT_FOR_EARLIER_KERNELS();
  LET_NEXT_KERNEL_START();

  T biases[MY_RESULTS] = {}, sides[MY_RESULTS] = {};
  for_my_results([&](int i, int down, int across) {
    if (a.bias) biases[i] = a.bias[(left + across) * int(a.bias_step)];
    if (a.side_input) sides[i] = a.side_input[offset(a.side_steps, down, across)];
  });

  // The order of a sum's terms is free, so a lane can take a whole piece of each row.
  float sums[TILE_ROWS / 16][TILE_COLUMNS / 8][4] = {};
#pragma unroll 1
  for (int first = warp() * STEP; first < depth; first += AT_ONCE * WARPS * STEP) {
    Piece xs[AT_ONCE][TILE_ROWS / 8], ws[AT_ONCE][TILE_COLUMNS / 8];
    UNROLLED (int step = 0; step < AT_ONCE; ++step) {
      const int start = first + step * WARPS * STEP + lane() % 4 * PIECE;
      UNROLLED (int j = 0; j < TILE_COLUMNS / 8; ++j)
        ws[step][j] = piece_of(a.w, a.w_steps, left + 8 * j + lane() / 4, columns, start, depth);
      UNROLLED (int i = 0; i < TILE_ROWS / 8; ++i)
        xs[step][i] = piece_of(a.x, a.x_steps, top + 8 * i + lane() / 4, rows, start, depth);
    }
    __syncwarp();  // keeps the compiler from saving registers by delaying the loads
    UNROLLED (int step = 0; step < AT_ONCE; ++step)
      UNROLLED (int i = 0; i < TILE_ROWS / 16; ++i)
        UNROLLED (int j = 0; j < TILE_COLUMNS / 8; ++j) {
          const Piece upper = xs[step][2 * i], lower = xs[step][2 * i + 1], w = ws[step][j];
          const unsigned pairs[] = {w.x, w.y, w.z, w.w};
          multiply_add(sums[i][j], {upper.x, lower.x, upper.y, lower.y}, pairs);
          multiply_add(sums[i][j], {upper.z, lower.z, upper.w, lower.w}, pairs + 2);
        }
  }

  UNROLLED (int i = 0; i < TILE_ROWS / 8; ++i)
    UNROLLED (int j = 0; j < TILE_COLUMNS / 8; ++j)
      Lanes<float, 2>::at(shares[warp()][8 * i + lane() / 4], 8 * j + lane() % 4 * 2) =
          {sums[i / 2][j][i % 2 * 2], sums[i / 2][j][i % 2 * 2 + 1]};
  __syncthreads();

  const Activation activation(Activation::ACTIVATION, a.activation);
  for_my_results([&](int i, int down, int across) {
    float total = 0;
    UNROLLED (int share = 0; share < WARPS; ++share) total += shares[share][down][across];
    narrow(a.y[offset(a.y_steps, down, across)], activation(total + widen(biases[i]) + widen(sides[i])));
  });
}
