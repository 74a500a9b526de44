// A formula whose last result is summed along some axes, as a broadcast input's gradient is.
//
// `kept` walks the axes of the sum and `summed` the others. threadIdx.x runs along whichever has
// the innermost loop, so that a warp reads neighbours. Each blockIdx.y takes a share of `summed`
// and leaves a partial sum, and opsreg_add_up adds those. No atomics, so the bits are repeatable.

constexpr int SUM = ARRAYS - 1;
constexpr int KEPT_STEP = SUMS_INNERMOST ? 1 : PACK;
constexpr int SUMMED_STEP = SUMS_INNERMOST ? PACK : 1;

// Adds up `value` over the threads that differ in `rank` alone, which are `gap` apart.
INLINE double team_sum(double value, unsigned rank, unsigned team, unsigned gap) {
  __shared__ double shared[THREADS];
  double* own = shared + threadIdx.y * blockDim.x + threadIdx.x;
  for (unsigned half = team / 2; half > 0; half /= 2) {
    *own = value;
    __syncthreads();
    if (rank < half) value += own[half * gap];
    __syncthreads();
  }
  return value;
}

extern "C" __global__ void __launch_bounds__(THREADS)
opsreg_sum(EACH_INPUT(PARAMETER) EACH_OUTPUT(PARAMETER) double* partial_sums,
           const Scalars scalars, const Walk kept, const Walk summed) {
  const Arrays arrays = {EACH_INPUT(ARGUMENT) EACH_OUTPUT(ARGUMENT)};
  const unsigned rank = SUMS_INNERMOST ? threadIdx.x : threadIdx.y;
  const unsigned team = SUMS_INNERMOST ? blockDim.x : blockDim.y;
  const Index team_number = Index(blockIdx.x) * (THREADS / team) +
                            (SUMS_INNERMOST ? threadIdx.y : threadIdx.x);
  const Index place = team_number * KEPT_STEP;
  const Index end = place < Index(kept.size) ? summed.size : 0;
  const Index step = Index(gridDim.y) * team * SUMMED_STEP;

  Offset origin[ARRAYS] = {};
  if (end) kept.locate(place, origin);
  double totals[KEPT_STEP] = {};
  for (Index first = (Index(blockIdx.y) * team + rank) * SUMMED_STEP; first < end;
       first += BATCHES * step) {
    Batch<PACK> batches[BATCHES];
    UNROLLED for (int b = 0; b < BATCHES; ++b) {
      if (first + b * step >= end) break;
      UNROLLED for (int i = 0; i < ARRAYS; ++i) batches[b].offsets[0][i] = origin[i];
      summed.locate(first + b * step, batches[b].offsets[0]);
      batches[b].extend((SUMS_INNERMOST ? summed : kept).loops[0]);
      batches[b].load_inputs(arrays);
    }
    Real few[KEPT_STEP] = {};
    UNROLLED for (int b = 0; b < BATCHES; ++b) {
      if (first + b * step >= end) break;
      batches[b].compute(scalars);
      batches[b].store_outputs(arrays);
      UNROLLED for (int n = 0; n < PACK; ++n) few[n % KEPT_STEP] += batches[b].values[SUM][n];
    }
    UNROLLED for (int n = 0; n < KEPT_STEP; ++n) totals[n] += few[n];
  }

  double* own = partial_sums + blockIdx.y * kept.size + origin[SUM];
  UNROLLED for (int n = 0; n < KEPT_STEP; ++n) {
    const double total = team_sum(totals[n], rank, team, SUMS_INNERMOST ? 1 : blockDim.x);
    if (end && rank == 0) own[n * kept.loops[0].strides[SUM]] = total;
  }
}

// Adds the shares of each sum, along threadIdx.y, into the output that `output` walks in C order.
extern "C" __global__ void __launch_bounds__(THREADS)
opsreg_add_up(SUM_TYPE* sums, const double* partial_sums, long long shares, const Walk output) {
  const Index place = Index(blockIdx.x) * blockDim.x + threadIdx.x;
  const bool exists = place < Index(output.size);
  double total = 0;
  for (long long share = threadIdx.y; exists && share < shares; share += blockDim.y)
    total += partial_sums[share * output.size + place];
  total = team_sum(total, threadIdx.y, blockDim.y, blockDim.x);
  if (exists && threadIdx.y == 0) {
    Offset offsets[ARRAYS] = {};
    output.locate(place, offsets);
    sums[offsets[0]] = narrow<SUM_TYPE>(total);
  }
}
