// Layer normalisation. Without a bias, the gain is passed twice and the second is not read.

LINE_KERNEL opsreg_layer_norm(const T0* x, T1* y, const Geometry geometry,
                              const T2* gain, const long long gain_stride,
                              const T3* bias, const long long bias_stride,
                              const double epsilon, const double share) {
  const Line line(geometry);
  Tile values, parameters;

  // Moments about a point near the mean do not cancel. For narrower data, double has digits to
  // spare and any element is near enough. Padding with the centre adds nothing to the moments.
  Real centre = widen(x[line.origin]);
  if constexpr (sizeof(Real) == sizeof(double)) {
    double total = 0;
    EACH_TILE(line) {
      line.load(values, x, tile, 0);
      EACH_HELD total += values[k];
    }
    centre = line.sum(total) * share;
  }
  double first = 0, second = 0;
  EACH_TILE(line) {
    line.load(values, x, tile, centre);
    EACH_HELD {
      const double distance = double(values[k]) - double(centre);
      first += distance;
      second = fma(distance, distance, second);
    }
  }
  const double offset = line.sum(first) * share;
  const double variance = line.sum(second) * share - offset * offset;
  const double spread = (variance < 0 ? 0 : variance) + epsilon;
  const Real scale = spread == 0 ? 0 : rsqrt(spread);
  // The mean in two parts, since one rounding of it would shift every small deviation.
  const Real mean = centre + offset;
  const Real shift = Real(double(mean) - double(centre) - offset) * scale;

  EACH_TILE(line) {
    line.reload(values, x, tile, 0);
    line.read(parameters, gain, gain_stride, tile, 0);
    EACH_HELD values[k] = fma(values[k] - mean, scale, shift) * parameters[k];
    if (HAS_BIAS) {
      line.read(parameters, bias, bias_stride, tile, 0);
      EACH_HELD values[k] += parameters[k];
    }
    line.store(y, values, tile);
  }
}
