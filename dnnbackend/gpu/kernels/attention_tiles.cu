// The two matrix products of attention, through tiles in shared memory and patches in registers.
// A block owns ROWS rows of one matrix, and meets those of another SIDE at a time.
// Macros: T is the element type. A block has DOWN by ACROSS threads, and each has DEPTH rows.
// With VECTORS, every operand's features are adjacent, and come in aligned groups of four.

constexpr int THREADS = DOWN * ACROSS, ROWS = DOWN * DEPTH, COLUMNS = SIDE / ACROSS;

#define EACH(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)

using Quad = Lanes<Real, 4>;
using Patch = Real[DEPTH][COLUMNS];  // a thread's part of ROWS by SIDE scores
template <int WIDTH> using Sums = Real[DEPTH][WIDTH / ACROSS];  // and of ROWS by WIDTH results

// Threads take rows and columns in turn, and features four at a time.
DEVICE int my_row(int r) { return threadIdx.x / ACROSS + r * DOWN; }
DEVICE int my_column(int c) { return threadIdx.x % ACROSS + c * ACROSS; }
DEVICE int my_feature(int f) { return 4 * my_column(f / 4) + f % 4; }

struct Strides { int64 sample, key_head, shared_head, position, feature; };

// An operand's part for one key head. Where query heads share that, their rows take turns.
struct Matrix {
  void* data;
  Index start, rows, features;
  const Strides& strides;
  const Radix* shared_heads;  // null for keys and values

  DEVICE Index offset(Index row, Index feature) const {
    const Index head = shared_heads ? shared_heads->take(row) : 0;
    return start + head * Index(strides.shared_head) + row * Index(strides.position) +
           feature * Index(strides.feature);
  }
  template <class Element = T> DEVICE Lanes<Element, 1>& at(Index row, Index feature = 0) const {
    return Lanes<Element, 1>::at(data, offset(row, feature));
  }

  // Four features, with zeros beyond the matrix.
  DEVICE Lanes<T, 4> read(Index row, Index feature) const {
    Lanes<T, 4> four = {};
    if (row >= rows || feature >= features) return four;
    if constexpr (VECTORS) four = Lanes<T, 4>::at(data, offset(row, 0) + feature);
    else EACH(i, 4) if (feature + i < features) four.lane[i] = at(row, feature + i).lane[0];
    return four;
  }

  // Stores a thread's part of one row, times a factor.
  template <int N> DEVICE void write(Index row, const Real (&sums)[N], Real factor) const {
    EACH(group, N / 4) {
      const Index feature = my_feature(4 * group);
      if (row >= rows || feature >= features) return;
      Lanes<T, 4> four;
      EACH(i, 4) four.set(i, factor * sums[4 * group + i]);
      if constexpr (VECTORS) Lanes<T, 4>::at(data, offset(row, 0) + feature) = four;
      else EACH(i, 4) if (feature + i < features) at(row, feature + i).lane[0] = four.lane[i];
    }
  }
};

// The padding puts neighbouring rows in different banks.
template <int HEIGHT> struct alignas(16) Tile {
  Real values[HEIGHT][SIDE + 4];
  DEVICE Quad& quad(int row, int column) { return *(Quad*)&values[row][column]; }
};

// A thread's part of a tile on its way to shared memory. Reading it needs no barrier.
template <int HEIGHT> struct Fetched {
  static constexpr int IN_ROW = SIDE / 4, STEP = THREADS / IN_ROW, COUNT = HEIGHT / STEP;
  const int row = threadIdx.x / IN_ROW, column = threadIdx.x % IN_ROW * 4;
  Lanes<T, 4> fours[COUNT];

  DEVICE Fetched(const Matrix& m, Index first_row, Index first_feature) {
    EACH(i, COUNT) fours[i] = m.read(first_row + row + i * STEP, first_feature + column);
  }
  DEVICE void put(Tile<HEIGHT>& tile) const {
    EACH(i, COUNT) {
      const Lanes<T, 4>& four = fours[i];
      tile.quad(row + i * STEP, column) = Quad{{four[0], four[1], four[2], four[3]}};
    }
  }
};

__shared__ Tile<ROWS> left;
__shared__ Tile<SIDE> right;
__shared__ Lanes<Real, ACROSS> row_parts[ROWS];

// Combines each row's value over the threads that share the row. A barrier must part two calls.
template <class Combine> DEVICE void over_rows(Real (&values)[DEPTH], Combine combine) {
  EACH(r, DEPTH) row_parts[my_row(r)].lane[my_column(0)] = values[r];
  __syncthreads();
  EACH(r, DEPTH) {
    const Lanes<Real, ACROSS> parts = row_parts[my_row(r)];
    values[r] = parts[0];
    EACH(i, ACROSS - 1) values[r] = combine(values[r], parts[i + 1]);
  }
}

DEVICE void sum_over_rows(Real (&values)[DEPTH]) {
  over_rows(values, [](Real a, Real b) { return a + b; });
}

// A block's rows, from `first` on.
struct Rows {
  Index first;
  bool has_mine;  // with one query, most threads only load

  // products = own @ other.T, for SIDE rows of `other`.
  DEVICE void dot(Patch& products, const Matrix& own, const Matrix& other, Index start) const {
    EACH(r, DEPTH) EACH(c, COLUMNS) products[r][c] = 0;
    for (Index feature = 0; feature < own.features; feature += SIDE) {
      const Fetched<ROWS> ours(own, first, feature);
      const Fetched<SIDE> theirs(other, start, feature);
      __syncthreads();
      ours.put(left);
      theirs.put(right);
      __syncthreads();
      const int count = has_mine ? int(min(own.features - feature, Index(SIDE))) : 0;
#pragma unroll 2
      for (int at = 0; at < count; at += 4) {
        Quad a[DEPTH];
        EACH(r, DEPTH) a[r] = left.quad(my_row(r), at);
        EACH(c, COLUMNS) {
          const Quad b = right.quad(my_column(c), at);
          EACH(i, 4) EACH(r, DEPTH) products[r][c] += a[r][i] * b[i];
        }
      }
    }
  }

  // sums += weights @ other, for SIDE rows of `other`.
  template <int N>
  DEVICE void add(Real (&sums)[DEPTH][N], const Patch& weights, const Matrix& other,
                  Index start) const {
    EACH(part, (N + COLUMNS - 1) / COLUMNS) {
      const Fetched<SIDE> theirs(other, start, part * SIDE);
      __syncthreads();
      if (part == 0)
        EACH(r, DEPTH) EACH(c, COLUMNS) left.values[my_row(r)][my_column(c)] = weights[r][c];
      theirs.put(right);
      __syncthreads();
      const int count = has_mine ? int(min(other.rows - start, Index(SIDE))) : 0;
#pragma unroll 2
      for (int at = 0; at < count; at += 4) {
        Quad a[DEPTH];
        EACH(r, DEPTH) a[r] = left.quad(my_row(r), at);
        EACH(i, 4) EACH(group, COLUMNS / 4) {
          const int f = part * COLUMNS + 4 * group;
          if (f >= N) continue;
          const Quad b = right.quad(at + i, my_feature(4 * group));
          EACH(r, DEPTH) EACH(j, 4) sums[r][f + j] += a[r][i] * b[j];
        }
      }
    }
  }
};
