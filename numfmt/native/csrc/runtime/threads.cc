#include "runtime/threads.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

namespace {

using Clock = std::chrono::steady_clock;

constexpr double kCyclesWorthAThread = 10'000;
constexpr std::chrono::microseconds kPatience(100);  // about what sleeping and waking would cost

// Whether `ready` comes true soon. Any other thread that wants this core gets it meanwhile.
template <class Ready>
bool Soon(Ready ready) {
  const auto deadline = Clock::now() + kPatience;
  while (!ready()) {
    if (Clock::now() > deadline) return false;
    std::this_thread::yield();
  }
  return true;
}

// Each worker starts on a range of its own, which keeps its reads sequential, and then helps
// others.
class Loop {
 public:
  Loop(int workers, int64_t count, void (*body)(const void*, int64_t, int), const void* context)
      : ranges_(workers), left_(count), body_(body), context_(context) {
    for (int i = 0; i < workers; ++i) {
      ranges_[i].next = count * i / workers;
      ranges_[i].end = count * (i + 1) / workers;
    }
  }

  void Lead() {
    Work(0);
    if (Soon([&] { return !left_; })) return;
    std::unique_lock<std::mutex> lock(mutex_);
    finished_.wait(lock, [&] { return !left_; });
  }

  void Help() {
    const size_t worker = ++helpers_;
    if (worker >= ranges_.size() || !Work(worker)) return;
    const std::lock_guard<std::mutex> lock(mutex_);
    finished_.notify_one();
  }

 private:
  // Returns whether this worker was the last to finish.
  bool Work(int worker) {
    int64_t done = 0;
    for (size_t i = 0; i < ranges_.size(); ++i) {
      Range& range = ranges_[(worker + i) % ranges_.size()];
      for (int64_t index; (index = range.next++) < range.end; ++done)
        body_(context_, index, worker);
    }
    return done && !(left_ -= done);
  }

  struct alignas(64) Range {
    std::atomic<int64_t> next;
    int64_t end;
  };
  std::vector<Range> ranges_;
  std::atomic<int64_t> left_;
  std::atomic<int> helpers_{0};
  void (*body_)(const void*, int64_t, int);
  const void* context_;
  std::mutex mutex_;
  std::condition_variable finished_;
};

// A model's products come microseconds apart, so helpers wait a moment for the next loop.
struct Latest {
  std::shared_ptr<Loop> loop;  // accessed atomically
  std::atomic<uint64_t> number{0};
  std::atomic<int> waiting{0};
};
Latest& latest = *new Latest;  // never destroyed, as a helper may outlive main

void Help(void* first) {
  std::shared_ptr<Loop> loop =
      *std::unique_ptr<std::shared_ptr<Loop>>(static_cast<std::shared_ptr<Loop>*>(first));
  for (bool more = true; more;) {
    const uint64_t seen = latest.number;
    loop->Help();
    ++latest.waiting;
    more = Soon([&] { return latest.number != seen; });
    --latest.waiting;
    loop = std::atomic_load(&latest.loop);
  }
}

}  // namespace

int Workers(Pool& pool, double cycles) {
  return cycles < 2 * kCyclesWorthAThread
             ? 1
             : std::max(1.0, std::min<double>(pool.size(), cycles / kCyclesWorthAThread));
}

// The caller works too, so the loop ends even if no thread of the pool is free.
void ForEach(Pool& pool, int workers, int64_t count, void (*body)(const void*, int64_t, int),
             const void* context) {
  workers = std::min<int64_t>(workers, count);
  if (workers <= 1) {
    for (int64_t index = 0; index < count; ++index) body(context, index, 0);
    return;
  }
  const auto loop = std::make_shared<Loop>(workers, count, body, context);
  const int waiting = latest.waiting;
  std::atomic_store(&latest.loop, loop);
  ++latest.number;
  for (int i = 1 + waiting; i < workers; ++i) pool.Schedule(Help, new std::shared_ptr<Loop>(loop));
  loop->Lead();
}
