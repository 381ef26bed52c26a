// Attention's forward pass over short sequences. It follows instructions.cu.
//
// A warp takes 16 queries, and CHUNK keys at a time. A block has QUERY_WARPS such sets of queries,
// and KEY_WARPS warps share the keys of each, so that a small batch still has many warps.
// Macros, apart from those: FEATURES and VALUES are the widths of q and v. BUFFERS is 1 if one stage
// holds every key, and else 2. CAUSAL and MASKED are flags, and MASK is the mask's type.

struct Strides {
  int64 sample, head, row;
  DEVICE Index at(int n, int h) const { return n * Index(sample) + h * Index(head); }
};

struct Arguments {
  Radix tiles, heads, heads_per_key;
  int64 queries, keys;
  Strides q_strides, k_strides, v_strides, y_strides, mask_strides;
  int64 mask_step;
  double scale;  // for powers of two
  void* scratch;
  const T *q, *k, *v;
#if MASKED
  const MASK* mask;
#endif
  T* y;
};

constexpr int THREADS = 32 * QUERY_WARPS * KEY_WARPS, STAGE = KEY_WARPS * CHUNK;
constexpr int DEEP = (FEATURES + 15) / 16, WIDE = (VALUES + 15) / 16;  // in products

// Some keys' rows, padded with zeros to whole products. An odd pitch avoids bank conflicts.
template <int WIDTH> struct Rows {
  static constexpr int PIECES = (WIDTH + 15) / 16 * 2;
  Piece pieces[STAGE][PIECES + 1];

  DEVICE void start_loading(const T* data, Index stride, int first, int end) {
    UNROLLED (int round = 0; round * THREADS < STAGE * PIECES; ++round) {
      const unsigned at = round * THREADS + threadIdx.x, row = at / PIECES, piece = at % PIECES;
      const bool exists = first + int(row) < end && piece * PIECE < WIDTH;
      const T* from = exists ? data + Index(first + row) * stride + piece * PIECE : data;
      if (row < STAGE) start_copy<false>(pieces[row][piece], from, exists);
    }
  }
};

struct Stage {
  Rows<FEATURES> k;
  Rows<VALUES> v;
};

// What one warp has found for one query.
struct alignas(16) Part {
  float y[16 * WIDE], largest, divisor, padding[6];
};

// Scores are taken less their largest. If no key is seen, that would make NaN of them.
DEVICE float shift_for(float largest) { return largest == -infinity() ? 0 : largest; }

DEVICE float with_mask(float score, bool keeps) { return keeps ? score : -infinity(); }
template <class Element> DEVICE float with_mask(float score, Element addend) {
  return score + widen(addend) * 1.4426950408889634f;
}

DEVICE unsigned paired(const float* values) {
  T low, high;
  narrow(low, values[0]);
  narrow(high, values[1]);
  unsigned both;
  asm("mov.b32 %0, {%1, %2};" : "=r"(both) : "h"(low.bits), "h"(high.bits));
  return both;
}

// A lane has two queries, eight apart, and shares each with three other lanes.
struct Queries {
  int first;
  unsigned q[DEEP][4];
  float y[2 * WIDE][4] = {}, largest[2] = {-infinity(), -infinity()}, divisor[2] = {};

  DEVICE int query(int half) const { return first + half * 8 + lane() / 4; }

  DEVICE void load(const Arguments& a, const T* data) {
    UNROLLED (int step = 0; step < DEEP; ++step) UNROLLED (int i = 0; i < 4; ++i) {
      const int row = min(query(i % 2), int(a.queries) - 1), column = step * 16 + i / 2 * 8;
      const T* pair = data + row * Index(a.q_strides.row) + column + lane() % 4 * 2;
      q[step][i] = column < FEATURES ? *(const unsigned*)pair : 0;
    }
  }

  // Takes in the keys from `key` on, which start at `row` of the stage.
  DEVICE void attend(const Arguments& a, const Stage& stage, int row, int key, Index mask_start) {
    float scores[CHUNK / 8][4] = {};
    UNROLLED (int step = 0; step < DEEP; ++step) UNROLLED (int j = 0; j < CHUNK / 16; ++j) {
      unsigned k[4];
      const int own_row = row + j * 16 + lane() / 16 * 8 + lane() % 8;
      load_matrices(k, stage.k.pieces[own_row][step * 2 + lane() / 8 % 2]);
      multiply_add(scores[2 * j], q[step], k);
      multiply_add(scores[2 * j + 1], q[step], k + 2);
    }
    scale_and_hide(a, scores, key, mask_start);
    UNROLLED (int half = 0; half < 2; ++half) to_weights(scores, half);
    UNROLLED (int j = 0; j < CHUNK / 16; ++j) {
      unsigned weights[4], v[4];
      UNROLLED (int i = 0; i < 4; ++i) weights[i] = paired(scores[2 * j + i / 2] + i % 2 * 2);
      UNROLLED (int f = 0; f < WIDE; ++f) {
        load_transposed(v, stage.v.pieces[row + j * 16 + lane() % 16][f * 2 + lane() / 16]);
        multiply_add(y[2 * f], weights, v);
        multiply_add(y[2 * f + 1], weights, v + 2);
      }
    }
  }

  DEVICE void store(Part* parts) {
    UNROLLED (int half = 0; half < 2; ++half) {
      Part& part = parts[half * 8 + lane() / 4];
      UNROLLED (int f = 0; f < 2 * WIDE; ++f)
        (float2&)part.y[f * 8 + lane() % 4 * 2] = {y[f][2 * half], y[f][2 * half + 1]};
      divisor[half] += __shfl_xor_sync(~0u, divisor[half], 1);
      divisor[half] += __shfl_xor_sync(~0u, divisor[half], 2);
      if (lane() % 4 == 0) part.largest = largest[half], part.divisor = divisor[half];
    }
  }

 private:
  DEVICE void scale_and_hide(const Arguments& a, float (&scores)[CHUNK / 8][4], int key,
                             Index mask_start) const {
    const int keys = a.keys, own_key = key + lane() % 4 * 2;
    const float scale = a.scale;
    UNROLLED (int j = 0; j < CHUNK / 8; ++j) UNROLLED (int i = 0; i < 4; ++i) {
      scores[j][i] *= scale;
#if MASKED
      const Index row = min(query(i / 2), int(a.queries) - 1) * Index(a.mask_strides.row);
      const Index column = min(own_key + j * 8 + i % 2, keys - 1) * Index(a.mask_step);
      scores[j][i] = with_mask(scores[j][i], a.mask[mask_start + row + column]);
#endif
    }
    if (key + CHUNK <= (CAUSAL ? min(keys, first + 1) : keys)) return;
    UNROLLED (int j = 0; j < CHUNK / 8; ++j) UNROLLED (int i = 0; i < 4; ++i) {
      const int end = CAUSAL ? min(keys, query(i / 2) + 1) : keys;
      if (own_key + j * 8 + i % 2 >= end) scores[j][i] = -infinity();
    }
  }

  // `fmax` passes over a NaN, which spoils the sums anyway.
  DEVICE void to_weights(float (&scores)[CHUNK / 8][4], int half) {
    const int at = 2 * half;
    float top = largest[half];
    UNROLLED (int j = 0; j < CHUNK / 8; ++j) top = fmax(top, fmax(scores[j][at], scores[j][at + 1]));
    top = fmax(top, __shfl_xor_sync(~0u, top, 1));
    top = fmax(top, __shfl_xor_sync(~0u, top, 2));
    const float shift = shift_for(top), decay = special::power_of_two(largest[half] - shift);
    largest[half] = top;
    divisor[half] *= decay;
    UNROLLED (int i = at; i < at + 2; ++i) {
      UNROLLED (int f = 0; f < 2 * WIDE; ++f) y[f][i] *= decay;
      UNROLLED (int j = 0; j < CHUNK / 8; ++j)
        divisor[half] += scores[j][i] = special::power_of_two(scores[j][i] - shift);
    }
  }
};

using Parts = Part[KEY_WARPS][16 * QUERY_WARPS];

// One piece of a query's result, from all the warps that share it.
DEVICE Lanes<T, PIECE> joined(const Parts& parts, int row, int column) {
  float top = -infinity(), divisor = 0, sums[PIECE] = {};
  UNROLLED (int at = 0; at < KEY_WARPS; ++at) top = fmax(top, parts[at][row].largest);
  UNROLLED (int at = 0; at < KEY_WARPS; ++at) {
    const Part& part = parts[at][row];
    const float weight = KEY_WARPS == 1 ? 1 : special::power_of_two(part.largest - shift_for(top));
    const auto values = Lanes<float, PIECE>::at(part.y, column);
    divisor += weight * part.divisor;
    UNROLLED (int i = 0; i < PIECE; ++i) sums[i] += weight * values[i];
  }
  const float share = divisor == 0 ? 0 : special::reciprocal(divisor);
  Lanes<T, PIECE> y;
  UNROLLED (int i = 0; i < PIECE; ++i) y.set(i, sums[i] * share);
  return y;
}

KERNEL __launch_bounds__(THREADS) short_attention(const __grid_constant__ Arguments a) {
  extern __shared__ Piece shared[];
  Stage* const stages = (Stage*)shared;
  Index sample = blockIdx.x;
  const int first = a.tiles.take(sample) * 16 * QUERY_WARPS, head = a.heads.take(sample);
  Index key_head = head;
  a.heads_per_key.take(key_head);
  const int end = CAUSAL ? min(int(a.keys), first + 16 * QUERY_WARPS) : a.keys;
  const int own_queries = warp() % QUERY_WARPS * 16, own_part = warp() / QUERY_WARPS;
  const T *k = a.k + a.k_strides.at(sample, key_head), *v = a.v + a.v_strides.at(sample, key_head);
  const auto start_loading = [&](Stage& stage, int key) {
    stage.k.start_loading(k, a.k_strides.row, key, end);
    stage.v.start_loading(v, a.v_strides.row, key, end);
    end_batch();
  };
  Queries queries = {first + own_queries};
  WAIT_FOR_EARLIER_KERNELS();
  LET_NEXT_KERNEL_START();

  queries.load(a, a.q + a.q_strides.at(sample, head));
  start_loading(stages[0], 0);
  int key = 0, turn = 0;
  do {
    wait_for_batches<0>();
    __syncthreads();
    if (BUFFERS > 1 && key + STAGE < end) start_loading(stages[turn ^ 1], key + STAGE);
    const int row = own_part * CHUNK;
    if (key + row < end && queries.first < int(a.queries))
      queries.attend(a, stages[turn], row, key + row, a.mask_strides.at(sample, head));
    turn ^= 1;
  } while (BUFFERS > 1 && (key += STAGE) < end);

  Parts& parts = *(Parts*)shared;
  __syncthreads();
  queries.store(parts[own_part] + own_queries);
  __syncthreads();
  constexpr unsigned PIECES = VALUES / PIECE;
  T* const y = a.y + a.y_strides.at(sample, head);
  for (unsigned at = threadIdx.x; at < 16 * QUERY_WARPS * PIECES; at += THREADS) {
    const int row = at / PIECES, column = at % PIECES * PIECE;
    if (first + row < int(a.queries))
      Lanes<T, PIECE>::at(y, (first + row) * Index(a.y_strides.row) + column) =
          joined(parts, row, column);
  }
}
