#include "thread_pool.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>

namespace jaxinfer {
namespace {

constexpr int kMaxThreads = 256;
constexpr auto kStayAwake = std::chrono::milliseconds(2);

// Spins briefly, then offers the core to whatever else wants it.
void relax() {
  for (int i = 0; i < 4; ++i) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }
  static thread_local unsigned calls = 0;
  if (++calls % 128 == 0) std::this_thread::yield();
}

class ThreadPool {
 public:
  void run(int64_t count, int threads, void (*task)(const void*, int64_t), const void* context) {
    std::lock_guard<std::mutex> one_job_at_a_time(job_mutex_);
    // Workers inherit the floating-point mode of the XLA thread that starts them.
    for (; started_ < threads; ++started_) std::thread(&ThreadPool::serve, this, started_).detach();

    task_ = task;
    context_ = context;
    threads_ = threads;
    for (int i = 0; i < threads; ++i) shares_[i].assign(count * i / threads, count * (i + 1) / threads);
    open_ = true;
    ++job_;
    if (sleepers_ > 0) {
      std::lock_guard<std::mutex> lock(sleep_mutex_);
      wake_.notify_all();
    }
    work(0);
    // Only workers that joined in are waited for: one that lost its core delays nobody.
    open_ = false;
    while (working_ > 0) relax();
  }

 private:
  // Its owner takes tasks from the front, and others from the back, so the owner's stay in order.
  class alignas(64) Share {
   public:
    void assign(uint64_t begin, uint64_t end) { range_.store(end << 32 | begin, std::memory_order_relaxed); }

    // -1 if none is left.
    int64_t take(bool from_front) {
      uint64_t range = range_.load(std::memory_order_relaxed);
      for (uint32_t begin, end; (begin = range) < (end = range >> 32);) {
        const uint64_t rest = from_front ? range + 1 : range - (uint64_t{1} << 32);
        if (range_.compare_exchange_weak(range, rest, std::memory_order_relaxed)) {
          return from_front ? begin : end - 1;
        }
      }
      return -1;
    }

   private:
    std::atomic<uint64_t> range_;
  };

  // Finishes this thread's share, then helps with the others.
  void work(int thread) {
    for (int turn = 0; turn < threads_; ++turn) {
      Share& share = shares_[(thread + turn) % threads_];
      for (int64_t i; (i = share.take(turn == 0)) >= 0;) task_(context_, i);
    }
  }

  void serve(int thread) {
    for (uint64_t seen = 0;;) {
      await_job_after(seen);
      seen = job_;
      ++working_;
      if (open_ && thread < threads_) work(thread);
      --working_;
    }
  }

  void await_job_after(uint64_t seen) {
    const auto bedtime = std::chrono::steady_clock::now() + kStayAwake;
    while (job_ == seen && std::chrono::steady_clock::now() < bedtime) relax();
    if (job_ != seen) return;
    std::unique_lock<std::mutex> lock(sleep_mutex_);
    ++sleepers_;
    wake_.wait(lock, [&] { return job_ != seen; });
    --sleepers_;
  }

  std::mutex job_mutex_, sleep_mutex_;
  std::condition_variable wake_;
  int started_ = 1;

  Share shares_[kMaxThreads];

  // One cache line tells a worker all about a job.
  alignas(64) std::atomic<uint64_t> job_{0};
  std::atomic<bool> open_{false};
  std::atomic<int> working_{0}, sleepers_{0};
  void (*task_)(const void*, int64_t) = nullptr;
  const void* context_ = nullptr;
  int threads_ = 0;
};

}  // namespace

void run_tasks(int64_t count, int threads, void (*task)(const void*, int64_t), const void* context) {
  threads = static_cast<int>(std::min<int64_t>({threads, count, kMaxThreads}));
  if (threads <= 1) {
    for (int64_t i = 0; i < count; ++i) task(context, i);
    return;
  }
  static ThreadPool& pool = *new ThreadPool;  // never destroyed: its threads outlive main()
  pool.run(count, threads, task, context);
}

}  // namespace jaxinfer
