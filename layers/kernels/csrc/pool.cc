#include "pool.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>

namespace scanfold {
namespace {

#if defined(__x86_64__)
constexpr uint64_t kFlushBits = 0x8040;
uint64_t float_mode() { return __builtin_ia32_stmxcsr(); }
void set_float_mode(uint64_t mode) { __builtin_ia32_ldmxcsr(mode); }
void relax() { __builtin_ia32_pause(); }
#elif defined(__aarch64__)
constexpr uint64_t kFlushBits = 1 << 24;
uint64_t float_mode() {
  uint64_t mode;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
void set_float_mode(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
void relax() { asm volatile("yield"); }
#else
constexpr uint64_t kFlushBits = 0;
uint64_t float_mode() { return 0; }
void set_float_mode(uint64_t) {}
void relax() {}
#endif

constexpr int kMaxThreads = 256;
// Long enough to bridge the Python between two steps; waking a sleeper costs as much as a small matmul.
constexpr auto kSpinTime = std::chrono::milliseconds(2);

// Waits briefly, then offers the core to whoever else needs it. Returns whether `ready` came true.
template <class Ready>
bool spin(const Ready& ready) {
  for (int turn = 0; turn < 256; ++turn) {
    if (ready()) return true;
    relax();
  }
  std::this_thread::yield();
  return false;
}

class Pool {
 public:
  std::atomic<int> wanted{1};

  void run(Int count, void (*task)(const void*, Int), const void* context) {
    std::unique_lock<std::mutex> turn(turn_, std::try_to_lock);
    if (!turn) {  // XLA is running another kernel, which has the workers
      for (Int index = 0; index < count; ++index) task(context, index);
      return;
    }
    task_ = task, context_ = context, size_ = wanted;
    for (; started_ < size_; ++started_) std::thread(&Pool::serve, this, started_).detach();
    for (int id = 0; id < size_; ++id) {
      shares_[id].next.store(count * id / size_, std::memory_order_relaxed);
      shares_[id].end = count * (id + 1) / size_;
    }
    ++epoch_;
    if (sleepers_) {
      std::lock_guard<std::mutex> lock(sleep_);
      wake_.notify_all();
    }
    work(0);
    ++epoch_;  // A worker that has not arrived by now is not waited for.
    while (!spin([&] { return inside_ == 0; })) {}
  }

 private:
  // Each thread reads its own run of tasks, so that its prefetches are its own, and then helps the others.
  void work(int id) {
    for (int other = 0; other < size_; ++other) {
      Share& share = shares_[(id + other) % size_];
      for (Int index; (index = share.next.fetch_add(1, std::memory_order_relaxed)) < share.end;) task_(context_, index);
    }
  }

  void serve(int id) {
    FlushDenormals flush;
    uint64_t seen = 0;
    auto is_open = [&] {
      uint64_t epoch = epoch_;
      return epoch % 2 && epoch != seen && id < wanted;
    };
    while (true) {
      auto deadline = std::chrono::steady_clock::now() + kSpinTime;
      while (!spin(is_open)) {
        if (std::chrono::steady_clock::now() < deadline) continue;
        std::unique_lock<std::mutex> lock(sleep_);
        ++sleepers_;
        if (!is_open()) wake_.wait(lock);
        --sleepers_;
        if (id < wanted) break;
      }
      ++inside_;
      seen = epoch_;
      if (seen % 2 && id < size_) work(id);
      --inside_;
    }
  }

  struct alignas(128) Share {
    std::atomic<Int> next;
    Int end;
  };
  Share shares_[kMaxThreads];
  alignas(128) std::atomic<uint64_t> epoch_{0};  // odd while a job is open
  void (*task_)(const void*, Int);
  const void* context_;
  int size_ = 1, started_ = 1;
  alignas(128) std::atomic<int> inside_{0};
  alignas(128) std::atomic<int> sleepers_{0};
  std::mutex turn_, sleep_;
  std::condition_variable wake_;
};

Pool& pool() {
  static Pool* pool = new Pool;  // never freed: its workers outlive static destructors
  return *pool;
}

}  // namespace

void set_threads(int threads) { pool().wanted = std::clamp(threads, 1, kMaxThreads); }
int threads() { return pool().wanted; }
void run_tasks(Int count, void (*task)(const void*, Int), const void* context) { pool().run(count, task, context); }

FlushDenormals::FlushDenormals() : saved_(float_mode()) {
  if (~saved_ & kFlushBits) set_float_mode(saved_ | kFlushBits);
}
FlushDenormals::~FlushDenormals() {
  if (~saved_ & kFlushBits) set_float_mode(saved_);
}

}  // namespace scanfold
