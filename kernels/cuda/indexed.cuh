// What the generated kernels of indexed programs call.

struct Words { long long at[WORDS]; };

// x // d for a positive d, as a product and a shift. The complement of a negative x is positive.
INLINE int quotient(int x, int factor, int shift) {
  const unsigned sign = x >> 31, size = x ^ sign;
  return ((__umulhi(size, unsigned(factor)) + size) >> shift) ^ sign;
}

template <class T, class Offset> INLINE T* element(const char* table, Offset bytes) {
  return (T*)(table + bytes);
}

INLINE void add_atomically(long long* place, long long x) {
  atomicAdd((unsigned long long*)place, (unsigned long long)x);
}
template <class T> INLINE void add_atomically(T* place, T x) { atomicAdd(place, x); }

// Replaces a number, which has as many bytes as Bits, with a function of it.
template <class Bits, class T, class Update> INLINE void update_atomically(T* place, Update update) {
  Bits seen = *(volatile Bits*)place, expected;
  do {
    T total;
    Bits updated;
    expected = seen;
    memcpy(&total, &expected, sizeof(T));
    total = update(total);
    memcpy(&updated, &total, sizeof(T));
    if (updated != expected) seen = atomicCAS((Bits*)place, expected, updated);
  } while (seen != expected);
}

// The first fault stays.
INLINE void report(long long* flag, long long code, long long value) {
  if (atomicCAS((unsigned long long*)flag, 0ull, (unsigned long long)code) == 0) flag[1] = value;
}
