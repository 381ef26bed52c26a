// Sums expressions over some axes in a fixed order, and can then pass over the elements again.
//
// It follows strand.cu, and takes any number of batches. When several blocks split a tile, one
// launch SUMS and a second FINISHES. Otherwise one does both. With WIDE, even a batch is summed in
// double.

constexpr int FAN_IN = 8;

DEVICE void clear(double* totals) {
  FOR(slot, SLOTS) totals[slot] = slot < TERMS ? 0 : lowest_peak();
}

// Restates sums about the higher peak `to`.
DEVICE void rebase(double* sums, Real from, Real to) {
  const Real drop = from - to;
  REBASE
}

template <int N> DEVICE void merge(double* totals, double (&parts)[N][SLOTS]) {
  if constexpr (PEAKS) {
    Real peak = totals[TERMS];
    FOR(i, N) peak = larger(peak, parts[i][TERMS]);
    FOR(i, N) rebase(parts[i], parts[i][TERMS], peak);
    rebase(totals, totals[TERMS], peak);
    totals[TERMS] = peak;
  }
  FOR(i, N) FOR(term, TERMS) totals[term] += parts[i][term];
}

// A block's totals in shared memory. Those at index i belong to the result i modulo WIDTH.
template <int ENTRIES> struct Table {
  static constexpr int BANKS = 16;  // a gap after each such run keeps strided writes conflict-free
  double values[SLOTS][ENTRIES + ENTRIES / BANKS];

  DEVICE void get(unsigned at, double* totals) const {
    FOR(slot, TOTALS) totals[slot] = values[slot][at + at / BANKS];
  }
  DEVICE void put(unsigned at, const double* totals) {
    FOR(slot, TOTALS) values[slot][at + at / BANKS] = totals[slot];
  }

  // Merges them, so that each of the first WIDTH threads can read its own index.
  template <int COUNT = ENTRIES> DEVICE void fold() {
    if constexpr (COUNT > WIDTH) {
      constexpr int LEFT = COUNT / FAN_IN > WIDTH ? COUNT / FAN_IN : WIDTH;
      __syncthreads();
      if (threadIdx.x < LEFT) {
        double totals[SLOTS], others[COUNT / LEFT - 1][SLOTS];
        get(threadIdx.x, totals);
        FOR(i, COUNT / LEFT - 1) get(threadIdx.x + (i + 1) * LEFT, others[i]);
        merge(totals, others);
        put(threadIdx.x, totals);
      }
      fold<LEFT>();
    }
  }
};

DEVICE double& partial(const Arguments& arguments, Index split, int slot, Index result) {
  return arguments.partial[(int64(split) * TOTALS + slot) * arguments.kept.count + result];
}

DEVICE void add_batch(const Arguments& arguments, Strand& strand, Index batch, Result* owned,
                      double* totals) {
  if constexpr (PEAKS) {
    Real peaks[OWNED];
    FOR(i, OWNED) peaks[i] = owned[i].pivot;
    strand.seek(arguments, batch, owned, peaks);
    FOR(i, OWNED) {
      rebase(totals + i * SLOTS, owned[i].pivot, peaks[i]);
      totals[i * SLOTS + TERMS] = owned[i].pivot = peaks[i];
    }
  }
  if constexpr (WIDE) {
    strand.add(arguments, batch, owned, totals);
  } else {
    Real few[OWNED * SLOTS] = {};
    strand.add(arguments, batch, owned, few);
    FOR(i, OWNED) FOR(term, TERMS) totals[i * SLOTS + term] += few[i * SLOTS + term];
  }
}

// The blocks that split a tile are counted so that a multiprocessor runs two at once.
#if defined(__CUDA_ARCH__) && (TERMS || PEAKS) && SUMS != FINISHES
#define BOUNDS __launch_bounds__(THREADS, 2)
#else
#define BOUNDS __launch_bounds__(THREADS)
#endif

KERNEL BOUNDS reduce(const Arguments arguments) {
  __shared__ Table<!TOTALS ? 1 : SUMS ? THREADS * OWNED : THREADS> table;
  __shared__ Result tile[OWNED][COLUMNS];
  const int thread = threadIdx.x, column = own_column();
  const Index splits = arguments.splits, batches = arguments.batches;
  LET_NEXT_KERNEL_START();

  for (Index task = blockIdx.x; task < Index(arguments.tasks); task += gridDim.x) {
    Index split = task;
    const Index corner = arguments.tiles.take(split) * WIDTH;
    Strand strand(arguments, corner + column * OWNED);
    Result owned[OWNED];
    const auto share_tile = [&] {
      __syncthreads();
      FOR(i, OWNED) owned[i] = tile[i][column];
    };

    // The second pass runs backwards, since the last elements are still in registers or a cache.
    Index batch = SUMS ? split : batches - 1 - split;
    if (SUMS || SPREADS) strand.load(arguments, batch);

    // One thread looks after each result.
    const Index index = corner + thread % WIDTH;
    const bool exists = index < Index(arguments.kept.count), leads = exists && thread < WIDTH;
    Result& slot = tile[thread % OWNED][thread % WIDTH / OWNED];
    if (leads) {
      Result result = {};
      if (SUMS || !TOTALS) result.start(arguments, index);
      else result = arguments.started[index];
      slot = result;
    }

    if constexpr (SUMS) {
      share_tile();
      double totals[OWNED * SLOTS] = {};
      for (;; strand.load(arguments, batch += splits)) {
        add_batch(arguments, strand, batch, owned, totals);
        if (batch + splits >= batches) break;
      }
      FOR(i, OWNED) table.put(strand.row * WIDTH + column * OWNED + i, totals + i * SLOTS);
      table.fold();
    } else if constexpr (TOTALS > 0) {
      double totals[SLOTS];
      clear(totals);
      constexpr int STEP = THREADS / WIDTH;
      for (Index first = thread / WIDTH; exists && first < splits; first += FAN_IN * STEP) {
        double loaded[FAN_IN][SLOTS];
        FOR(i, FAN_IN) clear(loaded[i]);
        FOR(i, FAN_IN) if (first + i * STEP < splits)
          FOR(at, TOTALS) loaded[i][at] = partial(arguments, first + i * STEP, at, index);
        merge(totals, loaded);
      }
      table.put(thread, totals);
      table.fold();
    }

    if (leads) {
      Result result = slot;
      double totals[SLOTS];
      table.get(thread, totals);
      if (FINISHES) {
        if constexpr (PEAKS) result.pivot = totals[TERMS];
        result.finish(arguments, totals);
        if (split == 0) result.store(arguments, index);
        if (SPREADS) slot = result;
      } else {
        FOR(at, TOTALS) partial(arguments, split, at, index) = totals[at];
        if (split == 0) arguments.started[index] = result;
      }
    }

    if (FINISHES && SPREADS) {
      share_tile();
      for (;; strand.load(arguments, batch -= splits)) {
        strand.spread(arguments, batch, owned);
        if (batch < splits) break;
      }
    }
    __syncthreads();
  }
}
