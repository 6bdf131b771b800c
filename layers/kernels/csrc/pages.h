// Pools of keys and values: writing to them, and reading blocks of them through page tables.
#pragma once

#include <array>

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

// The pages of one row.
struct PageTable {
  const int32_t* pages;
  Int width;
};

// Some channels of each head's record in a pool.
template <class T, bool Paired = false>
class Channels {
 public:
  using Records = std::array<const T*, kKeyBlock>;
  static constexpr int kPerWord = Paired ? 2 : 1;  // paired values stay bfloat16, two to a float's place

  Channels(const Array& pool, Int heads, Int size, Int offset)
      : pool_(pool), size_(size), offset_(offset), width_(pool[2] / heads), scales_(width_ / (kGroup + 1) * kGroup),
        blank_(width_, T{kCoded ? 128 : 0}) {}

  // One block's records. A position outside [begin, end), or on a page that does not exist, gets a record of zeros,
  // so that stale values cannot reach a sum.
  Records locate(PageTable table, Int head, Int block, Int begin, Int end) const {
    Records records;
    records.fill(blank_.data());
    Int page_size = pool_[1], stride = pool_[2], key = std::max<Int>(begin - block, 0);
    Int last = std::min<Int>(end - block, kKeyBlock);
    Int column = (block + key) / page_size % table.width, offset = (block + key) % page_size;
    for (; key < last; key += page_size - offset, offset = 0, column = column + 1 == table.width ? 0 : column + 1) {
      Int page = table.pages[column], count = std::min(page_size - offset, last - key);
      if (page < 0 || page >= pool_[0]) continue;
      const T* first = pool_.as<T>() + (page * page_size + offset) * stride + head * width_;
      for (Int i = 0; i < count; ++i) records[key + i] = first + i * stride;
    }
    return records;
  }

  // `count` words of a record, from word i.
  INLINE Vec at(const T* record, Int i, Int count) const {
    const T* from = record + offset_ + i * kPerWord;
    if constexpr (Paired) {
      if (count == kLanes && 2 * (i + kLanes) <= size_) return load_lanes<Vec>(from);
      Vec part{};
      return std::memcpy(&part, from, 2 * (size_ - 2 * i)), part;
    } else if constexpr (kCoded) {
      auto scale = [&](Int lane) { return group_scale(record[scales_ + (offset_ + i + lane) / kGroup]); };
      if (count == kLanes && offset_ % kLanes == 0) {
        return __builtin_convertvector(Ints(load_bytes(from)) - 128, Vec) * scale(0);
      }
      Vec values{};
      for (int lane = 0; lane < count; ++lane) values[lane] = (from[lane] - 128) * scale(lane);
      return values;
    } else {
      return load(from, count);
    }
  }

  // Fetches the cache line that begins at word i of a record, if one does.
  INLINE void prefetch(const T* record, Int i) const {
    if (i * kPerWord * sizeof(T) % 64 == 0) fetch(uintptr_t(record + offset_ + i * kPerWord));
  }

  void prefetch(const Records& records) const {
    for (const T* record : records) fetch(record + offset_, size_ * sizeof(T));
  }

  // to[key, channel]. Fetches the `next` meanwhile.
  void gather(const Records& records, const Records& next, Rectangle to) const {
    for (Int key = 0; key < kKeyBlock; key += kPerWord) {
      each_vector(ceil_div(size_, kPerWord), [&](Int i, auto count) {
        UNROLL for (int step = 0; step < kPerWord; ++step) prefetch(next[key + step], i);
        Vec words = at(records[key], i, count);
        if constexpr (Paired) {
          Vec others = at(records[key + 1], i, count);
          UNROLL for (int half : {0, 1}) store(to[key / 2] + 2 * i + half * kLanes, zip(words, others, half));
        } else {
          store(to[key] + i, words);
        }
      });
    }
  }

  // to[channel, key]
  void gather_transposed(const Records& records, const Records& next, float* to) const {
    for (Int key = 0; key < kKeyBlock; key += kLanes) {
      each_vector(ceil_div(size_, kPerWord), [&](Int i, auto count) {
        Vec square[kLanes];
        UNROLL for (int lane = 0; lane < kLanes; ++lane) prefetch(next[key + lane], i);
        UNROLL for (int lane = 0; lane < kLanes; ++lane) square[lane] = at(records[key + lane], i, count);
        transpose(square);
        UNROLL for (int lane = 0; lane < kLanes; ++lane) store(to + (i + lane) * kKeyBlock + key, square[lane]);
      });
    }
  }

  // The channels from `first` on as a panel, read where they lie. Fetches the `next` meanwhile.
  struct Panel {
    using Inputs = std::conditional_t<Paired, PairPanel::Inputs, FloatInputs>;
    static constexpr int kSteps = 1;
    const Channels& channels;
    const Records &records, &next;
    Int first;

    INLINE Vec at(Int k, int, int column) const {
      if constexpr (Paired) {
        auto words = [&](Int key) { return load_lanes<Vec>(records[key] + channels.offset_ + first); };
        channels.prefetch(next[2 * k + column / kLanes] + first, 0);
        return zip(words(2 * k), words(2 * k + 1), column / kLanes);
      } else {
        channels.prefetch(next[k] + first, column);
        return channels.at(records[k], first + column, kLanes);
      }
    }
  };

 private:
  static constexpr bool kCoded = std::is_same_v<T, uint8_t>;
  const Array& pool_;
  const Int size_, offset_, width_, scales_;
  const std::vector<T> blank_;
};

}  // namespace scanfold
