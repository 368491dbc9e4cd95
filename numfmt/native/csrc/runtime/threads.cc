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
constexpr std::chrono::microseconds kSpinning(15);   // about the gap between a model's products

// Whether `ready` comes true soon. After a first few microseconds, in which a call of the system
// would only make us late, any other thread that wants this core gets it.
template <class Ready>
bool Soon(Ready ready) {
  const auto start = Clock::now();
  while (!ready()) {
    const auto waited = Clock::now() - start;
    if (waited > kPatience) return false;
    if (waited > kSpinning) std::this_thread::yield();
  }
  return true;
}

// Tasks that a worker takes from the front, and from whose back others take when they have run out.
class alignas(128) Range {
 public:
  struct Ends {
    uint32_t first, end;
  };

  void Fill(Ends ends) { ends_ = ends; }
  bool Claim() { return !claimed_.exchange(true); }

  bool TakeFirst(uint32_t& task) {
    for (Ends now = ends_; now.first < now.end;) {
      task = now.first;
      if (ends_.compare_exchange_weak(now, {now.first + 1, now.end})) return true;
    }
    return false;
  }

  bool TakeHalf(Ends& half) {
    for (Ends now = ends_; now.first < now.end;) {
      half = {now.first + (now.end - now.first) / 2, now.end};
      if (ends_.compare_exchange_weak(now, {now.first, half.first})) return true;
    }
    return false;
  }

 private:
  alignas(8) std::atomic<Ends> ends_;
  std::atomic<bool> claimed_{false};
};

// Each worker starts on a range of its own, which keeps its reads sequential, and then helps
// others.
class Loop {
 public:
  Loop(int workers, int64_t count, const Tasks& tasks)
      : tasks_(tasks), ranges_(workers), left_(count) {
    for (int i = 0; i < workers; ++i) {
      ranges_[i].Fill({uint32_t(count * i / workers), uint32_t(count * (i + 1) / workers)});
    }
  }

  void Lead() {
    left_ -= Work(0);
    if (Soon([&] { return !left_; })) return;
    std::unique_lock<std::mutex> lock(mutex_);
    finished_.wait(lock, [&] { return !left_; });
  }

  // A helper keeps its number from loop to loop if it can, so that it gets what it has prefetched.
  // The result says whether any number was free.
  bool Join(int& worker) {
    const int workers = ranges_.size();
    for (int tries = 1; worker >= workers || !ranges_[worker].Claim(); ++tries) {
      if (tries >= workers) return false;
      worker = worker % (workers - 1) + 1;
    }
    return true;
  }

  // Runs tasks until none is left to take, and counts them.
  int64_t Work(int worker) {
    int64_t done = 0;
    do {
      for (uint32_t task; ranges_[worker].TakeFirst(task); ++done) {
        tasks_.body(tasks_.context, task, worker);
      }
    } while (Refill(worker));
    return done;
  }

  void Leave(int64_t done, int worker, StreamPrefetcher& prefetcher) {
    if (done && !(left_ -= done)) {
      const std::lock_guard<std::mutex> lock(mutex_);
      finished_.notify_one();
    }
    prefetcher.Note(tasks_.streams, worker, ranges_.size());
  }

 private:
  bool Refill(int worker) {
    for (size_t i = 1; i < ranges_.size(); ++i) {
      Range::Ends half;
      if (!ranges_[(worker + i) % ranges_.size()].TakeHalf(half)) continue;
      ranges_[worker].Fill(half);
      return true;
    }
    return false;
  }

  const Tasks tasks_;
  std::vector<Range> ranges_;
  std::atomic<int64_t> left_;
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
  thread_local StreamPrefetcher prefetcher;
  thread_local int worker = 1;
  std::shared_ptr<Loop> loop =
      *std::unique_ptr<std::shared_ptr<Loop>>(static_cast<std::shared_ptr<Loop>*>(first));
  for (bool more = true; more;) {
    const uint64_t seen = latest.number;
    const auto is_new = [&] { return latest.number != seen; };
    const bool joined = loop->Join(worker);
    const int64_t done = joined ? loop->Work(worker) : 0;
    ++latest.waiting;  // before the loop can end, or the next one would wake another thread
    if (joined) loop->Leave(done, worker, prefetcher);
    while (!is_new() && prefetcher.Advance()) continue;
    more = Soon(is_new);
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
void ForEach(Pool& pool, int workers, int64_t count, const Tasks& tasks) {
  workers = std::min<int64_t>(workers, count);
  if (workers <= 1 || count > UINT32_MAX) {
    for (int64_t index = 0; index < count; ++index) tasks.body(tasks.context, index, 0);
    return;
  }
  const auto loop = std::make_shared<Loop>(workers, count, tasks);
  const int waiting = latest.waiting;
  std::atomic_store(&latest.loop, loop);
  ++latest.number;
  for (int i = 1 + waiting; i < workers; ++i) pool.Schedule(Help, new std::shared_ptr<Loop>(loop));
  loop->Lead();
}
