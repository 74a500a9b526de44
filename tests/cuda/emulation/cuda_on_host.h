// Runs CUDA C++ on the host: one block at a time, with a fiber for each of its threads.
#include <math.h>
#include <ucontext.h>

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

static uint3 threadIdx, blockIdx, blockDim, gridDim;
static const int warpSize = 32;

namespace host {

enum Fault { NONE, DIVERGENT_BARRIER, INVALID_SHAPE };
enum Barriers { NO_BARRIERS, STRICT, LENIENT };
enum State { RUNNING, AT_BLOCK_BARRIER, AT_WARP_BARRIER, DONE };

struct Fiber {
  ucontext_t context;
  State state;
  unsigned mask;     // the lanes that it waits for
  char offered[16];  // its value in a shuffle
};

constexpr size_t MOST_THREADS = 1024, STACK_BYTES = 1 << 16;
static Fiber fibers[MOST_THREADS];
static ucontext_t scheduler;
static unsigned current, threads;
static bool backwards;
static void (*kernel)();
static void** arguments;
alignas(16) static char dynamic_shared[228 << 10];

static void become_nth(unsigned n) {
  current = backwards ? threads - 1 - n : n;
  const unsigned row = current / blockDim.x;
  threadIdx = {current % blockDim.x, row % blockDim.y, row / blockDim.y};
}

static void wait(State barrier, unsigned mask = 0) {
  fibers[current].state = barrier;
  fibers[current].mask = mask;
  swapcontext(&fibers[current].context, &scheduler);
}

static void start_fibers() {
  static char* stacks = (char*)malloc(MOST_THREADS * STACK_BYTES);
  for (unsigned thread = 0; thread < threads; ++thread) {
    ucontext_t& context = fibers[thread].context;
    getcontext(&context);
    context.uc_stack = {stacks + thread * STACK_BYTES, 0, STACK_BYTES};
    context.uc_link = &scheduler;
    makecontext(&context, [] { kernel(), fibers[current].state = DONE; }, 0);
    fibers[thread].state = RUNNING;
  }
}

// Lets the lanes that `thread` waits for go on, if every one of them has arrived.
static void release_warp_of(unsigned thread) {
  Fiber* warp = fibers + (thread & ~31u);
  const unsigned mask = fibers[thread].mask, left = fibers + threads - warp;
  const unsigned lanes = left < 32 ? left : 32;
  for (unsigned lane = 0; lane < lanes; ++lane)
    if (mask >> lane & 1 && warp[lane].state != AT_WARP_BARRIER && warp[lane].state != DONE) return;
  for (unsigned lane = 0; lane < lanes; ++lane)
    if (mask >> lane & 1 && warp[lane].state == AT_WARP_BARRIER) warp[lane].state = RUNNING;
}

static Fault run_block(Barriers barriers) {
  if (barriers == NO_BARRIERS) {
    for (unsigned n = 0; n < threads; ++n) become_nth(n), kernel();
    return NONE;
  }
  for (start_fibers();;) {
    for (unsigned n = 0; n < threads; ++n) {
      become_nth(n);
      if (fibers[current].state == RUNNING) swapcontext(&scheduler, &fibers[current].context);
    }
    for (unsigned thread = 0; thread < threads; ++thread)
      if (fibers[thread].state == AT_WARP_BARRIER) release_warp_of(thread);
    unsigned count[4] = {};
    for (unsigned thread = 0; thread < threads; ++thread) ++count[fibers[thread].state];
    if (count[DONE] == threads) return NONE;
    if (count[RUNNING]) continue;
    if (count[AT_WARP_BARRIER] || (count[DONE] && barriers == STRICT)) return DIVERGENT_BARRIER;
    for (unsigned thread = 0; thread < threads; ++thread)
      if (fibers[thread].state == AT_BLOCK_BARRIER) fibers[thread].state = RUNNING;
  }
}

template <class T> T shuffle(unsigned mask, T value, unsigned lane) {
  memcpy(fibers[current].offered, &value, sizeof value);
  wait(AT_WARP_BARRIER, mask);
  const unsigned source = (current & ~31u) + lane;
  const bool is_defined = source < threads && mask >> lane & 1 && fibers[source].state != DONE;
  if (is_defined) memcpy(&value, fibers[source].offered, sizeof value);
  else memset(&value, 0xff, sizeof value);
  wait(AT_WARP_BARRIER, mask);
  return value;
}

template <class... A, size_t... I> void call(void (*function)(A...), std::index_sequence<I...>) {
  function(*(std::remove_cv_t<A>*)arguments[I]...);
}
template <class... A> void call(void (*function)(A...)) {
  call(function, std::index_sequence_for<A...>{});
}

// `shape` is the grid's three sizes and then the block's.
template <auto Kernel> int launch(const unsigned* shape, void** given, int reversed, int barriers) {
  gridDim = {shape[0], shape[1], shape[2]};
  blockDim = {shape[3], shape[4], shape[5]};
  threads = blockDim.x * blockDim.y * blockDim.z;
  if (threads > MOST_THREADS || blockDim.z > 64 || gridDim.y > 65535 || gridDim.z > 65535)
    return INVALID_SHAPE;
  arguments = given;
  backwards = reversed;
  kernel = [] { call(Kernel); };
  const size_t blocks = (size_t)gridDim.x * gridDim.y * gridDim.z;
  for (size_t n = 0; n < blocks; ++n) {
    const size_t block = backwards ? blocks - 1 - n : n, row = block / gridDim.x;
    blockIdx = {unsigned(block % gridDim.x), unsigned(row % gridDim.y), unsigned(row / gridDim.y)};
    if (const Fault fault = run_block(Barriers(barriers))) return fault;
  }
  return NONE;
}

}  // namespace host

inline void __syncthreads() { host::wait(host::AT_BLOCK_BARRIER); }
inline void __syncwarp(unsigned mask = ~0u) { host::wait(host::AT_WARP_BARRIER, mask); }

template <class T> T __shfl_sync(unsigned mask, T value, unsigned lane) {
  return host::shuffle(mask, value, lane & 31);
}
template <class T> T __shfl_xor_sync(unsigned mask, T value, unsigned bits) {
  return host::shuffle(mask, value, (host::current & 31) ^ bits);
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
