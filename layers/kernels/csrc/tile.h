// The inner product that matmul and attention share: sums[row, column] += x[row, k] * panel[k, column].
//
// Each sum is one chain of `fma` over k, in order. The shape of a tile decides which chains advance together,
// and never how one of them rounds: that is why decode and prefill give the same bits.
#pragma once

#include "simd.h"

namespace scanfold {

constexpr int kPanel = 32;  // columns in a panel; `PANEL` in matrix.py
constexpr int kPanelVectors = kPanel / kLanes;

#if SCANFOLD_LANES == 16
constexpr int kTileRows = 8, kSumRegisters = 16;
#elif defined(NEON)
constexpr int kTileRows = 6, kSumRegisters = 24;
#else
constexpr int kTileRows = 6, kSumRegisters = 12;
#endif

// A panel gives `at(k, step, column)`: a vector of columns at depth k + step, where k is a multiple of its kSteps.
template <class T>
struct PlainPanel {
  static constexpr int kSteps = 1;
  const T* values;
  Int stride = kPanel;

  INLINE Vec at(Int k, int, int column) const { return load(values + k * stride + column); }
};

// Two depths share each 32-bit word, so that widening is one shift or one mask.
struct Bfloat16Panel {
  static constexpr int kSteps = 2;
  const Bfloat16* values;

  INLINE Vec at(Int k, int step, int column) const {
    Bits words = load_lanes<Bits>(values + k * kPanel + 2 * column);
    return Vec(step ? words & 0xffff0000 : words << 16);
  }
};

// Memory to fetch while multiplying: `pace` more bytes of it at each depth.
struct Prefetch {
  uintptr_t address = 0;
  Int pace = 0;
};

struct Rectangle {
  float* values;
  Int stride;

  float* operator[](Int row) const { return values + row * stride; }
  Rectangle from(Int row, Int column = 0) const { return {(*this)[row] + column, stride}; }
};

template <int Rows, int Vectors, class Panel>
INLINE void tile(Rectangle x, const Panel& panel, Int depth, int column, Rectangle sums, Prefetch& prefetch) {
  Vec sum[Rows][Vectors];
  UNROLL for (int r = 0; r < Rows; ++r) {
    UNROLL for (int v = 0; v < Vectors; ++v) sum[r][v] = load(sums[r] + column + v * kLanes);
  }
  for (Int k = 0; k < depth; k += Panel::kSteps) {
    __builtin_prefetch(reinterpret_cast<const void*>(prefetch.address));
    if (Rows <= 3) __builtin_prefetch(reinterpret_cast<const void*>(prefetch.address + 64));
    prefetch.address += prefetch.pace * Panel::kSteps;
    UNROLL for (int step = 0; step < Panel::kSteps; ++step) {
      Vec weights[Vectors];
      UNROLL for (int v = 0; v < Vectors; ++v) weights[v] = panel.at(k, step, column + v * kLanes);
      UNROLL for (int r = 0; r < Rows; ++r) {
        Vec value = splat(x[r][k + step]);
        UNROLL for (int v = 0; v < Vectors; ++v) sum[r][v] = fma(value, weights[v], sum[r][v]);
      }
    }
  }
  UNROLL for (int r = 0; r < Rows; ++r) {
    UNROLL for (int v = 0; v < Vectors; ++v) store(sums[r] + column + v * kLanes, sum[r][v]);
  }
}

// How many vectors of columns fit in the registers beside so many rows.
constexpr int tile_vectors(int rows) {
  int vectors = kPanelVectors;
  while (rows * vectors > kSumRegisters) vectors /= 2;
  return vectors;
}

// Up to kTileRows rows, across the whole panel.
template <int Rows = kTileRows, class Panel>
void multiply_few(Int rows, Rectangle x, Panel panel, Int depth, Rectangle sums, Prefetch prefetch) {
  if constexpr (Rows > 1) {
    if (rows < Rows) return multiply_few<Rows - 1>(rows, x, panel, depth, sums, prefetch);
  }
  constexpr int kVectors = tile_vectors(Rows);
  prefetch.pace /= kPanelVectors / kVectors;
  for (int column = 0; column < kPanel; column += kVectors * kLanes) {
    tile<Rows, kVectors>(x, panel, depth, column, sums, prefetch);
  }
}

template <class Panel>
void multiply(Int rows, Rectangle x, Panel panel, Int depth, Rectangle sums, Prefetch prefetch = {}) {
  Int tiles = ceil_div(rows, kTileRows);
  if (!prefetch.address) prefetch.address = reinterpret_cast<uintptr_t>(x.values);
  prefetch.pace = ceil_div(prefetch.pace, tiles);
  for (Int row = 0; tiles; --tiles, prefetch.address += prefetch.pace * depth) {
    Int count = ceil_div(rows - row, tiles);  // 8 rows run faster as 4 + 4 than as 6 + 2
    multiply_few(count, x.from(row), panel, depth, sums.from(row), prefetch);
    row += count;
  }
}

}  // namespace scanfold
