// The best k candidates in each segment of a line, in order, by a bitonic network in shared memory.
// It sorts runs of `run` >= k, and then merges them in pairs, keeping only the better half.
// A block holds TILE / `segment` segments. Later launches choose among the earlier ones' winners.

// Each line of x has this `length`, and is down to so many `candidates`, in so many `segments`.
struct Round { long long lines, length, candidates, k, run, segment, segments; };

constexpr long long NOBODY = 0x7fffffff;  // the position of padding, which loses every tie

INLINE bool is_above(HELD a, HELD b) { return a > b || (a != a && b == b); }

// Calls `visit(slot, line, which segment of it, place in that)` for this thread's slots.
template <class Visit> INLINE void each_slot(const Round& round, Visit visit) {
  const unsigned segment = round.segment, segments = round.segments;
  for (unsigned slot = threadIdx.x; slot < TILE; slot += THREADS) {
    const unsigned number = blockIdx.x * (TILE / segment) + slot / segment;
    visit(slot, number / segments, number % segments, slot % segment);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
opsreg_top_k(const ITEM* x, const long long* earlier, ITEM* values, long long* winners,
             const Round round) {
  __shared__ HELD held[TILE];
  __shared__ int positions[TILE];
  const int run = round.run, segment = round.segment;
  // In each run that starts at a multiple of `span`, orders the pairs i and i ^ `flip`.
  const auto order = [&](int span, int gap, int flip) {
    __syncthreads();
    const int pairs = gap < run ? run / 2 : run, shift = __popc(pairs - 1);
    for (int pair = threadIdx.x; pair < TILE / span * pairs; pair += THREADS) {
      const int own = pair & (pairs - 1), low = own & (gap - 1);
      const int i = (pair >> shift) * span + 2 * (own - low) + low, j = i ^ flip;
      const HELD a = held[i], b = held[j];
      const int p = positions[i], q = positions[j];
      const bool loses = LARGEST ? is_above(b, a) : is_above(a, b);
      if (loses || (!is_above(a, b) && !is_above(b, a) && q < p))
        held[i] = b, held[j] = a, positions[i] = q, positions[j] = p;
    }
  };
  each_slot(round, [&](int slot, long long line, long long part, int place) {
    const long long i = part * segment + place;
    long long position = line < round.lines && i < round.candidates ? i : NOBODY;
    if (position != NOBODY && round.candidates < round.length)
      position = earlier[line * round.candidates + i];
    positions[slot] = position;
    held[slot] = position == NOBODY ? WORST : (HELD)x[line * round.length + position];
  });
  for (int size = 2; size <= run; size *= 2)
    for (int gap = size / 2; gap; gap /= 2) order(run, gap, 2 * gap == size ? size - 1 : gap);
  for (int span = 2 * run; span <= segment; span *= 2) {
    order(span, span / 2, span / 2 + run - 1);
    for (int gap = run / 2; gap; gap /= 2) order(span, gap, gap);
  }
  __syncthreads();
  each_slot(round, [&](int slot, long long line, long long part, int place) {
    if (line >= round.lines || place >= round.k) return;
    const long long i = (line * round.segments + part) * round.k + place;
    winners[i] = positions[slot];
    if (round.segments == 1) values[i] = x[line * round.length + positions[slot]];
  });
}
