// Forward convolution as a matrix product whose left factor is never written out. Its rows are y's
// pixels and its columns filters. Its depth runs over the taps, and in each over a group's channels.
// Macros: there are AXES spatial axes, and POINTWISE says that the window is one unpadded tap.
// A block computes TILE_PIXELS by TILE_FILTERS sums, with WARPS_DOWN by WARPS_ACROSS warps, times
// WARPS_DEEP that share the depth. It holds STAGES stages, each ROW_PIECES pieces deep.
// PHASES says that the convolution is transposed. With the macros of warpgroup.cu, each four warps
// down are a warpgroup. FEWEST_BLOCKS, unless 0, must fit on a multiprocessor.

struct Arguments {
  Int pixels, channels, filters, terms, steps;  // channels and filters are those of one group
  Int w_row_pieces;  // 0 unless a filter's pieces adjoin
  Radix filter_tiles, groups, terms_per_tap;
  struct {
    Radix y_size, window;
    Int x_size, stride, dilation, padding;
    Radix phases;  // see `Phase`
    Int phase_w_stride, phase_y_stride;
  } axes[AXES];
  Operands operands;
};

// A stage's rows of one factor. Each row's pieces are permuted, so that the same piece of eight
// adjacent rows is in eight different banks.
template <int ROWS> struct Panel {
  Piece pieces[ROWS][ROW_PIECES];

  DEVICE Piece& at(unsigned row, unsigned piece) {
    return pieces[row][piece ^ (ROW_PIECES >= 8 ? row % 8 : row * ROW_PIECES / 8 % ROW_PIECES)];
  }
};

struct Stage {
  Panel<TILE_PIXELS> x;
  Panel<TILE_FILTERS> w;
};

// A position in x, as coordinates and as an offset. It may be in the padding.
struct Place { int at[AXES], offset; };

// Where a window starts in x, and where its pixel is in y.
struct Window {
  Place corner;
  int y_offset;

  Window() = default;
  DEVICE Window(const Arguments& a, int index) : corner{}, y_offset(0) {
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

// A transposed convolution whose windows do not overlap is a 1 x 1 convolution for each tap. These
// are its phases. They share x and the bias, and each has its own part of w and of y.
struct Phase {
  int w_offset = 0, y_offset = 0;

  DEVICE Phase(const Arguments& a, int& block) {
    if (PHASES) UNROLLED (int axis = AXES - 1; axis >= 0; --axis) {
      const int position = a.axes[axis].phases.take(block);
      w_offset += position * a.axes[axis].phase_w_stride;
      y_offset += position * a.axes[axis].phase_y_stride;
    }
  }
};

// The depth comes in terms: a piece of one tap's channels or, with FEW_CHANNELS, a single one.
constexpr int TERM = FEW_CHANNELS ? 1 : PIECE;

struct Term {
  Place shift = {};  // from a window's corner
  int channel, w_offset = 0, count;

  DEVICE Term(const Arguments& a, int index) {
    const Operands& o = a.operands;
    int tap = index;
    channel = TERM * (POINTWISE ? index : a.terms_per_tap.take(tap));
    if (!POINTWISE) UNROLLED (int axis = AXES - 1; axis >= 0; --axis) {
      const int position = axis ? a.axes[axis].window.take(tap) : tap;
      shift.at[axis] = position * a.axes[axis].dilation;
      shift.offset += shift.at[axis] * o.x_strides.spatial[axis];
      w_offset += position * o.w_strides.spatial[axis];
    }
    shift.offset += X_RUN ? channel : channel * o.x_strides.channel;
    w_offset += W_RUN ? channel : channel * o.w_strides.channel;
    count = index < a.terms ? a.channels - channel : 0;
  }

  DEVICE bool is_in_x(const Arguments& a, const Place& corner) const {
    bool inside = true;
    if (!POINTWISE) UNROLLED (int axis = 0; axis < AXES; ++axis)
      inside &= unsigned(corner.at[axis] + shift.at[axis]) < unsigned(a.axes[axis].x_size);
    return inside;
  }
};

// Hides how a value was computed. The compiler would otherwise compute it again in every step.
DEVICE void settle(int& value) { asm volatile("" : "+r"(value)); }
DEVICE void settle(const T*& pointer) {
  asm volatile("" : "+l"(pointer));
  __builtin_assume(__isGlobal(pointer));
}

// One thread's share in filling a factor's panels. Rows past the factor's last are zeros.
template <int ROWS, int RUN, bool COLUMNS_ADJOIN, bool THROUGH_L1> struct Filler {
  using Mine = Deal<ROW_PIECES, COLUMNS_ADJOIN>;
  static constexpr int COUNT = (ROWS + Mine::DOWN - 1) / Mine::DOWN;
  static_assert(Mine::DOWN % 8 == 0, "a thread's rows must be permuted alike");
  const T* starts[COUNT];  // of this thread's rows
  int channel_stride, rows_left;  // the rows from this thread's first to the factor's end

  static DEVICE int row(int i) { return Mine::row() + i * Mine::DOWN; }
  static DEVICE bool has_row(int i) { return ROWS % Mine::DOWN == 0 || row(i) < ROWS; }
  static DEVICE Piece& at(Panel<ROWS>& panel, int i, int piece) {
    return (&panel.at(Mine::row(), piece))[i * Mine::DOWN * ROW_PIECES];
  }

  // `offset(term)` is from a row's start, and `exists(i, term)` is false in the padding.
  template <class Offset, class Exists>
  DEVICE void fill(const Arguments& a, Panel<ROWS>& panel, int first_piece, Offset offset, Exists exists) const {
    UNROLLED (int across = 0; across < ROW_PIECES; across += Mine::ACROSS) {
      const int piece = across + Mine::column();
      if (ROW_PIECES < Mine::ACROSS && piece >= ROW_PIECES) break;
      Lanes<T, PIECE> gathered[COUNT];
      UNROLLED (int part = 0; part < PIECE / TERM; ++part) {
        const Term term(a, (first_piece + piece) * (PIECE / TERM) + part);
        UNROLLED (int i = 0; i < COUNT; ++i) {
          if (!has_row(i)) break;
          const T* from = starts[i] + offset(term);
          const int count = i * Mine::DOWN < rows_left & exists(i, term) ? term.count : 0;
          if (!FEW_CHANNELS) {
            fetch<RUN, THROUGH_L1>(at(panel, i, piece), from, channel_stride, count);
          } else {
            gathered[i].lane[part] = count > 0 ? *from : T{};
            if (part == PIECE - 1) (Lanes<T, PIECE>&)at(panel, i, piece) = gathered[i];
          }
        }
      }
    }
  }
};

struct Loader {
  Filler<TILE_PIXELS, X_RUN, X_RUN && !FEW_CHANNELS, false> x;
  Filler<TILE_FILTERS, W_RUN, true, SMALL_W> w;
  Place corners[decltype(x)::COUNT];

  DEVICE Loader(const Arguments& a, int group, int first_pixel, int first_filter, Phase phase) {
    const Operands& o = a.operands;
    x.channel_stride = o.x_strides.channel, w.channel_stride = o.w_strides.channel;
    settle(x.rows_left = a.pixels - first_pixel - x.row(0));
    settle(w.rows_left = a.filters - first_filter - w.row(0));
    UNROLLED (int i = 0; i < x.COUNT; ++i) {
      corners[i] = Window(a, first_pixel + x.row(i)).corner;
      settle(x.starts[i] = o.x + (group * a.channels * o.x_strides.channel + corners[i].offset));
      if (!POINTWISE) UNROLLED (int axis = 0; axis < AXES; ++axis) settle(corners[i].at[axis]);
    }
    UNROLLED (int i = 0; i < w.COUNT; ++i) {
      const int filter = group * a.filters + first_filter + w.row(i);
      settle(w.starts[i] = o.w + (o.w_start + phase.w_offset + filter * o.w_strides.outer));
    }
  }

  DEVICE void fill(const Arguments& a, Stage& stage, int first_piece) const {
    x.fill(a, stage.x, first_piece, [](const Term& term) { return term.shift.offset; },
           [&](int i, const Term& term) { return term.is_in_x(a, corners[i]); });
    w.fill(a, stage.w, first_piece, [](const Term& term) { return term.w_offset; },
           [](int, const Term&) { return true; });
  }
};

// Asks the L2 cache for a block's part of w, which unlike a load need not wait for earlier kernels.
// The blocks that share the part each ask for some of its lines.
DEVICE void prefetch_filters(const Arguments& a, const T* w, int filters, int pixel_tile) {
  constexpr int LINE = 128 / sizeof(Piece), ACROSS = THREADS / TILE_FILTERS;
  const int filter = threadIdx.x / ACROSS, sharers = (a.pixels + TILE_PIXELS - 1) / TILE_PIXELS;
  const int first = (pixel_tile * ACROSS + threadIdx.x % ACROSS) * LINE, end = filter < filters ? a.w_row_pieces : 0;
  const Piece* row = (const Piece*)(w + filter * a.operands.w_strides.outer);
#pragma unroll 1
  for (int piece = first; piece < end; piece += sharers * ACROSS * LINE) prefetch(row + piece);
}

// One warp's part of the tile. `start` and `finish` together add a stage's products.
struct WarpSums {
  static constexpr int DOWN = TILE_PIXELS / WARPS_DOWN / 16, ACROSS = TILE_FILTERS / WARPS_ACROSS / 8;
  const unsigned index = __shfl_sync(~0u, warp(), 0);  // so that the compiler knows it to be uniform
  const int first_pixel = index % WARPS_DOWN * DOWN * 16;
  const int first_filter = index / WARPS_DOWN % WARPS_ACROSS * ACROSS * 8;
  const int share = index / (WARPS_DOWN * WARPS_ACROSS) % WARPS_DEEP;

#ifdef WGMMA
  static_assert(DOWN == 1 && WARPS_DEEP == 1);
  Sums<1> slab{nullptr, 0};

  DEVICE const auto& product(int, int j) const { return (const float(&)[4])slab.sums[0][4 * j]; }

  // These products see a thread's writes to shared memory only after this.
  static DEVICE void publish() { fence_for_copies(); }

  DEVICE void start(Stage& stage) {
    slab.start_products<1, 1, 8>(shared_address(stage.x.pieces[first_pixel / 64 * 64]),
                                 shared_address(stage.w.pieces[first_filter]), [] {});
  }
  DEVICE void finish(Stage&) { slab.wait_for_products<0>(); }
#else
  Sum products[DOWN][ACROSS][4] = {};

  DEVICE const auto& product(int i, int j) const { return products[i][j]; }
  static DEVICE void publish() {}
  DEVICE void start(Stage&) {}

  DEVICE void finish(Stage& stage) {
    UNROLLED (int step = 0; step < ROW_PIECES / 2; step += WARPS_DEEP) {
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
#endif
};

KERNEL __launch_bounds__(THREADS, FEWEST_BLOCKS) implicit_gemm(const __grid_constant__ Arguments a) {
  static_assert(TILE_PIXELS <= THREADS && TILE_FILTERS <= THREADS);
  extern __shared__ __align__(1024) Piece shared[];
  // Adjacent blocks read the same pixels, so all but the first find them in the cache.
  int block = blockIdx.x;
  const int first_filter = a.filter_tiles.take(block) * TILE_FILTERS;
  const Phase phase(a, block);
  const int group = a.groups.take(block), first_pixel = block * TILE_PIXELS;
  const int first = group * a.filters + first_filter, end = (group + 1) * a.filters;
  const Loader loader(a, group, first_pixel, first_filter, phase);
  const T* w = a.operands.w + (phase.w_offset + first * a.operands.w_strides.outer);
  if (W_RUN == PIECE) prefetch_filters(a, w, min(end - first, TILE_FILTERS), block);
  WAIT_FOR_EARLIER_KERNELS();
  using Results = TileSums<TILE_PIXELS, TILE_FILTERS, WARPS_DEEP>;
  const auto bias = Results::bias(a.operands, first, end);

  // The loads run STAGES - 1 stages ahead of the products.
  Stage* stages = (Stage*)shared;
  const auto load = [&](int step, int slot) {
    if (step < a.steps) loader.fill(a, stages[slot], step * ROW_PIECES);
    end_batch();
  };
#pragma unroll 1
  for (int step = 0; step < STAGES - 1; ++step) load(step, step);
  WarpSums mine;
#pragma unroll 1
  for (int step = 0, slot = 0, free = STAGES - 1; step < a.steps; ++step) {
    wait_for_batches<STAGES - 2>();
    mine.publish();
    __syncthreads();
    mine.start(stages[slot]);
    load(step + STAGES - 1, free);
    mine.finish(stages[slot]);
    free = slot;
    slot = slot + 1 < STAGES ? slot + 1 : 0;
  }
  __syncthreads();

  Results& tile = *(Results*)shared;
  UNROLLED (int i = 0; i < WarpSums::DOWN; ++i)
    UNROLLED (int j = 0; j < WarpSums::ACROSS; ++j)
      tile.keep(mine.product(i, j), mine.first_pixel + 16 * i, mine.first_filter + 8 * j, mine.share);
  tile.store(a.operands, first, end, bias, [&](int pixel) {
    pixel += first_pixel;
    return pixel < a.pixels ? Window(a, pixel).y_offset + phase.y_offset : NOWHERE;
  });
}
