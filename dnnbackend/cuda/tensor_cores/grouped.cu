// 2-D convolution in narrow groups, forward or backward data. A block takes some groups of a tile
// of y. It loads their whole filters and the patch of x under the tile, and then every tap reads
// the same patch. The batch's images are stacked, so a tile may span several.
// Macros: a group has GROUP_CHANNELS channels of x and GROUP_FILTERS of y, and a block BLOCK_GROUPS groups.
// A warp takes WARP_PIXELS pixels. WINDOW_H and WINDOW_W give the filter. With TRANSPOSED, w's first
// axis is for x's channels. SPREAD_H and SPREAD_W space x's pixels out with zeros.

constexpr int TAPS = WINDOW_H * WINDOW_W, TILE_PIXELS = THREADS / 32 * WARP_PIXELS;
constexpr int GROUP_PIECES = GROUP_CHANNELS / PIECE, DEPTH = TAPS * GROUP_PIECES;
constexpr int PIXEL_PIECES = BLOCK_GROUPS * GROUP_PIECES;
// A group's filters are held as w holds them: a row for each index of its first axis.
constexpr int W_ROWS = TRANSPOSED ? GROUP_CHANNELS : GROUP_FILTERS;
constexpr int TAP_PIECES = (TRANSPOSED ? GROUP_FILTERS : GROUP_CHANNELS) / PIECE;

struct Axis { Int x_size, stride, dilation, padding; };

struct Arguments {
  Int batch, groups, y_width, tile_height, patch_pixels;
  Radix group_blocks, tiles_across, tile_width, patch_width, y_height;
  Radix stacked_height;  // the rows that one image takes in the stack, with its padding
  Axis vertical, horizontal;
  Operands operands;
};

// An odd number of pieces in each row avoids bank conflicts.
struct Inputs {
  Piece zeros;  // the other half of the last product, if the depth is odd
  Piece w[BLOCK_GROUPS * W_ROWS][TAPS * TAP_PIECES | 1];
  Piece patch[1][PIXEL_PIECES | 1];  // and on to the end of shared memory
};

struct Tile {
  int first_group, groups, left, top, patch_top;  // `top` counts the rows of all of y's images

  DEVICE Tile(const Arguments& a, int block) {
    first_group = a.group_blocks.take(block) * BLOCK_GROUPS;
    groups = min(BLOCK_GROUPS, a.groups - first_group);
    left = a.tiles_across.take(block) * int(a.tile_width.value);
    top = block * a.tile_height;
    patch_top = stacked_row(a, top);
  }

  // Where in the stack the windows of one of y's rows start.
  static DEVICE int stacked_row(const Arguments& a, int row) {
    const int h = a.y_height.take(row);
    return row * int(a.stacked_height.value) + h * a.vertical.stride;
  }

  // The index in the patch of a pixel's first tap. The pixels left over repeat the last row.
  DEVICE int corner(const Arguments& a, int pixel) const {
    const int column = a.tile_width.take(pixel), row = top + min(pixel, a.tile_height - 1);
    return (stacked_row(a, row) - patch_top) * int(a.patch_width.value) + column * a.horizontal.stride;
  }

  DEVICE int y_offset(const Arguments& a, int pixel) const {
    const Strides& strides = a.operands.y_strides;
    const int w = left + a.tile_width.take(pixel);
    int n = top + pixel;
    const int h = a.y_height.take(n);
    if (pixel >= a.tile_height || n >= a.batch || w >= a.y_width) return NOWHERE;
    return n * strides.outer + h * strides.spatial[0] + w * strides.spatial[1];
  }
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
    fetch<W_IN_PIECES, SMALL_W>(inputs.w[row][piece], a.w + offset, strides.channel, PIECE);
  }
}

// Maps a position in the padded and spread x to one in x, and says whether there is one.
template <unsigned SPREAD> DEVICE bool locate(const Axis& axis, int& position) {
  const unsigned spread = position - axis.padding;
  position = spread / SPREAD;
  return spread % SPREAD == 0 && spread < axis.x_size * SPREAD;
}

DEVICE void load_patch(const Arguments& a, const Tile& tile, Piece (*patch)[PIXEL_PIECES | 1]) {
  using Mine = Deal<PIXEL_PIECES, X_IN_PIECES>;
  const Strides& strides = a.operands.x_strides;
  if (!Mine::takes_part()) return;
  for (int piece = Mine::column(); piece < tile.groups * GROUP_PIECES; piece += Mine::ACROSS) {
    const T* x = a.operands.x + (tile.first_group * GROUP_CHANNELS + piece * PIECE) * strides.channel;
#pragma unroll 4
    for (int pixel = Mine::row(); pixel < a.patch_pixels; pixel += Mine::DOWN) {
      int row = pixel;
      int w = tile.left * a.horizontal.stride + a.patch_width.take(row);
      int n = tile.patch_top + row;
      int h = a.stacked_height.take(n);
      const bool exists =
          n < a.batch & locate<SPREAD_H>(a.vertical, h) & locate<SPREAD_W>(a.horizontal, w);
      const int offset = n * strides.outer + h * strides.spatial[0] + w * strides.spatial[1];
      fetch<X_IN_PIECES>(patch[pixel][piece], x + offset, strides.channel, exists ? PIECE : 0);
    }
  }
}

// How many pieces on from a window's corner a piece of the depth is.
DEVICE int shift_of(const Arguments& a, int piece) {
  const int tap = piece / GROUP_PIECES;
  const int pixels = tap / WINDOW_W * a.vertical.dilation * int(a.patch_width.value) +
                     tap % WINDOW_W * a.horizontal.dilation;
  return pixels * (PIXEL_PIECES | 1) + piece % GROUP_PIECES;
}

// The row that this lane names, to load the first eight filters at a piece of the depth.
DEVICE const Piece* filter_row(const Inputs& inputs, int piece) {
  if (!TRANSPOSED) return &inputs.w[lane() % 8][piece];
  return &inputs.w[piece % GROUP_PIECES * 8 + lane() % 8][piece / GROUP_PIECES * TAP_PIECES];
}

KERNEL __launch_bounds__(THREADS) grouped(const __grid_constant__ Arguments a) {
  constexpr int DOWN = WARP_PIXELS / 16, ACROSS = GROUP_FILTERS / 8, W_PITCH = TAPS * TAP_PIECES | 1;
  extern __shared__ Piece shared[];
  Inputs& inputs = *(Inputs*)shared;
  const Tile tile(a, blockIdx.x);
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
    corners[i] = inputs.patch[0] + tile.corner(a, first_pixel + 16 * i + lane() % 16) * (PIXEL_PIECES | 1);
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
