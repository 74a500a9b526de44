// A team of threads works on one line along an axis, a tile at a time, with the tile in registers.
// Most lines are a single tile, and are read once however many passes a kernel makes.
//
// If ADJACENT, a line's elements are neighbours and the team lies along threadIdx.x. Otherwise
// neighbouring lines lie along threadIdx.x, so a warp reads neighbours either way.

using Tile = Real[HELD];  // one thread's part

struct Geometry { long long lines, length, inner, is_packed; };

struct Line {
  const unsigned rank, team;
  const long long length, stride, tile_length;
  const bool is_packed;
  long long origin, end;  // a line past the last one ends at 0, but still joins the barriers

  INLINE Line(const Geometry& geometry)
      : rank(ADJACENT ? threadIdx.x : threadIdx.y), team(ADJACENT ? blockDim.x : blockDim.y),
        length(geometry.length), stride(ADJACENT ? 1 : geometry.inner), tile_length(team * HELD),
        is_packed(ADJACENT && geometry.is_packed) {
    const long long number = ADJACENT ? (long long)blockIdx.x * blockDim.y + threadIdx.y
                                      : (long long)blockIdx.x * blockDim.x + threadIdx.x;
    end = number < geometry.lines ? length : 0;
    origin = end ? number / stride * stride * length + number % stride : 0;
  }

  INLINE bool is_one_tile() const { return length <= tile_length; }
  INLINE int left_in(long long tile) const { return min(end - tile, tile_length); }

  // `step` is the distance between the elements. Places past the end get `padding`.
  template <class T>
  INLINE void read(Tile& values, const T* start, long long step, long long tile, Real padding) const {
    const T* from = start + tile * step;
    const int left = left_in(tile);
    UNROLLED for (int k = 0; k < HELD; ++k) values[k] = padding;
    if (is_packed) {
      UNROLLED for (int k = 0; k < HELD; k += PACK)
        if (const int at = k * team + rank * PACK; at < left) load_pack<PACK>(values + k, from + at);
    } else {
      UNROLLED for (int k = 0; k < HELD; ++k)
        if (const int at = k * team + rank; at < left) values[k] = widen(from[at * step]);
    }
  }

  template <class T> INLINE void load(Tile& values, const T* array, long long tile, Real padding) const {
    read(values, array + origin, stride, tile, padding);
  }

  // For a later pass: a line of one tile is still in `values`.
  template <class T> INLINE void reload(Tile& values, const T* array, long long tile, Real padding) const {
    if (!is_one_tile()) load(values, array, tile, padding);
  }

  template <class T> INLINE void store(T* array, const Tile& values, long long tile) const {
    T* to = array + origin + tile * stride;
    const int left = left_in(tile);
    if (is_packed) {
      UNROLLED for (int k = 0; k < HELD; k += PACK)
        if (const int at = k * team + rank * PACK; at < left) store_pack<PACK>(to + at, values + k);
    } else {
      UNROLLED for (int k = 0; k < HELD; ++k)
        if (const int at = k * team + rank; at < left) to[at * stride] = narrow<T>(values[k]);
    }
  }

  // Gives every thread of the team the same combination of all their values.
  // A team along x is a power of two up to a warp, or whole warps that fill the block.
  template <class T, class Combine> INLINE T reduce(T value, T neutral, Combine combine) const {
    __shared__ T shared[ADJACENT ? 32 : LARGEST_BLOCK];
    if constexpr (ADJACENT) {
      UNROLLED for (unsigned gap = 16; gap > 0; gap /= 2)
        if (gap < team) value = combine(value, __shfl_xor_sync(~0u, value, gap));
      if (team <= 32) return value;
      __syncthreads();  // the last reduction may still be reading
      if (rank % 32 == 0) shared[rank / 32] = value;
      __syncthreads();
      value = rank % 32 < team / 32 ? shared[rank % 32] : neutral;
      UNROLLED for (unsigned gap = 16; gap > 0; gap /= 2)
        value = combine(value, __shfl_xor_sync(~0u, value, gap));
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

  template <class T> INLINE T sum(T value) const {
    return reduce(value, T(0), [](T a, T b) { return a + b; });
  }
};

#define EACH_TILE(line) for (long long tile = 0; tile < line.length; tile += line.tile_length)
#define EACH_HELD UNROLLED for (int k = 0; k < HELD; ++k)
#define LINE_KERNEL extern "C" __global__ void __launch_bounds__(LARGEST_BLOCK)
