// Element types, and the primitives of formulas that C++ lacks. REAL is the type to compute in.

#if USES_FLOAT16
#include <cuda_fp16.h>
#endif
#if USES_BFLOAT16
#include <cuda_bf16.h>
#endif

#define INLINE __device__ __forceinline__
#define UNROLLED _Pragma("unroll")

using Real = REAL;

template <class T> INLINE Real widen(T stored) { return Real(stored); }
template <class T, class From> INLINE T narrow(From value) { return T(value); }

// N adjacent elements, which move in one instruction.
template <class T, int N> struct alignas(sizeof(T) * N) Pack { T items[N]; };

template <int N, class T> INLINE void load_pack(Real* values, const T* from) {
  const Pack<T, N> pack = *reinterpret_cast<const Pack<T, N>*>(from);
  UNROLLED for (int i = 0; i < N; ++i) values[i] = widen(pack.items[i]);
}

template <int N, class T> INLINE void store_pack(T* to, const Real* values) {
  Pack<T, N> pack;
  UNROLLED for (int i = 0; i < N; ++i) pack.items[i] = narrow<T>(values[i]);
  *reinterpret_cast<Pack<T, N>*>(to) = pack;
}

INLINE Real infinity() { return __int_as_float(0x7f800000); }
INLINE Real not_a_number() { return __int_as_float(0x7fc00000); }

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
