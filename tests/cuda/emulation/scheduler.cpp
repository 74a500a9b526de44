// Runs a launch on the host: one block at a time, with a fiber for each of its threads.
// It is built once, and every kernel calls into it through cuda_on_host.h.
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

struct Sizes { unsigned x, y, z; };
Sizes threadIdx, blockIdx, blockDim, gridDim;

namespace host {

enum Fault { NONE, DIVERGENT_BARRIER, INVALID_SHAPE };
enum Barriers { NO_BARRIERS, STRICT, LENIENT };
enum State { RUNNING, AT_BLOCK_BARRIER, AT_WARP_BARRIER, DONE };

struct Fiber {
  void* place[5];  // where it goes on
  State state;
  unsigned mask;     // the lanes that it waits for
  char offered[16];  // its value in a shuffle
};

constexpr size_t MOST_THREADS = 1024, STACK_BYTES = 1 << 16;
static Fiber fibers[MOST_THREADS];
static void* scheduler[5];
static unsigned threads;
static bool backwards;
static void (*kernel)();
unsigned current;
void** arguments;
const int* ranks;
alignas(16) char dynamic_shared[228 << 10];

// swapcontext would make a system call at every switch.
[[gnu::noipa]] static void go_to(void** place) { __builtin_longjmp(place, 1); }
[[gnu::noipa]] static void switch_places(void** from, void** to) {
  if (!__builtin_setjmp(from)) go_to(to);
}

static void become_nth(unsigned n) {
  current = backwards ? threads - 1 - n : n;
  const unsigned row = current / blockDim.x;
  threadIdx = {current % blockDim.x, row % blockDim.y, row / blockDim.y};
}

static void wait(State barrier, unsigned mask = 0) {
  fibers[current].state = barrier;
  fibers[current].mask = mask;
  switch_places(fibers[current].place, scheduler);
}

[[gnu::noipa]] static void make_fiber() {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {malloc(STACK_BYTES), 0, STACK_BYTES};
  makecontext(&context, [] { while (true) wait(DONE), kernel(); }, 0);
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

// A fiber that is done serves again. One that a fault left at a barrier is replaced.
static void start_fibers() {
  for (current = 0; current < threads; ++current) {
    if (fibers[current].state != DONE) make_fiber();
    fibers[current].state = RUNNING;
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
      if (fibers[current].state == RUNNING) switch_places(scheduler, fibers[current].place);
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

void wait_for_block() { wait(AT_BLOCK_BARRIER); }
void wait_for_warp(unsigned mask) { wait(AT_WARP_BARRIER, mask); }

void exchange(unsigned mask, void* value, size_t bytes, unsigned lane) {
  memcpy(fibers[current].offered, value, bytes);
  wait_for_warp(mask);
  const unsigned source = (current & ~31u) + lane;
  const bool is_defined = source < threads && mask >> lane & 1 && fibers[source].state != DONE;
  if (is_defined) memcpy(value, fibers[source].offered, bytes);
  else memset(value, 0xff, bytes);
  wait_for_warp(mask);
}

// `shape` is the grid's three sizes and then the block's.
extern "C" int launch(void (*thread)(), const unsigned* shape, void** given,
                      const int* their_ranks, int reversed, int barriers) {
  gridDim = {shape[0], shape[1], shape[2]};
  blockDim = {shape[3], shape[4], shape[5]};
  threads = blockDim.x * blockDim.y * blockDim.z;
  if (threads > MOST_THREADS || blockDim.z > 64 || gridDim.y > 65535 || gridDim.z > 65535)
    return INVALID_SHAPE;
  arguments = given;
  backwards = reversed;
  ranks = their_ranks;
  kernel = thread;
  const size_t blocks = (size_t)gridDim.x * gridDim.y * gridDim.z;
  for (size_t n = 0; n < blocks; ++n) {
    const size_t block = backwards ? blocks - 1 - n : n, row = block / gridDim.x;
    blockIdx = {unsigned(block % gridDim.x), unsigned(row % gridDim.y), unsigned(row / gridDim.y)};
    if (const Fault fault = run_block(Barriers(barriers))) return fault;
  }
  return NONE;
}

}  // namespace host
