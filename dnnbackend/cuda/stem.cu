// Convolution of an image of up to four channels, on tensor cores.
// Macros: T is the 16-bit element type, and PTX_TYPE its name in PTX. CHANNELS, FILTERS, WINDOW_H,
// WINDOW_W, STRIDE_H and STRIDE_W give a block's filters, and BIAS, SIDE_INPUT, ACTIVATION and
// ACCUMULATE the options. CHANNELS_ADJOIN is about both x and w. One of FORWARD, BACKWARD_DATA and
// BACKWARD_FILTER is defined. A block has WARPS warps, and each takes ROWS_PER_WARP rows of a tile.
// BLOCKS_PER_MULTIPROCESSOR blocks run at once on a multiprocessor.
//
// A "product" is one mma instruction, and its "depth" is the K axis. A "tap" is one position in
// the filter's window. Filters are padded with zeros to whole products. That padding is never
// multiplied by image data, so it cannot spread a NaN.

constexpr int THREADS = 32 * WARPS, TAPS = WINDOW_H * WINDOW_W;
constexpr int TILE_W = 16, TILE_H = WARPS * ROWS_PER_WARP;  // a block's part of y
constexpr int PATCH_W = (TILE_W - 1) * STRIDE_W + WINDOW_W;  // and the part of x under it
constexpr int PATCH_H = (TILE_H - 1) * STRIDE_H + WINDOW_H;

struct Strides {
  int64 outer, channel, row, column;

  DEVICE Index operator()(Index n, Index c, Index h, Index w) const {
    return n * Index(outer) + c * Index(channel) + h * Index(row) + w * Index(column);
  }
};

// x, w and y stand for their gradients too. y is in aligned vectors, and the side input is like it.
struct Arguments {
  int64 filters, batch, x_height, x_width, y_height, y_width, pad_top, pad_left;
  Strides x_strides, w_strides, y_strides;
  ActivationParameters activation;
  int64 shares;  // how many blocks sum a filter's gradient
  T *x, *w, *y, *bias, *side_input;
  float* partial;  // [shares][FILTERS][TAPS * CHANNELS]
  double conv_scale, side_scale;

  DEVICE bool in_x(Index h, Index w) const {
    return 0 <= h && h < Index(x_height) && 0 <= w && w < Index(x_width);
  }
  DEVICE bool in_y(Index h, Index w) const {
    return 0 <= h && h < Index(y_height) && 0 <= w && w < Index(y_width);
  }
  DEVICE Index y_offset(Index n, Index h, Index w) const { return y_strides(n, 0, h, w); }
  DEVICE T& weight(int filter, int channel, int tap) const {
    return w[w_strides(filter, channel, tap / WINDOW_W, tap % WINDOW_W)];
  }
};

// One of the `height` x TILE_W pieces that cover a batch of images.
struct Tile { Index n, top, left; };

struct Tiling {
  Index height, down, across, count;

  DEVICE Tiling(Index batch, Index rows, Index columns, Index height)
      : height(height), down((rows + height - 1) / height), across((columns + TILE_W - 1) / TILE_W),
        count(batch * down * across) {}
  DEVICE Tile operator[](Index at) const {
    return {at / across / down, at / across % down * height, at % across * TILE_W};
  }
};

#define UNROLLED _Pragma("unroll") for

// One mma: the warp adds the product of a 16 x 16 and a 16 x 8 matrix to `sums`. Each thread
// supplies rows group() and group() + 8 of the first, and column group() of the second, at the four
// depths that belong to its member(). It gets those rows' sums for columns 2 * member() and
// 2 * member() + 1.
DEVICE int group() { return threadIdx.x % 32 / 4; }
DEVICE int member() { return threadIdx.x % 4; }
DEVICE void multiply_add(float (&sums)[4], uint2 upper, uint2 lower, uint2 column) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32." PTX_TYPE "." PTX_TYPE ".f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(upper.x), "r"(lower.x), "r"(upper.y), "r"(lower.y), "r"(column.x), "r"(column.y));
}

// Packs four elements into two registers: element(i) for each i < count, then zeros.
template <class Element> DEVICE uint2 four(int count, Element element) {
  unsigned bits[4];
  UNROLLED (int i = 0; i < 4; ++i) bits[i] = i < count ? element(i).bits : 0;
  return {bits[0] | bits[1] << 16, bits[2] | bits[3] << 16};
}

// Fills an array in shared memory. A thread issues all its loads before it waits for the first.
template <class Item, int COUNT, class Load> DEVICE void stage(Item (&items)[COUNT], Load load) {
  constexpr int EACH = (COUNT + THREADS - 1) / THREADS;
  Item loaded[EACH];
  UNROLLED (int i = 0; i < EACH; ++i) loaded[i] = load(min(i * THREADS + threadIdx.x, COUNT - 1));
  UNROLLED (int i = 0; i < EACH; ++i)
    if (i * THREADS + threadIdx.x < COUNT) items[i * THREADS + threadIdx.x] = loaded[i];
}

// The channels of COUNT pixels or taps, on their way to shared memory. Nothing waits until `store`.
template <int COUNT> struct InFlight {
  static constexpr int EACH = (COUNT + THREADS - 1) / THREADS;
  T channels[EACH][CHANNELS];

  static DEVICE unsigned item(int i) { return i * THREADS + threadIdx.x; }
  static DEVICE bool has(int i) { return (i + 1) * THREADS <= COUNT || item(i) < COUNT; }

  DEVICE void load(int i, const T* first, Index stride, bool exists) {
    UNROLLED (int c = 0; c < CHANNELS; ++c) channels[i][c] = has(i) && exists ? first[c * (CHANNELS_ADJOIN ? 1 : stride)] : T{};
  }
  template <class Put> DEVICE void store(Put put) const {
    UNROLLED (int i = 0; i < EACH; ++i)
      if (has(i)) put(item(i), four(CHANNELS, [&](int c) { return channels[i][c]; }));
  }
};

struct Patch : InFlight<PATCH_H * PATCH_W> {
  DEVICE Patch(const Arguments& a, Tile tile) {
    const Index top = tile.top * STRIDE_H - Index(a.pad_top), left = tile.left * STRIDE_W - Index(a.pad_left);
    UNROLLED (int i = 0; i < EACH; ++i) {
      const Index h = top + int(item(i) / PATCH_W), w = left + int(item(i) % PATCH_W);
      load(i, a.x + a.x_strides(tile.n, 0, h, w), a.x_strides.channel, a.in_x(h, w));
    }
  }
  DEVICE void store(uint2* to) const { InFlight::store([&](int at, uint2 pixel) { to[at] = pixel; }); }
};

// The index in the patch that a tap reads for the tile's pixel (row, column).
DEVICE int patch_index(int row, int column, int tap) {
  return (row * STRIDE_H + tap / WINDOW_W) * PATCH_W + column * STRIDE_W + tap % WINDOW_W;
}

#ifdef FORWARD
// The products' rows are filters, their columns pixels, and each member's depths are one tap. The
// rows are in an order that gives each lane a RUN of adjacent filters, in each BUNCH of them.
constexpr int STEPS = (TAPS + 3) / 4, DOWN = FILTERS / 16;
constexpr int BUNCH = FILTERS % 64 == 0 ? 64 : FILTERS % 32 == 0 ? 32 : 16, RUN = BUNCH / 8;
using Run = Lanes<T, RUN>;
using Filters = uint4[STEPS][32 * DOWN + 4];  // each lane's registers, padded against bank conflicts

DEVICE void stage_filters(const Arguments& a, int first, Filters& filters) {
  InFlight<FILTERS * STEPS * 4> taps;  // adjacent threads load adjacent ones
  UNROLLED (int i = 0; i < taps.EACH; ++i) {
    const int filter = first + taps.item(i) / (STEPS * 4), tap = taps.item(i) % (STEPS * 4);
    taps.load(i, &a.weight(filter, 0, tap), a.w_strides.channel, tap < TAPS && filter < int(a.filters));
  }
  taps.store([&](unsigned at, uint2 channels) {
    const unsigned filter = at / (STEPS * 4), tap = at % (STEPS * 4);
    const int product = (filter / BUNCH * RUN + filter % RUN) / 2, lane = filter % BUNCH / RUN * 4 + tap % 4;
    unsigned* registers = (unsigned*)&filters[tap / 4][32 * product + lane] + filter % 2;
    registers[0] = channels.x, registers[2] = channels.y;
  });
}

// The epilogue: stores a run of results for the first or second of a lane's two pixels.
DEVICE void finish(const Arguments& a, Index offset, Run bias, const float (*sums)[4], int pixel) {
  const Activation activation(Activation::ACTIVATION, a.activation);
  const Run side = SIDE_INPUT ? Run::at(a.side_input, offset) : Run{};
  Run y;
  UNROLLED (int i = 0; i < RUN; ++i) {
    Real total = Real(a.conv_scale) * sums[i / 2][i % 2 * 2 + pixel];
    if (BIAS) total += bias[i];
    if (SIDE_INPUT) total += Real(a.side_scale) * side[i];
    y.set(i, activation(total));
  }
  Run::at(a.y, offset) = y;
}

// A block keeps its filters, and loads the next tile's patch while it works on this one.
KERNEL __launch_bounds__(THREADS, BLOCKS_PER_MULTIPROCESSOR) forward(Arguments a) {
  __shared__ uint2 patch[PATCH_H * PATCH_W];
  __shared__ Filters filters;
  const Tiling tiling(a.batch, a.y_height, a.y_width, TILE_H);
  const int parts = (int(a.filters) + FILTERS - 1) / FILTERS, first_filter = blockIdx.x % parts * FILTERS;
  const int first_row = threadIdx.x / 32 * ROWS_PER_WARP, my_filter = first_filter + RUN * group();
  const Index first_tile = blockIdx.x / parts, tile_step = gridDim.x / parts;
  Tile next = tiling[first_tile];
  Patch coming(a, next);
  Run biases[FILTERS / BUNCH] = {};
  UNROLLED (int i = 0; i < FILTERS / BUNCH; ++i)
    if (const int filter = my_filter + BUNCH * i; BIAS && filter < int(a.filters))
      biases[i] = Run::at(a.bias, filter);
  stage_filters(a, first_filter, filters);
#pragma unroll 1
  for (Index at = first_tile; at < tiling.count; at += tile_step) {
    const Tile tile = next;
    coming.store(patch);
    __syncthreads();
    if (at + tile_step < tiling.count) coming = Patch(a, next = tiling[at + tile_step]);
    float sums[ROWS_PER_WARP][2][DOWN][4] = {};
    UNROLLED (int step = 0; step < STEPS; ++step) {
      const int tap = 4 * step + member();
      uint2 pixels[ROWS_PER_WARP][2] = {};
      UNROLLED (int row = 0; row < ROWS_PER_WARP; ++row)
        UNROLLED (int half = 0; half < 2; ++half)
          if (4 * step + 3 < TAPS || tap < TAPS)
            pixels[row][half] = patch[patch_index(first_row + row, group() + 8 * half, tap)];
      UNROLLED (int i = 0; i < DOWN; ++i) {
        const uint4 w = filters[step][32 * i + threadIdx.x % 32];
        UNROLLED (int row = 0; row < ROWS_PER_WARP; ++row)
          UNROLLED (int half = 0; half < 2; ++half)
            multiply_add(sums[row][half][i], {w.x, w.z}, {w.y, w.w}, pixels[row][half]);
      }
    }
    __syncthreads();
    UNROLLED (int row = 0; row < ROWS_PER_WARP; ++row)
      UNROLLED (int pixel = 0; pixel < 4; ++pixel) {
        const Index h = tile.top + first_row + row, w = tile.left + pixel / 2 * 8 + 2 * member() + pixel % 2;
        UNROLLED (int i = 0; i < FILTERS / BUNCH; ++i)
          if (const int filter = my_filter + BUNCH * i; a.in_y(h, w) && filter < int(a.filters))
            finish(a, a.y_offset(tile.n, h, w) + filter, biases[i], sums[row][pixel / 2] + i * RUN / 2, pixel % 2);
      }
  }
}
#endif

#ifdef BACKWARD_DATA
// The padded x is divided into cells of STRIDE_H x STRIDE_W pixels, so each tap maps to one pixel
// of a cell. The products' rows are cells, their columns channels, and their depths filters.
KERNEL __launch_bounds__(THREADS, BLOCKS_PER_MULTIPROCESSOR) backward_data(Arguments a) {
  constexpr int VECTORS = FILTERS / 8;
  __shared__ uint4 filters[TAPS * CHANNELS * VECTORS];
  stage(filters, [&](int at) {
    const int first = at / (4 * CHANNELS) % (VECTORS / 4) * 32 + at % 4 * 8;
    const int c = at / 4 % CHANNELS, tap = at / (CHANNELS * VECTORS);
    const uint2 low = four(4, [&](int i) { return a.weight(first + i, c, tap); });
    const uint2 high = four(4, [&](int i) { return a.weight(first + 4 + i, c, tap); });
    return uint4{low.x, low.y, high.x, high.y};
  });
  __syncthreads();
  const Tiling tiling(a.batch, (a.pad_top + a.x_height + STRIDE_H - 1) / STRIDE_H,
                      (a.pad_left + a.x_width + STRIDE_W - 1) / STRIDE_W, 1);
  const int channel = min(group(), CHANNELS - 1);  // the other columns are not stored
  for (Index at = first_item() / 32; at < tiling.count; at += item_step() / 32) {
    const Tile tile = tiling[at];
    float sums[STRIDE_H][STRIDE_W][4] = {};
    UNROLLED (int up = 0; up * STRIDE_H < WINDOW_H; ++up)
      UNROLLED (int back = 0; back * STRIDE_W < WINDOW_W; ++back)
        UNROLLED (int first = 0; first < FILTERS; first += 32) {
          uint4 dy[2] = {};
          UNROLLED (int half = 0; half < 2; ++half) {
            const Index h = tile.top - up, w = tile.left + group() + 8 * half - back;
            if (a.in_y(h, w))
              dy[half] = ((uint4*)(a.y + a.y_offset(tile.n, h, w) + first))[member()];
          }
          UNROLLED (int r = up * STRIDE_H; r < min(up * STRIDE_H + STRIDE_H, WINDOW_H); ++r)
            UNROLLED (int s = back * STRIDE_W; s < min(back * STRIDE_W + STRIDE_W, WINDOW_W); ++s) {
              const int place = (r * WINDOW_W + s) * (VECTORS / 4) + first / 32;
              const uint4 w = filters[(place * CHANNELS + channel) * 4 + member()];
              auto& sum = sums[r % STRIDE_H][s % STRIDE_W];
              multiply_add(sum, {dy[0].x, dy[0].y}, {dy[1].x, dy[1].y}, {w.x, w.y});
              multiply_add(sum, {dy[0].z, dy[0].w}, {dy[1].z, dy[1].w}, {w.z, w.w});
            }
        }
    UNROLLED (int r = 0; r < STRIDE_H; ++r)
      UNROLLED (int s = 0; s < STRIDE_W; ++s)
        UNROLLED (int i = 0; i < 4; ++i) {
          const Index h = tile.top * STRIDE_H + r - Index(a.pad_top), c = 2 * member() + i % 2;
          const Index w = (tile.left + group() + i / 2 * 8) * STRIDE_W + s - Index(a.pad_left);
          if (c < CHANNELS && a.in_x(h, w))
            narrow(a.x[a.x_strides(tile.n, c, h, w)], sums[r][s][i]);
        }
  }
}
#endif

#ifdef BACKWARD_FILTER
constexpr int WEIGHTS = TAPS * CHANNELS;  // of one filter

// Each block sums its tiles' share of the gradient. The products' rows are filters, their columns
// a filter's weights, and their depths the pixels in one of a tile's rows.
KERNEL __launch_bounds__(THREADS, BLOCKS_PER_MULTIPROCESSOR) backward_filter(Arguments a) {
  constexpr int ACROSS = (WEIGHTS + 8 * WARPS - 1) / (8 * WARPS), DOWN = FILTERS / 16;
  constexpr int VECTORS = FILTERS / 8 + 1;  // padded by one to avoid bank conflicts
  __shared__ uint2 patch[PATCH_H * PATCH_W];
  __shared__ uint4 dy[TILE_H * TILE_W * VECTORS];
  const int lane = threadIdx.x % 32, first_weight = threadIdx.x / 32 * ACROSS * 8;
  const Tiling tiling(a.batch, a.y_height, a.y_width, TILE_H);
  float sums[DOWN][ACROSS][4] = {};
  for (Index at = blockIdx.x; at < tiling.count; at += gridDim.x) {
    const Tile tile = tiling[at];
    Patch(a, tile).store(patch);
    stage(dy, [&](int i) {
      const Index h = tile.top + i / VECTORS / TILE_W, w = tile.left + i / VECTORS % TILE_W;
      const bool exists = a.in_y(h, w) && i % VECTORS < VECTORS - 1;
      return exists ? ((uint4*)(a.y + a.y_offset(tile.n, h, w)))[i % VECTORS] : uint4{};
    });
    __syncthreads();
    const int rows = min(Index(TILE_H), Index(a.y_height) - tile.top);
    const int columns = min(Index(TILE_W), Index(a.y_width) - tile.left);
    for (int row = 0; row < rows && first_weight < WEIGHTS; ++row) {
      uint2 x[ACROSS];
      UNROLLED (int j = 0; j < ACROSS; ++j) {
        const int weight = min(first_weight + 8 * j + group(), WEIGHTS - 1);
        x[j] = four(4, [&](int i) {
          const int column = 2 * member() + i % 2 + i / 2 * 8;
          const T* pixel = (T*)&patch[patch_index(row, column, weight / CHANNELS)];
          return column < columns ? pixel[weight % CHANNELS] : T{};
        });
      }
      UNROLLED (int i = 0; i < DOWN; ++i) {
        const int pixel = row * TILE_W + lane / 16 * 8 + lane % 8;
        uint2 upper, lower;
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(upper.x), "=r"(lower.x), "=r"(upper.y), "=r"(lower.y)
                     : "l"(&dy[pixel * VECTORS + 2 * i + lane / 8 % 2])
                     : "memory");
        UNROLLED (int j = 0; j < ACROSS; ++j) multiply_add(sums[i][j], upper, lower, x[j]);
      }
    }
    __syncthreads();
  }
  UNROLLED (int i = 0; i < DOWN; ++i)
    UNROLLED (int j = 0; j < ACROSS; ++j)
      UNROLLED (int k = 0; k < 4; ++k) {
        const int filter = 16 * i + group() + k / 2 * 8;
        const int weight = first_weight + 8 * j + 2 * member() + k % 2;
        if (weight < WEIGHTS)
          a.partial[(blockIdx.x * FILTERS + filter) * WEIGHTS + weight] = sums[i][j][k];
      }
}

// Each block adds up the partial sums of 32 weights, in a fixed order.
KERNEL add_shares(Arguments a) {
  __shared__ float sums[THREADS];
  const int at = blockIdx.x * 32 + threadIdx.x % 32;
  float sum = 0;
#pragma unroll 16
  for (int share = threadIdx.x / 32; share < int(a.shares); share += WARPS)
    sum += a.partial[share * FILTERS * WEIGHTS + at];
  sums[threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.x >= 32) return;
  for (int warp = 1; warp < WARPS; ++warp) sum += sums[32 * warp + threadIdx.x];
  T& dw = a.weight(at / WEIGHTS, at % CHANNELS, at % WEIGHTS / CHANNELS);
  narrow(dw, ACCUMULATE ? widen(dw) + sum : sum);
}
#endif
