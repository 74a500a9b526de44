// Element types, and the primitives of formulas that C++ lacks.

#if USES_FLOAT16
#include <cuda_fp16.h>
#endif
#if USES_BFLOAT16
#include <cuda_bf16.h>
#endif

#define INLINE __device__ __forceinline__
#define UNROLLED _Pragma("unroll")

// N adjacent elements, which move in one instruction.
template <class T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack { T items[N]; };

INLINE float infinity() { return __int_as_float(0x7f800000); }
INLINE float not_a_number() { return __int_as_float(0x7fc00000); }

// Towards 0. Out of range it gives the nearest integer, and for NaN 0.
template <class T, class Float> INLINE T truncated(Float x, T lowest, T highest) {
  return x >= Float(highest) ? highest : x > Float(lowest) ? T(x) : x == x ? lowest : T(0);
}

// Python's // and %, but 0 for a divisor of 0. The lowest integer over -1 wraps around.
template <class T> INLINE T floor_quotient(T x, T y) {
  if (y == 0) return 0;
  if (T(-1) < 0 && y == T(-1)) return T(0ull - (unsigned long long)x);
  return T(x / y - (x % y != 0 && (x < 0) != (y < 0)));
}
template <class T> INLINE T floor_remainder(T x, T y) {
  return y == 0 ? 0 : T(x - (unsigned long long)floor_quotient(x, y) * y);
}

INLINE float to_exponent(float x) { return __uint_as_float(__float_as_uint(x) << 23); }
INLINE double to_exponent(double x) {
  return __longlong_as_double((unsigned long long)__double_as_longlong(x) << 52);
}

// The constants are the bits of sqrt(1/2).
INLINE int exponent_of(float x) { return int(__float_as_uint(x) - 0x3f3504f3u) >> 23; }
INLINE long long exponent_of(double x) {
  return (long long)(__double_as_longlong(x) - 0x3fe6a09e667f3bcdull) >> 52;
}

INLINE float mantissa_of(float x) {
  return __uint_as_float(__float_as_uint(x) - (unsigned(exponent_of(x)) << 23));
}
INLINE double mantissa_of(double x) {
  return __longlong_as_double(__double_as_longlong(x) - ((unsigned long long)exponent_of(x) << 52));
}
