// Pooling. Macros: MODE is a Mode, and INDICES says whether the forward pass saves indices.
// In pool_in_teams a block has TEAMS teams, each of MEMBERS threads that share one window.

enum Mode { MAX, AVERAGE, AVERAGE_INCLUSIVE };
using Indices = Lanes<int32, LANES>;

// The backward pass has dx and dy in the places of x and y.
struct Arguments {
  int64 window[3], stride[3], before[3], after[3];
  Image x, y, indices;
  void *x_data, *y_data, *index_data;
};

// The part of x that one output covers, and what an average divides by.
struct Window : Box {
  Real divisor = 1;

  DEVICE Window(const Arguments& a, const Position& output) {
    for (int axis = 0; axis < 3; ++axis) {
      const int64 size = a.x.sizes[2 + axis];
      const int64 start = output.at[axis] * a.stride[axis] - a.before[axis];
      const int64 end = clamped(start + a.window[axis], 0, size + a.after[axis]);
      low[axis] = clamped(start, 0, size);
      high[axis] = clamped(end, 0, size);
      divisor *= MODE == AVERAGE_INCLUSIVE ? end - start : high[axis] - low[axis];
    }
  }
};

KERNEL pool_forward(Arguments a) {
  for (Index item = first_item(); item < a.y.count(); item += item_step()) {
    const Position output = a.y.position(item);
    const Window window(a, output);
    Position input = {output.n, output.c, {window.low[0], window.low[1], window.low[2]}};
    Real result[LANES];
    Indices indices;
    FOR_LANES {
      result[lane] = MODE == MAX ? -infinity() : 0;
      indices.lane[lane] = a.x.spatial_index(input);
    }
    FOR_EACH(input, window) {
      const Values x = Values::at(a.x_data, a.x.offset(input));
      FOR_LANES {
        if (MODE != MAX) {
          result[lane] += x[lane];
        } else if (!(x[lane] <= result[lane]) && result[lane] == result[lane]) {  // the first NaN wins
          result[lane] = x[lane];
          indices.lane[lane] = a.x.spatial_index(input);
        }
      }
    }
    Values y;
    FOR_LANES y.set(lane, MODE == MAX ? result[lane] : result[lane] / window.divisor);
    Values::at(a.y_data, a.y.offset(output)) = y;
    if (INDICES) Indices::at(a.index_data, a.indices.offset(output)) = indices;
  }
}

// Average pooling for few outputs with large windows. A team of threads sums each window, because
// a single thread would mostly wait for memory.
KERNEL pool_in_teams(Arguments a) {
  __shared__ Real sums[MEMBERS][LANES][TEAMS];
  const int team = threadIdx.x % TEAMS, member = threadIdx.x / TEAMS;
  const Index item = Index(blockIdx.x) * TEAMS + team;
  const Position output = a.y.position(item < a.y.count() ? item : 0);
  const Window window(a, output);
  Index sizes[3];
  for (int axis = 0; axis < 3; ++axis) sizes[axis] = window.high[axis] - window.low[axis];
  Real sum[LANES] = {};
#pragma unroll 4
  for (Index at = member; at < sizes[0] * sizes[1] * sizes[2]; at += MEMBERS) {
    Position input = output;
    Index rest = at;
    for (int axis = 2; axis >= 0; --axis)
      input.at[axis] = window.low[axis] + Image::take(rest, sizes[axis]);
    const Values x = Values::at(a.x_data, a.x.offset(input));
    FOR_LANES sum[lane] += x[lane];
  }
  FOR_LANES sums[member][lane][team] = sum[lane];
  __syncthreads();
  if (member > 0 || item >= a.y.count()) return;
  for (int other = 1; other < MEMBERS; ++other) FOR_LANES sum[lane] += sums[other][lane][team];
  Values y;
  FOR_LANES y.set(lane, sum[lane] / window.divisor);
  Values::at(a.y_data, a.y.offset(output)) = y;
}

// Each element of dx gathers from the windows that cover it, so no atomics are needed.
KERNEL pool_backward(Arguments a) {
  for (Index item = first_item(); item < a.x.count(); item += item_step()) {
    const Position input = a.x.position(item);
    Box covering;
    for (int axis = 0; axis < 3; ++axis) {
      const Index padded = input.at[axis] + Index(a.before[axis]);
      const Index window = a.window[axis], stride = a.stride[axis];
      covering.low[axis] = padded < window ? 0 : (padded - window) / stride + 1;
      covering.high[axis] = clamped(padded / stride + 1, 0, a.y.sizes[2 + axis]);
    }
    Real result[LANES] = {};
    Position output = input;
    FOR_EACH(output, covering) {
      const Values dy = Values::at(a.y_data, a.y.offset(output));
      if (MODE == MAX) {
        const Indices indices = Indices::at(a.index_data, a.indices.offset(output));
        FOR_LANES if (indices.lane[lane] == a.x.spatial_index(input)) result[lane] += dy[lane];
      } else {
        const Real divisor = Window(a, output).divisor;
        FOR_LANES result[lane] += dy[lane] / divisor;
      }
    }
    Values dx;
    FOR_LANES dx.set(lane, result[lane]);
    Values::at(a.x_data, a.x.offset(input)) = dx;
  }
}
