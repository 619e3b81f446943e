// The CPU's widest vector of floats, in the portable extensions of GCC and Clang, and the functions on it.
#pragma once
#include <cmath>
#include <cstdint>
#include <cstring>
#include <utility>

#if defined(__AVX512F__)
constexpr int LANES = 16, REGISTERS = 32;
#elif defined(__AVX__)
constexpr int LANES = 8, REGISTERS = 16;
#elif defined(__aarch64__)
constexpr int LANES = 4, REGISTERS = 32;
#else
constexpr int LANES = 4, REGISTERS = 16;
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

using Index = int64_t;
typedef float Vec __attribute__((vector_size(4 * LANES)));
typedef int32_t Bits __attribute__((vector_size(4 * LANES)));

INLINE Vec splat(float x) { return x - Vec{}; }
INLINE Vec splat(Vec x) { return x; }
INLINE Vec maximum(Vec a, Vec b) { return a > b ? a : b; }
INLINE Vec absolute(Vec x) { return (Vec)((Bits)x & 0x7fffffff); }
INLINE Index least(Index a, Index b) { return a < b ? a : b; }
INLINE Index vectors_for(Index floats) { return (floats + LANES - 1) / LANES; }
INLINE float* floats(Vec* x) { return reinterpret_cast<float*>(x); }
INLINE const float* floats(const Vec* x) { return reinterpret_cast<const float*>(x); }

INLINE void zero(Vec* x, Index count) {
  for (Index i = 0; i < count; i++) x[i] = Vec{};
}

INLINE Vec square_root(Vec x) {
  for (int lane = 0; lane < LANES; lane++) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
}

// e^x for x <= 88, to float precision. NaN stays NaN, so that a trial's divergence is detected.
INLINE Vec exponential(Vec x) {
  const float rounder = 12582912.0f;  // adding 1.5 * 2^23 leaves a whole number in the lowest bits
  Vec shifted = x * 1.44269504f + rounder;
  Vec twos = shifted - rounder;
  Vec r = x - twos * 0.693359375f + twos * 2.12194440e-4f;  // ln 2 in two parts
  Vec series = r * 8.31252494e-3f + 4.18901143e-2f;
  series = ((series * r + 0.166671145f) * r + 0.499992318f) * r + 1.0f;
  series = series * r + 1.0f;
  Vec power_of_two = (Vec)(((Bits)shifted + 127) << 23);
  return x < -80.0f ? Vec{} : series * power_of_two;  // flushes to 0 well before the slow denormals
}

// The natural logarithm. With x = m 2^e and m near 1, log m is the series of 2 atanh((m - 1) / (m + 1)).
INLINE Vec logarithm(Vec x) {
  Bits twos = ((Bits)x - 0x3f3504f3) >> 23;  // that constant is the square root of a half
  Vec m = (Vec)((Bits)x - (twos << 23));
  Vec s = (m - 1.0f) / (m + 1.0f), square = s * s;
  Vec series = (((square * (2.0f / 9) + 2.0f / 7) * square + 2.0f / 5) * square + 2.0f / 3) * square + 2.0f;
  Vec value = s * series + __builtin_convertvector(twos, Vec) * 0.693147181f;
  return x == 0.0f ? splat(-INFINITY) : x > 0.0f ? (x == INFINITY ? x : value) : splat(NAN);
}

// Interleaves the lanes of a and b as a0 b0 a1 b1 ..., starting at the lane `First` of each.
template <int First, int... Lane>
INLINE Vec interleave(Vec a, Vec b, std::integer_sequence<int, Lane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (First + Lane / 2 + Lane % 2 * LANES)...);
#else
  return __builtin_shuffle(a, b, Bits{(First + Lane / 2 + Lane % 2 * LANES)...});
#endif
}

template <int First>
INLINE Vec interleave(Vec a, Vec b) {
  return interleave<First>(a, b, std::make_integer_sequence<int, LANES>{});
}

INLINE void transpose(Vec (&rows)[LANES]) {
  UNROLLED for (int span = 1; span < LANES; span *= 2) {
    Vec mixed[LANES];
    UNROLLED for (int i = 0; i < LANES / 2; i++) {
      mixed[2 * i] = interleave<0>(rows[i], rows[i + LANES / 2]);
      mixed[2 * i + 1] = interleave<LANES / 2>(rows[i], rows[i + LANES / 2]);
    }
    UNROLLED for (int i = 0; i < LANES; i++) rows[i] = mixed[i];
  }
}

// Transposes [features][lane] to [lane][features], and pads each row with zeros to whole vectors.
inline void to_rows(const Vec* x, Index features, Vec* rows) {
  Index row_vectors = vectors_for(features);
  for (Index part = 0; part < row_vectors; part++) {
    Vec tile[LANES];
    Index left = features - part * LANES;
    if (left >= LANES) {
      UNROLLED for (int i = 0; i < LANES; i++) tile[i] = x[part * LANES + i];
    } else {
      UNROLLED for (int i = 0; i < LANES; i++) tile[i] = i < left ? x[part * LANES + i] : Vec{};
    }
    transpose(tile);
    UNROLLED for (int lane = 0; lane < LANES; lane++) rows[lane * row_vectors + part] = tile[lane];
  }
}

// The inverse of to_rows: transposes [lane][features] to [features][lane].
inline void from_rows(const Vec* rows, Index features, Vec* x) {
  Index row_vectors = vectors_for(features);
  for (Index part = 0; part < row_vectors; part++) {
    Vec tile[LANES];
    UNROLLED for (int lane = 0; lane < LANES; lane++) tile[lane] = rows[lane * row_vectors + part];
    transpose(tile);
    UNROLLED for (int i = 0; i < LANES; i++) {
      if (part * LANES + i < features) x[part * LANES + i] = tile[i];
    }
  }
}

INLINE void add_floats(float* __restrict total, const float* __restrict x, Index count) {
  Index i = 0;
  for (; i + LANES <= count; i += LANES) {
    Vec sum, term;  // neither array need be aligned
    memcpy(&sum, total + i, sizeof sum);
    memcpy(&term, x + i, sizeof term);
    sum += term;
    memcpy(total + i, &sum, sizeof sum);
  }
  for (; i < count; i++) total[i] += x[i];
}

// total[i] += the sum over the lanes of term(i).
template <class Term>
INLINE void add_lane_sums(float* total, Index count, Term term) {
  for (Index first = 0; first < count; first += LANES) {
    Vec sums[LANES];
    for (int i = 0; i < LANES; i++) sums[i] = first + i < count ? term(first + i) : Vec{};
    UNROLLED for (int half = LANES / 2; half > 0; half /= 2) {
      UNROLLED for (int i = 0; i < half; i++) {
        sums[i] = interleave<0>(sums[i], sums[i + half]) + interleave<LANES / 2>(sums[i], sums[i + half]);
      }
    }
    add_floats(total + first, floats(sums), least(LANES, count - first));
  }
}
