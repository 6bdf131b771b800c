// x Wᵀ + bias, for weights packed in panels. The columns of a fused projection go straight to its several results.
#pragma once

#include "pool.h"
#include "tile.h"

namespace scanfold {

constexpr Int kBlockRows = 16 * kTileRows;  // rows that meet a panel while it is in the cache

// Copies `rows` rows of one panel's sums to the results that own its columns.
inline void scatter_columns(Rectangle sums, Int rows, Int first_row, Int column, const Array* results) {
  for (; *results && column > -kPanel; column -= (*results++)[-1]) {
    Int width = (*results)[-1], begin = std::max<Int>(column, 0), end = std::min(column + kPanel, width);
    for (Int row = 0; row < rows && begin < end; ++row) {
      copy(sums[row] + (begin - column), results->floats() + (first_row + row) * width + begin, end - begin);
    }
  }
}

template <class Panel, class T>
void matmul_as(const Call& call, const T* weights) {
  const Array &x = call.in[0], &packed = call.in[1], &bias = call.in[2];
  Int rows = x[0], inputs = x[1], panels = packed[0], depth = packed[1] * packed[3];

  // The copy pads the depth, and its stride keeps neighbouring rows out of each other's cache sets.
  static thread_local Scratch scratch;
  Int stride = round_up(depth, 32) + 16;
  Rectangle padded{scratch.reserve(rows * stride), stride};
  parallel(rows, x.size(), [&](Int row) {
    copy(x.floats() + row * inputs, padded[row], inputs);
    std::fill(padded[row] + inputs, padded[row] + depth, 0.f);
  });

  Int blocks = ceil_div(rows, kBlockRows), panel_size = depth * kPanel;
  Int block_rows = blocks ? round_up(ceil_div(rows, blocks), kTileRows) : 0;
  parallel(blocks * panels, rows * packed.size(), [&](Int task) {
    Int first = task / panels * block_rows, count = std::min(block_rows, rows - first), index = task % panels;
    if (count <= 0) return;
    alignas(64) float values[kBlockRows * kPanel], start[kPanel] = {};
    Rectangle sums{values, kPanel};
    if (bias) copy(bias.floats() + index * kPanel, start, std::min<Int>(kPanel, bias[0] - index * kPanel));
    for (Int row = 0; row < count; ++row) copy(start, sums[row], kPanel);
    // One pass over a panel fetches just ahead of itself. Several passes fetch the next panel between them.
    const T* panel = weights + index * panel_size;
    Int ahead = count <= kTileRows && tile_vectors(count) == kPanelVectors ? 2048 : panel_size * sizeof(T);
    Prefetch prefetch{reinterpret_cast<uintptr_t>(panel) + ahead, kPanel * sizeof(T)};
    multiply(count, padded.from(first), Panel{panel}, depth, sums, prefetch);
    scatter_columns(sums, count, first, index * kPanel, call.out);
  });
}

inline void matmul(const Call& call) {
  const Array& packed = call.in[1];
  if (packed.type == Type::kBfloat16) return matmul_as<Bfloat16Panel>(call, packed.as<Bfloat16>());
  if (packed.type == Type::kFloat16) return matmul_as<PlainPanel<Float16>>(call, packed.as<Float16>());
  matmul_as<PlainPanel<float>>(call, packed.floats());
}

// Rows of a packed matrix. XLA's own gather, inside a loop, first widens the whole of a bfloat16 table.
inline void lookup(const Call& call) {
  const Array &ids = call.in[0], &packed = call.in[1], &out = call.out[0];
  Int steps = packed[3], width = out[1];
  with_floats(packed, [&](const auto* values) {
    parallel(ids[0], out.size(), [&](Int token) {
      Int id = std::clamp<Int>(ids.ints()[token], 0, packed[0] * kPanel - 1);
      const auto* from = values + (id / kPanel * packed[1] * kPanel + id % kPanel) * steps;
      for (Int k = 0; k < width; from += kPanel * steps) {
        for (Int step = 0; step < steps && k < width; ++step) out.floats()[token * width + k++] = load(from + step, 1)[0];
      }
    });
  });
}

}  // namespace scanfold
