// The filter gradient of narrow groups. The products' rows are a filter's weights, their columns
// filters, and their depth pixels. Some blocks share the same groups' tiles, and each writes its
// part of the gradient where the other kernels find w. A block that shares with none writes dw.
// Macros: PART is the type that they write, and ACCUMULATE says whether to add to what is there.

constexpr int GROUP_WARPS = THREADS / 32 / BLOCK_GROUPS;
constexpr int DOWN = ((DEPTH + 1) / 2 + GROUP_WARPS - 1) / GROUP_WARPS, ACROSS = GROUP_FILTERS / 8;
constexpr int DY_PIECES = BLOCK_GROUPS * ACROSS;

struct Inputs {
  Piece zeros;  // x for a pixel outside y, so that no infinity meets that pixel's zero
  int corners[TILE_PIXELS];
  Piece dy[TILE_PIXELS][DY_PIECES | 1];
  Piece patch[1];  // and on to the end of shared memory
};

DEVICE void load_dy(const Arguments& a, const Tile& tile, Inputs& inputs) {
  using Mine = Deal<DY_PIECES, Y_RUN != 0>;
  const int stride = a.operands.y_strides.channel;
  if (!Mine::takes_part()) return;
  for (int pixel = Mine::row(); pixel < TILE_PIXELS; pixel += Mine::DOWN) {
    const int offset = tile.y_offset(a, pixel);
    const bool exists = offset != NOWHERE;
    if (Mine::column() == 0) inputs.corners[pixel] = exists ? tile.corner(a, pixel) : NOWHERE;
    for (int piece = Mine::column(); piece < tile.groups * ACROSS; piece += Mine::ACROSS) {
      const int filter = tile.first_group * GROUP_FILTERS + piece * PIECE;
      const T* dy = a.operands.y + (exists ? offset + filter * stride : 0);
      fetch<Y_RUN>(inputs.dy[pixel][piece], dy, stride, exists ? PIECE : 0);
    }
  }
}

// The piece of the depth in the upper or the lower half of this warp's i-th row of products.
DEVICE int piece_of(int i, int half) { return 2 * (i * GROUP_WARPS + warp() % GROUP_WARPS) + half; }

KERNEL __launch_bounds__(THREADS) grouped_filter(const __grid_constant__ Arguments a) {
  extern __shared__ Piece shared[];
  Inputs& inputs = *(Inputs*)shared;
  if (threadIdx.x == 0) inputs.zeros = {};
  const int group = warp() / GROUP_WARPS;
  int shifts[DOWN];
  UNROLLED (int i = 0; i < DOWN; ++i)
    shifts[i] = shift_of(a, min(piece_of(i, lane() / 8 % 2), DEPTH - 1)) + group * GROUP_PIECES;

  Sum products[DOWN][ACROSS][4] = {};
  for (int at = blockIdx.x; at < a.tiles; at += gridDim.x) {
    const Tile tile(a, at);
    __syncthreads();
    load_patch(a, tile, inputs.patch);
    load_dy(a, tile, inputs);
    end_batch();
    wait_for_batches<0>();
    __syncthreads();
#pragma unroll 2
    for (int pixel = 0; pixel < TILE_PIXELS; pixel += 16) {
      unsigned columns[ACROSS][2];
      UNROLLED (int j = 0; j < ACROSS; ++j)
        load_transposed(columns[j], inputs.dy[pixel + lane() % 16][group * ACROSS + j]);
      const int corner = inputs.corners[pixel + lane() / 16 * 8 + lane() % 8];
      UNROLLED (int i = 0; i < DOWN; ++i) {
        unsigned rows[4];
        load_transposed(rows, corner == NOWHERE ? inputs.zeros : inputs.patch[corner + shifts[i]]);
        UNROLLED (int j = 0; j < ACROSS; ++j) multiply_add(products[i][j], rows, columns[j]);
      }
    }
  }

  int share = blockIdx.x;
  const int my_group = a.group_blocks.take(share) * BLOCK_GROUPS + group;
  if (my_group >= a.groups) return;
  const Strides& strides = a.operands.w_strides;
  const int first_filter = (share * a.groups + my_group) * GROUP_FILTERS + lane() % 4 * 2;
  PART* parts = (PART*)a.operands.w + a.operands.w_start + first_filter * strides.outer;
  UNROLLED (int i = 0; i < DOWN; ++i)
    UNROLLED (int half = 0; half < 2; ++half) {
      const int piece = piece_of(i, half), tap = piece / GROUP_PIECES;
      if (piece >= DEPTH) continue;
      const int weight = tap / WINDOW_W * strides.spatial[0] + tap % WINDOW_W * strides.spatial[1] +
                         (piece % GROUP_PIECES * PIECE + lane() / 4) * strides.channel;
      UNROLLED (int j = 0; j < 2 * ACROSS; ++j) {
        PART& to = parts[(j / 2 * 8 + j % 2) * strides.outer + weight];
        const Sum sum = products[i][j / 2][2 * half + j % 2];
        narrow(to, ACCUMULATE ? widen(to) + sum : sum);
      }
    }
}
