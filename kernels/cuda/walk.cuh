// Finds an element of each of ARRAYS strided arrays from a flat index.
// Index and Offset have 32 bits where that is enough, since the GPU is quicker with those.

#if NEEDS_64_BITS
using Index = unsigned long long;
using Offset = long long;
#else
using Index = unsigned;
using Offset = int;
#endif

struct Loop {
  long long size, multiplier, shift;
  long long strides[ARRAYS];  // in elements

  INLINE Index quotient(Index index) const {
    if (NEEDS_64_BITS) return index / Index(size);
    return (__umulhi(index, unsigned(multiplier)) + index) >> unsigned(shift);
  }
};

struct Walk {
  long long size, rank;
  Loop loops[MOST_LOOPS];  // the innermost first

  // Adds to `offsets` how far the element at `index` is from the start of each array.
  INLINE void locate(Index index, Offset* offsets) const {
    UNROLLED for (int level = 0; level < MOST_LOOPS; ++level) {
      const Loop& loop = loops[level];
      const bool is_outermost = level + 1 >= int(rank);
      const Index outer = is_outermost ? 0 : loop.quotient(index);
      const Offset position = index - outer * Index(loop.size);
      UNROLLED for (int i = 0; i < ARRAYS; ++i) offsets[i] += position * Offset(loop.strides[i]);
      if (is_outermost) return;
      index = outer;
    }
  }
};

// EACH_INPUT(F) and EACH_OUTPUT(F) apply F(position, type, packed) to the arrays, inputs first.
// A packed array is aligned, and PACK neighbouring indices are neighbours in its memory.
#define EACH_ARRAY(F) EACH_INPUT(F) EACH_OUTPUT(F)
#define FIELD(i, T, packed) T* at##i;
#define PARAMETER(i, T, packed) T* array##i,
#define ARGUMENT(i, T, packed) array##i,
struct Arrays { EACH_ARRAY(FIELD) };

struct Scalars { double values[SCALARS]; };

// The elements and offsets of N neighbouring indices, for every array.
template <int N> struct Batch {
#define ELEMENTS(i, T, packed) Pack<T, N> of##i;
  EACH_ARRAY(ELEMENTS)
  Offset offsets[N][ARRAYS] = {};

  // For a batch that lies within the innermost loop, once the first index is located.
  INLINE void extend(const Loop& innermost) {
    UNROLLED for (int n = 1; n < N; ++n)
      UNROLLED for (int i = 0; i < ARRAYS; ++i)
        offsets[n][i] = offsets[0][i] + n * Offset(innermost.strides[i]);
  }

#define MOVES(i, T, packed)                                                                  \
  INLINE void load##i(const Arrays& arrays) {                                                \
    if (packed) of##i = *reinterpret_cast<const Pack<T, N>*>(arrays.at##i + offsets[0][i]);  \
    else UNROLLED for (int n = 0; n < N; ++n) of##i.items[n] = arrays.at##i[offsets[n][i]];  \
  }                                                                                          \
  INLINE void store##i(const Arrays& arrays) const {                                         \
    if (packed) *reinterpret_cast<Pack<T, N>*>(arrays.at##i + offsets[0][i]) = of##i;        \
    else UNROLLED for (int n = 0; n < N; ++n) arrays.at##i[offsets[n][i]] = of##i.items[n];  \
  }
  EACH_ARRAY(MOVES)
};
