// What the convolutions of small groups share. A thread keeps a tile of a few channels in
// registers. It reads `source` and writes `result`, which in backward data are dy and dx.
//
// Macros:
//   T, RESULT, SUM         the types of the source and filter, of the result, and of sums
//   GROUP_INS, GROUP_OUTS  a group's channels in the source, and in the result
//   OUTS, TERMS            a thread's channels of the result, and those of a group in one pass
//   DEPTH, ROWS, COLUMNS   each a `Forward` or a `Backward`
//   SOURCE_ACCESS, RESULT_ACCESS  the last three arguments of `Strip`
//   ADJACENT_COLUMNS       whether the images are channels-first
//   ROWS_AHEAD             how many rows of the source to load early
//   RESIDENT_BLOCKS        how many blocks must fit in a multiprocessor's registers

#define UNROLLED(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)
#define CONSTEXPR __host__ __device__ constexpr

using Sum = SUM;

CONSTEXPR int modulo(int a, int b) { return (a % b + b) % b; }
CONSTEXPR int ceil_div(int a, int b) { return (a + b - 1) / b; }
CONSTEXPR int common_factor(int a, int b) { return b ? common_factor(b, a % b) : a; }
DEVICE bool within(int at, int size) { return unsigned(at) < unsigned(size); }

// One axis of a tile: COUNT_OUT positions, GAP_OUT apart, and the COUNT_IN that they read. Spacing
// the positions by the dilation lets them share as many inputs as they would without it.
template <int WINDOW, int STRIDE, int DILATION, int PADDING, int CELLS> struct Forward {
  static constexpr int TAPS = WINDOW, GAP_IN = DILATION, GAP_OUT = DILATION, START_IN = -PADDING;
  static constexpr int COUNT_IN = (CELLS - 1) * STRIDE + WINDOW, COUNT_OUT = CELLS, CELL = 1;
  int first_in, first_out;

  DEVICE Forward(unsigned tile) {
    first_out = tile / DILATION * DILATION * CELLS + tile % DILATION;
    first_in = first_out * STRIDE + START_IN;
  }

  // The tap that joins two of the tile's positions, if it is within TAPS.
  static DEVICE int tap(int in, int out) { return in - out * STRIDE; }
  // The one position of a cell that a tap adds to, and the position that it reads for it.
  static DEVICE int out(int tap, int cell) { return cell; }
  static DEVICE int in(int tap, int cell) { return cell * STRIDE + tap; }
};

// The first tap that reaches position 0, given a stride and a dilation with no common factor.
CONSTEXPR int first_tap(int stride, int dilation, int padding, int tap = 0) {
  return (tap * dilation - padding) % stride ? first_tap(stride, dilation, padding, tap + 1) : tap;
}

// The transpose of `Forward`. A cell is one stride of dx, so each position's taps are constants.
template <int WINDOW, int STRIDE, int DILATION, int PADDING, int CELLS> struct Backward {
  // Where stride and dilation have a common factor, the taps reach only one position in SPARSITY.
  static constexpr int SPARSITY = common_factor(STRIDE, DILATION);
  static constexpr int REACHED = modulo(-PADDING, SPARSITY), PAD = ceil_div(PADDING, SPARSITY);
  static constexpr int CELL = STRIDE / SPARSITY, GAP_IN = DILATION / SPARSITY, GAP_OUT = DILATION;
  static constexpr int TAPS = WINDOW, FIRST_TAP = first_tap(CELL, GAP_IN, PAD);
  static constexpr int HALO = TAPS > FIRST_TAP ? (TAPS - 1 - FIRST_TAP) / CELL : 0;
  static constexpr int START_IN = (PAD - FIRST_TAP * GAP_IN) / CELL - HALO * GAP_IN;
  static constexpr int COUNT_OUT = CELLS * CELL;
  static constexpr int COUNT_IN = HALO + (COUNT_OUT - 1 + FIRST_TAP) / CELL + 1;
  // A dilated cell is longer than the stride, so the first ones start before dx does.
  static constexpr int EARLY_CELLS = (CELL - 1) * GAP_IN / CELL, NOWHERE = -(1 << 30);
  int first_in, first_out;

  DEVICE Backward(unsigned tile) {
    const int phase = tile % SPARSITY;
    tile /= SPARSITY;
    const int cell = int(tile / GAP_IN * GAP_IN * CELLS + tile % GAP_IN) - EARLY_CELLS;
    first_out = cell * STRIDE + phase;
    first_in = phase == REACHED ? cell + START_IN : NOWHERE;
  }

  static DEVICE int tap(int in, int out) { return out + FIRST_TAP - (in - HALO) * CELL; }
  static DEVICE int out(int tap, int cell) { return cell * CELL + modulo(tap - FIRST_TAP, CELL); }
  static DEVICE int in(int tap, int cell) {
    return (out(tap, cell) + FIRST_TAP - tap) / CELL + HALO;
  }
};

using Depth = DEPTH;
using Rows = ROWS;
using Columns = COLUMNS;

constexpr int THREADS = 256;  // at most
constexpr int PASSES = GROUP_INS / TERMS;
constexpr int INS = ceil_div(OUTS, GROUP_OUTS) * TERMS;  // the channels that a pass reads

// The source channel, among a pass's, of one term of one of its results.
DEVICE int channel_in(int out, int term) { return out / GROUP_OUTS * TERMS + term; }

// A block is some lanes, each with its own OUTS channels, by some workers, each with its own tiles.
struct Grid {
  int64 lane_count, tile_count;  // of the whole problem
  Radix lanes, workers, lane_blocks, tiles_across, tiles_down, tiles_deep;
};

struct Place {
  Index lane, worker, block;  // `block` counts those with the same lanes
  int first_lane, lanes_used;

  // Neighbouring threads take what is adjacent in memory.
  DEVICE Place(const Grid& grid) : lane(threadIdx.x), worker(threadIdx.x), block(blockIdx.x) {
    if (ADJACENT_COLUMNS) worker = grid.workers.take(lane);
    else lane = grid.lanes.take(worker);
    first_lane = grid.lane_blocks.take(block) * int(grid.lanes.value);
    lanes_used = min(int(grid.lanes.value), int(grid.lane_count) - first_lane);
  }

  DEVICE int first_out() const { return (first_lane + lane) * OUTS; }
  DEVICE int first_in() const { return unsigned(first_out()) / GROUP_OUTS * GROUP_INS; }
};

struct Tile {
  Index sample;
  Columns columns;
  Rows rows;
  Depth depth;

  DEVICE Tile(const Grid& grid, int index)
      : sample(index), columns(grid.tiles_across.take(sample)),
        rows(grid.tiles_down.take(sample)), depth(grid.tiles_deep.take(sample)) {}
};

struct Image {
  int64 depth, height, width;
  int64 sample_stride, channel_stride, depth_stride, row_stride;
};

// A filter's strides. A flipped one has negative strides, and its first tap at `origin`.
struct Filter {
  int64 origin, group_stride, out_stride, in_stride, depth_stride, row_stride, column_stride;

  DEVICE Index row_at(unsigned out, int in, int depth, int row) const {
    return Index(origin) + Index(out / GROUP_OUTS) * Index(group_stride) +
           Index(out % GROUP_OUTS) * Index(out_stride) + in * Index(in_stride) +
           depth * Index(depth_stride) + row * Index(row_stride);
  }
};

// Where a tile's row starts in an image.
struct RowStart {
  Index sample;
  int channel, depth, row, column;
  DEVICE bool is_in(const Image& image) const {
    return within(depth, image.depth) && within(row, image.height);
  }
};

// The element `at` of those that some words hold.
DEVICE Sum unpacked(int8, const unsigned* words, int at) {
  return int8(words[at / 4] >> at % 4 * 8);
}
DEVICE Sum unpacked(int32, const unsigned* words, int at) { return int32(words[at]); }
DEVICE Sum unpacked(float32, const unsigned* words, int at) { return __uint_as_float(words[at]); }
DEVICE Sum unpacked(float64, const unsigned* words, int at) {
  return __longlong_as_double((unsigned long long)words[2 * at + 1] << 32 | words[2 * at]);
}
DEVICE Sum unpacked(bfloat16, const unsigned* words, int at) {
  return __uint_as_float(at % 2 ? words[at / 2] & 0xffff0000u : words[at / 2] << 16);
}
DEVICE Sum unpacked(float16, const unsigned* words, int at) {
  float16 halves[2];
#ifdef __CUDA_ARCH__  // given a shift, the compiler would spend an instruction on it
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0].bits), "=h"(halves[1].bits) : "r"(words[at / 2]));
#else
  halves[0].bits = words[at / 2], halves[1].bits = words[at / 2] >> 16;
#endif
  return widen(halves[at % 2]);
}

// A vector of N elements as whole words, in which narrow elements stay packed in registers.
template <class Element, int N> struct Packed {
  static constexpr int BYTES = sizeof(Element) * N, WORDS = ceil_div(BYTES, 4);
  struct alignas(4 * WORDS) Words { unsigned word[WORDS]; } words;

  DEVICE void load(const Element* from) {
    if (BYTES == 1) words.word[0] = *(const unsigned char*)from;
    else if (BYTES == 2) words.word[0] = *(const unsigned short*)from;
    else words = *(const Words*)from;
  }

  DEVICE Sum operator[](int at) const { return unpacked(Element(), words.word, at); }
};

// CHANNELS channels of COUNT positions of a row, GAP apart. The first position is START, give or
// take whole vectors, which are ACROSS channels or ALONG columns. The column stride is a constant,
// STEP, so that a row needs only one address.
template <class Element, int CHANNELS, int COUNT, int GAP, int START, int ACROSS, int ALONG,
          int64 STEP>
struct Strip {
  static constexpr int SKEW = modulo(START, ALONG), PIECES = ceil_div(SKEW + COUNT, ALONG);
  static constexpr int PARTS = CHANNELS / ACROSS;
  using Values = Sum[COUNT][CHANNELS];
  Packed<Element, ACROSS * ALONG> vectors[PIECES][PARTS];

  // Calls `visit(piece, part, address)` for each vector that is inside the image.
  template <class Pointer, class Visit>
  static DEVICE void each(Pointer data, const Image& image, RowStart start, Visit visit) {
    const Index channel_stride = ACROSS > 1 ? 1 : image.channel_stride;
    const int first_column = start.column - SKEW;
    data += start.sample * Index(image.sample_stride) + start.channel * channel_stride +
            start.depth * Index(image.depth_stride) + start.row * Index(image.row_stride) +
            first_column * Index(STEP);
    const bool has_row = start.is_in(image);
    UNROLLED(piece, PIECES) UNROLLED(part, PARTS) {
      const int column = piece * ALONG * GAP;
      if (has_row & within(first_column + column, image.width))
        visit(piece, part, data + part * ACROSS * channel_stride + column * STEP);
    }
  }

  // What is outside the image is zero.
  DEVICE void load(const Element* data, const Image& image, RowStart start) {
    *this = {};
    each(data, image, start, [&](int piece, int part, const Element* at) {
      vectors[piece][part].load(at);
    });
  }

  DEVICE void unpack(Values& values) const {
    UNROLLED(position, COUNT) UNROLLED(channel, CHANNELS) {
      const int at = SKEW + position;
      const auto& vector = vectors[at / ALONG][channel / ACROSS];
      values[position][channel] = vector[at % ALONG + channel % ACROSS];
    }
  }

  static DEVICE void store(const Element (&elements)[COUNT][CHANNELS], Element* data,
                           const Image& image, RowStart start) {
    each(data, image, start, [&](int piece, int part, Element* at) {
      Lanes<Element, ACROSS * ALONG> vector;
      UNROLLED(i, ACROSS * ALONG)
        vector.lane[i] = elements[piece * ALONG + i % ALONG][part * ACROSS + i % ACROSS];
      vector.at(at, 0) = vector;
    });
  }
};

using SourceRow =
    Strip<T, INS, Columns::COUNT_IN, Columns::GAP_IN, Columns::START_IN, SOURCE_ACCESS>;
using ResultRow = Strip<RESULT, OUTS, Columns::COUNT_OUT, Columns::GAP_OUT, 0, RESULT_ACCESS>;

// A tile's source rows in turn, each loaded AHEAD turns early to hide the memory's latency.
struct SourceRows {
  static constexpr int COUNT = Depth::COUNT_IN * Rows::COUNT_IN;
  static constexpr int AHEAD = ROWS_AHEAD < COUNT ? ROWS_AHEAD : COUNT;
  const T* data;
  const Image& image;
  const RowStart first;
  SourceRow queue[AHEAD];

  DEVICE SourceRows(const T* data, const Image& image, const Tile& tile, int channel)
      : data(data), image(image), first{tile.sample, channel, tile.depth.first_in,
                                        tile.rows.first_in, tile.columns.first_in} {
    UNROLLED(row, AHEAD) load(queue[row], 0, row);
  }

  DEVICE void load(SourceRow& to, int pass, unsigned row) const {
    RowStart start = first;
    start.channel += pass * TERMS;
    start.depth += int(row / Rows::COUNT_IN) * Depth::GAP_IN;
    start.row += int(row % Rows::COUNT_IN) * Rows::GAP_IN;
    to.load(data, image, start);
  }

  // Gives the next row, which must be `row` of `pass`.
  DEVICE void take(SourceRow::Values& values, int row, int pass = 0, int passes = 1) {
    queue[0].unpack(values);
    UNROLLED(at, AHEAD - 1) queue[at] = queue[at + 1];
    const int next = row + AHEAD, wraps = next >= COUNT;
    if (!wraps || pass + 1 < passes) load(queue[AHEAD - 1], pass + wraps, next - wraps * COUNT);
  }
};

constexpr int RESULT_ROWS = Depth::COUNT_OUT * Rows::COUNT_OUT;

DEVICE RowStart result_row(const Tile& tile, int channel, int row) {
  return {tile.sample, channel, tile.depth.first_out + row / Rows::COUNT_OUT * Depth::GAP_OUT,
          tile.rows.first_out + row % Rows::COUNT_OUT * Rows::GAP_OUT, tile.columns.first_out};
}
