// A formula at every index. A thread takes BATCHES batches, and loads them all before it computes.
// Here an array is packed only if it is dense, so that its offset is the index itself.

template <int N> INLINE void formula(Batch<N>& batch, int n, const Scalars& scalars);  // generated

template <int N>
INLINE void fetch(Batch<N>& batch, Index first, const Arrays& arrays, const Walk& walk) {
  const Loop& row = walk.loops[0];
  if (Index(row.size) % N == 0) {
    walk.locate(first, batch.offsets[0]);
    batch.extend(row);
  } else if (Index(row.size) > N) {
    // At most one row ends within the batch, so each element is in line with the first or the last.
    Offset start[ARRAYS] = {}, end[ARRAYS] = {};
    walk.locate(first, start);
    walk.locate(first + N - 1, end);
    const Index left = (row.quotient(first) + 1) * Index(row.size) - first;
    UNROLLED for (int n = 0; n < N; ++n)
      UNROLLED for (int i = 0; i < ARRAYS; ++i) {
        const Offset stride = row.strides[i];
        batch.offsets[n][i] = (n < left ? start[i] : end[i] - (N - 1) * stride) + n * stride;
      }
  } else {
    UNROLLED for (int n = 0; n < N; ++n) walk.locate(first + n, batch.offsets[n]);
  }
#define SKIP_THE_WALK(i, T, packed) if (packed) batch.offsets[0][i] = first;
  EACH_ARRAY(SKIP_THE_WALK)
#define LOAD(i, T, packed) batch.load##i(arrays);
  EACH_INPUT(LOAD)
}

template <int N, int COUNT>
INLINE void process(Index first, const Arrays& arrays, const Scalars& scalars, const Walk& walk) {
  Batch<N> batches[COUNT];
  UNROLLED for (int b = 0; b < COUNT; ++b) fetch(batches[b], first + b * THREADS * N, arrays, walk);
  UNROLLED for (int b = 0; b < COUNT; ++b) {
    UNROLLED for (int n = 0; n < N; ++n) formula(batches[b], n, scalars);
#define STORE(i, T, packed) batches[b].store##i(arrays);
    EACH_OUTPUT(STORE)
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
opsreg_map(EACH_ARRAY(PARAMETER) const Scalars scalars, const Walk walk) {
  const Arrays arrays = {EACH_ARRAY(ARGUMENT)};
  constexpr Index per_block = THREADS * BATCHES * PACK;
  const Index start = Index(blockIdx.x) * per_block, size = walk.size;
  if (start + per_block <= size) {
    process<PACK, BATCHES>(start + threadIdx.x * PACK, arrays, scalars, walk);
  } else {
    _Pragma("unroll 1") for (Index index = start + threadIdx.x; index < size; index += THREADS)
      process<1, 1>(index, arrays, scalars, walk);
  }
}
