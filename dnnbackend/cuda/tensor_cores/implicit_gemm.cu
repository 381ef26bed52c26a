// Forward convolution as a matrix product whose left factor is never written out. Its rows are y's
// pixels and its columns filters. Its depth runs over the taps, and in each over a group's channels.
// Macros: there are AXES spatial axes, and POINTWISE says that the window is one unpadded tap.
// A block computes TILE_PIXELS by TILE_FILTERS sums, with WARPS_DOWN by WARPS_ACROSS warps, times
// WARPS_DEEP that share the depth. It holds STAGES stages, each DEPTH pieces deep.

struct Arguments {
  Int pixels, channels, filters, terms, steps;  // channels and filters are those of one group
  Radix filter_tiles, groups, terms_per_tap;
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

// The depth comes in terms: a piece of one tap's channels or, with FEW_CHANNELS, a single one.
constexpr int TERM = FEW_CHANNELS ? 1 : PIECE;

struct Term {
  Place shift = {};  // from a window's corner
  int w_offset = 0, count;

  DEVICE Term(const Arguments& a, int index) {
    const Operands& o = a.operands;
    int tap = index;
    const int channel = TERM * (POINTWISE ? index : a.terms_per_tap.take(tap));
    if (!POINTWISE) UNROLLED (int axis = AXES - 1; axis >= 0; --axis) {
      const int position = axis ? a.axes[axis].window.take(tap) : tap;
      shift.at[axis] = position * a.axes[axis].dilation;
      shift.offset += shift.at[axis] * o.x_strides.spatial[axis];
      w_offset += position * o.w_strides.spatial[axis];
    }
    shift.offset += X_IN_PIECES ? channel : channel * o.x_strides.channel;
    w_offset += W_IN_PIECES ? channel : channel * o.w_strides.channel;
    count = index < a.terms ? a.channels - channel : 0;
  }

  DEVICE bool is_in_x(const Arguments& a, const Place& corner) const {
    bool inside = true;
    if (!POINTWISE) UNROLLED (int axis = 0; axis < AXES; ++axis)
      inside &= unsigned(corner.at[axis] + shift.at[axis]) < unsigned(a.axes[axis].x_size);
    return inside;
  }
};

// Where some channels of a factor are, and how many of them exist.
struct Run { int offset, count; };

// One thread's share in filling a factor's panels. Rows past the factor's last are zeros.
template <int ROWS, bool IN_PIECES, bool COLUMNS_ADJOIN, bool THROUGH_L1> struct Filler {
  using Mine = Deal<DEPTH, COLUMNS_ADJOIN>;
  static constexpr int COUNT = (ROWS + Mine::DOWN - 1) / Mine::DOWN;
  const T* data;
  int channel_stride, rows_left;

  static DEVICE int row(int i) { return Mine::row() + i * Mine::DOWN; }

  // `locate(i, term)` gives the `Run` for this thread's i-th row.
  template <class Locate>
  DEVICE void fill(const Arguments& a, Panel<ROWS>& panel, int first_piece, Locate locate) const {
    UNROLLED (int across = 0; across < DEPTH; across += Mine::ACROSS) {
      const int piece = across + Mine::column();
      if (DEPTH < Mine::ACROSS && piece >= DEPTH) break;
      Lanes<T, PIECE> gathered[COUNT];
      UNROLLED (int part = 0; part < PIECE / TERM; ++part) {
        const Term term(a, (first_piece + piece) * (PIECE / TERM) + part);
        UNROLLED (int i = 0; i < COUNT; ++i) {
          if (ROWS % Mine::DOWN && row(i) >= ROWS) break;
          const Run run = locate(i, term);
          const int count = row(i) < rows_left ? run.count : 0;
          Piece& to = panel.at(row(i), piece);
          if (!FEW_CHANNELS) {
            fetch<IN_PIECES, THROUGH_L1>(to, data + run.offset, channel_stride, count);
          } else {
            gathered[i].lane[part] = count > 0 ? data[run.offset] : T{};
            if (part == PIECE - 1) (Lanes<T, PIECE>&)to = gathered[i];
          }
        }
      }
    }
  }
};

struct Loader {
  Filler<TILE_PIXELS, X_IN_PIECES, X_IN_PIECES, false> x;
  Filler<TILE_FILTERS, W_IN_PIECES, true, SMALL_W> w;
  Place corners[decltype(x)::COUNT];
  int filter_offset;

  DEVICE Loader(const Arguments& a, int group, int first_pixel, int first_filter) {
    const Operands& o = a.operands;
    x = {o.x + group * a.channels * o.x_strides.channel, o.x_strides.channel, a.pixels - first_pixel};
    w = {o.w + o.w_start, o.w_strides.channel, a.filters - first_filter};
    UNROLLED (int i = 0; i < x.COUNT; ++i) corners[i] = Pixel(a, first_pixel + x.row(i)).corner;
    filter_offset = (group * a.filters + first_filter) * o.w_strides.outer;
  }

  DEVICE void fill(const Arguments& a, Stage& stage, int first_piece) const {
    x.fill(a, stage.x, first_piece, [&](int i, const Term& term) {
      return Run{corners[i].offset + term.shift.offset, term.is_in_x(a, corners[i]) ? term.count : 0};
    });
    w.fill(a, stage.w, first_piece, [&](int i, const Term& term) {
      return Run{filter_offset + w.row(i) * a.operands.w_strides.outer + term.w_offset, term.count};
    });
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
  WarpSums mine;
#pragma unroll 1
  for (int ahead = 0, slot = 0; ahead < a.steps + STAGES - 1; ++ahead) {
    wait_for_batches<STAGES - 2>();
    __syncthreads();
    if (ahead < a.steps) loader.fill(a, stages[slot], ahead * DEPTH);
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
