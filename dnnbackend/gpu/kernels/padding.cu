// Borders that repeat elements of x. Macros: MODE is a Mode.

enum Mode { REFLECT, REPLICATE, CIRCULAR };

// The backward pass has dx and dy in the places of x and y.
struct Arguments {
  int64 before[3];
  Image x, y;
  T *x_data, *y_data;
};

// Elements are moved as they are, so this serves every type.
KERNEL pad_forward(const Arguments a) {
  for (Index item = first_item(); item < a.y.count(); item += item_step()) {
    const Position output = a.y.position(item);
    Position input = output;
    for (int axis = 3 - SPATIAL; axis < 3; ++axis) {
      const Index at = output.at[axis] - Index(a.before[axis]), last = a.x.size(2 + axis) - 1;
      const Index ahead = MODE == REFLECT ? -at : MODE == CIRCULAR ? at + last + 1 : 0;
      const Index behind = MODE == REFLECT ? 2 * last - at : MODE == CIRCULAR ? at - last - 1 : last;
      input.at[axis] = at < 0 ? ahead : at > last ? behind : at;
    }
    a.y.store(a.y_data, output, a.x.load(a.x_data, input));
  }
}

// Calls `visit(position)` for each position along one axis of y that holds a copy of x at `at`.
template <int AXIS, class Visit> DEVICE void each_copy(const Arguments& a, Index at, Visit visit) {
  const Index before = a.before[AXIS], last = a.x.size(2 + AXIS) - 1, end = a.y.size(2 + AXIS);
  if constexpr (AXIS < 3 - SPATIAL) {
    visit(0);
  } else if constexpr (MODE == REPLICATE) {
    const Index high = at == last ? end : before + at + 1;
    for (Index copy = at == 0 ? 0 : before + at; copy < high; ++copy) visit(copy);
  } else {
    const Index ahead = before + (MODE == REFLECT ? -at : at - last - 1);
    const Index behind = before + (MODE == REFLECT ? 2 * last - at : at + last + 1);
    visit(before + at);
    if (ahead >= 0 && ahead < before) visit(ahead);
    if (behind > before + last && behind < end) visit(behind);
  }
}

// Each element of dx gathers from its copies, so no atomics are needed.
KERNEL pad_backward(const Arguments a) {
  for (Index item = first_item(); item < a.x.count(); item += item_step()) {
    const Position input = a.x.position(item);
    Real total[LANES] = {};
    each_copy<0>(a, input.at[0], [&](Index d) {
      each_copy<1>(a, input.at[1], [&](Index h) {
        each_copy<2>(a, input.at[2], [&](Index w) {
          const Values dy = a.y.load(a.y_data, {input.n, input.c, {d, h, w}});
          FOR_LANES total[lane] += dy[lane];
        });
      });
    });
    Values dx;
    FOR_LANES dx.set(lane, total[lane]);
    a.x.store(a.x_data, input, dx);
  }
}
