// A running combination along the middle axis of dense (outer, length, inner) arrays.
//
// A team of threads takes a line a tile at a time, through shared memory so that a warp reads and
// writes neighbours. Where lines are few, each blockIdx.y takes a share of them, and a launch
// before leaves the shares' totals. No atomics, so the bits are repeatable.

using Long = long long;

// Each STATE sums up a run of elements. It is made from one, and the factor that comes before it.
struct Sum {
  WIDE total;
  static INLINE Sum none() { return {0}; }
  static INLINE Sum of(WIDE x, double) { return {x}; }
  INLINE Sum then(Sum next) const { return {total + next.total}; }
  INLINE WIDE value() const { return total; }
};

struct Product {
  WIDE total;
  static INLINE Product none() { return {1}; }
  static INLINE Product of(WIDE x, double) { return {x}; }
  INLINE Product then(Product next) const { return {total * next.total}; }
  INLINE WIDE value() const { return total; }
};

// With its own exponent, since a run may overflow where no prefix does.
struct FloatProduct {
  double mantissa;
  Long exponent;
  static INLINE FloatProduct none() { return {1, 0}; }
  static INLINE FloatProduct of(double x, double, Long scale = 0) {
    int exponent = 0;
    const double mantissa = frexp(x, &exponent);
    return {mantissa, scale + exponent};
  }
  INLINE FloatProduct then(FloatProduct next) const {
    return of(mantissa * next.mantissa, 0, exponent + next.exponent);
  }
  INLINE double value() const { return ldexp(mantissa, int(max(-4096ll, min(exponent, 4096ll)))); }
};

struct LogSumExp {
  double total;
  static INLINE LogSumExp none() { return {-infinity()}; }
  static INLINE LogSumExp of(double x, double) { return {x}; }
  INLINE LogSumExp then(LogSumExp next) const {
    const double gap = total == next.total ? 0 : fabs(total - next.total);
    return {fmax(total, next.total) + log1p(exp(-gap))};
  }
  INLINE double value() const { return total; }
};

struct Recurrence {
  double total, factor;
  static INLINE double times(double a, double b) { return a == 0 || b == 0 ? 0 : a * b; }
  static INLINE Recurrence none() { return {0, 1}; }
  static INLINE Recurrence of(double x, double factor) { return {x, factor}; }
  INLINE Recurrence then(Recurrence next) const {
    return {next.total + times(total, next.factor), times(factor, next.factor)};
  }
  INLINE double value() const { return total; }
};

// Threads are numbered by group, then by rank in the team, then by `width` adjacent lines.
struct Scan { Long lines, length, inner, width, team, share, is_reversed, is_exclusive; };

__shared__ STATE tiles[THREADS * ITEMS], totals[THREADS];

// Gives `carried` combined with the elements from `first` to `end`, and stores each step.
template <class Load, class Store>
INLINE STATE scanned(STATE carried, Long first, Long end, int team, int width, Load load,
                     Store store) {
  const int lane = threadIdx.x % width, rank = threadIdx.x / width % team;
  const int group = threadIdx.x - rank * width - lane;
  STATE *tile = tiles + group * ITEMS + lane, *upto = totals + group + lane;
  for (; first < end; first += team * ITEMS) {
    UNROLLED for (int n = 0, i = rank; n < ITEMS; ++n, i += team)
      tile[i * width] = first + i < end ? load(first + i) : STATE::none();
    __syncthreads();
    STATE own = rank ? STATE::none() : carried;
    UNROLLED for (int n = 0, i = rank * ITEMS; n < ITEMS; ++n, ++i)
      tile[i * width] = own = own.then(tile[i * width]);
    for (int gap = 1;; gap *= 2) {
      upto[rank * width] = own;
      __syncthreads();
      if (gap >= team) break;
      if (rank >= gap) own = upto[(rank - gap) * width].then(own);
      __syncthreads();
    }
    for (int i = rank; i < team * ITEMS && first + i < end; i += team) {
      const STATE before = i < ITEMS ? STATE::none() : upto[(i / ITEMS - 1) * width];
      store(first + i, before.then(tile[i * width]));
    }
    carried = upto[(team - 1) * width];
    __syncthreads();
  }
  return carried;
}

extern "C" __global__ void __launch_bounds__(THREADS)
opsreg_scan(const FACTOR* factors, const TERM* x, RESULT* y, STATE* shares, const Scan scan,
            const bool only_totals) {
  const auto [lines, length, inner, width, team, share, is_reversed, is_exclusive] = scan;
  const Long group = (Long(blockIdx.x) * THREADS + threadIdx.x) / (team * width);
  const Long line = group * width + threadIdx.x % width, step = is_reversed ? -inner : inner;
  const Long origin = (line / inner * length + is_reversed * (length - 1)) * inner + line % inner;
  const bool exists = line < lines;  // the others still join the barriers
  const auto part = [&](Long i) { return exists ? shares[i * scan.lines + line] : STATE::none(); };
  const auto load = [&](Long i) {
    if (!exists || (i -= scan.is_exclusive) < 0) return STATE::none();
    const Long at = origin + i * step;
    return STATE::of((WIDE)x[at], i ? double(factors[at - step]) : 0);
  };
  const auto store = [&](Long i, STATE state) {
    if (exists && !only_totals) y[origin + i * step] = (RESULT)state.value();
  };
  const Long earlier = only_totals ? 0 : blockIdx.y, first = blockIdx.y * share;
  STATE total = scanned(STATE::none(), 0, earlier, team, width, part, [](Long, STATE) {});
  total = scanned(total, first, min(first + share, length), team, width, load, store);
  if (only_totals && exists && threadIdx.x / width % team == 0)
    shares[blockIdx.y * lines + line] = total;
}
