// Writing to pools of keys and values, and attending over them through page tables.
#pragma once

#include "pool.h"
#include "tile.h"

namespace scanfold {

// Entry `where[token]` of the pool becomes the token's parts, side by side within each head.
inline void write(const Call& call) {
  const Array &pool = call.out[0], &where = call.in[1], *parts = call.in + 2;
  Int entries = pool[0] * pool[1], width = pool[2], heads = parts[0][1];
  with_floats(pool, [&](auto* values) {
    parallel(where[0], where[0] * width, [&](Int token) {
      Int entry = where.ints()[token];
      if (entry < 0 || entry >= entries) return;
      for (Int head = 0; head < heads; ++head) {
        auto* to = values + entry * width + head * (width / heads);
        for (const Array* part = parts; *part; to += (*part++)[2]) {
          copy(part->floats() + (token * heads + head) * (*part)[2], to, (*part)[2]);
        }
      }
    });
  });
}

// No page is both a source and a target.
inline void copy_pages(const Call& call) {
  const Array &pool = call.out[0], &other = call.in[1] ? call.in[1] : pool, &targets = call.in[2], &sources = call.in[3];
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
constexpr Int kQueryBlock = 16 * kTileRows;

// Finds a row's positions in a pool.
struct PageTable {
  const int32_t* pages;
  Int width, page_size, pool_pages;

  // The entries of one block. -1 marks a position outside [begin, end), or on a page that does not exist.
  void locate(Int block, Int begin, Int end, Int (&entries)[kKeyBlock]) const {
    Int column = block / page_size % width, offset = block % page_size;
    for (Int key = 0; key < kKeyBlock; ++key) {
      Int page = pages[column];
      bool found = block + key >= begin && block + key < end && page >= 0 && page < pool_pages;
      entries[key] = found ? page * page_size + offset : -1;
      if (++offset == page_size) offset = 0, column = column + 1 == width ? 0 : column + 1;
    }
  }
};

// One head's channels in each entry of a pool.
template <class T>
struct Channels {
  const T* first;
  Int stride, size;

  INLINE Vec at(Int entry, Int i, Int count) const {
    return entry < 0 ? Vec{} : load(first + entry * stride + i, count);
  }

  void prefetch(const Int (&entries)[kKeyBlock]) const {
    for (Int entry : entries) {
      for (Int i = 0; entry >= 0 && i < size; i += 64 / sizeof(T)) __builtin_prefetch(first + entry * stride + i);
    }
  }

  // to[key, channel], with zeros for the missing, so that stale values cannot reach a sum.
  void gather(const Int (&entries)[kKeyBlock], Rectangle to) const {
    for (Int key = 0; key < kKeyBlock; ++key) {
      each_vector(size, [&](Int i, auto count) { store(to[key] + i, at(entries[key], i, count)); });
    }
  }

  // to[channel, key]
  void gather_transposed(const Int (&entries)[kKeyBlock], Rectangle to) const {
    for (Int key = 0; key < kKeyBlock; key += kLanes) {
      each_vector(size, [&](Int i, auto count) {
        Vec square[kLanes];
        UNROLL for (int lane = 0; lane < kLanes; ++lane) square[lane] = at(entries[key + lane], i, count);
        transpose(square);
        UNROLL for (int lane = 0; lane < kLanes; ++lane) store(to[i + lane] + key, square[lane]);
      });
    }
  }
};

// A softmax that takes its scores a block at a time.
struct Softmax {
  float top, total;

  // Turns the scores of keys [begin, end) into weights, and the others into 0. Returns what to scale earlier sums by.
  float take(float* scores, int begin, int end) {
    Vec values[kKeyBlock / kLanes], best = splat(top), sum{};
    UNROLL for (int v = 0; v < kKeyBlock / kLanes; ++v) {
      Ints key = lane_ids() + v * kLanes;
      values[v] = select((key >= begin) & (key < end), load(scores + v * kLanes), splat(-INFINITY));
      best = max(values[v], best);
    }
    float new_top = max_lanes(best), shift = new_top == -INFINITY ? 0.f : new_top;
    UNROLL for (int v = 0; v < kKeyBlock / kLanes; ++v) {
      Vec weights = exp(values[v] - shift);
      store(scores + v * kLanes, weights);
      sum += weights;
    }
    float rescale = top == new_top ? 1.f : exp(splat(top - shift))[0];
    top = new_top, total = total * rescale + sum_lanes(sum);
    return rescale;
  }
};

inline bool all_finite(Rectangle values, Int rows, Int size) {
  Vec zeros{};
  for (Int row = 0; row < rows; ++row) {
    each_vector(size, [&](Int i, auto count) { zeros += 0.f * load(values[row] + i, count); });
  }
  return sum_lanes(zeros) == 0;
}

template <class T>
void attend_as(const Call& call, const T* key_pool) {
  const Array &q = call.in[0], &keys = call.in[1], &values = call.in[2], &table = call.in[3], *rows = call.in + 4;
  const Array &sinks = call.in[8], &out = call.out[0];
  Int kv_heads = call.settings[0], value_offset = call.settings[1], window = call.settings[2];
  float scale = call.settings[3];
  bool causal = call.settings[4];
  Int heads = q[1], group = heads / kv_heads, key_size = q[2], value_size = out[2];

  // A task is a run of one row's queries that share a KV head. Query i is token i / group, head i % group of them.
  struct Task { Int row, kv_head, first, count; };
  std::vector<Task> tasks;
  Int work = 0;
  Int least_runs = ceil_div(threads(), std::max<Int>(table[0] * kv_heads, 1));
  for (Int index = 0; index < table[0]; ++index) {
    Row row = Row::at(rows, index, q[0]);
    Int queries = row.count * group, run = std::min(kQueryBlock, ceil_div(queries, least_runs));
    for (Int kv_head = 0; kv_head < kv_heads; ++kv_head) {
      for (Int first = 0; first < queries; first += run) {
        tasks.push_back({index, kv_head, first, std::min(run, queries - first)});
      }
    }
    work += row.count * round_up(row.start + row.count, kKeyBlock) * heads * key_size;
  }
  std::memset(out.data, 0, out.size() * sizeof(float));

  parallel(tasks.size(), work, [&](Int index) {
    const Task& task = tasks[index];
    Row row = Row::at(rows, task.row, q[0]);
    auto head_of = [&](Int i) { return task.kv_head * group + (task.first + i) % group; };
    auto token_of = [&](Int i) { return (task.first + i) / group; };
    auto begin_of = [&](Int token) { return window ? std::max<Int>(row.start + token - window + 1, 0) : 0; };
    auto end_of = [&](Int token) { return row.start + (causal ? token + 1 : row.count); };

    static thread_local Scratch scratch;
    Int key_stride = round_up(key_size, 32) + 16, value_stride = round_up(value_size, kPanel) + 16;
    Int floats = (task.count + kKeyBlock) * (key_stride + value_stride) + task.count * kKeyBlock;
    Rectangle queries{scratch.reserve(floats), key_stride}, sums{queries[task.count], value_stride};
    Rectangle block_values{sums[task.count], value_stride}, scores{block_values[kKeyBlock], kKeyBlock};
    Rectangle block_keys{scores[task.count], kKeyBlock};
    Softmax softmax[kQueryBlock];
    Int token[kQueryBlock];
    std::fill(sums[0], sums[task.count], 0.f);
    for (Int i = 0; i < task.count; ++i) {
      token[i] = token_of(i);
      const float* query = q.floats() + ((row.offset + token[i]) * heads + head_of(i)) * key_size;
      each_vector(key_size, [&](Int c, auto count) { store(queries[i] + c, load(query + c, count) * scale); });
      softmax[i] = sinks ? Softmax{sinks.floats()[head_of(i)], 1} : Softmax{-INFINITY, 0};
    }

    PageTable pages{table.ints() + task.row * table[1], table[1], keys[1], keys[0]};
    Channels<T> head_keys{key_pool + task.kv_head * (keys[2] / kv_heads), keys[2], key_size};
    const T* value_pool = values.as<T>() + value_offset;
    Channels<T> head_values{value_pool + task.kv_head * (values[2] / kv_heads), values[2], value_size};
    Int end = end_of(token[task.count - 1]);
    Int begin = std::max(begin_of(token[0]), row.start + row.count - pages.width * pages.page_size);
    for (Int block = begin / kKeyBlock * kKeyBlock; block < end; block += kKeyBlock) {
      Int entries[kKeyBlock], used = std::min<Int>(end - block, kKeyBlock);
      pages.locate(block, begin, end, entries);
      head_keys.gather_transposed(entries, block_keys);
      head_values.gather(entries, block_values);
      pages.locate(block + kKeyBlock, begin, end, entries);

      head_keys.prefetch(entries);
      std::fill(scores[0], scores[task.count], 0.f);
      for (Int key = 0; key < used; key += kPanel) {
        multiply(task.count, queries, PlainPanel<float>{block_keys[0] + key, kKeyBlock}, key_size, scores.from(0, key));
      }
      auto within = [&](Int position) { return int(std::clamp<Int>(position - block, 0, kKeyBlock)); };
      for (Int i = 0; i < task.count; ++i) {
        float rescale = softmax[i].take(scores[i], within(begin_of(token[i])), within(end_of(token[i])));
        for (Int c = 0; rescale != 1 && c < value_size; c += kLanes) store(sums[i] + c, load(sums[i] + c) * rescale);
      }
      head_values.prefetch(entries);
      auto add_values = [&](Int i, Int count, Int from, Int to) {
        for (Int c = 0; c < value_size; c += kPanel) {
          PlainPanel<float> panel{block_values[from] + c, value_stride};
          multiply(count, scores.from(i, from), panel, to - from, sums.from(i, c));
        }
      };
      // A weight of 0 hides a value only if that is finite. Otherwise each query takes just the keys that it sees.
      bool alike = within(end_of(token[0])) == used && within(begin_of(token[task.count - 1])) == within(begin);
      if (alike || all_finite(block_values, used, value_size)) {
        add_values(0, task.count, 0, used);
      } else {
        for (Int i = 0; i < task.count; ++i) add_values(i, 1, within(begin_of(token[i])), within(end_of(token[i])));
      }
    }

    for (Int i = 0; i < task.count; ++i) {
      float* to = out.floats() + ((row.offset + token[i]) * heads + head_of(i)) * value_size;
      float inverse = softmax[i].total == 0 ? 0.f : 1 / softmax[i].total;
      // Adding 0 turns -0 into 0: a sum's sign of zero depends on how many masked keys followed it.
      each_vector(value_size, [&](Int c, auto count) { store(to + c, load(sums[i] + c) * inverse + 0.f, count); });
    }
  });
}

inline void attend(const Call& call) {
  with_floats(call.in[1], [&](const auto* keys) { attend_as(call, keys); });
}

}  // namespace scanfold
