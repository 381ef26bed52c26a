// Hopper's warpgroup products, in which four warps multiply matrices that lie in shared memory.
// Macros: WGMMA adds the product of 64 rows and TILE_COLUMNS columns, 16 deep, and WGMMA_OF_PAIRS
// takes the rows from registers. The matrices have DEPTH columns, which are swizzled as the copy engine does it.

constexpr int ROW_BYTES = DEPTH * sizeof(T);

// Two adjacent elements in one register.
DEVICE float half_of(unsigned pair, int which) { return widen(T{(unsigned short)(pair >> 16 * which)}); }

DEVICE unsigned pair_of(float16, float first, float second) {
  unsigned pair;
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  return pair;
}
DEVICE unsigned pair_of(bfloat16, float first, float second) {
  unsigned pair;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  return pair;
}

// Where the copy engine puts a piece, in an aligned box whose rows have so many BYTES.
template <int BYTES> DEVICE unsigned swizzled(unsigned address) { return address ^ (address >> 3 & BYTES - 16); }

// A warp moves 16 by 16 elements. Lane i names piece i / 16 of row i % 16.
DEVICE void load_pairs(unsigned (&pairs)[4], unsigned from) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3]) : "r"(from) : "memory");
}
DEVICE void store_pairs(const unsigned (&pairs)[4], unsigned to) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%4], {%0, %1, %2, %3};"
               :: "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]), "r"(to) : "memory");
}

using Fragments = unsigned[DEPTH / 16][4];  // a warp's 16 rows of x, in registers

// Describes a matrix to the tensor cores. Each eight rows are adjacent, and `pitch` rows from the
// next eight. The swizzle depends on addresses alone, so a matrix may start at any row.
DEVICE int64 matrix_at(unsigned address, int pitch = 8) {
  constexpr int64 SWIZZLE = ROW_BYTES == 128 ? 1 : ROW_BYTES == 64 ? 2 : 3;
  return SWIZZLE << 62 | int64(pitch * ROW_BYTES / 16) << 32 | 1 << 16 | (address & 0x3ffff) / 16;
}

// A warp's part of a product: 16 rows of each slab of 64.
template <int SLABS> struct Sums {
  float sums[SLABS][TILE_COLUMNS / 2];  // for each eight columns, a product as in `multiply_add`

  // Each row starts as the first `count` of `values`, and then zeros.
  DEVICE Sums(const T* values, int count) {
    const int column = lane() % 4 * 2;
    unsigned pairs[TILE_COLUMNS / 8];
    UNROLLED (int i = 0; i < TILE_COLUMNS / 8; ++i)
      pairs[i] = 8 * i < count ? *(const unsigned*)(values + column + 8 * i) : 0;
    UNROLLED (int slab = 0; slab < SLABS; ++slab)
      UNROLLED (int i = 0; i < TILE_COLUMNS / 2; ++i) sums[slab][i] = half_of(pairs[i / 4], i % 2);
    pin();
  }

  // Adds a product for each tap of a window. x is an image that is WIDTH rows wide, of which eight
  // count, and w has a matrix for each tap. One tap and a WIDTH of 8 make a plain product.
  template <int DOWN, int ACROSS, int WIDTH> DEVICE void start_products(unsigned x, unsigned w) {
    constexpr int PIECES = DEPTH / PIECE;
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
    const int64 rows = matrix_at(x, WIDTH), columns = matrix_at(w);
    UNROLLED (int tap = 0; tap < DOWN * ACROSS; ++tap)
      UNROLLED (int piece = 0; piece < PIECES; piece += 2)
        UNROLLED (int slab = 0; slab < SLABS; ++slab) {
          const int row = (8 * slab + tap / ACROSS) * WIDTH + tap % ACROSS;
          WGMMA(sums[slab], rows + (row * PIECES + piece), columns + (tap * TILE_COLUMNS * PIECES + piece));
        }
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
  }

  DEVICE void start_products(Fragments (&xs)[SLABS], unsigned w) {
    UNROLLED (int i = 0; i < SLABS * DEPTH / 4; ++i)  // they must be finished before the fence
      asm volatile("" : "+r"(xs[i % SLABS][i / SLABS / 4][i / SLABS % 4]) :: "memory");
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
    UNROLLED (int part = 0; part < DEPTH / 16; ++part)
      UNROLLED (int slab = 0; slab < SLABS; ++slab)
        WGMMA_OF_PAIRS(sums[slab], xs[slab][part], matrix_at(w) + 2 * part);
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
  }

  template <int PENDING> DEVICE void wait_for_products() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(PENDING) : "memory");
    if (PENDING == 0) pin();
  }

 private:
  // Keeps the compiler from moving uses of the sums into the time when the tensor cores own them.
  DEVICE void pin() {
    UNROLLED (int slab = 0; slab < SLABS; ++slab)
      UNROLLED (int i = 0; i < TILE_COLUMNS / 2; ++i) asm volatile("" : "+f"(sums[slab][i]) :: "memory");
  }
};
