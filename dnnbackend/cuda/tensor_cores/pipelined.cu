// y = activation(x w' + bias + side_input) on Hopper, where a row of x may be a window of an image.
//
// A block stays on its multiprocessor, and works through tiles of y. One thread, the producer, has
// the copy engine fill a ring of stages with DEPTH columns of x and of w each. The TEAMS take the
// tiles in turn, so one multiplies while the others run their epilogues. A team has MEMBERS
// warpgroups, each with some of the tile's rows. pipelined_tiles.cu explains the other macros.

#define ROLLED _Pragma("unroll 1") for

struct Ring {
  int stages, stage = 0, parity = 0;

  DEVICE void next() { if (++stage == stages) stage = 0, parity ^= 1; }
  DEVICE void skip(int steps) {
    ROLLED (stage += steps; stage >= stages; stage -= stages) parity ^= 1;
  }
};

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
    sums.start_products<TAPS_DOWN, TAPS_ACROSS, PATCH_WIDTH>(x + my_eights * PATCH_WIDTH * ROW_BYTES, w,
                                                             when_earlier_end);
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
