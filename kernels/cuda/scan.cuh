// Running sums and the like. A state is made `of` an element and the factor that comes before it.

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

extern "C" __global__ void __launch_bounds__(THREADS)
opsreg_scan(const FACTOR* factors, const TERM* x, RESULT* y, STATE* shares, const Lines lines,
            const bool is_last) {
  const Team<STATE> team(lines);
  const auto share = [&](Long i) -> STATE& { return shares[i * lines.count + team.line]; };
  const auto load = [&](Long i) {
    const Long at = team.origin + (i -= EXCLUSIVE) * team.step;
    return i < 0 ? STATE::none() : STATE::of((WIDE)x[at], i ? double(factors[at - team.step]) : 0);
  };
  const auto store = [&](Long i, STATE state) {
    if (is_last) y[team.origin + i * team.step] = (RESULT)state.value();
  };
  const STATE before = team.total(is_last ? blockIdx.y : 0, share);
  const STATE total = team.scan(before, team.first, team.end, load, store);
  if (!is_last && team.exists && team.rank == 0) share(blockIdx.y) = total;
}
