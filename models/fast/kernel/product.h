// The one matrix product, which serves layers, their gradients, attention and Muon:
//
//     c[m][n] = sum over j and k of a[m][j][k] * b[n][j][k]
//
// b and c hold vectors. a holds vectors too, or floats that are the same for every lane, such as weights.
// If a holds Pairs of bfloat16, then so does each lane of b, and k counts pairs.
#pragma once
#include <type_traits>

#include "bfloat16.h"

template <class T>
struct Factor {
  const T* data;
  Index outer, k, j = 0;  // strides; the outer one is that of m in a, and of n in b
};

struct Result {
  Vec* data;
  Index m, n;  // strides
  bool accumulate = false;
  const float* bias = nullptr;  // for each m, where it does not accumulate
};

struct Extent {
  Index m, n, k, j = 1;
};

// A tile of M by N sums stays in registers, with room left for the factors.
constexpr int WIDEST_TILE = REGISTERS == 32 ? 6 : 3;
// The terms of the sum are taken in blocks of this size, so that a widest tile's rows of b stay in the L1 cache.
constexpr Index TERMS_AT_ONCE = 1024 / LANES;

template <class A>
INLINE Vec add_product(Vec sum, Vec a, Vec b) {
  if constexpr (std::is_same_v<A, Pair>) return add_products_of_pairs(sum, a, b);
  return sum + a * b;
}

template <int M, int N, class A>
INLINE void tile(Result c, Factor<A> a, Factor<Vec> b, Extent extent) {
  Vec sums[M][N];
  UNROLLED for (int m = 0; m < M; m++) {
    Vec start = c.bias ? splat(c.bias[m]) : Vec{};
    UNROLLED for (int n = 0; n < N; n++) sums[m][n] = start;
  }
  for (Index j = 0; j < extent.j; j++) {
    const A* from_a = a.data + j * a.j;
    const Vec* from_b = b.data + j * b.j;
    _Pragma("GCC unroll 2") for (Index k = 0; k < extent.k; k++, from_a += a.k, from_b += b.k) {
      if constexpr (M <= N) {  // the tile's shorter side stays in registers while the longer one is streamed
        Vec held[M];
        UNROLLED for (int m = 0; m < M; m++) held[m] = splat(from_a[m * a.outer]);
        UNROLLED for (int n = 0; n < N; n++) {
          Vec passing = from_b[n * b.outer];
          UNROLLED for (int m = 0; m < M; m++) sums[m][n] = add_product<A>(sums[m][n], held[m], passing);
        }
      } else {
        Vec held[N];
        UNROLLED for (int n = 0; n < N; n++) held[n] = from_b[n * b.outer];
        UNROLLED for (int m = 0; m < M; m++) {
          Vec passing = splat(from_a[m * a.outer]);
          UNROLLED for (int n = 0; n < N; n++) sums[m][n] = add_product<A>(sums[m][n], passing, held[n]);
        }
      }
    }
  }
  if (c.accumulate) {
    UNROLLED for (int m = 0; m < M; m++) UNROLLED for (int n = 0; n < N; n++) c.data[m * c.m + n * c.n] += sums[m][n];
  } else {
    UNROLLED for (int m = 0; m < M; m++) UNROLLED for (int n = 0; n < N; n++) c.data[m * c.m + n * c.n] = sums[m][n];
  }
}

// Computes N columns of c in tiles of M rows, and the remaining rows in shorter tiles.
template <int M, int N, class A>
__attribute__((noinline)) void strip(Result c, Factor<A> a, Factor<Vec> b, Extent extent) {
  for (; extent.m >= M; extent.m -= M) {
    tile<M, N>(c, a, b, extent);
    c.data += M * c.m;
    a.data += M * a.outer;
    if (c.bias) c.bias += M;
  }
  if constexpr (M > 1) {
    if (extent.m) strip<(M == 6 ? 4 : M / 2), N>(c, a, b, extent);
  }
}

// Calls the `strip` whose width is extent.n, which is at most N.
template <int N, class A>
INLINE void strip_of_any_width(Result c, Factor<A> a, Factor<Vec> b, Extent extent) {
  if (extent.n == N) {
    constexpr int tallest = 4 * WIDEST_TILE / N;
    strip<(tallest >= 8 ? 8 : tallest >= 6 ? 6 : 4), N>(c, a, b, extent);
  } else if constexpr (N > 1) {
    strip_of_any_width<N - 1>(c, a, b, extent);
  }
}

// The size of the next part, when `left` items are cut into parts of at most `most`. The last two share evenly.
INLINE Index even_part(Index left, Index most) {
  if (left <= most) return left;
  return left < 2 * most ? (left + 1) / 2 : most;
}

template <class A>
void product(Result c, Factor<A> a, Factor<Vec> b, Extent extent) {
  Index j_at_once = extent.k < TERMS_AT_ONCE ? TERMS_AT_ONCE / extent.k : 1;
  Extent part{extent.m, 0, 0, 0};
  for (Index n = 0; n < extent.n; n += part.n) {
    part.n = even_part(extent.n - n, WIDEST_TILE);
    Result columns{c.data + n * c.n, c.m, c.n, c.accumulate, c.bias};
    for (Index j = 0; j < extent.j; j += part.j) {
      part.j = even_part(extent.j - j, j_at_once);
      for (Index k = 0; k < extent.k; k += part.k) {
        part.k = even_part(extent.k - k, TERMS_AT_ONCE);
        Factor<A> some_a{a.data + j * a.j + k * a.k, a.outer, a.k, a.j};
        Factor<Vec> some_b{b.data + n * b.outer + j * b.j + k * b.k, b.outer, b.k, b.j};
        strip_of_any_width<WIDEST_TILE>(columns, some_a, some_b, part);
        columns.accumulate = true;
        columns.bias = nullptr;
      }
    }
  }
}
