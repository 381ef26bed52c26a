// What the 2-D convolutions of narrow groups share. A block takes some groups of a tile of y. It
// loads the patch of x under the tile once, and every tap reads that. The batch's images are
// stacked, so a tile may span several.
// Macros: a group has GROUP_CHANNELS channels of x and GROUP_FILTERS of y. A block takes
// BLOCK_GROUPS groups and TILE_PIXELS pixels. WINDOW_H and WINDOW_W give the filter. SPREAD_H and
// SPREAD_W space x's pixels out with zeros.

// A filter's weights, in pieces, are the DEPTH: its taps, and in each a group's channels.
constexpr int TAPS = WINDOW_H * WINDOW_W, GROUP_PIECES = GROUP_CHANNELS / PIECE;
constexpr int DEPTH = TAPS * GROUP_PIECES, PIXEL_PIECES = BLOCK_GROUPS * GROUP_PIECES;
constexpr int PIXEL_PITCH = PIXEL_PIECES | 1;  // an odd number of pieces avoids bank conflicts

struct Axis { Int x_size, stride, dilation, padding; };

struct Arguments {
  Int batch, groups, y_width, tile_height, tiles, patch_pixels;
  Radix group_blocks, tiles_across, tile_width, patch_width, y_height;
  Radix stacked_height;  // the rows that one image takes in the stack, with its padding
  Axis vertical, horizontal;
  Operands operands;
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

  // The piece of the patch where a pixel's window starts. Spare pixels repeat the last row.
  DEVICE int corner(const Arguments& a, int pixel) const {
    const int column = a.tile_width.take(pixel), row = top + min(pixel, a.tile_height - 1);
    const int patch_row = stacked_row(a, row) - patch_top;
    return (patch_row * int(a.patch_width.value) + column * a.horizontal.stride) * PIXEL_PITCH;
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

// Maps a position in the padded and spread x to one in x, and says whether there is one.
template <unsigned SPREAD> DEVICE bool locate(const Axis& axis, int& position) {
  const unsigned spread = position - axis.padding;
  position = spread / SPREAD;
  return spread % SPREAD == 0 && spread < axis.x_size * SPREAD;
}

DEVICE void load_patch(const Arguments& a, const Tile& tile, Piece* patch) {
  using Mine = Deal<PIXEL_PIECES, X_RUN != 0>;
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
      fetch<X_RUN>(patch[pixel * PIXEL_PITCH + piece], x + offset, strides.channel, exists ? PIECE : 0);
    }
  }
}

// How many pieces on from a window's corner a piece of the depth is.
DEVICE int shift_of(const Arguments& a, int piece) {
  const int tap = piece / GROUP_PIECES;
  const int pixels = tap / WINDOW_W * a.vertical.dilation * int(a.patch_width.value) +
                     tap % WINDOW_W * a.horizontal.dilation;
  return pixels * PIXEL_PITCH + piece % GROUP_PIECES;
}
