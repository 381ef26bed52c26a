// Types and functions for every kernel. It has no #include, so hipRTC and NVRTC both compile it.
// Macros: REAL is the type to compute in, and INDEX the integer type of element indices.

#define DEVICE __device__ __forceinline__
#define KERNEL extern "C" __global__ void

// On some GPUs a kernel starts before earlier ones end, and then waits at its first line. To set up
// meanwhile, its body states where to wait: before any use of global memory. It may also state where
// it is so near its end that the next kernel should set up beside it. See cuda/overlap.py.
#ifndef WAIT_FOR_EARLIER_KERNELS
#define WAIT_FOR_EARLIER_KERNELS()
#define LET_NEXT_KERNEL_START()
#endif

using int8 = signed char;
using uint8 = unsigned char;
using int16 = short;
using int32 = int;
using int64 = long long;
using float32 = float;
using float64 = double;
struct float16 { unsigned short bits; };
struct bfloat16 { unsigned short bits; };

using Real = REAL;
using Index = INDEX;

DEVICE Index first_item() { return Index(blockIdx.x) * Index(blockDim.x) + Index(threadIdx.x); }
DEVICE Index item_step() { return Index(gridDim.x) * Index(blockDim.x); }
DEVICE Real infinity() { return __uint_as_float(0x7f800000u); }

// Conversions. Integers round half to even and saturate, and NaN becomes 0. A bool is x != 0.

template <class T> DEVICE Real widen(T x) { return Real(x); }
DEVICE Real widen(bfloat16 x) { return __uint_as_float(unsigned(x.bits) << 16); }
DEVICE Real widen(float16 x) {
#ifdef __CUDA_ARCH__
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
#else
  return Real(__builtin_bit_cast(_Float16, x.bits));
#endif
}

DEVICE Real saturated(Real x, Real low, Real high) {
  return x != x ? Real(0) : x < low ? low : x > high ? high : rint(x);
}

DEVICE void narrow(float32& to, Real x) { to = float32(x); }
DEVICE void narrow(float64& to, Real x) { to = x; }
DEVICE void narrow(int8& to, Real x) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(Real) == 4) {
    int whole;
    asm("cvt.rni.sat.s8.f32 %0, %1;" : "=r"(whole) : "f"(float(x)));
    to = whole;
    return;
  }
#endif
  to = int8(saturated(x, -128, 127));
}
DEVICE void narrow(uint8& to, Real x) { to = uint8(saturated(x, 0, 255)); }
DEVICE void narrow(int16& to, Real x) { to = int16(saturated(x, -32768, 32767)); }
DEVICE void narrow(int32& to, Real x) { to = int32(saturated(x, -2147483648.0, 2147483647.0)); }
DEVICE void narrow(int64& to, Real x) {
  const Real limit = 9223372036854775808.0;  // one more than the maximum, which no Real can hold
  to = x >= limit ? 0x7fffffffffffffffLL : int64(saturated(x, -limit, limit));
}
DEVICE void narrow(bool& to, Real x) { to = x != 0; }
DEVICE void narrow(bfloat16& to, Real x) {
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(to.bits) : "f"(float(x)));
#else
  unsigned bits = __float_as_uint(float(x));
  to.bits = x != x ? 0x7fc0u : (bits + 0x7fffu + (bits >> 16 & 1u)) >> 16;
#endif
}
DEVICE void narrow(float16& to, Real x) {
#ifdef __CUDA_ARCH__
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(to.bits) : "f"(float(x)));
#else
  to.bits = __builtin_bit_cast(unsigned short, _Float16(float(x)));
#endif
}

// A vector of N adjacent elements, loaded or stored in one memory access.
template <class T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Lanes {
  T lane[N];
  DEVICE Real operator[](int i) const { return widen(lane[N == 1 ? 0 : i]); }
  DEVICE void set(int i, Real x) { narrow(lane[i], x); }
  static DEVICE Lanes& at(const void* data, Index offset) { return *(Lanes*)((T*)data + offset); }
};

// A size that is fixed with the plan, so that dividing by it takes only a product and a shift.
struct Radix {
  int64 value;
  unsigned multiplier, shift;

  // Removes the lowest digit from `item`, in this base, and returns it.
  DEVICE Index take(Index& item) const {
    const unsigned long long product = (unsigned long long)unsigned(item) * multiplier;
    const Index whole = item;
    item = sizeof(Index) == 4 ? Index(product >> shift) : item / Index(value);
    return whole - item * Index(value);
  }
};

// The sizes of some axes, innermost first, and each operand's strides along them.
// With a FIXED_RANK of 0, one compiled kernel serves every rank.
template <int OPERAND_COUNT, int FIXED_RANK = 0> struct Axes {
  static constexpr int ROOM = FIXED_RANK ? FIXED_RANK : 8;
  int64 count, rank;
  struct { Radix size; int64 strides[OPERAND_COUNT]; } axes[ROOM];

  // Adds the offset of the flat index `item` to each operand's offset.
  DEVICE void advance(Index (&offsets)[OPERAND_COUNT], Index item) const {
#pragma unroll
    for (int at = 0; at < ROOM; ++at) {
      const bool last = at + 1 >= (FIXED_RANK ? FIXED_RANK : rank);
      const Index position = last ? item : axes[at].size.take(item);
#pragma unroll
      for (int i = 0; i < OPERAND_COUNT; ++i) offsets[i] += position * Index(axes[at].strides[i]);
      if (last) break;
    }
  }
};

constexpr int MAX_SCALARS = 4;

// Maximum and minimum that propagate NaN, which fmin and fmax would drop.
DEVICE Real larger(Real a, Real b) {
#if __CUDA_ARCH__ >= 800
  if constexpr (sizeof(Real) == 4) {
    float result;
    asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(float(a)), "f"(float(b)));
    return result;
  }
#endif
  return a > b || a != a ? a : b;
}
DEVICE Real smaller(Real a, Real b) {
#if __CUDA_ARCH__ >= 800
  if constexpr (sizeof(Real) == 4) {
    float result;
    asm("min.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(float(a)), "f"(float(b)));
    return result;
  }
#endif
  return a < b || a != a ? a : b;
}
