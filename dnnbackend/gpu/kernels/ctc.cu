// CTC by the forward-backward recursion, in log space. Macro: T is the logits' type.
// Scores grow with the sequence's length, so they are doubles. Only their differences, which are
// small, are computed as Real.

enum Status { INFEASIBLE, TO_DO, DONE };  // DONE: computed by the vendor's library
struct Sample { int32 status, steps, label_count; };
struct Strides { int64 step, sample, label; };

struct Arguments {
  int64 steps, batch, classes, blank, loss_stride;
  double infeasible_loss;
  Strides logits, gradient;
  void *logit_data, *gradient_data;
  Real* loss;
  const Sample* samples;
  const int32* labels;  // [batch][longest]
  double *normalisers, *log_totals, *scores;  // scores: [2][batch][steps][2 * longest + 1]
  int64 longest;

  DEVICE Real logit(int64 t, int64 n, int64 c) const {
    const Index offset = t * logits.step + n * logits.sample + c * logits.label;
    return Lanes<T, 1>::at(logit_data, offset)[0];
  }
  DEVICE double log_p(int64 t, int64 n, int64 c) const {
    return logit(t, n, c) - normalisers[t * batch + n];
  }
  // A sample's states are its labels, with a blank before, between and after them.
  DEVICE int64 class_of(int64 n, int state) const {
    return state % 2 ? labels[n * longest + state / 2] : blank;
  }
  DEVICE double* row(bool backward, int64 n, int64 t) const {
    return scores + ((backward * batch + n) * steps + t) * (2 * longest + 1);
  }
};

DEVICE double never() { return -infinity(); }

DEVICE double log_sum(double a, double b, double c) {
  const double top = fmax(a, fmax(b, c));
  if (top == never()) return a + b + c;  // minus infinity, unless one is NaN
  return top + log(exp(Real(a - top)) + exp(Real(b - top)) + exp(Real(c - top)));
}

KERNEL ctc_normalisers(Arguments a) {
  for (Index item = first_item(); item < a.steps * a.batch; item += item_step()) {
    const Index t = item / Index(a.batch), n = item % Index(a.batch);
    if (a.samples[n].status != TO_DO || t >= a.samples[n].steps) continue;
    Real top = -infinity();
    for (Index c = 0; c < a.classes; ++c) top = larger(top, a.logit(t, n, c));
    double sum = 0;
    for (Index c = 0; c < a.classes; ++c) sum += exp(a.logit(t, n, c) - top);
    a.normalisers[item] = top + log(sum);
  }
}

// Each block computes the forward (alpha) or backward (beta) scores of one sample.
KERNEL ctc_scores(Arguments a) {
  for (Index task = blockIdx.x; task < 2 * a.batch; task += gridDim.x) {
    const Index n = task / 2;
    const bool backward = task % 2;
    const Sample sample = a.samples[n];
    const int states = 2 * sample.label_count + 1, from = backward ? 1 : -1;
    const int steps = sample.status == TO_DO ? sample.steps : 0;
    for (int step = 0; step < steps; ++step) {
      const int t = backward ? steps - 1 - step : step;
      for (int passed = threadIdx.x; passed < states; passed += blockDim.x) {
        const int s = backward ? states - 1 - passed : passed;
        double arriving = passed < 2 ? 0 : never();
        if (step > 0) {
          const double* last = a.row(backward, n, t + from);
          // A path may jump over the blank between two different labels.
          const bool jumps = passed >= 2 && a.class_of(n, s) != a.class_of(n, s + 2 * from);
          arriving = log_sum(last[s], passed >= 1 ? last[s + from] : never(),
                             jumps ? last[s + 2 * from] : never());
        }
        a.row(backward, n, t)[s] = arriving + a.log_p(t, n, a.class_of(n, s));
      }
      __syncthreads();
    }
    if (threadIdx.x == 0 && !backward && sample.status != DONE) {
      double total = sample.status == TO_DO ? 0 : never();
      if (steps > 0) {
        const double* last = a.row(false, n, steps - 1);
        total = log_sum(last[states - 1], states > 1 ? last[states - 2] : never(), never());
      }
      a.log_totals[n] = total;
      a.loss[n * a.loss_stride] = total == never() ? a.infeasible_loss : 0 - total;
    }
  }
}

KERNEL ctc_gradient(Arguments a) {
  for (Index item = first_item(); item < a.steps * a.batch * a.classes; item += item_step()) {
    const Index c = item % Index(a.classes), frame = item / Index(a.classes);
    const Index t = frame / Index(a.batch), n = frame % Index(a.batch);
    const Sample sample = a.samples[n];
    if (t < sample.steps && sample.status == DONE) continue;
    Real gradient = 0;
    if (t < sample.steps && a.log_totals[n] != never()) {
      // Both directions' scores include this step's own probability.
      const double log_p = a.log_p(t, n, c), common = log_p + a.log_totals[n];
      const double *alpha = a.row(false, n, t), *beta = a.row(true, n, t);
      gradient = exp(Real(log_p));
      for (int s = c != a.blank; s <= 2 * sample.label_count && log_p != never(); s += 2)
        if (a.class_of(n, s) == c) gradient -= exp(Real(alpha[s] + beta[s] - common));
      if (common != common) gradient = common;
    }
    const Index offset = t * a.gradient.step + n * a.gradient.sample + c * a.gradient.label;
    Lanes<T, 1>::at(a.gradient_data, offset).set(0, gradient);
  }
}
