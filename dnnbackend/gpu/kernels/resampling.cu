// Resizing and adaptive pooling, in both directions. Each element of the result gathers from a box
// of the source, so no atomics are needed. Tensors are (N, C, D, H, W), with any strides, and only
// the last SPATIAL of the spatial axes are in use.
//
// A task is RUN neighbouring positions along W, in LANES channels. A team of TEAM_ROWS x
// TEAM_COLUMNS threads shares its box, and each loads ROWS x COLUMNS positions at once.
// Macros: T is the element type, MODE a Mode, and STEP the type of nearest's arithmetic. With
// CHANNELS_LAST, adjacent threads take adjacent channels, and with VECTOR_LOADS those are one
// vector. A store moves STORE_WIDTH elements. DENSE_ROWS says that the source's last stride is 1.
// ONE_LAYER, FEW_ROWS and FEW_COLUMNS say that one batch covers the box along that axis.
// With SPARSE the result is already zero, and there is a task only for each window's maximum.

#define UNROLLED(i, count) _Pragma("unroll") for (int i = 0; i < count; ++i)

// The bands describe every mode but ROUNDED, which is nearest where its arithmetic is not exact.
enum Mode { NEAREST, ROUNDED, LINEAR, AVERAGE, MAX };
constexpr int TEAM = TEAM_ROWS * TEAM_COLUMNS, TASKS = THREADS / TEAM;  // in a block
template <class E> using Channels = Lanes<E, LANES <= 2 ? LANES : LANES <= 4 ? 4 : 8>;

struct Span { Index low, high; };
struct Tap { bool meets; Real weight; };

// Position t meets the positions s of the other tensor where |start + t * step - s * unit| < reach.
struct Band {
  int64 start, step, reach, size;  // `size` is the other tensor's
  Radix unit;

  DEVICE Index distance(Index t, Index s) const {
    return Index(start) + t * Index(step) - s * Index(unit.value);
  }
  DEVICE Index in_units(Index far) const {
    far = max(far, Index(0));
    unit.take(far);
    return min(far, Index(size));
  }
  DEVICE Span span(Index first, Index last) const {
    return {in_units(distance(first, -1) - Index(reach)),
            in_units(distance(last, -1) + Index(reach) - 1)};
  }
};

// How the result's positions t depend on the source's positions s, along one axis.
struct Axis {
  Band forward, backward;  // from y to x, and from x to y
  alignas(8) STEP step;    // nearest's
  alignas(8) STEP inverse_step;
  alignas(8) Real inverse_reach;

  DEVICE const Band& band() const { return BACKWARD ? backward : forward; }
  DEVICE Index x_size() const { return forward.size; }
  DEVICE Index y_size() const { return backward.size; }
  DEVICE Index result_size() const { return BACKWARD ? x_size() : y_size(); }

  DEVICE Index nearest(Index y) const { return min(Index(STEP(y) * step), x_size() - 1); }

  // The first y whose nearest is at least x. Rounding may move it from the estimate.
  DEVICE Index first_copy(Index x) const {
    if (x >= x_size()) return y_size();
    STEP y = floor(STEP(x) * inverse_step);
    while ((y - 1) * step >= STEP(x)) --y;
    while (y < STEP(y_size()) && y * step < STEP(x)) ++y;
    return min(Index(y), y_size());
  }

  DEVICE Span sources(Index first, Index last) const {
    if (MODE != ROUNDED) return band().span(first, last);
    if (BACKWARD) return {first_copy(first), first_copy(last + 1)};
    return {nearest(first), nearest(last) + 1};
  }

  DEVICE Real window(Index y) const {
    const Span span = forward.span(y, y);
    return span.high - span.low;
  }

  // Of s + ds, for t + dt. Those in a batch differ only in dt and ds, and so share most of this.
  DEVICE Tap tap(Index t, int dt, Index s, int ds) const {
    const Index x = BACKWARD ? t : s, y = BACKWARD ? s + ds : t + dt, dx = BACKWARD ? dt : ds;
    // An integer comparison would become an index, and move the sums out of the registers.
    if (MODE == ROUNDED) return {fabs(Real(nearest(y) - x) - dx) < 1, 1};
    const Index unit = forward.unit.value;
    Index place = forward.distance(y, 0);
    if (MODE == LINEAR) place = min(max(place, Index(0)), (x_size() - 1) * unit);
    const Real distance = fabs(Real(place - x * unit) - Real(dx) * Real(unit));
    const Real weight = MODE == LINEAR ? fma(-distance, inverse_reach, Real(1)) : 1;
    return {distance < Real(Index(forward.reach)), weight};
  }
};

struct Strides {
  int64 n, c, spatial[3];

  DEVICE Index offset(Index sample, Index channel, Index d, Index h) const {
    return sample * Index(n) + channel * Index(c) + d * Index(spatial[0]) + h * Index(spatial[1]);
  }
};

// The indices are an output of the forward pass, and an input of the backward one.
struct Arguments {
  int64 tasks, channels;
  Radix groups, counts[3];  // the tasks along the channels, and along each spatial axis
  Axis axes[3];
  Strides source, result, indices;
  const T* source_data;
  T* result_data;
  int32* index_data;
  int64 first_block;  // a huge problem takes several launches
};

// A loop. One that is known to run at most ONCE needs far fewer registers.
template <bool ONCE, class Body> DEVICE void each(Index low, Index high, Index step, Body body) {
  if constexpr (ONCE) {
    if ((!BACKWARD && TEAM == 1) || low < high) body(low);
  } else {
#pragma unroll 1
    for (Index at = low; at < high; at += step) body(at);
  }
}

// A position, as the corner of its batch and the distance from there.
struct Place { Index d, h, w; int down, along; };

struct Task {
  const Arguments& a;
  Index n, c, at[3] = {};
  Span box[3] = {{0, 1}, {0, 1}, {0, 1}};
  int member;   // this thread's number in its team
  bool stores;  // only one thread of a team does

  DEVICE explicit Task(const Arguments& a) : a(a) {
    const unsigned thread = threadIdx.x;
    member = TEAM == 1 ? 0 : CHANNELS_LAST ? thread / TASKS : thread % TEAM;
    n = (Index(a.first_block) + Index(blockIdx.x)) * TASKS;
    n += Index(CHANNELS_LAST ? thread % TASKS : thread / TEAM);
    stores = member == 0 && n < Index(a.tasks);
    n = min(n, Index(a.tasks) - 1);
    if (CHANNELS_LAST) c = a.groups.take(n);
    UNROLLED(i, SPATIAL) at[2 - i] = a.counts[2 - i].take(n) * (i ? 1 : RUN);
    if (!CHANNELS_LAST) c = a.groups.take(n);
    c = min(c * LANES, Index(a.channels) - LANES);  // the last group may repeat some channels
    if (SPARSE) move_to_maximum();
    UNROLLED(i, SPATIAL) {
      const Axis& axis = a.axes[2 - i];
      const Index first = at[2 - i], end = min(first + RUN, axis.result_size());
      box[2 - i] = axis.sources(first, i || RUN == 1 ? first : end - 1);
    }
  }

  // From a window to its maximum. Windows that share one all store the same sum there.
  DEVICE void move_to_maximum() {
    unsigned position = load(a.index_data, a.indices, {at[0], at[1], at[2]}).lane[0];
    UNROLLED(i, SPATIAL) {
      const unsigned size = a.axes[2 - i].x_size();
      at[2 - i] = position % size;  // so even a wrong index stays inside
      position /= size;
    }
  }

  // One over the size of the window at a position in y.
  DEVICE Real share(const Index (&y)[3]) const {
    Real count = 1;
    UNROLLED(i, SPATIAL) count *= a.axes[2 - i].window(y[2 - i]);
    return 1 / count;
  }

  DEVICE Real weight(int axis, Index s, int ds) const {
    return axis < 3 - SPATIAL ? 1 : a.axes[axis].tap(at[axis], 0, s, ds).weight;
  }

  DEVICE int32 position_in_x(const Place& p) const {
    return (p.d * a.axes[1].x_size() + p.h + p.down) * a.axes[2].x_size() + p.w + p.along;
  }

  template <class E>
  DEVICE Channels<E> load(const E* data, const Strides& strides, const Place& p) const {
    const Index step = DENSE_ROWS ? 1 : strides.spatial[2];
    const E* row = data + (strides.offset(n, c, p.d, p.h + p.down) + p.w * step);
    if (VECTOR_LOADS) return Channels<E>::at(row, p.along * step);
    Channels<E> values;
    UNROLLED(lane, LANES) values.lane[lane] = (row + lane * Index(strides.c))[p.along * step];
    return values;
  }

  // Calls `visit(p, load(p))` for this thread's share of the box, and `finish(p)` after each column
  // of a batch. All the loads of a batch are in flight at once.
  template <class Load, class Visit, class Finish>
  DEVICE void gather(Load load, Visit visit, Finish finish) const {
    const Index top = box[1].low + member / TEAM_COLUMNS, left = box[2].low + member % TEAM_COLUMNS;
    each<ONE_LAYER>(box[0].low, box[0].high, 1, [&](Index d) {
      each<FEW_COLUMNS>(left, box[2].high, COLUMNS * TEAM_COLUMNS, [&](Index w) {
        each<FEW_ROWS>(top, box[1].high, ROWS * TEAM_ROWS, [&](Index h) {
          const auto at = [&](int i, int j) {
            return Place{d, h, w, i * TEAM_ROWS, j * TEAM_COLUMNS};
          };
          const auto has_row = [&](int i) { return !i || i * TEAM_ROWS < box[1].high - h; };
          const auto has_column = [&](int j) { return !j || j * TEAM_COLUMNS < box[2].high - w; };
          decltype(load(at(0, 0))) held[ROWS][COLUMNS];
          UNROLLED(i, ROWS) UNROLLED(j, COLUMNS) {
            if (has_row(i) && has_column(j)) held[i][j] = load(at(i, j));
          }
          UNROLLED(j, COLUMNS) if (has_column(j)) {
            UNROLLED(i, ROWS) if (has_row(i)) visit(at(i, j), held[i][j]);
            finish(at(0, j));
          }
        });
      });
    });
  }

  // Merges the team's states into that of its first thread.
  template <class State> DEVICE void combine(State& mine) const {
    if constexpr (TEAM > 1) {
      __shared__ State states[THREADS];
      for (int half = TEAM / 2; half; half /= 2) {
        if (member >= half && member < 2 * half) states[threadIdx.x] = mine;
        __syncthreads();
        if (member < half) mine.merge(states[threadIdx.x + half * (CHANNELS_LAST ? TASKS : 1)]);
      }
    }
  }

  // `set(element, r, lane)` gives each element its value. They are taken in memory order.
  template <class E, class Set> DEVICE void store(E* data, const Strides& strides, Set set) const {
    const auto run = [](int i) { return CHANNELS_LAST ? i / LANES : i % RUN; };
    const auto lane = [](int i) { return CHANNELS_LAST ? i % LANES : i / RUN; };
    UNROLLED(vector, RUN * LANES / STORE_WIDTH) {
      const int first = vector * STORE_WIDTH;
      Lanes<E, STORE_WIDTH> values;
      UNROLLED(i, STORE_WIDTH) set(values.lane[i], run(first + i), lane(first + i));
      const Index w = at[2] + run(first), row = strides.offset(n, c + lane(first), at[0], at[1]);
      if (stores && (run(first) == 0 || w < a.axes[2].result_size()))
        Lanes<E, STORE_WIDTH>::at(data, row + w * Index(strides.spatial[2])) = values;
    }
  }
};

struct Sums {
  Real at[RUN][LANES];

  DEVICE void merge(const Sums& other) {
    UNROLLED(r, RUN) UNROLLED(lane, LANES) at[r][lane] += other.at[r][lane];
  }
};

// It sums each column of the box first, as the positions of a run share the columns.
DEVICE void weighted_sums(const Arguments& a, const Task& task) {
  Sums sums;
  Real column[LANES];
  // Adding to -0 changes nothing, so a copy keeps the sign of a zero.
  UNROLLED(lane, LANES) {
    column[lane] = -0.0;
    UNROLLED(r, RUN) sums.at[r][lane] = BACKWARD ? 0.0 : -0.0;
  }
  task.gather(
      [&](const Place& p) { return task.load(a.source_data, a.source, p); },
      [&](const Place& p, const Channels<T>& values) {
        Real weight = task.weight(0, p.d, 0) * task.weight(1, p.h, p.down);
        if (MODE == AVERAGE && BACKWARD) weight = task.share({p.d, p.h + p.down, p.w + p.along});
        UNROLLED(lane, LANES) column[lane] += weight * values[lane];
      },
      [&](const Place& p) {
        UNROLLED(r, RUN) {
          const Tap tap = a.axes[2].tap(task.at[2], r, p.w, p.along);
          if (RUN == 1 || tap.meets) UNROLLED(i, LANES) sums.at[r][i] += tap.weight * column[i];
        }
        UNROLLED(lane, LANES) column[lane] = -0.0;
      });
  task.combine(sums);
  task.store(a.result_data, a.result, [&](T& element, int r, int lane) {
    const bool divides = MODE == AVERAGE && !BACKWARD;
    const Real share = divides ? task.share({task.at[0], task.at[1], task.at[2] + r}) : 1;
    narrow(element, sums.at[r][lane] * share);
  });
}

// Threads do not visit positions in order, so they compare the indices of equal values.
struct Maxima {
  Real value[LANES];
  int32 index[LANES];

  DEVICE void offer(int lane, Real x, int32 position) {
    const Real old = value[lane];
    const bool is_earlier = position < index[lane];
    const bool wins = x != x ? is_earlier | (old == old) : (x > old) | (is_earlier & (x == old));
    value[lane] = larger(old, x);
    if (INDICES && wins) index[lane] = position;
  }
  DEVICE void merge(const Maxima& other) {
    UNROLLED(lane, LANES) offer(lane, other.value[lane], other.index[lane]);
  }
};

// RUN is 1.
DEVICE void maxima(const Arguments& a, const Task& task) {
  Maxima best;
  UNROLLED(lane, LANES) best.value[lane] = -infinity(), best.index[lane] = 0x7fffffff;
  task.gather(
      [&](const Place& p) { return task.load(a.source_data, a.source, p); },
      [&](const Place& p, const Channels<T>& values) {
        UNROLLED(lane, LANES) best.offer(lane, values[lane], task.position_in_x(p));
      },
      [](const Place&) {});
  task.combine(best);
  task.store(a.result_data, a.result, [&](T& y, int, int lane) { narrow(y, best.value[lane]); });
  if (INDICES)
    task.store(a.index_data, a.indices, [&](int32& i, int, int lane) { i = best.index[lane]; });
}

DEVICE void sums_at_maxima(const Arguments& a, const Task& task) {
  struct Window { Channels<T> dy; Channels<int32> index; };
  const unsigned here = task.position_in_x({task.at[0], task.at[1], task.at[2]});
  Sums sums = {};
  task.gather(
      [&](const Place& p) {
        return Window{task.load(a.source_data, a.source, p), task.load(a.index_data, a.indices, p)};
      },
      [&](const Place&, const Window& window) {
        UNROLLED(lane, LANES) UNROLLED(r, RUN) {
          sums.at[r][lane] += window.index.lane[lane] - here == r ? window.dy[lane] : 0;
        }
      },
      [](const Place&) {});
  task.combine(sums);
  task.store(a.result_data, a.result, [&](T& dx, int r, int i) { narrow(dx, sums.at[r][i]); });
}

KERNEL __launch_bounds__(THREADS) resample(const Arguments a) {
  const Task task(a);
  if constexpr (MODE != MAX) weighted_sums(a, task);
  else if constexpr (BACKWARD) sums_at_maxima(a, task);
  else maxima(a, task);
}
