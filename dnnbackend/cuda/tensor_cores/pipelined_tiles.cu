// The arguments of pipelined.cu, its shared memory, and where its tiles lie.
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
// has given up its own. A band is BAND tiles high. X_NORM, X_ACTIVATION and GATE are those of
// warpgroup_prologue.cu.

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

DEVICE int first_tile() { return blockIdx.x / SPLITS; }
DEVICE int tile_step() { return gridDim.x / SPLITS; }
DEVICE int split() { return blockIdx.x % SPLITS; }
DEVICE int first_step(const Arguments& a, int split) { return unsigned(a.steps) * split / SPLITS; }

struct Tile {
  int column;
  Pixel first;  // of y

  DEVICE Tile(const Arguments& a, int index) {
    column = a.column_tiles.take(index) * TILE_COLUMNS;
    if (BAND > 1) {  // the tiles go down a band before they go across, to share w in the cache
      const int across = a.column_tiles.value, top = index / BAND * BAND;
      const int at = (index - top) * across + column / TILE_COLUMNS;
      const int height = min(BAND, int(a.tiles) / across - top);
      column = at / height * TILE_COLUMNS, index = top + at % height;
    }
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
