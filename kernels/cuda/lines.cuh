// Stages that reduce. A team of threads takes one line of the reduced axes, a tile at a time, with
// the tile in registers. Most lines are a single tile, and are read once however many stages run.
//
// `kept` walks from line to line, and `along` within one. threadIdx.x runs along whichever has the
// innermost loop, so that a warp reads neighbours. Where lines are few, each blockIdx.y takes a
// share of them and leaves a partial result. No atomics, so the bits are repeatable.

struct Line {
  const Walk& along;
  const unsigned rank, team;
  Offset origin[ARRAYS] = {};
  Index start, step, end;  // a line past the last one ends at 0, but still joins the barriers

  INLINE Line(const Walk& kept, const Walk& along)
      : along(along), rank(ADJACENT ? threadIdx.x : threadIdx.y),
        team(ADJACENT ? blockDim.x : blockDim.y) {
    const Index number = ADJACENT ? Index(blockIdx.x) * blockDim.y + threadIdx.y
                                  : Index(blockIdx.x) * blockDim.x + threadIdx.x;
    start = (Index(blockIdx.y) * team + rank) * PACK;
    step = Index(gridDim.y) * team * PACK;
    end = number < Index(kept.size) ? along.size : 0;
    if (end) kept.locate(number, origin);
  }

  INLINE bool is_one_tile() const { return Index(along.size) <= BATCHES * step; }
  INLINE bool leads_share() const { return end && rank == 0; }
  INLINE bool leads() const { return leads_share() && blockIdx.y == 0; }

  INLINE void locate(Batch<PACK>& batch, Index index) const {
    UNROLLED for (int i = 0; i < ARRAYS; ++i) batch.offsets[0][i] = origin[i];
    along.locate(index, batch.offsets[0]);
    batch.extend(along.loops[0]);
  }

  // Gives every thread of the team the same combination of all their values.
  // A team along x is a power of two up to a warp, or whole warps that fill the block.
  template <class T, class Combine> INLINE T reduce(T value, T neutral, Combine combine) const {
    __shared__ T shared[ADJACENT ? 32 : LARGEST_BLOCK];
    if constexpr (ADJACENT) {
      UNROLLED for (unsigned gap = 16; gap > 0; gap /= 2)
        if (gap < team) value = combine(value, T(__shfl_xor_sync(~0u, +value, gap)));
      if (team <= 32) return value;
      __syncthreads();  // the last reduction may still be reading
      if (rank % 32 == 0) shared[rank / 32] = value;
      __syncthreads();
      value = rank % 32 < team / 32 ? shared[rank % 32] : neutral;
      UNROLLED for (unsigned gap = 16; gap > 0; gap /= 2)
        value = combine(value, T(__shfl_xor_sync(~0u, +value, gap)));
    } else {
      __syncthreads();
      shared[rank * blockDim.x + threadIdx.x] = value;
      __syncthreads();
      value = neutral;
      for (unsigned other = 0; other < team; ++other)
        value = combine(value, shared[other * blockDim.x + threadIdx.x]);
    }
    return value;
  }
};

#define EACH_TILE for (Index first = line.start; first < line.end; first += BATCHES * line.step)
#define EACH_BATCH \
  UNROLLED for (int b = 0; b < BATCHES; ++b) if (const Index index = first + b * line.step; index < line.end)

// Generated. `shares` is how many partial results an earlier launch left for each of the `lines`.
INLINE void stages(const Line& line, const Arrays& arrays, const Scalars& scalars, long long lines,
                   long long shares);

extern "C" __global__ void __launch_bounds__(LARGEST_BLOCK)
opsreg_lines(EACH_ARRAY(PARAMETER) const Scalars scalars, const Walk kept, const Walk along,
             const long long shares) {
  stages(Line(kept, along), {EACH_ARRAY(ARGUMENT)}, scalars, kept.size, shares);
}
