// The mean of each channel, and two small layers on those means. It follows registers.cu.
//
// A cluster of blocks takes one sample. They divide its channels into SLICES of COLUMNS vectors,
// and its positions into PARTS. The first product is linear, so each block applies it to its own
// share of the means, and the blocks meet only once, to add up the results.
// Macros, apart from those: HIDDEN is the first layer's size, and a block has GATES of the second's.
// TEAM and GATE_TEAM threads share a row of each matrix, in vectors of LANES and GATE_LANES. With
// ALL_AT_ONCE, the registers have room for both matrices. A thread loads UNROLL vectors of x at once.

struct Layer {
  int64 row_stride, bias_stride;
  ActivationParameters activation;
};

struct Arguments {
  int64 vectors, positions, part_positions, outs;
  int64 sample_stride, position_stride, y_sample_stride, y_stride;
  double share;
  Layer first, second;
  void* scratch;
  const T *x, *w;
#if BIAS
  const T* bias;
#endif
  const T* gate_w;
#if GATE_BIAS
  const T* gate_bias;
#endif
  T* y;
};

constexpr int BLOCKS = SLICES * PARTS, ROWS = THREADS / COLUMNS, CHANNELS = COLUMNS * LANES;

#if SLICES * PARTS > 1
#define CLUSTER __cluster_dims__(BLOCKS)

DEVICE void wait_for_cluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}
template <class E> DEVICE E& in_block(E& own, int block) {
  return *(E*)__cluster_map_shared_rank(&own, block);
}
#else
#define CLUSTER

DEVICE void wait_for_cluster() { __syncthreads(); }
template <class E> DEVICE E& in_block(E& own, int) { return own; }
#endif

template <int SIZE> DEVICE Real team_total(Real value) {
#pragma unroll
  for (int mask = 1; mask < SIZE; mask *= 2) value += exchanged(value, mask);
  return value;
}

// Up to OUTS rows of VECTORS vectors, in a block's registers. SIZE adjacent threads share a row.
template <int OUTS, int VECTORS, int N, int SIZE> struct Matrix {
  static constexpr int TEAMS = THREADS / SIZE, PASSES = (OUTS + TEAMS - 1) / TEAMS;
  static constexpr int STEPS = (VECTORS + SIZE - 1) / SIZE;
  Loaded<T, N> held[PASSES][STEPS] = {};

  static DEVICE int member() { return threadIdx.x % SIZE; }
  static DEVICE int row(int pass) { return pass * TEAMS + threadIdx.x / SIZE; }
  static DEVICE int vector(int step) { return step * SIZE + member(); }

  DEVICE void load(const T* data, Index row_stride, int rows, int vectors) {
    FOR(pass, PASSES) FOR(step, STEPS) if (row(pass) < rows && vector(step) < vectors)
      held[pass][step].load(data, row(pass) * row_stride + vector(step) * N);
  }

  // Every member of a team gets its rows' sums.
  DEVICE void multiply(const Real* inputs, Real* sums) const {
    FOR(pass, PASSES) sums[pass] = 0;
    FOR(step, STEPS) if (vector(step) < VECTORS) {
      const auto values = Lanes<Real, N>::at(inputs, vector(step) * N);
      FOR(pass, PASSES) FOR(lane, N) sums[pass] += held[pass][step][lane] * values[lane];
    }
    FOR(pass, PASSES) sums[pass] = team_total<SIZE>(sums[pass]);
  }
};

using First = Matrix<HIDDEN, COLUMNS, LANES, TEAM>;
using Second = Matrix<GATES, HIDDEN / GATE_LANES, GATE_LANES, GATE_TEAM>;

// Each channel's sums by each row of threads. An odd pitch avoids bank conflicts.
using Table = Real[CHANNELS][ROWS | 1];

constexpr int team_for(int items, int size = 1) {
  return size < 32 && size < ROWS && 2 * size * items <= THREADS ? team_for(items, 2 * size) : size;
}

DEVICE void take_means(const Table& table, Real share, Real* means) {
  constexpr int SIZE = team_for(CHANNELS), TEAMS = THREADS / SIZE;
  FOR(pass, (CHANNELS + TEAMS - 1) / TEAMS) {
    const int entry = min(int(pass * TEAMS + threadIdx.x / SIZE), CHANNELS - 1);
    const int member = threadIdx.x % SIZE;
    Real sum = 0;
    FOR(step, (ROWS + SIZE - 1) / SIZE)
      if (step * SIZE + member < ROWS) sum += table[entry][step * SIZE + member];
    sum = team_total<SIZE>(sum);
    if (member == 0 && pass * TEAMS + threadIdx.x / SIZE < CHANNELS)
      means[entry % COLUMNS * LANES + entry / COLUMNS] = sum * share;
  }
}

KERNEL CLUSTER __launch_bounds__(THREADS) excitation(const Arguments a) {
  __shared__ Table table;
  __shared__ Lanes<Real, LANES> means[COLUMNS];
  __shared__ Lanes<Real, GATE_LANES> hidden[HIDDEN / GATE_LANES];
  __shared__ Real parts[BLOCKS][HIDDEN];
  const int thread = threadIdx.x, column = threadIdx.x % COLUMNS, row = threadIdx.x / COLUMNS;
  const int block = blockIdx.x % BLOCKS, sample = blockIdx.x / BLOCKS;
  const int first_vector = block % SLICES * COLUMNS, first_gate = block * GATES;
  const int vectors = min(int(a.vectors) - first_vector, COLUMNS);
  const int gates = min(int(a.outs) - first_gate, GATES);
  const Index begin = block / SLICES * Index(a.part_positions), step = a.position_stride;
  const bool adds = row < ROWS && column < vectors;
  const Index end = adds ? min(begin + Index(a.part_positions), Index(a.positions)) : 0;
  const T* x = a.x + sample * Index(a.sample_stride) + (first_vector + column) * LANES;
  if (BLOCKS > 1) wait_for_cluster();  // a block has no shared memory before it starts
  WAIT_FOR_EARLIER_KERNELS();
  LET_NEXT_KERNEL_START();

  Loaded<T, LANES> batch[UNROLL];
  Index position = begin + row;
  const auto load_batch = [&] {
    FOR(i, UNROLL) {
      batch[i] = {};
      if (position + i * ROWS < end) batch[i].load(x, (position + i * ROWS) * step);
    }
  };
  load_batch();
  First first;
  Second second;
  const auto load_second = [&] {
    const Index stride = a.second.row_stride;
    second.load(a.gate_w + first_gate * stride, stride, gates, HIDDEN / GATE_LANES);
  };
  first.load(a.w + first_vector * LANES, a.first.row_stride, HIDDEN, vectors);
  if (ALL_AT_ONCE) load_second();
  T bias = {}, gate_biases[Second::PASSES] = {};
#if BIAS
  if (thread < HIDDEN) bias = a.bias[thread * Index(a.first.bias_stride)];
#endif
#if GATE_BIAS
  FOR(pass, Second::PASSES) if (Second::row(pass) < gates)
    gate_biases[pass] = a.gate_bias[(first_gate + Second::row(pass)) * Index(a.second.bias_stride)];
#endif

  Real sums[LANES] = {};
  for (;; load_batch()) {
    FOR(i, UNROLL) FOR(lane, LANES) sums[lane] += batch[i][lane];
    if ((position += UNROLL * ROWS) >= end) break;
  }
  if (row < ROWS) FOR(lane, LANES) table[lane * COLUMNS + column][row] = sums[lane];
  __syncthreads();
  take_means(table, a.share, (Real*)means);
  __syncthreads();

  Real products[First::PASSES];
  first.multiply((Real*)means, products);
  FOR(pass, First::PASSES) FOR(turn, (BLOCKS + TEAM - 1) / TEAM) {
    const int to = turn * TEAM + First::member();
    if (First::row(pass) < HIDDEN && to < BLOCKS)
      in_block(parts[block][First::row(pass)], to) = products[pass];
  }
  if (!ALL_AT_ONCE) load_second();
  wait_for_cluster();
  if (thread < HIDDEN) {
    Real total = widen(bias);
    FOR(from, BLOCKS) total += parts[from][thread];
    ((Real*)hidden)[thread] = Activation(Activation::ACTIVATION, a.first.activation)(total);
  }
  __syncthreads();

  Real totals[Second::PASSES];
  second.multiply((Real*)hidden, totals);
  const Activation gate(Activation::GATE_ACTIVATION, a.second.activation);
  T* const y = a.y + sample * Index(a.y_sample_stride);
  FOR(pass, Second::PASSES) if (Second::member() == 0 && Second::row(pass) < gates) {
    T& result = y[(first_gate + Second::row(pass)) * Index(a.y_stride)];
    narrow(result, gate(totals[pass] + widen(gate_biases[pass])));
  }
}
