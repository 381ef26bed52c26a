// The activation functions and their slopes. It follows the prelude in every kernel.
// Macros: with NARROW_DATA, results are rounded to 16 bits or fewer. The special functions are then
// the GPU's own instructions, whose error is at most a thirtieth of that rounding.

namespace special {

#if NARROW_DATA && defined(__CUDA_ARCH__)
DEVICE Real power_of_two(Real x) { asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }
DEVICE Real reciprocal(Real x) { asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }
DEVICE Real square_root(Real x) { asm("sqrt.approx.f32 %0, %0;" : "+f"(x)); return x; }
DEVICE Real binary_log(Real x) { return __log2f(x); }
#elif NARROW_DATA
DEVICE Real power_of_two(Real x) { return __builtin_amdgcn_exp2f(x); }
DEVICE Real reciprocal(Real x) { return __builtin_amdgcn_rcpf(x); }
DEVICE Real square_root(Real x) { return sqrt(x); }
DEVICE Real binary_log(Real x) { return log2(x); }
#else
DEVICE Real reciprocal(Real x) { return 1 / x; }
DEVICE Real square_root(Real x) { return sqrt(x); }
#endif

// exp(factor * x). The factor is a constant, so it merges with the change of base.
DEVICE Real exponential(Real x, double factor = 1) {
#if NARROW_DATA
  return power_of_two(Real(factor * 1.4426950408889634) * x);
#else
  return exp(Real(factor) * x);
#endif
}

#if NARROW_DATA
// Where these results are near 0, the instructions' error is too large a part, so a series serves.
DEVICE Real exp_minus_one(Real x) {
  const Real series = x * (1 + x * (1 / 2.f + x * (1 / 6.f + x * (1 / 24.f))));
  return fabs(x) < 0.125f ? series : exponential(x) - 1;
}
DEVICE Real logarithm(Real x, Real x_minus_one) {
  const Real u = x_minus_one, series = u * (1 - u * (1 / 2.f - u * (1 / 3.f - u * (1 / 4.f))));
  return fabs(u) < 0.0625f ? series : 0.6931471806f * binary_log(x);
}
DEVICE Real logarithm(Real x) { return logarithm(x, x - 1); }
DEVICE Real log_one_plus(Real x) { return logarithm(1 + x, x); }
#else
DEVICE Real exp_minus_one(Real x) { return expm1(x); }
DEVICE Real logarithm(Real x) { return log(x); }
DEVICE Real log_one_plus(Real x) { return log1p(x); }
#endif

DEVICE Real sigmoid(Real x) { return reciprocal(1 + exponential(x, -1)); }

DEVICE Real sigmoid_slope(Real x) {
  const Real small = exponential(fabs(x), -1);
  return small * reciprocal((1 + small) * (1 + small));
}

DEVICE Real hard_sigmoid(Real x) { return smaller(larger(x + 3, 0), 6) * Real(1.0 / 6); }

DEVICE Real bell(Real x) { return exponential(x * x, -0.5); }

DEVICE Real normal_cdf(Real x) {
#if NARROW_DATA
  // A minimax fit of the tail over the bell curve. Its relative error is 4.7e-6 for |x| up to 14,
  // beyond which the tail underflows.
  const Real t = reciprocal(1 + 0.31f * fabs(x));
  Real fit = -0.07393651855f;
  fit = fit * t + 0.18047155819f;
  fit = fit * t + 0.01572189123f;
  fit = fit * t + 0.13344116586f;
  fit = fit * t + 0.12043867087f;
  fit = fit * t + 0.12386091879f;
  const Real tail = fit * t * bell(x);
  return x > 0 ? 1 - tail : tail;
#else
  return erfc(x * Real(-0.7071067811865476)) / 2;
#endif
}

DEVICE Real normal_density(Real x) { return Real(0.3989422804014327) * bell(x); }

// The tanh form of GELU is x * sigmoid(LINEAR x + CUBIC x^3), which does not cancel below zero.
constexpr Real GELU_LINEAR = 1.5957691216057308, GELU_CUBIC = 0.044715 * 1.5957691216057308;

DEVICE Real gelu_logit(Real x) { return x * (GELU_LINEAR + GELU_CUBIC * (x * x)); }

DEVICE Real gelu_tanh_slope(Real x) {
  const Real logit = gelu_logit(x), term = x * sigmoid_slope(logit);
  // In this order, a term of 0 never meets a square that has overflowed.
  return sigmoid(logit) + GELU_LINEAR * term + 3 * GELU_CUBIC * term * x * x;
}

// Mish's tanh(softplus(x)) is n / (n + 2), where n = e^x (e^x + 2).
struct MishGate {
  Real value, slope;

  DEVICE MishGate(Real x) {
    const Real saturation = 20;  // from here on the gate is 1, in double too
    const Real e = exponential(fmin(x, saturation)), n = e * (e + 2), inverse = reciprocal(n + 2);
    value = n * inverse;
    slope = x > saturation ? 0 : 4 * (e * inverse) * ((e + 1) * inverse);
  }
};

}  // namespace special

struct ActivationParameters { double alpha, beta, gamma; };

struct Activation {
  enum Mode {
    IDENTITY, SIGMOID, TANH, RELU, RELU6, CLIPPED_RELU, BAND_PASS, LEAKY_RELU, ELU, SOFTPLUS, ABS,
    POWER, GELU, GELU_TANH, SILU, HARD_SIGMOID, HARD_SWISH, MISH, EXP, LOG, SQRT
  };
  Mode mode;  // always a constant, so that the switches fold away
  Real alpha, beta, gamma;

  DEVICE Activation(Mode mode, const ActivationParameters& given)
      : mode(mode), alpha(given.alpha), beta(given.beta), gamma(given.gamma) {}

  DEVICE Real operator()(Real x) const {
    using namespace special;
    const Real zero = 0;
    switch (mode) {
      case SIGMOID: return sigmoid(x);
      case TANH: return beta * tanh(alpha * x);
      case RELU: return larger(x, zero);
      case RELU6: return smaller(larger(x, zero), 6);
      case CLIPPED_RELU: return smaller(larger(x, zero), alpha);
      case BAND_PASS: return smaller(larger(x, -alpha), alpha);
      case LEAKY_RELU: return x > zero ? x : alpha * x;
      case ELU: return x > zero ? x : alpha * exp_minus_one(x);
      case SOFTPLUS: return larger(x, zero) + log_one_plus(exponential(fabs(x), -1));
      case ABS: return fabs(x);
      case POWER: return pow(alpha + beta * x, gamma);
      case GELU: return x * normal_cdf(x);
      case GELU_TANH: return x * sigmoid(gelu_logit(x));
      case SILU: return x * sigmoid(x);
      case HARD_SIGMOID: return hard_sigmoid(x);
      case HARD_SWISH: return x * hard_sigmoid(x);
      case MISH: return x * MishGate(x).value;
      case EXP: return exponential(x);
      case LOG: return logarithm(x);
      case SQRT: return square_root(x);
      default: return x;
    }
  }

  DEVICE Real slope(Real x) const {
    using namespace special;
    const Real half = 0.5, one = 1;
    // The smooth functions propagate NaN by themselves.
    switch (mode) {
      case SIGMOID: return sigmoid_slope(x);
      case TANH: return 4 * alpha * beta * sigmoid_slope(2 * alpha * x);
      case SOFTPLUS: return sigmoid(x);
      case GELU: return normal_cdf(x) + x * normal_density(x);
      case GELU_TANH: return gelu_tanh_slope(x);
      case SILU: return sigmoid(x) * (one + x * (one - sigmoid(x)));
      case MISH: return MishGate(x).value + x * MishGate(x).slope;
      case EXP: return exponential(x);
      case LOG: return one / x;
      case SQRT: return half * rsqrt(x);
      default: return x != x ? x : piecewise_slope(x);
    }
  }

 private:
  DEVICE Real piecewise_slope(Real x) const {
    const Real zero = 0, half = 0.5, one = 1;
    switch (mode) {
      case RELU: return x > zero;
      case RELU6: return x > zero && x < 6;
      case CLIPPED_RELU: return x > zero && x < alpha;
      case BAND_PASS: return fabs(x) < alpha;
      case LEAKY_RELU: return x > zero ? one : alpha;
      case ELU: return x > zero ? one : alpha * special::exponential(x);
      case ABS: return (x > zero) - (x < zero);
      case POWER: return gamma == zero ? zero : beta * gamma * pow(alpha + beta * x, gamma - one);
      case HARD_SIGMOID: return fabs(x) < 3 ? one / 6 : zero;
      case HARD_SWISH: return fabs(x) < 3 ? (x + 3 * half) * (one / 3) : Real(x > zero);
      default: return one;
    }
  }
};
