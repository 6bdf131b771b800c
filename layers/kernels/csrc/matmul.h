// x Wᵀ + bias, for weights packed in panels. The columns of a fused projection go straight to its several results,
// and the two halves of a gated one are multiplied together before they leave the cache.
#pragma once

#include "pool.h"
#include "quantized.h"
#include "rowwise.h"

namespace scanfold {

constexpr Int kBlockRows = 16 * kTileRows;  // rows that meet a panel while it is in the cache
constexpr Int kStreamedFloats = 1 << 18;  // about as many as a core's own cache holds

// FP8 or FP4 codes that fill each 32-bit word, with a scale for every 2^block_bits depths.
template <int Width, int Mantissa, int Bias, class Scale>
struct ScaledPanel {
  using Inputs = FloatInputs;
  static constexpr int kSteps = 32 / Width;
  const uint32_t* words;
  const Scale* scales;
  int block_bits;

  INLINE Vec at(Int k, int step, int column) const {
    Bits code = load_lanes<Bits>(words + k / kSteps * kPanel + column) << (32 - Width * (step + 1));
    constexpr uint32_t kSize = (1u << (Width - 1)) - 1;
    // Read as a normal number; a subnormal code then comes out as half its value plus half the least normal.
    Vec size = Vec((code >> (9 + Mantissa - Width) & kSize << (23 - Mantissa)) + ((127 - Bias) << 23));
    size = min(size, fma(size, splat(2), splat(-2.f / (1 << Bias))));
    return Vec(Bits(size) | (code & 0x80000000)) * scale(scales + (k >> block_bits) * kPanel + column);
  }

  static INLINE Vec scale(const float* from) { return load(from); }
  static INLINE Vec scale(const uint8_t* exponents) { return Vec(load_bytes(exponents) << 23); }
};
using Float8Panel = ScaledPanel<8, 3, 7, float>;
using Float4Panel = ScaledPanel<4, 1, 1, uint8_t>;

// Rows that go through the same matrix of a stack.
struct Block { Int group, first, count; };

// Sorts the rows by group into `order`, leaving out those with no valid group, and cuts each group into blocks.
inline std::vector<Block> plan_blocks(const Array& groups, Int rows, Int group_count, std::vector<Int>& order) {
  auto group_of = [&](Int row) { return groups ? groups.ints()[row] : 0; };
  for (Int row = 0; row < rows; ++row) {
    if (group_of(row) >= 0 && group_of(row) < group_count) order.push_back(row);
  }
  if (groups) std::sort(order.begin(), order.end(), [&](Int a, Int b) { return group_of(a) < group_of(b); });
  std::vector<Block> blocks;
  for (Int first = 0, end = 0; first < Int(order.size());) {
    while (end < Int(order.size()) && group_of(order[end]) == group_of(order[first])) ++end;
    Int even = round_up(ceil_div(end - first, ceil_div(end - first, kBlockRows)), kTileRows);
    blocks.push_back({group_of(order[first]), first, std::min(even, end - first)});
    first += blocks.back().count;
  }
  return blocks;
}

// Calls body(row, column in the panel, place, count) for each piece of the results that one panel's sums belong in.
template <class Body>
INLINE void each_result(const Int* rows, Int count, Int column, const Array* results, const Body& body) {
  for (; *results && column > -kPanel; column -= (*results++)[-1]) {
    Int width = (*results)[-1], begin = std::max<Int>(column, 0), end = std::min(column + kPanel, width);
    for (Int i = 0; i < count && begin < end; ++i)
      body(i, begin - column, results->floats() + rows[i] * width + begin, end - begin);
  }
}

template <class Panel>
PlainPanel<float> widen(const Panel& panel, Int depth, int half) {
  static thread_local Scratch scratch[2];
  float* values = scratch[half].reserve(depth * kPanel);
  for (Int k = 0; k < depth; k += Panel::kSteps) {
    UNROLL for (int step = 0; step < Panel::kSteps; ++step) {
      for (int c = 0; c < kPanel; c += kLanes) store(values + (k + step) * kPanel + c, panel.at(k, step, c));
    }
  }
  return {values};
}

// `panel_at(bytes, index)` makes the panel that starts at `bytes`, the index-th of the whole stack.
template <class PanelAt>
void matmul_as(const Call& call, Int word_bytes, const PanelAt& panel_at) {
  using Panel = decltype(panel_at(nullptr, 0));
  const Array &x = call.in[0], &packed = call.in[1], &bias = call.in[3], &groups = call.in[4];
  Int rows = call.out[0][0], inputs = x[1], panels = packed[-4], depth = packed[-3] * Panel::kSteps;
  bool gated = call.settings[2] >= 0;
  auto gate = Activation(int(call.settings[2]));
  Int panel_bytes = packed[-3] * kPanel * word_bytes, strips = panels >> gated;
  std::vector<Int> order;
  std::vector<Block> blocks = plan_blocks(groups, rows, groups ? packed[0] : 1, order);
  for (const Array* out = call.out; *out && Int(order.size()) < rows; ++out) std::memset(out->data, 0, 4 * out->size());

  // The copy pads the depth, and its stride keeps neighbouring rows out of each other's cache sets.
  static thread_local Scratch scratch;
  Int stride = round_up(Panel::Inputs::size(depth), 32) + 16;
  Rectangle sorted{scratch.reserve(order.size() * stride), stride};
  parallel(order.size(), rows * inputs, [&](Int i) {
    Panel::Inputs::prepare(x.floats() + order[i] / (rows / x[0]) * inputs, inputs, depth, sorted[i]);
  });

  // Results that the cache could not keep go straight to memory, which saves reading what they overwrite.
  bool streams = kHasStreams && rows * strips * kPanel >= kStreamedFloats;
  parallel(blocks.size() * strips, rows * panels * depth * kPanel, [&](Int task) {
    const Block& block = blocks[task / strips];
    Int column = task % strips * kPanel, index = block.group * panels + task % strips;
    alignas(64) float values[2][kTileRows * kPanel], start[2][kPanel] = {};
    for (Int half = 0; bias && half <= gated; ++half) {
      Int first = half * strips * kPanel + column;
      copy(bias.floats() + block.group * bias[-1] + first, start[half], std::min<Int>(kPanel, bias[-1] - first));
    }

    // One pass over a panel fetches just ahead of itself. Several passes fetch the next panel between them.
    bool one_pass = block.count <= kTileRows && tile_vectors(block.count) == kPanelVectors;
    Prefetch ahead{uintptr_t(packed.data) + index * panel_bytes + (one_pass ? 4096 : panel_bytes), panel_bytes / depth};
    auto run = [&](const auto& panel_of) {
      auto first = panel_of(0), second = gated ? panel_of(1) : first;
      each_tile(block.count, depth, ahead, [&](Int row, Int count, Prefetch prefetch) {
        const Int* places = order.data() + block.first + row;
        if (!streams) {
          each_result(places, count, column, call.out, [](Int, Int, float* to, Int) { fetch(to, 4 * kPanel); });
        }
        for (int half = 0; half <= gated; ++half, prefetch.address += strips * panel_bytes) {
          Rectangle sums{values[half], kPanel};
          for (Int i = 0; i < count; ++i) copy(start[half], sums[i], kPanel);
          multiply_few(count, sorted.from(block.first + row), half ? second : first, depth, sums, prefetch);
        }
        for (Int i = 0; gated && i < count * kPanel; i += kLanes) {
          store(values[0] + i, apply(gate, load(values[0] + i)) * load(values[1] + i));
        }
        each_result(places, count, column, call.out, [&](Int i, Int c, float* to, Int size) {
          const float* sums = values[0] + i * kPanel + c;
          streams && size == kPanel ? stream(sums, to, kPanel) : copy(sums, to, size);
        });
      });
      if (streams) finish_streams();
    };
    auto stored = [&](int half) {
      return panel_at(packed.data + (index + half * strips) * panel_bytes, index + half * strips);
    };
    if constexpr (Panel::kSteps > 2) {  // decoding costs more than the products of one tile
      if (block.count > kTileRows) return run([&](int half) { return widen(stored(half), depth, half); });
    }
    run(stored);
  });
}

template <class Panel>
void float_matmul(const Call& call) {
  using Values = decltype(Panel::values);
  matmul_as(call, sizeof(*Values{}) * Panel::kSteps, [](const char* bytes, Int) { return Panel{Values(bytes)}; });
}

template <class Panel>
void scaled_matmul(const Call& call) {
  const Array& scales = call.in[2];
  matmul_as(call, 4, [&](const char* bytes, Int index) {
    auto first = decltype(Panel::scales)(scales.data) + index * scales[-3] * kPanel;
    if constexpr (Panel::kSteps == 1) return Panel{reinterpret_cast<const uint32_t*>(bytes), first};
    else return Panel{reinterpret_cast<const uint32_t*>(bytes), first, int(call.settings[0])};
  });
}

inline void matmul(const Call& call) {
  switch (call.in[1].type) {
    case Type::kFloat32: return float_matmul<PlainPanel<float>>(call);
    case Type::kFloat16: return float_matmul<PlainPanel<Float16>>(call);
    case Type::kBfloat16: return float_matmul<std::conditional_t<kHasPairs, PairPanel, Bfloat16Panel>>(call);
    case Type::kFloat8: return scaled_matmul<Float8Panel>(call);
    case Type::kOther: break;
  }
  switch (int(call.settings[1])) {
    case 8: return scaled_matmul<IntegerPanel<8>>(call);
    case 4: return scaled_matmul<IntegerPanel<4>>(call);
    default: return scaled_matmul<Float4Panel>(call);
  }
}

// Rows of a packed matrix. XLA's own gather, inside a loop, first widens the whole of a bfloat16 table.
inline void lookup(const Call& call) {
  const Array &ids = call.in[0], &packed = call.in[1], &scales = call.in[2], &out = call.out[0];
  Int steps = packed[3], width = out[1], bits = call.settings[0];
  parallel(ids[0], 16 * out.size(), [&](Int token) {
    Int id = std::clamp<Int>(ids.ints()[token], 0, packed[0] * kPanel - 1), panel = id / kPanel;
    float* to = out.floats() + token * width;
    auto decode = [&](auto integers) {
      integers = {packed.as<uint32_t>() + panel * packed[1] * kPanel,
                  scales.as<Bfloat16>() + panel * scales[1] * kPanel};
      for (Int k = 0; k < width; ++k) to[k] = integers.value(k, id % kPanel);
    };
    if (bits) return bits == 8 ? decode(IntegerPanel<8>{}) : decode(IntegerPanel<4>{});
    with_floats(packed, [&](const auto* values) {
      const auto* from = values + (panel * packed[1] * kPanel + id % kPanel) * steps;
      for (Int k = 0; k < width; from += kPanel * steps) {
        for (Int step = 0; step < steps && k < width; ++step) to[k++] = load(from + step, 1)[0];
      }
    });
  });
}

}  // namespace scanfold
