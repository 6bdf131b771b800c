// Pools of keys and values: writing to them, and reading blocks of them through page tables.
#pragma once

#include "pool.h"
#include "tile.h"

namespace scanfold {

// A record of an 8-bit pool is its codes, in groups, and then a byte of scale for each group. See cache/records.py.
constexpr int kGroup = 16, kLeastScale = (127 - 22) * 8;

INLINE float group_scale(uint8_t code) { return code == 255 ? NAN : Vec(Bits{} + ((code + kLeastScale) << 20))[0]; }

inline void encode_record(const float* values, Int groups, uint8_t* to) {
  for (Int group = 0; group < groups; ++group, values += kGroup) {
    int32_t top = 0;
    for (int i = 0; i < kGroup; i += kLanes) {
      for (int lane = 0; lane < kLanes; ++lane) top = std::max(top, Ints(load(values + i))[lane] & 0x7fffffff);
    }
    Int least = Ints(Vec(Ints{} + top) * (1.f / 127))[0];
    uint8_t code = top >= 0x7f800000 ? 255 : std::clamp<Int>(((least + 0xfffff) >> 20) - kLeastScale, 0, 254);
    to[groups * kGroup + group] = code;
    for (int i = 0; i < kGroup; i += kLanes) {
      Vec scaled = max(min(load(values + i) / group_scale(code), splat(127)), splat(-127));
      store_bytes(to + group * kGroup + i, Bits(scaled + kRound) + 128);
    }
  }
}

// Entry `where[token]` of the pool becomes the token's parts, side by side within each head.
inline void write(const Call& call) {
  const Array &pool = call.out[0], &where = call.in[1], *parts = call.in + 2;
  Int entries = pool[0] * pool[1], heads = parts[0][1], width = pool[2] / heads;
  parallel(where[0], where[0] * pool[2], [&](Int token) {
    Int entry = where.ints()[token];
    for (Int head = 0; entry >= 0 && entry < entries && head < heads; ++head) {
      auto join = [&](auto* to) {
        for (const Array* part = parts; *part; to += (*part++)[2]) {
          copy(part->floats() + (token * heads + head) * (*part)[2], to, (*part)[2]);
        }
      };
      Int record = entry * pool[2] + head * width;
      if (pool.type != Type::kOther) {
        with_floats(pool, [&](auto* values) { join(values + record); });
        continue;
      }
      static thread_local Scratch scratch;
      float* values = scratch.reserve(width);
      std::fill_n(values, width, 0.f);
      join(values);
      encode_record(values, width / (kGroup + 1), pool.as<uint8_t>() + record);
    }
  });
}

// No page is both a source and a target.
inline void copy_pages(const Call& call) {
  const Array &pool = call.out[0], &other = call.in[1] ? call.in[1] : pool, &targets = call.in[2],
              &sources = call.in[3];
  if (!pool.size()) return;
  Int bytes = pool.size() / pool[0] * pool.item_bytes;
  for (Int i = 0; i < targets[0]; ++i) {
    Int target = targets.ints()[i], source = sources.ints()[i];
    if (target < 0 || target >= pool[0] || source < 0 || source >= other[0]) continue;
    std::memmove(pool.data + target * bytes, other.data + source * bytes, bytes);
  }
}

// Keys are taken in blocks that start at multiples of this position, wherever they are stored.
constexpr int kKeyBlock = 64;
using Entries = Int[kKeyBlock];

// Finds a row's positions in a pool.
struct PageTable {
  const int32_t* pages;
  Int width, page_size, pool_pages;

  // The entries of one block. -1 marks a position outside [begin, end), or on a page that does not exist.
  void locate(Int block, Int begin, Int end, Entries& entries) const {
    Int column = block / page_size % width, offset = block % page_size;
    for (Int key = 0; key < kKeyBlock; ++key) {
      Int page = pages[column];
      bool found = block + key >= begin && block + key < end && page >= 0 && page < pool_pages;
      entries[key] = found ? page * page_size + offset : -1;
      if (++offset == page_size) offset = 0, column = column + 1 == width ? 0 : column + 1;
    }
  }
};

// Some channels of one head's record in each entry of a pool.
template <class T, bool Paired = false>
struct Channels {
  static constexpr int kPerWord = Paired ? 2 : 1;  // paired values stay bfloat16, two to a float's place
  const T* record;
  Int stride, size, offset = 0, record_width = 0;

  INLINE Vec at(Int entry, Int i, Int count) const {
    if (entry < 0) return Vec{};
    const T* from = record + entry * stride + offset;
    if constexpr (Paired) {
      return load_pairs(from + 2 * i, std::min<Int>(size - 2 * i, 2 * kLanes));
    } else if constexpr (std::is_same_v<T, uint8_t>) {
      const T* scales = record + entry * stride + record_width / (kGroup + 1) * kGroup;
      if (count == kLanes && offset % kLanes == 0) {
        return __builtin_convertvector(Ints(load_bytes(from + i)) - 128, Vec) *
               group_scale(scales[(offset + i) / kGroup]);
      }
      Vec values{};
      for (int lane = 0; lane < count; ++lane) {
        values[lane] = (from[i + lane] - 128) * group_scale(scales[(offset + i + lane) / kGroup]);
      }
      return values;
    } else {
      return load(from + i, count);
    }
  }

  INLINE void prefetch(Int entry) const {
    if (entry >= 0) fetch(record + entry * stride + offset, size * sizeof(T));
  }

  // to[key, channel], with zeros for the missing, so that stale values cannot reach a sum. Fetches the `next`
  // meanwhile.
  void gather(const Entries& entries, const Entries& next, Rectangle to) const {
    for (Int key = 0; key < kKeyBlock; key += kPerWord) {
      UNROLL for (int step = 0; step < kPerWord; ++step) prefetch(next[key + step]);
      each_vector(ceil_div(size, kPerWord), [&](Int i, auto count) {
        if constexpr (Paired)
          store_zipped(to[key / 2] + 2 * i, at(entries[key], i, count), at(entries[key + 1], i, count));
        else
          store(to[key] + i, at(entries[key], i, count));
      });
    }
  }

  // to[channel, key]
  void gather_transposed(const Entries& entries, const Entries& next, Rectangle to) const {
    for (Int key = 0; key < kKeyBlock; key += kLanes) {
      for (int lane = 0; lane < kLanes; ++lane) prefetch(next[key + lane]);
      each_vector(ceil_div(size, kPerWord), [&](Int i, auto count) {
        Vec square[kLanes];
        UNROLL for (int lane = 0; lane < kLanes; ++lane) square[lane] = at(entries[key + lane], i, count);
        transpose(square);
        UNROLL for (int lane = 0; lane < kLanes; ++lane) store(to[i + lane] + key, square[lane]);
      });
    }
  }
};

}  // namespace scanfold
