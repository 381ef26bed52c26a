// y = activation(x w' + bias + side_input) on Hopper, where a row of x may be a window of an image.
//
// A block stays on its multiprocessor, and works through tiles of y. One thread, the producer, has
// the copy engine fill a ring of stages with DEPTH columns of x and of w each. The TEAMS take the
// tiles in turn, so one multiplies while the others run their epilogues. A team has MEMBERS
// warpgroups, each with some of the tile's rows.
//
// X_AS says how x is loaded:
//   MATRIX   as it is.
//   WINDOWS  for each tap, that pixel of the tile's windows.
//   PATCHES  for a tile that is eight pixels wide, all that its windows cover. That serves
//            TAPS_DOWN by TAPS_ACROSS taps in one step.
//
// Other macros: a tile has TILE_ROWS by TILE_COLUMNS. A cluster has SPLITS blocks, each with a part
// of the depth of one tile. With Y_IN_PIECES, results leave in boxes of 16 rows by BOX_COLUMNS, for
// which a warp has BUFFERS. REGISTERS, unless 0, is what each thread of a team has once the producer
// has given up its own. X_NORM, X_ACTIVATION and GATE are those of warpgroup_prologue.cu.

#define ROLLED _Pragma("unroll 1") for

constexpr int TEAM_WARPS = 4 * MEMBERS, WARPS = TEAMS * TEAM_WARPS;
constexpr int SLABS = TILE_ROWS / 64 / MEMBERS;
constexpr int PATCH_WIDTH = 8 + TAPS_ACROSS - 1, PATCH_HEIGHT = TILE_ROWS / 8 + TAPS_DOWN - 1;
constexpr int X_BYTES = PATCH_HEIGHT * PATCH_WIDTH * ROW_BYTES, GATE_BYTES = GATE * 8 * ROW_BYTES;
constexpr int X_ROOM = (X_BYTES + GATE_BYTES + 1023) / 1024 * 1024;  // a stage has eight samples' gates too
constexpr bool HAS_PROLOGUE = X_NORM || GATE || Activation::X_ACTIVATION != Activation::IDENTITY;
constexpr int W_BYTES = TAPS_DOWN * TAPS_ACROSS * TILE_COLUMNS * ROW_BYTES;
constexpr int BOX_BYTES = 16 * BOX_COLUMNS * sizeof(T);
constexpr int RESULT_BYTES = SPLITS > 1 ? TILE_ROWS * TILE_COLUMNS * sizeof(float) : WARPS * BUFFERS * BOX_BYTES;

enum Loading { MATRIX, WINDOWS, PATCHES };

struct Slide { Radix places, tiles, taps; int64 stride, dilation, padding; };

struct Arguments {
  int64 tiles, rows, columns, channels, steps, stages;
  int64 keeps_w;  // a block's tiles all have the same columns, whose w stays in shared memory
  int64 prefetched_bytes, prefetched_by_block;  // of w
  int64 y_pitch, y_step, side_pitch;
  Radix column_tiles, steps_per_tap, rows_per_sample;
  Slide down, across;
  ActivationParameters activation, x_activation;
  double epsilon;
  TensorMap x_map, w_map, y_map, side_map, gate_map;
  const T *w, *bias, *side_input;
  T* y;
  Norm norm;
};

extern __shared__ __align__(1024) char memory[];

// The addresses in shared memory. The swizzled parts come first, as they need the most alignment.
struct Shared {
  unsigned results, xs, ws, barriers;

  DEVICE Shared(const Arguments& a) {
    results = shared_address(memory);
    xs = results + RESULT_BYTES;
    ws = xs + int(a.stages) * X_ROOM;
    barriers = ws + int(a.keeps_w ? a.steps : a.stages) * W_BYTES;
  }
  DEVICE float4* lines() const { return (float4*)(memory + (barriers - results) + BARRIER_BYTES); }
  DEVICE Barrier addends_landed(int warp) const { return {barriers + 8 * warp}; }
  DEVICE Barrier filled(int stage) const { return {barriers + 8 * WARPS + 16 * stage}; }
  DEVICE Barrier emptied(int stage) const { return {filled(stage).address + 8}; }
};

struct Ring {
  int stages, stage = 0, parity = 0;

  DEVICE void next() { if (++stage == stages) stage = 0, parity ^= 1; }
  DEVICE void skip(int steps) {
    ROLLED (stage += steps; stage >= stages; stage -= stages) parity ^= 1;
  }
};

DEVICE int first_tile() { return blockIdx.x / SPLITS; }
DEVICE int tile_step() { return gridDim.x / SPLITS; }
DEVICE int split() { return blockIdx.x % SPLITS; }
DEVICE int first_step(const Arguments& a, int split) { return unsigned(a.steps) * split / SPLITS; }

struct Tile {
  int column;
  Pixel first;  // of y

  DEVICE Tile(const Arguments& a, int index) {
    column = a.column_tiles.take(index) * TILE_COLUMNS;
    first = {index * TILE_ROWS, 0, 0};
    if (X_AS == PATCHES) {
      first.across = a.across.tiles.take(index) * 8;
      first.down = a.down.tiles.take(index) * (TILE_ROWS / 8);
      first.sample = index;
    }
  }

  DEVICE Pixel pixel(unsigned row) const {
    if (X_AS != PATCHES) return {first.across + int(row), 0, 0};
    return {first.across + int(row % 8), first.down + int(row / 8), first.sample};
  }

  // Which of y's rows it is, or -1 beyond the edge.
  DEVICE int row_in_y(const Arguments& a, int row) const {
    const Pixel at = pixel(row);
    if (X_AS != PATCHES) return at.across < int(a.rows) ? at.across : -1;
    const int height = a.down.places.value, width = a.across.places.value;
    return at.down < height && at.across < width ? (at.sample * height + at.down) * width + at.across : -1;
  }

  // Where its first window starts in x.
  DEVICE Pixel corner(const Arguments& a) const {
    Pixel at = first;
    if (X_AS == MATRIX) return at;
    if (X_AS == WINDOWS) {
      at.sample = first.across;
      at.across = a.across.places.take(at.sample) * int(a.across.stride);
      at.down = a.down.places.take(at.sample) * int(a.down.stride);
    }
    return {at.across - int(a.across.padding), at.down - int(a.down.padding), at.sample};
  }
};

// Where a warp's 16 rows of its first slab start in the tile.
DEVICE int row_of(int warp) { return warp % TEAM_WARPS / 4 * SLABS * 64 + warp % 4 * 16; }

DEVICE int sample_of(const Arguments& a, int row) {
  a.rows_per_sample.take(row);
  return row;
}

DEVICE void produce(const Arguments& a, const Shared& shared) {
  Ring ring{int(a.stages)};
  const int first = first_step(a, split()), end = first_step(a, split() + 1);
  bool loads_w = true;
  ROLLED (int index = first_tile(); index < int(a.tiles); index += tile_step()) {
    const Tile tile(a, index);
    const Pixel corner = tile.corner(a);
    ROLLED (int step = first; step < end; ++step, ring.next()) {
      int tap = X_AS == WINDOWS ? step : 0;
      const int channel = DEPTH * (X_AS == WINDOWS ? a.steps_per_tap.take(tap) : step);
      int down = tap;
      const int across = a.across.taps.take(down);
      const unsigned x = shared.xs + ring.stage * X_ROOM;
      const unsigned w = shared.ws + (a.keeps_w ? step : ring.stage) * W_BYTES;
      const Barrier filled = shared.filled(ring.stage);
      shared.emptied(ring.stage).wait(ring.parity ^ 1);
      filled.arrive_and_expect(X_BYTES + GATE_BYTES + loads_w * W_BYTES);
      if (X_AS == WINDOWS)
        load_taps(x, a.x_map, filled, channel, corner, across * a.across.dilation, down * a.down.dilation);
      else
        load_box(x, a.x_map, filled, channel, corner);
      if (GATE) load_box(x + X_BYTES, a.gate_map, filled, channel, {sample_of(a, corner.across), 0, 0});
      if (loads_w) load_filters(w, a.w_map, filled, channel, tile.column, tap);
    }
    loads_w = !a.keeps_w;
  }
}

#if SPLITS == 1
// A warp's results leave through the copy engine, from buffers in which the side input arrives.
struct Epilogue {
  static constexpr int BOXES = TILE_COLUMNS / BOX_COLUMNS;
  static constexpr bool HOLDS_ALL = BUFFERS == SLABS * BOXES;  // as a side input needs
  const Arguments& a;
  const unsigned buffers;
  const Barrier side_landed;
  const int my_row;
  int parity = 0;

  DEVICE Epilogue(const Arguments& a, const Shared& shared, int warp)
      : a(a), buffers(shared.results + warp * BUFFERS * BOX_BYTES),
        side_landed(shared.addends_landed(warp)), my_row(row_of(warp)) {}

  DEVICE void start(Tile tile) const {
    if (HOLDS_ALL && a.side_input && is_elected()) {
      wait_for_stores<0>();
      side_landed.arrive_and_expect(BUFFERS * BOX_BYTES);
      UNROLLED (int box = 0; box < BUFFERS; ++box)
        load_box(buffers + box * BOX_BYTES, a.side_map, side_landed,
                 tile.column + box % BOXES * BOX_COLUMNS, tile.pixel(my_row + box / BOXES * 64));
    }
    __syncwarp();
  }

  DEVICE void finish(Tile tile, Sums<SLABS>& sums) {
    if (HOLDS_ALL && a.side_input) {
      side_landed.wait(parity);
      parity ^= 1;
      UNROLLED (int box = 0; box < BUFFERS; ++box) add(buffers + box * BOX_BYTES, part(sums, box));
    }
    UNROLLED (int box = 0; box < SLABS * BOXES; ++box) {
      const unsigned buffer = buffers + box % BUFFERS * BOX_BYTES;
      if (box == 0) wait_for_stores<0>(), __syncwarp();
      if (box >= BUFFERS) wait_for_stores<BUFFERS - 1>(), __syncwarp();
      activate(part(sums, box), buffer);
      fence_for_copies();
      __syncwarp();
      if (is_elected())
        store_box(buffer, a.y_map, tile.column + box % BOXES * BOX_COLUMNS, tile.pixel(my_row + box / BOXES * 64));
    }
  }

 private:
  static DEVICE float* part(Sums<SLABS>& sums, int box) {
    return sums.sums[box / BOXES] + box % BOXES * BOX_COLUMNS / 2;
  }

  // The piece that this lane names, of the 16 by 16 results from `column` on. Boxes are swizzled.
  static DEVICE unsigned my_piece(unsigned buffer, int column) {
    const int offset = (lane() % 16 * BOX_COLUMNS + column + lane() / 16 * PIECE) * sizeof(T);
    return buffer + swizzled<BOX_COLUMNS * sizeof(T)>(offset);
  }

  static DEVICE void add(unsigned buffer, float* totals) {
    UNROLLED (int column = 0; column < BOX_COLUMNS; column += 16) {
      unsigned pairs[4];
      load_pairs(pairs, my_piece(buffer, column));
      UNROLLED (int i = 0; i < 8; ++i) totals[column / 2 + i] += half_of(pairs[i / 2], i % 2);
    }
  }

  DEVICE void activate(const float* totals, unsigned buffer) const {
    const Activation activation(Activation::ACTIVATION, a.activation);
    UNROLLED (int column = 0; column < BOX_COLUMNS; column += 16, totals += 8) {
      unsigned pairs[4];
      UNROLLED (int i = 0; i < 4; ++i)
        pairs[i] = activated_pair(activation, totals[2 * i], totals[2 * i + 1]);
      store_pairs(pairs, my_piece(buffer, column));
    }
  }
};
#else
// The tile's scraps, of 16 rows by 8 columns, are dealt to the cluster's blocks. Each block sends
// its sums of a scrap to the owner, which adds them up in a fixed order.
struct Epilogue {
  static constexpr int EIGHTS = TILE_COLUMNS / 8, SCRAPS = SLABS * EIGHTS * WARPS;
  static constexpr int OWNED = SCRAPS / SPLITS, MINE = (OWNED + WARPS - 1) / WARPS;
  const Arguments& a;
  const unsigned results;
  const Barrier landed;
  const int warp;
  unsigned sides[MINE][2] = {};

  DEVICE Epilogue(const Arguments& a, const Shared& shared, int warp)
      : a(a), results(shared.results), landed(shared.addends_landed(0)), warp(warp) {}

  DEVICE void start(Tile tile) {
    if (threadIdx.x == 0) landed.arrive_and_expect(RESULT_BYTES);
    if (a.side_input)
      for_my_pairs(tile, [&](int i, int half, int row, int column) {
        sides[i][half] = *(const unsigned*)(a.side_input + row * int(a.side_pitch) + column);
      });
  }

  DEVICE void finish(Tile tile, Sums<SLABS>& sums) const {
    wait_for_cluster();
    UNROLLED (int i = 0; i < SLABS * EIGHTS; ++i) {
      const unsigned scrap = i * WARPS + warp;
      send_to_block(scrap % SPLITS, results + place(split(), scrap / SPLITS) * sizeof(float4),
                    sums.sums[i / EIGHTS] + i % EIGHTS * 4, landed);
    }
    landed.wait(0);
    float totals[MINE][4] = {};
    UNROLLED (int i = 0; i < MINE; ++i)
      UNROLLED (int sender = 0; sender < SPLITS; ++sender) {
        const float4 part = ((const float4*)memory)[place(sender, min(i * WARPS + warp, OWNED - 1))];
        totals[i][0] += part.x, totals[i][1] += part.y, totals[i][2] += part.z, totals[i][3] += part.w;
      }
    const Activation activation(Activation::ACTIVATION, a.activation);
    for_my_pairs(tile, [&](int i, int half, int row, int column) {
      const auto result = [&](int j) { return totals[i][2 * half + j] + half_of(sides[i][half], j); };
      *(unsigned*)(a.y + row * int(a.y_pitch) + column) = activated_pair(activation, result(0), result(1));
    });
  }

 private:
  static DEVICE int place(int sender, int owned) { return (sender * OWNED + owned) * 32 + lane(); }

  template <class Visit> DEVICE void for_my_pairs(Tile tile, Visit visit) const {
    UNROLLED (int i = 0; i < MINE; ++i) {
      const unsigned scrap = (i * WARPS + warp) * SPLITS + split(), eight = scrap / WARPS;
      const int upper = row_of(scrap % WARPS) + eight / EIGHTS * 64 + lane() / 4;
      const int column = tile.column + eight % EIGHTS * 8 + lane() % 4 * 2;
      UNROLLED (int half = 0; half < 2; ++half) {
        const int row = tile.row_in_y(a, upper + 8 * half);
        if (scrap < SCRAPS && row >= 0 && column < int(a.columns)) visit(i, half, row, column);
      }
    }
  }
};
#endif

// Starts one step's products, and calls back once earlier ones have ended. `x` is the whole tile's.
template <class Call>
DEVICE void multiply(const Arguments& a, Sums<SLABS>& sums, Tile tile, int warp, unsigned x, unsigned w,
                     const float4* lines, Call when_earlier_end) {
  if constexpr (HAS_PROLOGUE) {
    const Activation activation(Activation::X_ACTIVATION, a.x_activation);
    constexpr int PARTS = DEPTH / 16;
    Fragment fragments[PARTS][SLABS];
    const auto load = [&](int part) {
      UNROLLED (int slab = 0; slab < SLABS; ++slab) {
        const int row = row_of(warp) + 64 * slab + lane() % 16;
        const int sample = sample_of(a, tile.first.across + row) - sample_of(a, tile.first.across);
        fragments[part][slab].load(x + row * ROW_BYTES, x + X_BYTES + sample * ROW_BYTES, lines, part);
      }
    };
    load(0);
    UNROLLED (int part = 0; part < PARTS; ++part) {
      if (part + 1 < PARTS) load(part + 1);
      sums.wait_for_products<PARTS - 1>();  // the step before has then freed this part's registers
      unsigned xs[SLABS][4];
      UNROLLED (int slab = 0; slab < SLABS; ++slab) fragments[part][slab].transform(xs[slab], activation);
      sums.start_part(xs, w, part);
    }
    when_earlier_end();
  } else {
    const int my_eights = row_of(warp - warp % 4) / 8;
    sums.start_products<TAPS_DOWN, TAPS_ACROSS, PATCH_WIDTH>(x + my_eights * PATCH_WIDTH * ROW_BYTES, w, when_earlier_end);
  }
}

DEVICE void consume(const Arguments& a, const Shared& shared, int warp) {
  const int team = TEAMS > 1 ? warp / TEAM_WARPS : 0;
  const int first = first_step(a, split()), steps = first_step(a, split() + 1) - first;
  const auto release = [&](int stage) { if (lane() == 0) shared.emptied(stage).arrive(); };
  if (X_NORM) {
    fill_lines(shared.lines(), a.norm, a.epsilon, first * DEPTH, (first + steps) * DEPTH, a.channels, 32 * WARPS);
    asm volatile("bar.sync %0, %1;" :: "n"(1 + TEAMS), "n"(32 * WARPS) : "memory");
  }
  Epilogue epilogue(a, shared, warp);
  Ring ring{int(a.stages)};
  ring.skip(team * steps);
  ROLLED (int index = first_tile() + team * tile_step(); index < int(a.tiles); index += TEAMS * tile_step()) {
    const Tile tile(a, index);
    epilogue.start(tile);
    Sums<SLABS> sums(a.bias + tile.column, a.bias && split() == 0 ? int(a.columns) - tile.column : 0);

    // Without turns, a team could be two laps ahead of the ring, which parities do not show.
    if (TEAMS > 1 && index != first_tile())
      asm volatile("bar.sync %0, %1;" :: "r"(1 + team), "n"(64 * TEAM_WARPS) : "memory");
    int previous = 0;
    ROLLED (int step = 0; step < steps; ++step, previous = ring.stage, ring.next()) {
      shared.filled(ring.stage).wait(ring.parity);
      multiply(a, sums, tile, warp, shared.xs + ring.stage * X_ROOM,
               shared.ws + (a.keeps_w ? step : ring.stage) * W_BYTES, shared.lines() + step * DEPTH / 2,
               [&] { if (step > 0) release(previous); });
    }
    if (TEAMS > 1 && index + tile_step() < int(a.tiles))
      asm volatile("bar.arrive %0, %1;" :: "r"(1 + (team + 1) % TEAMS), "n"(64 * TEAM_WARPS) : "memory");
    sums.wait_for_products<0>();
    release(previous);
    if (index + tile_step() >= int(a.tiles)) LET_NEXT_KERNEL_START();
    epilogue.finish(tile, sums);
    if (SPLITS > 1) return;  // such a block has one tile
    if (TEAMS > 1) ring.skip((TEAMS - 1) * steps);
  }
  wait_for_stores<0>();
}

// The blocks bring w and the bias into the L2 cache while the kernel before this one ends.
DEVICE void prefetch_weights(const Arguments& a) {
  const int start = blockIdx.x * int(a.prefetched_by_block);
  const int count = min(int(a.prefetched_by_block), int(a.prefetched_bytes) - start);
  if (count > 0) prefetch_bytes((const char*)a.w + start, count);
  if (const int pieces = int(a.columns) / PIECE; a.bias && pieces > 0 && blockIdx.x == 0)
    prefetch_bytes(a.bias, pieces * sizeof(Piece));
  if (X_NORM && blockIdx.x < 4) prefetch_bytes((&a.norm.scale)[blockIdx.x], int(a.channels) * sizeof(float));
}

KERNEL __launch_bounds__(32 * WARPS + (REGISTERS ? 128 : 32), 1)
#if SPLITS > 1
__cluster_dims__(SPLITS, 1, 1)
#endif
pipelined(const __grid_constant__ Arguments a) {
  const Shared shared(a);
  const int my_warp = __shfl_sync(~0u, warp(), 0);  // so that the compiler knows it to be uniform
  if (my_warp == WARPS && is_elected()) {
    UNROLLED (int warp = 0; warp < WARPS; ++warp) shared.addends_landed(warp).init(1);
    UNROLLED (int stage = 0; stage < MOST_STAGES; ++stage)
      shared.filled(stage).init(1), shared.emptied(stage).init(TEAM_WARPS);
    publish_barriers();
  } else if (my_warp == 0 && is_elected()) {
    a.x_map.prefetch(), a.w_map.prefetch();
    if (SPLITS == 1 && Y_IN_PIECES) a.y_map.prefetch();
    if (SPLITS == 1 && a.side_input) a.side_map.prefetch();
    if (GATE) a.gate_map.prefetch();
    prefetch_weights(a);
  }
  __syncthreads();
  if (SPLITS > 1) arrive_in_cluster();
  WAIT_FOR_EARLIER_KERNELS();
  if (my_warp < WARPS) {
    if constexpr (REGISTERS > 0) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(REGISTERS));
    consume(a, shared, my_warp);
  } else {
    if constexpr (REGISTERS > 0) asm volatile("setmaxnreg.dec.sync.aligned.u32 32;");
    if (my_warp == WARPS && is_elected()) produce(a, shared);
  }
}
