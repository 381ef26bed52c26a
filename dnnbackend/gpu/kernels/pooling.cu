// Pooling over three spatial axes, with any strides.
// Macros: T is the element type, MODE a Mode, LANES the channels that a thread takes, and
// CHANNELS_LAST says which axis neighbouring threads move along.

enum Mode { MAX, AVERAGE, AVERAGE_INCLUSIVE };
using Values = Lanes<T, LANES>;

struct Position { Index n, c, at[3]; };

struct Image {
  int64 sizes[5], strides[5];

  DEVICE Index count() const { return sizes[0] * (sizes[1] / LANES) * sizes[2] * sizes[3] * sizes[4]; }
  DEVICE Index offset(const Position& p) const {
    return p.n * Index(strides[0]) + p.c * Index(strides[1]) + p.at[0] * Index(strides[2]) +
           p.at[1] * Index(strides[3]) + p.at[2] * Index(strides[4]);
  }
  DEVICE Position position(Index item) const {
    const auto take = [&item](Index size) {
      const Index digit = item % size;
      item /= size;
      return digit;
    };
    Position p;
    if (CHANNELS_LAST) p.c = take(sizes[1] / LANES) * LANES;
    for (int axis = 2; axis >= 0; --axis) p.at[axis] = take(sizes[2 + axis]);
    if (!CHANNELS_LAST) p.c = take(sizes[1]);
    p.n = item;
    return p;
  }
};

struct Geometry { int64 window[3], stride[3], before[3], after[3]; };

// The part of x that one output covers, and what an average divides by.
struct Window {
  Index low[3], high[3];
  Real divisor = 1;

  DEVICE Window(const Geometry& g, const Image& x, const Position& output) {
    for (int axis = 0; axis < 3; ++axis) {
      const int64 size = x.sizes[2 + axis], limit = size + g.after[axis];
      const int64 start = output.at[axis] * g.stride[axis] - g.before[axis];
      const int64 end = start + g.window[axis] < limit ? start + g.window[axis] : limit;
      low[axis] = start > 0 ? start : 0;
      high[axis] = end < size ? end : size;
      divisor *= MODE == AVERAGE_INCLUSIVE ? end - start : high[axis] - low[axis];
    }
  }
};

#define FOR_EACH(p, low, high)                                \
  for (p.at[0] = low[0]; p.at[0] < high[0]; ++p.at[0])        \
    for (p.at[1] = low[1]; p.at[1] < high[1]; ++p.at[1])      \
      for (p.at[2] = low[2]; p.at[2] < high[2]; ++p.at[2])

struct ForwardArguments {
  Geometry geometry;
  Image x, y;
  void *x_data, *y_data;
};

KERNEL pool_forward(ForwardArguments a) {
  for (Index item = first_item(); item < a.y.count(); item += item_step()) {
    const Position output = a.y.position(item);
    const Window window(a.geometry, a.x, output);
    Real result[LANES];
    for (int lane = 0; lane < LANES; ++lane) result[lane] = MODE == MAX ? -infinity() : 0;
    Position input = output;
    FOR_EACH(input, window.low, window.high) {
      const Values x = Values::at(a.x_data, a.x.offset(input));
#pragma unroll
      for (int lane = 0; lane < LANES; ++lane)
        result[lane] = MODE == MAX ? larger(result[lane], x[lane]) : result[lane] + x[lane];
    }
    Values y;
#pragma unroll
    for (int lane = 0; lane < LANES; ++lane)
      y.set(lane, MODE == MAX ? result[lane] : result[lane] / window.divisor);
    Values::at(a.y_data, a.y.offset(output)) = y;
  }
}
