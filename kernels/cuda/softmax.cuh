// Softmax, its logarithm and their gradients. T0, T1 and T2 are the types of the arrays, in order.

INLINE Real exponential(Real x) { return ROUNDS_TO_16_BITS ? __expf(x) : exp(x); }

// The largest element, passing over NaN, which reaches the result through the sum.
INLINE Real load_and_find_top(const Line& line, Tile& values, const T0* x) {
  Real top = -infinity();
  EACH_TILE(line) {
    line.load(values, x, tile, -infinity());
    EACH_HELD top = fmax(top, values[k]);
  }
  return line.reduce(top, -infinity(), [](Real a, Real b) { return fmax(a, b); });
}

INLINE void exponentiate(const Line& line, Tile& values, const T0* x, long long tile, Real top) {
  line.reload(values, x, tile, -infinity());
  EACH_HELD values[k] = exponential(values[k] - top);
}

INLINE Real tile_sum(const Tile& values) {
  Real halves[2] = {};
  EACH_HELD halves[k % 2] += values[k];
  return halves[0] + halves[1];
}

#if IS_SOFTMAX
LINE_KERNEL opsreg_softmax(const T0* x, T1* y, const Geometry geometry) {
  const Line line(geometry);
  Tile e;
  const Real top = load_and_find_top(line, e, x);
  double total = 0;
  EACH_TILE(line) {
    exponentiate(line, e, x, tile, top);
    total += tile_sum(e);
  }
  const Real scale = 1 / line.sum(Real(total));
  EACH_TILE(line) {
    if (!line.is_one_tile()) exponentiate(line, e, x, tile, top);
    EACH_HELD e[k] *= scale;
    line.store(y, e, tile);
  }
}
#endif

#if IS_LOG_SOFTMAX
LINE_KERNEL opsreg_log_softmax(const T0* x, T1* y, const Geometry geometry) {
  const Line line(geometry);
  Tile values, e;
  const Real top = load_and_find_top(line, values, x);
  // The largest terms are exactly 1. Apart from them, a tiny remainder keeps its digits.
  double others = 0;
  Real largest = 0;
  EACH_TILE(line) {
    line.reload(values, x, tile, -infinity());
    EACH_HELD {
      const Real shifted = values[k] - top;
      e[k] = shifted == 0 ? 0 : exponential(shifted);
      largest += shifted == 0;
    }
    others += tile_sum(e);
  }
  const Real ties = line.sum(largest) - 1;
  const Real log_total = log1p(line.sum(Real(others)) + ties);
  EACH_TILE(line) {
    line.reload(values, x, tile, -infinity());
    EACH_HELD values[k] = values[k] - top - log_total;
    line.store(y, values, tile);
  }
}
#endif

#if IS_SOFTMAX_BP || IS_LOG_SOFTMAX_BP
// With s = softmax(x), these are s * (g - sum(s * g)) and g - s * sum(g).
LINE_KERNEL KERNEL_NAME(const T0* x, const T1* g, T2* dx, const Geometry geometry) {
  constexpr bool of_logarithm = IS_LOG_SOFTMAX_BP;
  const Line line(geometry);
  Tile e, upstream;
  const Real top = load_and_find_top(line, e, x);
  double total = 0, weighted = 0;
  EACH_TILE(line) {
    line.load(upstream, g, tile, 0);
    exponentiate(line, e, x, tile, top);
    Real few = 0;
    EACH_HELD few = fma(of_logarithm ? Real(1) : e[k], upstream[k], few);
    total += tile_sum(e);
    weighted += few;
  }
  const Real scale = 1 / line.sum(Real(total));
  const Real mean = line.sum(weighted) * scale;
  EACH_TILE(line) {
    line.reload(upstream, g, tile, 0);
    if (!line.is_one_tile()) exponentiate(line, e, x, tile, top);
    EACH_HELD e[k] = of_logarithm ? upstream[k] - e[k] * mean : e[k] * scale * (upstream[k] - mean);
    line.store(dx, e, tile);
  }
}
#endif
