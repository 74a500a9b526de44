// What CUDA C++ needs in order to build for the host, where scheduler.cpp runs it.
#include <math.h>

#include <cassert>
#include <cstddef>
#include <cstdlib>
#include <cstring>
#include <type_traits>
#include <utility>

// NVIDIA's headers have host code for the conversions and operators.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#undef __shared__
#undef __global__
#undef __forceinline__
#undef __launch_bounds__
#define __shared__ alignas(16) static
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define EXPORTED __attribute__((externally_visible))  // all else is dropped unless it is used

extern uint3 threadIdx, blockIdx, blockDim, gridDim;
static const int warpSize = 32;

namespace host {

extern unsigned current;
extern void** arguments;
extern const int* ranks;
extern char dynamic_shared[];
void wait_for_block();
void wait_for_warp(unsigned mask);
void exchange(unsigned mask, void* value, size_t bytes, unsigned lane);

template <class T> T shuffle(unsigned mask, T value, unsigned lane) {
  exchange(mask, &value, sizeof value, lane);
  return value;
}

// CuPy's CIndexer and CArray with the rank as a variable, so that one build serves every rank.
struct Indexer {
  const ptrdiff_t* words;  // the size, then the shape
  int rank;
  ptrdiff_t index[32];

  Indexer(void* given, int rank) : words((ptrdiff_t*)given), rank(rank) {}
  ptrdiff_t size() const { return words[0]; }
  const ptrdiff_t* get() const { return index; }
  void set(ptrdiff_t i) {
    for (int axis = rank - 1; axis > 0; --axis)
      index[axis] = i % words[1 + axis], i /= words[1 + axis];
    index[0] = i;
  }
};

template <class T> struct Array {
  using index_t = int;  // as CuPy chooses for arrays of the sizes that are emulated
  const ptrdiff_t* words;  // the address, the size, the shape, then the strides
  int rank;

  Array(void* given, int rank) : words((ptrdiff_t*)given), rank(rank) {}
  ptrdiff_t size() const { return words[1]; }
  const ptrdiff_t* shape() const { return words + 2; }
  const ptrdiff_t* strides() const { return words + 2 + rank; }
  template <class I> T& operator[](const I* index) const {
    ptrdiff_t address = words[0];
    for (int axis = 0; axis < rank; ++axis) address += strides()[axis] * index[axis];
    return *(T*)address;
  }
  T& operator[](ptrdiff_t i) const {
    Indexer indexer((void*)(words + 1), rank);
    indexer.set(i);
    return (*this)[indexer.get()];
  }
};

template <class T> T argument(size_t position, T*) { return *(T*)arguments[position]; }
inline Indexer argument(size_t position, Indexer*) {
  return {arguments[position], ranks[position]};
}
template <class T> Array<T> argument(size_t position, Array<T>*) {
  return {arguments[position], ranks[position]};
}

template <class... A, size_t... I> void call(void (*function)(A...), std::index_sequence<I...>) {
  function(argument(I, (A*)nullptr)...);
}
template <class... A> void call(void (*function)(A...)) {
  call(function, std::index_sequence_for<A...>{});
}

}  // namespace host

inline void __syncthreads() { host::wait_for_block(); }
inline void __syncwarp(unsigned mask = ~0u) { host::wait_for_warp(mask); }

template <class T> T __shfl_sync(unsigned mask, T value, unsigned lane) {
  return host::shuffle(mask, value, lane & 31);
}
template <class T> T __shfl_xor_sync(unsigned mask, T value, unsigned bits, unsigned width = 32) {
  const unsigned lane = host::current & 31, other = lane ^ bits;  // a later group is out of reach
  return host::shuffle(mask, value, other / width > lane / width ? lane : other);
}
template <class T> T __shfl_down_sync(unsigned mask, T value, unsigned distance) {
  const unsigned lane = host::current & 31;
  return host::shuffle(mask, value, lane + distance < 32 ? lane + distance : lane);
}

// Only one thread runs at a time, so these need not be atomic.
#define HOST_ATOMIC(name, T, update) \
  inline T name(T* address, T value) { const T old = *address; *address = update; return old; }
#define HOST_ATOMIC_ADD(T) HOST_ATOMIC(atomicAdd, T, old + value)
#define HOST_INTEGER_ATOMICS(T)                          \
  HOST_ATOMIC_ADD(T)                                     \
  HOST_ATOMIC(atomicMax, T, old < value ? value : old)   \
  HOST_ATOMIC(atomicMin, T, value < old ? value : old)
HOST_INTEGER_ATOMICS(int)
HOST_INTEGER_ATOMICS(unsigned)
HOST_INTEGER_ATOMICS(unsigned long long)
HOST_ATOMIC_ADD(float)
HOST_ATOMIC_ADD(double)
template <class T, class U, class V> T atomicCAS(T* address, U expected, V value) {
  const T old = *address;
  if (old == T(expected)) *address = value;
  return old;
}

#define HOST_BIT_CAST(name, From, To) \
  inline To name(From value) { To bits; memcpy(&bits, &value, sizeof bits); return bits; }
HOST_BIT_CAST(__float_as_int, float, int)
HOST_BIT_CAST(__int_as_float, int, float)
HOST_BIT_CAST(__float_as_uint, float, unsigned)
HOST_BIT_CAST(__uint_as_float, unsigned, float)
HOST_BIT_CAST(__double_as_longlong, double, long long)
HOST_BIT_CAST(__longlong_as_double, long long, double)

// CUDA's min and max take any two numbers, and pass over a NaN.
#define HOST_EXTREME(name, better)                                                          \
  template <class A, class B,                                                               \
            class = std::enable_if_t<std::is_arithmetic_v<A> && std::is_arithmetic_v<B>>>   \
  std::common_type_t<A, B> name(A a, B b) { return a != a ? b : b != b || a better b ? a : b; }
HOST_EXTREME(min, <)
HOST_EXTREME(max, >)

inline int __clz(unsigned value) { return value ? __builtin_clz(value) : 32; }
inline int __popc(unsigned value) { return __builtin_popcount(value); }
inline int __popcll(unsigned long long value) { return __builtin_popcountll(value); }
inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
inline float rsqrtf(float value) { return 1 / sqrtf(value); }
inline float rsqrt(float value) { return 1 / sqrtf(value); }
inline double rsqrt(double value) { return 1 / sqrt(value); }
inline float normcdff(float value) { return erfc(-value * M_SQRT1_2) / 2; }
inline double normcdf(double value) { return erfc(-value * M_SQRT1_2) / 2; }
#define __expf expf
#define __fdividef(a, b) ((a) / (b))
