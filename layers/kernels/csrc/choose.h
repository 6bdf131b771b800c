// Choosing the best few: experts for a token, and keys for a query. Ties go to the lower index.
#pragma once

#include <numeric>

#include "pages.h"
#include "rowwise.h"

namespace scanfold {

// The indices of the `count` best of `size` scores, best first.
inline std::vector<int32_t> best_of(const float* scores, Int size, Int count) {
  auto score = [&](int32_t i) { return std::isnan(scores[i]) ? -INFINITY : scores[i]; };
  auto better = [&](int32_t a, int32_t b) { return score(a) > score(b) || (score(a) == score(b) && a < b); };
  std::vector<int32_t> indices(size);
  std::iota(indices.begin(), indices.end(), 0);
  std::partial_sort(indices.begin(), indices.begin() + std::min(count, size), indices.end(), better);
  indices.resize(std::min(count, size));
  return indices;
}

inline void route(const Call& call) {
  const Array &logits = call.in[0], &bias = call.in[1];
  bool use_sigmoid = call.settings[0], renormalise = call.settings[1];
  float eps = call.settings[2], scale = call.settings[3];
  Int groups = call.settings[4], top_groups = call.settings[5], leaders = call.settings[6];
  Int experts = logits[1], chosen = call.out[0][1], group_size = experts / groups;

  each_row(logits, [&](Int token) {
    const float* values = logits.floats() + token * experts;
    std::vector<float> scores(experts), merit(experts), group_merit(groups);
    float top = largest(values, experts);
    float total = sum_over(experts, [&](Int i, Int count) { return exp(load(values + i, count) - top); });
    each_vector(experts, [&](Int i, auto count) {
      Vec score = use_sigmoid ? sigmoid(load(values + i, count)) : exp(load(values + i, count) - top) / total;
      store(&scores[i], score, count);
      store(&merit[i], bias ? score + load(bias.floats() + i, count) : score, count);
    });
    if (top_groups < groups) {
      for (Int group = 0; group < groups; ++group) {
        const float* members = &merit[group * group_size];
        for (int32_t leader : best_of(members, group_size, leaders)) group_merit[group] += members[leader];
      }
      std::vector<int32_t> ranked = best_of(group_merit.data(), groups, groups);
      for (Int rank = top_groups; rank < groups; ++rank) {
        std::fill_n(&merit[ranked[rank] * group_size], group_size, -INFINITY);
      }
    }
    std::vector<int32_t> best = best_of(merit.data(), experts, chosen);
    float sum = 0;
    for (int32_t expert : best) sum += scores[expert];
    for (Int k = 0; k < chosen; ++k) {
      call.out[0].floats()[token * chosen + k] = scores[best[k]] / (renormalise ? sum + eps : 1.f) * scale;
      call.out[1].ints()[token * chosen + k] = best[k];
    }
  });
}

inline void combine(const Call& call) {
  const Array &y = call.in[0], &weights = call.in[1], &out = call.out[0];
  each_row(out, [&](Int token) {
    each_vector(y[2], [&](Int i, auto count) {
      Vec sum{};
      for (Int k = token * y[1]; k < (token + 1) * y[1]; ++k) {
        sum = fma(splat(weights.floats()[k]), load(y.floats() + k * y[2] + i, count), sum);
      }
      store(out.floats() + token * y[2] + i, sum, count);
    });
  });
}

template <class T>
void select_keys_as(const Call& call, const T*) {
  const Array &q = call.in[0], &weights = call.in[1], &keys = call.in[2], &table = call.in[3], &positions = call.in[5];
  const Array& out = call.out[0];
  Int heads = q[1], size = q[2];
  Channels<T> pool(keys, 1, size, 0);
  parallel(q[0], q.size() * kKeyBlock, [&](Int token) {
    int32_t* selected = out.ints() + token * out[1];
    std::fill_n(selected, out[1], -1);
    Int row = call.in[4].ints()[token], end = std::min(Int(positions.ints()[token]) + 1, table[1] * keys[1]);
    if (row < 0 || row >= table[0] || end <= 0) return;

    static thread_local Scratch scratch;
    Rectangle dots{scratch.reserve((heads + round_up(size, kLanes) + 1) * kKeyBlock + end), kKeyBlock};
    Rectangle block_keys = dots.from(heads), queries{q.floats() + token * heads * size, size};
    float* scores = block_keys[round_up(size, kLanes)];
    std::fill_n(scores, end, 0.f);
    for (Int block = 0; block < end && end > out[1]; block += kKeyBlock) {  // with room for all, scores do not matter
      auto records = pool.locate({table.ints() + row * table[1], table[1]}, 0, block, 0, end);
      pool.gather_transposed(records, records, block_keys[0]);
      std::fill(dots[0], dots[heads], 0.f);
      for (Int key = 0; key < kKeyBlock; key += kPanel) {
        multiply(heads, queries, PlainPanel<float>{block_keys[0] + key, kKeyBlock}, size, dots.from(0, key));
      }
      for (Int key = 0; key < kKeyBlock; key += kLanes) {
        Vec sum{};
        for (Int head = 0; head < heads; ++head) {
          sum = fma(splat(weights.floats()[token * heads + head]), max(load(dots[head] + key), Vec{}), sum);
        }
        store(scores + block + key, sum);
      }
    }
    std::vector<int32_t> best = best_of(scores, end, out[1]);
    std::sort(best.begin(), best.end());
    std::copy(best.begin(), best.end(), selected);
  });
}

inline void select_keys(const Call& call) {
  with_floats(call.in[2], [&](const auto* pool) { select_keys_as(call, pool); });
}

}  // namespace scanfold
