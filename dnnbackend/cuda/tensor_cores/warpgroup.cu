// Hopper's warpgroup products, in which four warps multiply matrices that lie in shared memory.
// Macros: WGMMA adds the product of 64 rows and TILE_COLUMNS columns, 16 deep, and WGMMA_OF_PAIRS
// takes the rows from registers. The matrices have DEPTH columns, which are swizzled as the copy engine does it.

constexpr int ROW_BYTES = DEPTH * sizeof(T);

// Two adjacent elements in one register.
DEVICE float half_of(unsigned pair, int which) { return widen(T{(unsigned short)(pair >> 16 * which)}); }

DEVICE unsigned pair_of(float16, float first, float second, bool with_relu = false) {
  unsigned pair;
  if (with_relu) asm("cvt.rn.relu.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  else asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  return pair;
}
DEVICE unsigned pair_of(bfloat16, float first, float second, bool with_relu = false) {
  unsigned pair;
  if (with_relu) asm("cvt.rn.relu.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  else asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  return pair;
}

// GELU would take longer than a shallow product, so float16's small range gets a shorter formula.
// It is a minimax fit of the tail's logarithm. Its error is a 200th of the result's rounding.
DEVICE float activated(float16, const Activation& activation, float x) {
  if (activation.mode != Activation::GELU) return activation(x);
  const float size = fabsf(x);
  float fit = -1.16730189e-6f;
  fit = fit * size + 5.13937201e-5f;
  fit = fit * size - 8.69974792e-4f;
  fit = fit * size + 8.33241989e-3f;
  fit = fit * size - 0.0537040325f;
  fit = fit * size - 0.458637914f;
  fit = fit * size - 1.15120836f;
  const float tail = special::power_of_two(fit * size - 0.999996937f);
  return x * (x > 0 ? 1 - tail : tail);
}
DEVICE float activated(bfloat16, const Activation& activation, float x) { return activation(x); }

DEVICE unsigned activated_pair(const Activation& activation, float first, float second) {
  if (activation.mode == Activation::RELU) return pair_of(T{}, first, second, true);  // it keeps NaN
  return pair_of(T{}, activated(T{}, activation, first), activated(T{}, activation, second));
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

// Describes a matrix to the tensor cores. Each eight rows are adjacent, and `pitch` rows from the
// next eight. The swizzle depends on addresses alone, so a matrix may start at any row.
DEVICE int64 matrix_at(unsigned address, int pitch = 8) {
  constexpr int64 SWIZZLE = ROW_BYTES == 128 ? 1 : ROW_BYTES == 64 ? 2 : 3;
  return SWIZZLE << 62 | int64(pitch * ROW_BYTES / 16) << 32 | 1 << 16 | (address & 0x3ffff) / 16;
}

// A warp's part of a product: 16 rows of each slab of 64.
template <int SLABS> struct Sums {
  float sums[SLABS][TILE_COLUMNS / 2];  // for each eight columns, a product as in `multiply_add`

  // Each row starts as `values`, of which there are `count`.
  DEVICE Sums(const T* values, int count) {
    const int column = lane() % 4 * 2;
    unsigned pairs[TILE_COLUMNS / 8];
    UNROLLED (int i = 0; i < TILE_COLUMNS / 8; ++i)
      pairs[i] = column + 8 * i < count ? *(const unsigned*)(values + column + 8 * i) : 0;
    UNROLLED (int slab = 0; slab < SLABS; ++slab)
      UNROLLED (int i = 0; i < TILE_COLUMNS / 2; ++i) sums[slab][i] = half_of(pairs[i / 4], i % 2);
    pin();
  }

  // Adds a product for each tap of a window. x is an image that is WIDTH rows wide, of which eight
  // count, and w has a matrix for each tap. One tap and a WIDTH of 8 make a plain product.
  // Issuing them takes nearly as long as running them, so `when_earlier_end` is called on the way.
  template <int DOWN, int ACROSS, int WIDTH, class Call>
  DEVICE void start_products(unsigned x, unsigned w, Call when_earlier_end) {
    constexpr int PIECES = DEPTH / PIECE, TAPS = DOWN * ACROSS, PARTS = TAPS * DEPTH / 16;
    constexpr int FIRST_GROUP = TAPS > 1 ? 2 : PARTS;
    const int64 rows = matrix_at(x, WIDTH), columns = matrix_at(w);
    UNROLLED (int part = 0; part < PARTS; ++part) {
      const int tap = 2 * part / PIECES, piece = 2 * part % PIECES;
      if (part == 0 || part == FIRST_GROUP) start_group();
      UNROLLED (int slab = 0; slab < SLABS; ++slab) {
        const int row = (8 * slab + tap / ACROSS) * WIDTH + tap % ACROSS;
        WGMMA(sums[slab], rows + (row * PIECES + piece), columns + (tap * TILE_COLUMNS * PIECES + piece));
      }
      if (part + 1 == FIRST_GROUP) end_group(), wait_for_products<1>(), when_earlier_end();
    }
    if (PARTS > FIRST_GROUP) end_group();
  }

  // Adds one part, 16 deep, of the product of w and an x that is in registers.
  DEVICE void start_part(unsigned (&xs)[SLABS][4], unsigned w, int part) {
    UNROLLED (int i = 0; i < 4 * SLABS; ++i) asm volatile("" : "+r"(xs[i / 4][i % 4]) :: "memory");
    start_group();
    UNROLLED (int slab = 0; slab < SLABS; ++slab) WGMMA_OF_PAIRS(sums[slab], xs[slab], matrix_at(w) + 2 * part);
    end_group();
  }

  template <int PENDING> DEVICE void wait_for_products() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(PENDING) : "memory");
    if (PENDING == 0) pin();
  }

 private:
  static DEVICE void start_group() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
  static DEVICE void end_group() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

  // Keeps the compiler from moving uses of the sums into the time when the tensor cores own them.
  DEVICE void pin() {
    UNROLLED (int slab = 0; slab < SLABS; ++slab)
      UNROLLED (int i = 0; i < TILE_COLUMNS / 2; ++i) asm volatile("" : "+f"(sums[slab][i]) :: "memory");
  }
};
