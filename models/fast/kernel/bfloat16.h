// Pairs of bfloat16 numbers. One instruction multiplies two pairs in each lane, and adds both products in float32.
#pragma once
#include "vector.h"

// Two bfloat16 factors that are the same for every lane, packed into 32 bits. A Vec can hold a pair in each lane too.
struct Pair {
  float bits;
};

INLINE Vec splat(Pair pair) {
  int32_t bits;
  memcpy(&bits, &pair, sizeof bits);
  return (Vec)(bits + Bits{});
}

#if defined(__AVX512BF16__) && defined(__AVX512F__)
#include <immintrin.h>

constexpr bool HAS_BFLOAT16 = true;

INLINE Vec add_products_of_pairs(Vec sum, Vec a, Vec b) { return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b); }

// Rounds 2 * LANES consecutive floats to bfloat16. Each lane of the result holds two neighbors.
INLINE Vec pairs_of_neighbors(Vec first, Vec second) { return (Vec)_mm512_cvtne2ps_pbh(second, first); }

// Rounds a and b to bfloat16. Each lane of the result holds that lane of a and that lane of b.
INLINE Vec pairs_of(Vec a, Vec b) {
  Bits lanes{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return (Vec)_mm512_permutexvar_epi16((__m512i)(lanes | (lanes + LANES) << 16), (__m512i)pairs_of_neighbors(a, b));
}

// Loads up to LANES floats, and fills the other lanes with zeros.
INLINE Vec load_some(const float* x, Index count) {
  return _mm512_maskz_loadu_ps(count >= LANES ? 0xffff : count > 0 ? (1 << count) - 1 : 0, x);
}
#else
// Without these instructions no call uses bfloat16, so the compiler drops the code that would call the stubs.
constexpr bool HAS_BFLOAT16 = false;

INLINE Vec add_products_of_pairs(Vec, Vec, Vec) { __builtin_trap(); }
INLINE Vec pairs_of_neighbors(Vec, Vec) { __builtin_trap(); }
INLINE Vec pairs_of(Vec, Vec) { __builtin_trap(); }
INLINE Vec load_some(const float*, Index) { __builtin_trap(); }
#endif

INLINE Index pairs_in(Index count) { return (count + 1) / 2; }
INLINE const Pair* as_pairs(const Vec* x) { return reinterpret_cast<const Pair*>(x); }
