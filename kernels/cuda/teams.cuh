// Combines elements in order along the middle axis of dense (outer, length, inner) arrays.
//
// A team of threads takes a line a tile at a time, through shared memory so that a warp reads and
// writes neighbours. Where lines are few, each blockIdx.y takes a share of them, and a launch
// before leaves the shares' totals. No atomics, so the bits are repeatable.

using Long = long long;

struct Lines { Long count, length, inner, width, team, share, shares, is_reversed; };

// Threads are numbered by group, then by rank in the team, then by `width` adjacent lines.
// A State sums up a run of elements: `none()` is that of no elements, and `then` joins two runs.
template <class State> struct Team {
  const int size, width, rank;
  const Long line, origin, step, first, end;
  const bool exists;  // a line past the last one still joins the barriers

  INLINE Team(const Lines& lines)
      : size(lines.team), width(lines.width), rank(threadIdx.x / width % size),
        line(Long(blockIdx.x) * (THREADS / size) + threadIdx.x / (size * width) * width +
             threadIdx.x % width),
        origin(line / lines.inner * lines.length * lines.inner + line % lines.inner +
               lines.is_reversed * (lines.length - 1) * lines.inner),
        step(lines.is_reversed ? -lines.inner : lines.inner), first(blockIdx.y * lines.share),
        end(min(first + lines.share, lines.length)), exists(line < lines.count) {}

  // Gives `carried` followed by the elements from `start` to `stop`, and stores each step.
  template <class Load, class Store>
  INLINE State scan(State carried, Long start, Long stop, Load load, Store store) const {
    const int lane = threadIdx.x % width, group = threadIdx.x - rank * width - lane;
    State *upto = memory() + group + lane, *tile = memory() + THREADS + group * ITEMS + lane;
    for (; start < stop; start += size * ITEMS) {
      UNROLLED for (int n = 0, i = rank; n < ITEMS; ++n, i += size)
        tile[i * width] = exists && start + i < stop ? load(start + i) : State::none();
      __syncthreads();
      State own = rank ? State::none() : carried;
      UNROLLED for (int n = 0, i = rank * ITEMS; n < ITEMS; ++n, ++i)
        tile[i * width] = own = own.then(tile[i * width]);
      for (int gap = 1;; gap *= 2) {
        upto[rank * width] = own;
        __syncthreads();
        if (gap >= size) break;
        if (rank >= gap) own = upto[(rank - gap) * width].then(own);
        __syncthreads();
      }
      for (int i = rank; exists && i < size * ITEMS && start + i < stop; i += size) {
        const State before = i < ITEMS ? State::none() : upto[(i / ITEMS - 1) * width];
        store(start + i, before.then(tile[i * width]));
      }
      carried = upto[(size - 1) * width];
      __syncthreads();
    }
    return carried;
  }

  template <class Load> INLINE State total(Long count, Load load) const {
    return scan(State::none(), 0, count, load, [](Long, State) {});
  }

  static INLINE State* memory() {
    __shared__ State states[THREADS * (1 + ITEMS)];
    return states;
  }
};
