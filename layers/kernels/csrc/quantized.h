// Products of 8-bit or 4-bit weights and 8-bit inputs. Each run of 32 inputs has a scale on both sides.
//
// The sum over a block is an exact integer, and the blocks are added in order, so a tile's shape cannot matter.
#pragma once

#include "tile.h"

namespace scanfold {

constexpr int kBlock = 32;

// What a 4-bit code stands for, plus 32. `levels` in quantized.py.
constexpr uint8_t level(int code) { return 32 + (code - 8) * (code < 8 ? 16 - code : code) / 4; }

typedef uint8_t Bytes __attribute__((vector_size(4 * kLanes)));
typedef int8_t Sixteen __attribute__((vector_size(16)));

INLINE Bits levels(Bits codes) {
  Bytes table;
  _Pragma("GCC unroll 64") for (int i = 0; i < 4 * kLanes; ++i) table[i] = level(i % 16);
#if defined(X86)
  return Bits(X86(shuffle_epi8)(X86Ints(table), X86Ints(codes)));
#elif defined(NEON)
  return Bits(vqtbl1q_u8(uint8x16_t(table), uint8x16_t(codes)));
#else
  for (int i = 0; i < 4 * kLanes; ++i) table[i] = level(Bytes(codes)[i]);
  return Bits(table);
#endif
}

// `dot` adds the products of each lane's unsigned weights and some signed inputs: four 8-bit weights, or the eight
// levels of a word of 4-bit codes. With no instruction for that, inputs are kept as 16-bit pairs, even ones first.
#if defined(X86) && defined(__AVX512VNNI__)
constexpr bool kWidensInputs = false;
constexpr int kTakenAway = 0;
INLINE Ints dot(Ints sums, Bits weights, const int32_t* inputs) {
  Ints four = *inputs - Ints{};
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(four));  // GCC's intrinsic copies the sums at every use
  return sums;
}
#elif defined(NEON) && defined(__ARM_FEATURE_DOTPROD)
constexpr bool kWidensInputs = false;
constexpr int kTakenAway = 128;  // from each weight, to make it signed
INLINE Ints dot(Ints sums, Bits weights, const int32_t* inputs) {
  return vdotq_s32(sums, int8x16_t(weights ^ 0x80808080), int8x16_t(*inputs - Ints{}));
}
#else
constexpr bool kWidensInputs = true;
constexpr int kTakenAway = 0;
INLINE Ints dot_pairs(Bits weights, int32_t inputs) {
#if defined(X86)
  return Ints(X86(madd_epi16)(X86Ints(weights), X86Ints(inputs - Ints{})));
#elif defined(__SSE2__) && SCANFOLD_LANES == 4
  return Ints(_mm_madd_epi16(__m128i(weights), _mm_set1_epi32(inputs)));
#else
  return Ints(weights & 0xffff) * int16_t(inputs) + Ints(weights >> 16) * (inputs >> 16);
#endif
}
INLINE Ints settled(Ints sums) {
#if defined(X86)
  asm volatile("" : "+v"(sums));  // or GCC makes all of a block's products first, and keeps them on the stack
#elif defined(NEON)
  asm volatile("" : "+w"(sums));  // where that also takes it many minutes to compile
#endif
  return sums;
}
INLINE Ints dot(Ints sums, Bits weights, const int32_t* inputs) {
  return settled(sums + dot_pairs(weights & 0xff00ff, inputs[0]) + dot_pairs(weights >> 8 & 0xff00ff, inputs[1]));
}
#endif

#if defined(X86) && !defined(__AVX512VNNI__)
constexpr bool kWidensInputsOfLevels = false;
// Levels are so small that four of their products fit in 16 bits.
INLINE Ints dot(Ints sums, Bits low, Bits high, const int32_t* inputs) {
  auto pairs = [](Bits weights, int32_t four) { return X86(maddubs_epi16)(X86Ints(weights), X86Ints(four - Ints{})); };
  return settled(sums + dot_pairs(Bits(X86(add_epi16)(pairs(low, inputs[0]), pairs(high, inputs[1]))), 0x10001));
}
#else
constexpr bool kWidensInputsOfLevels = kWidensInputs;
INLINE Ints dot(Ints sums, Bits low, Bits high, const int32_t* inputs) {
  return dot(dot(sums, low, inputs), high, inputs + 1 + kWidensInputs);
}
#endif

template <int Width>
struct IntegerPanel {
  static constexpr int kSteps = 1, kWords = Width, kHalves = 8 / Width;  // a depth is a word; kWords make a block
  static constexpr int kInputWords = 1 + (Width == 8 ? kWidensInputs : kWidensInputsOfLevels);  // for four inputs
  static constexpr int kExcess = Width == 8 ? 128 : 32;
  const uint32_t* words;
  const Bfloat16* scales;

  // One block of a row of inputs.
  struct __attribute__((may_alias)) Block {
    int32_t codes[kBlock / 4 * kInputWords];
    int32_t start;  // of each sum: it takes away what the weights' excess adds
    float scale;
  };

  // The input that goes in place i: a word's low halves come before its high ones, and even bytes before odd ones.
  struct Order {
    static constexpr int at(int i) {
      int place = kInputWords == 1 ? i : i / 4 * 4 + i % 2 * 2 + i % 4 / 2;
      return Width == 8 ? place : place / 8 * 8 + place % 4 * 2 + place % 8 / 4;
    }
  };

  struct Inputs {
    static Int size(Int depth) { return depth / kWords * (sizeof(Block) / 4); }

    static void prepare(const float* x, Int count, Int, float* to) {
      Block* block = reinterpret_cast<Block*>(to);
      for (; count >= kBlock; count -= kBlock, x += kBlock) quantize(x, *block++);
      float padded[kBlock] = {};
      std::copy_n(x, count, padded);
      if (count) quantize(padded, *block);
    }

    static INLINE void quantize(const float* x, Block& block) {
      auto larger = [](Vec a, Vec b) { return Vec(Ints(a) > Ints(b) ? Ints(a) : Ints(b)); };  // NaN is the largest
      Vec sizes{}, total{};
      UNROLL for (int i = 0; i < kBlock; i += kLanes) sizes = larger(sizes, Vec(Ints(load(x + i)) & 0x7fffffff));
      float top = reduce(sizes, larger), inverse = top > 1e-30f && top < INFINITY ? 127 / top : 0;
      int8_t codes[kBlock];
      UNROLL for (int i = 0; i < kBlock; i += kLanes) {
        Vec shifted = load(x + i) * inverse + kRound;
        total += shifted - kRound;
        store_bytes(codes + i, Bits(shifted));
      }
      block.start = inverse ? (kTakenAway - kExcess) * int32_t(sum_lanes(total)) : 0;
      block.scale = inverse ? top * (1.f / 127) : top * 0;
      UNROLL for (int i = 0; i < kBlock; i += 16) {
        typedef int16_t Widened __attribute__((vector_size(32)));
        Sixteen some;
        std::memcpy(&some, codes + i, 16);
        some = shuffle<Order>(some, some, std::make_integer_sequence<int, 16>{});
        Widened wide = __builtin_convertvector(some, Widened);
        std::memcpy(block.codes + i / 4 * kInputWords, kInputWords == 1 ? (void*)&some : &wide, 16 * kInputWords);
      }
    }
  };

  INLINE Bits at(Int word, int half, int column) const {
    Bits codes = load_lanes<Bits>(words + word * kPanel + column);
    return Width == 8 ? codes : levels(codes >> 4 * half & 0x0f0f0f0f);
  }

  float value(Int input, int column) const {
    int code = words[input * Width / 32 * kPanel + column] >> input * Width % 32 & ((1 << Width) - 1);
    return ((Width == 8 ? code : level(code)) - kExcess) * load(scales + input / kBlock * kPanel + column, 1)[0];
  }
};

template <int Rows, int Vectors, int Width, class Ahead>
INLINE void tile(Rectangle x, const IntegerPanel<Width>& panel, Int depth, int column, Rectangle sums,
                 Ahead& prefetch) {
  using Panel = IntegerPanel<Width>;
  for (Int block = 0; block < depth / Panel::kWords; ++block) {
    auto inputs = [&](int r) -> auto& { return reinterpret_cast<const typename Panel::Block*>(x[r])[block]; };
    const Bfloat16* scales = panel.scales + block * kPanel + column;
    fetch(uintptr_t(scales) + 1024);
    Ints sum[Rows][Vectors];
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int v = 0; v < Vectors; ++v) sum[r][v] = inputs(r).start - Ints{};
    }
    UNROLL for (int word = 0; word < Panel::kWords; ++word) {
      prefetch.next(1);
      Bits low[Vectors], high[Vectors];
      UNROLL for (int v = 0; v < Vectors; ++v) {
        low[v] = panel.at(block * Panel::kWords + word, 0, column + v * kLanes);
        high[v] = panel.at(block * Panel::kWords + word, 1, column + v * kLanes);
      }
      UNROLL for (int r = 0; r < Rows; ++r) {
        const int32_t* codes = inputs(r).codes + word * Panel::kHalves * Panel::kInputWords;
        UNROLL for (int v = 0; v < Vectors; ++v) {
          sum[r][v] = Width == 8 ? dot(sum[r][v], low[v], codes) : dot(sum[r][v], low[v], high[v], codes);
        }
      }
    }
    Vec scale[Vectors];
    UNROLL for (int v = 0; v < Vectors; ++v) scale[v] = load(scales + v * kLanes);
    UNROLL for (int r = 0; r < Rows; ++r) {
      Vec input_scale = splat(inputs(r).scale);
      UNROLL for (int v = 0; v < Vectors; ++v) {
        float* total = sums[r] + column + v * kLanes;
        store(total, fma(__builtin_convertvector(sum[r][v], Vec), scale[v] * input_scale, load(total)));
      }
    }
  }
}

}  // namespace scanfold
