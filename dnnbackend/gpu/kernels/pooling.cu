// Pooling. Macros: MODE is a Mode, and INDICES says whether the forward pass saves indices.
// WHOLE_WINDOWS says that every average divides by the window's size.
// WINDOW, STRIDE and DILATION have three sizes each. They are constants, so that loops unroll and a
// thread's loads are all in flight at once.

enum Mode { MAX, AVERAGE, AVERAGE_INCLUSIVE };
constexpr int MOST_UNROLLED = 27, BATCH = 9;
using Indices = Lanes<int32, LANES>;

// The backward pass has dx and dy in the places of x and y.
struct Arguments {
  int64 before[3], after[3];
  Image x, y, indices;
  T *x_data, *y_data;
  int32* index_data;
};

DEVICE constexpr Index pick(int axis, Index d, Index h, Index w) {
  return axis == 0 ? d : axis == 1 ? h : w;
}
DEVICE constexpr Index window(int axis) { return pick(axis, WINDOW); }
DEVICE constexpr Index stride(int axis) { return pick(axis, STRIDE); }
DEVICE constexpr Index dilation(int axis) { return pick(axis, DILATION); }
DEVICE constexpr Index reach(int axis) { return (window(axis) - 1) * dilation(axis) + 1; }
DEVICE constexpr bool is_dilated() { return dilation(0) > 1 || dilation(1) > 1 || dilation(2) > 1; }
// The most undilated windows that cover one position.
DEVICE constexpr Index overlap(int axis) { return (window(axis) - 1) / stride(axis) + 1; }

// The first position that is not negative, in steps of the dilation from `start`.
DEVICE Index first_inside(Index start, int axis) {
  if (dilation(axis) == 1) return max(start, Index(0));
  return start >= 0 ? start : (start + 1) % dilation(axis) + dilation(axis) - 1;
}

// Calls `visit(p, load(p))`, in row-major order, for those of the D x H x W positions from `corner`
// that lie in `box`, which starts at one. They are the dilation apart. If they are few, a batch of
// them is loaded at once.
template <Index D, Index H, Index W, class Load, class Visit>
DEVICE void each_in_box(const Box& box, const Position& corner, Load load, Visit visit) {
  Position p = corner;
  if constexpr (D * double(H) * W <= MOST_UNROLLED) {
    constexpr int COUNT = D * H * W;
    const auto move_to = [&](int at) {
      p.at[0] = corner.at[0] + at / (H * W) * dilation(0);
      p.at[1] = corner.at[1] + at / W % H * dilation(1);
      p.at[2] = corner.at[2] + at % W * dilation(2);
      return at < COUNT && box.contains(p);
    };
#pragma unroll
    for (int first = 0; first < COUNT; first += BATCH) {
      decltype(load(p)) held[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i) if (move_to(first + i)) held[i] = load(p);
#pragma unroll
      for (int i = 0; i < BATCH; ++i) if (move_to(first + i)) visit(p, held[i]);
    }
  } else {
    for (p.at[0] = box.low[0]; p.at[0] < box.high[0]; p.at[0] += dilation(0))
      for (p.at[1] = box.low[1]; p.at[1] < box.high[1]; p.at[1] += dilation(1))
        for (p.at[2] = box.low[2]; p.at[2] < box.high[2]; p.at[2] += dilation(2)) visit(p, load(p));
  }
}

// Where an output's window starts in x. That may be in the padding.
DEVICE Position window_start(const Arguments& a, Position output) {
  for (int axis = 3 - SPATIAL; axis < 3; ++axis)
    output.at[axis] = output.at[axis] * stride(axis) - Index(a.before[axis]);
  return output;
}

// One over what an average divides by.
DEVICE Real share_of(const Arguments& a, const Position& output) {
  const Position start = window_start(a, output);
  Real divisor = 1;
  for (int axis = 0; axis < 3; ++axis) {
    const Index low = start.at[axis], high = low + reach(axis), size = a.x.size(2 + axis);
    const auto taps = [&](Index span) { return (span + dilation(axis) - 1) / dilation(axis); };
    if (WHOLE_WINDOWS || window(axis) == 1) divisor *= window(axis);
    else if (MODE == AVERAGE_INCLUSIVE) divisor *= taps(min(high, size + Index(a.after[axis])) - low);
    else divisor *= taps(min(high, size) - first_inside(low, axis));
  }
  return 1 / divisor;
}

KERNEL pool_forward(const Arguments a) {
  LET_NEXT_KERNEL_START();
  for (Index item = first_item(); item < a.y.count(); item += item_step()) {
    const Position output = a.y.position(item), start = window_start(a, output);
    Position first = start;
    Box covered;
    for (int axis = 0; axis < 3; ++axis) {
      covered.low[axis] = first.at[axis] = first_inside(start.at[axis], axis);
      covered.high[axis] = min(start.at[axis] + reach(axis), a.x.size(2 + axis));
    }
    Real result[LANES];
    Indices indices;
    FOR_LANES {
      result[lane] = MODE == MAX ? -infinity() : 0;
      indices.lane[lane] = a.x.spatial_index(first);
    }
    const auto load = [&](const Position& input) { return a.x.load(a.x_data, input); };
    each_in_box<WINDOW>(covered, start, load, [&](const Position& input, const Values& x) {
      FOR_LANES {
        if (MODE != MAX) {
          result[lane] += x[lane];
        } else if (!INDICES) {
          result[lane] = larger(result[lane], x[lane]);
        } else if (!(x[lane] <= result[lane]) && result[lane] == result[lane]) {  // the first NaN wins
          result[lane] = x[lane];
          indices.lane[lane] = a.x.spatial_index(input);
        }
      }
    });
    const Real share = MODE == MAX ? 1 : share_of(a, output);
    Values y;
    FOR_LANES y.set(lane, result[lane] * share);
    a.y.store(a.y_data, output, y);
    if (INDICES) a.indices.store(a.index_data, output, indices);
  }
}

// Calls `visit(output, load(output))` for each window that covers a position in x.
template <class Load, class Visit>
DEVICE void each_covering(const Arguments& a, const Position& input, Load load, Visit visit) {
  Position corner = input;
  for (int axis = 3 - SPATIAL; axis < 3; ++axis)
    corner.at[axis] = (input.at[axis] + Index(a.before[axis])) / stride(axis) + 1 - overlap(axis);
  // The first of these windows may end before this element.
  const Position first = window_start(a, corner);
  Box covering;
  for (int axis = 0; axis < 3; ++axis) {
    const bool misses = first.at[axis] + window(axis) <= input.at[axis];
    covering.low[axis] = max(corner.at[axis] + misses, Index(0));
    covering.high[axis] = min(corner.at[axis] + overlap(axis), a.y.size(2 + axis));
  }
  each_in_box<overlap(0), overlap(1), overlap(2)>(covering, corner, load, visit);
}

// The same for dilated windows. It tries the start that each tap implies, counted from the padding.
template <class Load, class Visit>
DEVICE void each_dilated(const Arguments& a, const Position& input, Load load, Visit visit) {
  Position corner = input;
  Box starts;
  for (int axis = 0; axis < 3; ++axis) {
    const Index last = input.at[axis] + Index(a.before[axis]);
    corner.at[axis] = last + 1 - reach(axis);
    starts.low[axis] = first_inside(corner.at[axis], axis);
    starts.high[axis] = min(last, (a.y.size(2 + axis) - 1) * stride(axis)) + 1;
  }
  const auto output_at = [](Position start) {
    for (int axis = 0; axis < 3; ++axis) start.at[axis] /= stride(axis);
    return start;
  };
  const auto load_at = [&](const Position& start) { return load(output_at(start)); };
  using Loaded = decltype(load(input));
  each_in_box<WINDOW>(starts, corner, load_at, [&](const Position& start, const Loaded& loaded) {
    if (start.at[0] % stride(0) + start.at[1] % stride(1) + start.at[2] % stride(2) == 0)
      visit(output_at(start), loaded);
  });
}

// Each element of dx gathers from the windows that cover it, so no atomics are needed.
KERNEL pool_backward(const Arguments a) {
  struct Source { Values dy; Indices indices; };
  for (Index item = first_item(); item < a.x.count(); item += item_step()) {
    const Position input = a.x.position(item);
    Real result[LANES] = {};
    const auto load = [&](const Position& output) {
      Source source = {a.y.load(a.y_data, output)};
      if (MODE == MAX) source.indices = a.indices.load(a.index_data, output);
      return source;
    };
    const auto gather = [&](const Position& output, const Source& from) {
      if (MODE == MAX) {
        const int32 here = a.x.spatial_index(input);
        FOR_LANES if (from.indices.lane[lane] == here) result[lane] += from.dy[lane];
      } else {
        const Real share = share_of(a, output);
        FOR_LANES result[lane] += from.dy[lane] * share;
      }
    };
    if constexpr (is_dilated()) each_dilated(a, input, load, gather);
    else each_covering(a, input, load, gather);
    Values dx;
    FOR_LANES dx.set(lane, result[lane]);
    a.x.store(a.x_data, input, dx);
  }
}
