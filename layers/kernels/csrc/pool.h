// One pool of threads. Which thread runs a task never changes its result.
#pragma once

#include "call.h"

namespace scanfold {

void set_threads(int threads);
int threads();
void run_tasks(Int count, void (*task)(const void*, Int), const void* context);

// Calls task(0) .. task(count - 1). `work` is a rough count of values touched: small jobs stay on this thread.
template <class Task>
void parallel(Int count, Int work, const Task& task) {
  constexpr Int kWorthSharing = 1 << 15;
  if (count > 1 && work >= kWorthSharing) {
    run_tasks(count, [](const void* context, Int index) { (*static_cast<const Task*>(context))(index); }, &task);
  } else {
    for (Int index = 0; index < count; ++index) task(index);
  }
}

// Flushes denormals to zero while it lives, so that XLA's threads and ours round alike.
class FlushDenormals {
 public:
  FlushDenormals();
  ~FlushDenormals();

 private:
  uint64_t saved_;
};

}  // namespace scanfold
