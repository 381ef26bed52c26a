// Forward convolution as a matrix product whose left factor is never written out. Its rows are y's
// pixels and its columns filters. Its depth runs over the taps, and in each over a group's channels,
// which are padded with zeros to whole pieces.
// Macros: there are AXES spatial axes, and POINTWISE says that the window is one unpadded tap.
// A block computes TILE_PIXELS by TILE_FILTERS sums, with WARPS_DOWN by WARPS_ACROSS warps, times
// WARPS_DEEP that share the depth. It holds STAGES stages, each DEPTH pieces deep.

struct Arguments {
  Int pixels, channels, filters, pieces;  // channels and filters of one group; pieces of the depth
  Radix filter_tiles, groups, pieces_per_tap;
  struct {
    Radix y_size, window;
    Int x_size, stride, dilation, padding;
  } axes[AXES];
  Operands operands;
};

// A stage's rows of one factor. Each row's pieces are permuted, so that the same piece of eight
// adjacent rows is in eight different banks.
template <int ROWS> struct Panel {
  Piece pieces[ROWS][DEPTH];

  DEVICE Piece& at(unsigned row, unsigned piece) {
    return pieces[row][piece ^ (DEPTH >= 8 ? row % 8 : row * DEPTH / 8 % DEPTH)];
  }
};

struct Stage {
  Panel<TILE_PIXELS> x;
  Panel<TILE_FILTERS> w;
};

// A position in x, as coordinates and as an offset. It may be in the padding.
struct Place { int at[AXES], offset; };

// Where one of y's pixels is, and where its window starts.
struct Pixel {
  Place corner;
  int y_offset;

  Pixel() = default;
  DEVICE Pixel(const Arguments& a, int index) : corner{}, y_offset(0) {
    UNROLLED (int axis = AXES - 1; axis >= 0; --axis) {
      const int position = a.axes[axis].y_size.take(index);
      corner.at[axis] = position * a.axes[axis].stride - a.axes[axis].padding;
      corner.offset += corner.at[axis] * a.operands.x_strides.spatial[axis];
      y_offset += position * a.operands.y_strides.spatial[axis];
    }
    corner.offset += index * a.operands.x_strides.outer;
    y_offset += index * a.operands.y_strides.outer;
  }
};

// One piece of the depth: some channels at one tap.
struct Term {
  Place shift = {};  // from a window's corner
  int w_offset = 0, count;

  DEVICE Term(const Arguments& a, int piece) {
    const Operands& o = a.operands;
    int tap = piece;
    const int channel = PIECE * (POINTWISE ? piece : a.pieces_per_tap.take(tap));
    if (!POINTWISE) UNROLLED (int axis = AXES - 1; axis >= 0; --axis) {
      const int position = axis ? a.axes[axis].window.take(tap) : tap;
      shift.at[axis] = position * a.axes[axis].dilation;
      shift.offset += shift.at[axis] * o.x_strides.spatial[axis];
      w_offset += position * o.w_strides.spatial[axis];
    }
    shift.offset += X_IN_PIECES ? channel : channel * o.x_strides.channel;
    w_offset += W_IN_PIECES ? channel : channel * o.w_strides.channel;
    count = piece < a.pieces ? a.channels - channel : 0;
  }

  DEVICE bool is_in_x(const Arguments& a, const Place& corner) const {
    bool inside = true;
    if (!POINTWISE) UNROLLED (int axis = 0; axis < AXES; ++axis)
      inside &= unsigned(corner.at[axis] + shift.at[axis]) < unsigned(a.axes[axis].x_size);
    return inside;
  }
};

// Fills stages. Rows past the last pixel or filter repeat it, and their sums are not stored.
struct Loader {
  using OfX = Deal<DEPTH, X_IN_PIECES>;
  using OfW = Deal<DEPTH, true>;
  static constexpr int PIXELS = (TILE_PIXELS + OfX::DOWN - 1) / OfX::DOWN;
  static constexpr int FILTERS = (TILE_FILTERS + OfW::DOWN - 1) / OfW::DOWN;
  Place corners[PIXELS];
  int filter_offsets[FILTERS];

  DEVICE Loader(const Arguments& a, int group, int first_pixel, int first_filter) {
    const Operands& o = a.operands;
    UNROLLED (int i = 0; i < PIXELS; ++i) {
      corners[i] = Pixel(a, min(first_pixel + OfX::row() + i * OfX::DOWN, a.pixels - 1)).corner;
      corners[i].offset += group * a.channels * o.x_strides.channel;
    }
    UNROLLED (int i = 0; i < FILTERS; ++i) {
      const int filter = min(first_filter + OfW::row() + i * OfW::DOWN, a.filters - 1);
      filter_offsets[i] = o.w_start + (group * a.filters + filter) * o.w_strides.outer;
    }
  }

  DEVICE void fill(const Arguments& a, Stage& stage, int first_piece) const {
    const Operands& o = a.operands;
    UNROLLED (int across = 0; across < DEPTH; across += OfX::ACROSS) {
      const int piece = across + OfX::column();
      if (DEPTH < OfX::ACROSS && piece >= DEPTH) break;
      const Term term(a, first_piece + piece);
      UNROLLED (int i = 0; i < PIXELS; ++i)
        if (const int row = OfX::row() + i * OfX::DOWN; TILE_PIXELS % OfX::DOWN == 0 || row < TILE_PIXELS)
          fetch<X_IN_PIECES>(stage.x.at(row, piece), o.x + (corners[i].offset + term.shift.offset),
                             o.x_strides.channel, term.is_in_x(a, corners[i]) ? term.count : 0);
    }
    const Term term(a, first_piece + OfW::column());
    UNROLLED (int i = 0; i < FILTERS; ++i)
      if (const int row = OfW::row() + i * OfW::DOWN; TILE_FILTERS % OfW::DOWN == 0 || row < TILE_FILTERS)
        fetch<W_IN_PIECES>(stage.w.at(row, OfW::column()), o.w + (filter_offsets[i] + term.w_offset),
                           o.w_strides.channel, term.count);
  }
};

// One warp's part of the tile.
struct WarpSums {
  static constexpr int DOWN = TILE_PIXELS / WARPS_DOWN / 16, ACROSS = TILE_FILTERS / WARPS_ACROSS / 8;
  const int first_pixel = warp() % WARPS_DOWN * DOWN * 16;
  const int first_filter = warp() / WARPS_DOWN % WARPS_ACROSS * ACROSS * 8;
  const int share = warp() / (WARPS_DOWN * WARPS_ACROSS) % WARPS_DEEP;
  Sum products[DOWN][ACROSS][4] = {};

  DEVICE void add(Stage& stage) {
    UNROLLED (int step = 0; step < DEPTH / 2; step += WARPS_DEEP) {
      const int piece = 2 * (step + share);
      unsigned rows[DOWN][4];
      UNROLLED (int i = 0; i < DOWN; ++i)
        load_matrices(rows[i], stage.x.at(first_pixel + 16 * i + lane() % 16, piece + lane() / 16));
      UNROLLED (int j = 0; j < ACROSS; j += 2) {
        unsigned columns[4];  // of two products
        const int filter = first_filter + 8 * (j + lane() / 16) + lane() % 8;
        load_matrices(columns, stage.w.at(filter, piece + lane() / 8 % 2));
        UNROLLED (int i = 0; i < DOWN; ++i) {
          multiply_add(products[i][j], rows[i], columns);
          multiply_add(products[i][j + 1], rows[i], columns + 2);
        }
      }
    }
  }
};

KERNEL __launch_bounds__(THREADS) implicit_gemm(const __grid_constant__ Arguments a) {
  extern __shared__ Piece shared[];
  // Adjacent blocks read the same pixels, so all but the first find them in the cache.
  int block = blockIdx.x;
  const int first_filter = a.filter_tiles.take(block) * TILE_FILTERS;
  const int group = a.groups.take(block), first_pixel = block * TILE_PIXELS;
  using Sums = TileSums<TILE_PIXELS, TILE_FILTERS, WARPS_DEEP>;
  const int first = group * a.filters + first_filter, end = (group + 1) * a.filters;
  const auto bias = Sums::bias(a.operands, first, end);

  // The loads run STAGES - 1 stages ahead of the products.
  Stage* stages = (Stage*)shared;
  const Loader loader(a, group, first_pixel, first_filter);
  const int steps = (a.pieces + DEPTH - 1) / DEPTH;
  WarpSums mine;
#pragma unroll 1
  for (int ahead = 0, slot = 0; ahead < steps + STAGES - 1; ++ahead) {
    wait_for_batches<STAGES - 2>();
    __syncthreads();
    if (ahead < steps) loader.fill(a, stages[slot], ahead * DEPTH);
    end_batch();
    slot = slot + 1 < STAGES ? slot + 1 : 0;
    if (ahead >= STAGES - 1) mine.add(stages[slot]);
  }
  __syncthreads();

  Sums& tile = *(Sums*)shared;
  UNROLLED (int i = 0; i < WarpSums::DOWN; ++i)
    UNROLLED (int j = 0; j < WarpSums::ACROSS; ++j)
      tile.keep(mine.products[i][j], mine.first_pixel + 16 * i, mine.first_filter + 8 * j, mine.share);
  tile.store(a.operands, first, end, bias, [&](int pixel) {
    return first_pixel + pixel < a.pixels ? Pixel(a, first_pixel + pixel).y_offset : NOWHERE;
  });
}
