// Sums expressions over some axes in a fixed order, and can then pass over the elements again.
//
// A block takes a tile of WIDTH results. Its threads form COLUMNS across the tile, and ROWS along
// the summed axes. Each loads a batch of UNROLL vectors at once, so as to wait for memory once.
// When several blocks split a tile, one launch SUMS and a second FINISHES. Otherwise one does both.
//
// Macros, apart from those:
//   COLUMNS_ADJOIN  whether adjacent threads, and a vector's LANES, run across results
//   TERMS, WIDE     the number of sums, and whether even a batch is summed in double
//   SPREADS         whether there is a second pass
//   the others      counts of operands and axes, and the statements of `Reduction` in reduction.py

#define FOR(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)

constexpr int THREADS = COLUMNS * ROWS;
constexpr int OWNED = COLUMNS_ADJOIN ? LANES : 1;  // results for each thread
constexpr int WIDTH = COLUMNS * OWNED;
constexpr int SLOTS = TERMS ? TERMS : 1;  // an array cannot be empty
constexpr int FAN_IN = 8;

struct Result;

struct Arguments {
  Axes<OPERANDS, KEPT_RANK> kept;
  Axes<ELEMENT_OPERANDS, SUMMED_RANK> summed;  // the operands with the full shape come first
  Radix tiles;
  int64 tasks, splits, batches;
  double share;
  ActivationParameters activation;
  void* data[OPERANDS];
  double scalars[MAX_SCALARS];
  // What the first launch hands to the second, which may overwrite the inputs as it goes.
  double* partial;  // [splits][TERMS][kept.count]
  Result* started;  // [kept.count]
};

// An input's vector. 16-bit values stay in pairs, or the compiler would give each a register.
template <class T, bool PAIRED = sizeof(T) == 2 && LANES != 1> struct Loaded {
  Lanes<T, LANES> values;
  DEVICE Real operator[](int lane) const { return values[lane]; }
};
template <class T> struct Loaded<T, true> {
  Lanes<unsigned, (LANES + 1) / 2> values;
  DEVICE Real operator[](int lane) const {
    return widen(T{(unsigned short)(values.lane[lane / 2] >> lane % 2 * 16)});
  }
};

struct Vectors { VECTORS };

#define NAMES                                                                \
  const Activation activation(Activation::ACTIVATION, arguments.activation); \
  SCALARS

// The variables of one result, and the statements that can see them.
struct Result {
  Real VARIABLES;

  DEVICE void start(const Arguments& arguments, Index index) {
    Index offsets[OPERANDS] = {};
    arguments.kept.advance(offsets, index);
    NAMES
    START
  }
  template <class Sum>
  DEVICE void add(const Arguments& arguments, const Vectors& in, int lane, Sum* sums) const {
    NAMES
    ADD
  }
  DEVICE void finish(const Arguments& arguments, const double* sums) {
    const double share = arguments.share;
    NAMES
    FINISH
  }
  DEVICE void store(const Arguments& arguments, Index index) const {
    Index offsets[OPERANDS] = {};
    arguments.kept.advance(offsets, index);
    STORE
  }
  DEVICE void spread(const Arguments& arguments, const Vectors& in, int lane, Vectors& out) const {
    NAMES
    SPREAD
  }
};

// One thread's elements: every ROWS-th vector of a column, a batch at a time.
struct Strand {
  const Arguments& arguments;
  Index origin[OPERANDS], row, depth;
  Vectors held[UNROLL];

  DEVICE Strand(const Arguments& arguments, Index result, Index row)
      : arguments(arguments), origin(), row(row) {
    const bool exists = result < Index(arguments.kept.count);
    depth = exists ? arguments.summed.count : 0;
    arguments.kept.advance(origin, exists ? result : 0);
  }

  template <class Visit> DEVICE void each(Index batch, Visit visit) {
    FOR(step, UNROLL) {
      const Index item = (batch * UNROLL + step) * ROWS + row;
      Index offsets[ELEMENT_OPERANDS];
      FOR(i, ELEMENT_OPERANDS) offsets[i] = origin[i];
      if (item < depth) {
        arguments.summed.advance(offsets, item);
        visit(held[step], offsets);
      }
    }
  }

  DEVICE void load(Index batch) {
    each(batch, [&](Vectors& in, const Index* offsets) { LOAD_VECTORS });
  }

  template <class Sum> DEVICE void add(Index batch, const Result* results, Sum (*sums)[SLOTS]) {
    each(batch, [&](const Vectors& in, const Index*) {
      FOR(lane, LANES) results[lane % OWNED].add(arguments, in, lane, sums[lane % OWNED]);
    });
  }

  DEVICE void spread(Index batch, const Result* results) {
    each(batch, [&](const Vectors& in, const Index* offsets) {
      Vectors out;
      FOR(lane, LANES) results[lane % OWNED].spread(arguments, in, lane, out);
      STORE_VECTORS
    });
  }
};

// A block's sums in shared memory. The value at index i belongs to the result i modulo WIDTH.
template <int ENTRIES> struct Table {
  static constexpr int BANKS = 16;  // a gap after each such run keeps strided writes conflict-free
  double values[SLOTS][ENTRIES + ENTRIES / BANKS];

  DEVICE double& operator()(int term, unsigned at) { return values[term][at + at / BANKS]; }

  // Adds them up, so that each of the first WIDTH threads can read its own index.
  template <int COUNT = ENTRIES> DEVICE void fold() {
    if constexpr (COUNT > WIDTH) {
      constexpr int LEFT = COUNT / FAN_IN > WIDTH ? COUNT / FAN_IN : WIDTH;
      __syncthreads();
      if (threadIdx.x < LEFT) FOR(term, TERMS) {
        double& sum = (*this)(term, threadIdx.x);
        double others = 0;
        FOR(i, COUNT / LEFT - 1) others += (*this)(term, threadIdx.x + (i + 1) * LEFT);
        sum += others;
      }
      fold<LEFT>();
    }
  }
};

DEVICE double& partial(const Arguments& arguments, Index split, int term, Index result) {
  return arguments.partial[(int64(split) * TERMS + term) * arguments.kept.count + result];
}

// The blocks that split a tile are counted so that a multiprocessor runs two at once.
#if defined(__CUDA_ARCH__) && TERMS && SUMS != FINISHES
#define BOUNDS __launch_bounds__(THREADS, 2)
#else
#define BOUNDS __launch_bounds__(THREADS)
#endif

KERNEL BOUNDS reduce(const Arguments arguments) {
  __shared__ Table<!TERMS ? 1 : SUMS ? THREADS * OWNED : THREADS> table;
  __shared__ Result tile[OWNED][COLUMNS];
  const int thread = threadIdx.x;
  const int column = COLUMNS_ADJOIN ? thread % COLUMNS : thread / ROWS;
  const int row = COLUMNS_ADJOIN ? thread / COLUMNS : thread % ROWS;
  const Index splits = arguments.splits, batches = arguments.batches;

  for (Index task = blockIdx.x; task < Index(arguments.tasks); task += gridDim.x) {
    Index split = task;
    const Index corner = arguments.tiles.take(split) * WIDTH;
    Strand strand(arguments, corner + column * OWNED, row);
    Result owned[OWNED];
    const auto share_tile = [&] {
      __syncthreads();
      FOR(i, OWNED) owned[i] = tile[i][column];
    };

    // The second pass runs backwards, since the last elements are still in registers or a cache.
    Index batch = SUMS ? split : batches - 1 - split;
    if (SUMS || SPREADS) strand.load(batch);

    // One thread looks after each result.
    const Index index = corner + thread % WIDTH;
    const bool exists = index < Index(arguments.kept.count), leads = exists && thread < WIDTH;
    Result& slot = tile[thread % OWNED][thread % WIDTH / OWNED];
    if (leads) {
      Result result = {};
      if (SUMS || !TERMS) result.start(arguments, index);
      else result = arguments.started[index];
      slot = result;
    }

    if constexpr (SUMS) {
      share_tile();
      double sums[OWNED][SLOTS] = {};
      for (;; strand.load(batch += splits)) {
        if (WIDE) {
          strand.add(batch, owned, sums);
        } else {
          Real few[OWNED][SLOTS] = {};
          strand.add(batch, owned, few);
          FOR(i, OWNED) FOR(term, TERMS) sums[i][term] += few[i][term];
        }
        if (batch + splits >= batches) break;
      }
      FOR(term, TERMS) FOR(i, OWNED) table(term, row * WIDTH + column * OWNED + i) = sums[i][term];
      table.fold();
    } else if constexpr (TERMS > 0) {
      double sums[SLOTS] = {};
      constexpr int STEP = THREADS / WIDTH;
      for (Index first = thread / WIDTH; exists && first < splits; first += FAN_IN * STEP) {
        double loaded[FAN_IN][SLOTS] = {};
        FOR(i, FAN_IN) if (first + i * STEP < splits)
          FOR(term, TERMS) loaded[i][term] = partial(arguments, first + i * STEP, term, index);
        FOR(i, FAN_IN) FOR(term, TERMS) sums[term] += loaded[i][term];
      }
      FOR(term, TERMS) table(term, thread) = sums[term];
      table.fold();
    }

    if (leads) {
      Result result = slot;
      double sums[SLOTS];
      FOR(term, TERMS) sums[term] = table(term, thread);
      if (FINISHES) {
        result.finish(arguments, sums);
        if (split == 0) result.store(arguments, index);
        if (SPREADS) slot = result;
      } else {
        FOR(term, TERMS) partial(arguments, split, term, index) = sums[term];
        if (split == 0) arguments.started[index] = result;
      }
    }

    if (FINISHES && SPREADS) {
      share_tile();
      for (;; strand.load(batch -= splits)) {
        strand.spread(batch, owned);
        if (batch < splits) break;
      }
    }
    __syncthreads();
  }
}
