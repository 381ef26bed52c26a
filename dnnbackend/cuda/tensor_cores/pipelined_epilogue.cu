// The three ways in which a warp of pipelined.cu turns its sums into results.
// `start` comes before a tile's products, and `finish` after them.

#if !Y_IN_PIECES
// A lane stores its results one by one. There is no side input.
struct Epilogue {
  const Arguments& a;
  const int my_row;

  DEVICE Epilogue(const Arguments& a, const Shared&, int warp) : a(a), my_row(row_of(warp) + lane() / 4) {}

  DEVICE void start(Tile) const {}

  DEVICE void finish(Tile tile, Sums<SLABS>& sums) const {
    const Activation activation(Activation::ACTIVATION, a.activation);
    UNROLLED (int slab = 0; slab < SLABS; ++slab)
      UNROLLED (int i = 0; i < TILE_COLUMNS / 2; ++i) {
        const int row = tile.row_in_y(a, my_row + 64 * slab + i / 2 % 2 * 8);
        const int column = tile.column + i / 4 * 8 + lane() % 4 * 2 + i % 2;
        if (row >= 0 && column < int(a.columns))
          narrow(a.y[row * int(a.y_pitch) + column * int(a.y_step)], activation(sums.sums[slab][i]));
      }
  }
};
#elif SPLITS == 1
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
