// Local response normalisation: y = x * base ** -beta, where base = bias + weight * sum of squares.

struct Arguments {
  int64 behind[4], ahead[4];  // a window's reach along C, D, H and W
  double bias, weight, beta;
  Image x, result, dy, terms;  // result is y or dx
  void *x_data, *result_data, *dy_data;
  Real *direct, *through_base;  // the backward pass's terms, laid out as `terms`
};

template <class Term>
DEVICE Real window_sum(const Image& x, Position centre, const int64 (&behind)[4],
                       const int64 (&ahead)[4], Term term) {
  Box box;
  for (int axis = 0; axis < 3; ++axis) {
    box.low[axis] = clamped(centre.at[axis] - behind[1 + axis], 0, x.size(2 + axis));
    box.high[axis] = clamped(centre.at[axis] + ahead[1 + axis] + 1, 0, x.size(2 + axis));
  }
  const Index end = clamped(centre.c + ahead[0] + 1, 0, x.size(1));
  Position p = centre;
  Real sum = 0;
  for (p.c = clamped(centre.c - behind[0], 0, x.size(1)); p.c < end; ++p.c)
    FOR_EACH(p, box) sum += term(p);
  return sum;
}

DEVICE Real x_at(const Arguments& a, const Position& p) {
  return Values::at(a.x_data, a.x.offset(p))[0];
}

DEVICE Real base_at(const Arguments& a, const Position& centre) {
  const auto square = [&](const Position& p) { return x_at(a, p) * x_at(a, p); };
  return Real(a.bias) + Real(a.weight) * window_sum(a.x, centre, a.behind, a.ahead, square);
}

KERNEL lrn_forward(Arguments a) {
  for (Index item = first_item(); item < a.x.count(); item += item_step()) {
    const Position p = a.x.position(item);
    const Real y = x_at(a, p) * pow(base_at(a, p), -Real(a.beta));
    Values::at(a.result_data, a.result.offset(p)).set(0, y);
  }
}

KERNEL lrn_backward_terms(Arguments a) {
  for (Index item = first_item(); item < a.x.count(); item += item_step()) {
    const Position p = a.x.position(item);
    const Real base = base_at(a, p);
    const Real direct = Values::at(a.dy_data, a.dy.offset(p))[0] * pow(base, -Real(a.beta));
    a.direct[a.terms.offset(p)] = direct;
    a.through_base[a.terms.offset(p)] = direct * x_at(a, p) / base;
  }
}

KERNEL lrn_backward(Arguments a) {
  for (Index item = first_item(); item < a.x.count(); item += item_step()) {
    const Position p = a.x.position(item);
    // The windows that contain this element are centred in its own window, mirrored.
    const auto term = [&](const Position& q) { return a.through_base[a.terms.offset(q)]; };
    const Real through_bases = window_sum(a.x, p, a.ahead, a.behind, term);
    const Real dx =
        a.direct[a.terms.offset(p)] - Real(2 * a.beta * a.weight) * x_at(a, p) * through_bases;
    Values::at(a.result_data, a.result.offset(p)).set(0, dx);
  }
}
