// Runs kernels without XLA, for sanitizers and emulators. harness.py writes calls to its input.
#include <cstdio>
#include <cstdlib>
#include <string>
#include <thread>
#include <vector>

#include "runtime/call.h"
#include "simd/simd.h"

namespace {

// XLA's threads do the same.
void FlushSubnormals() {
#if defined(__x86_64__)
  const uint32_t control = 0x9FC0;
  asm volatile("ldmxcsr %0" ::"m"(control));
#elif defined(__aarch64__)
  asm volatile("msr fpcr, %0" ::"r"(uint64_t(1) << 24));
#endif
}

class Threads final : public Pool {
 public:
  int size() const override { return 3; }
  void Schedule(void (*task)(void*), void* argument) override {
    threads_.emplace_back([=] { FlushSubnormals(), task(argument); });
  }
  ~Threads() {
    for (std::thread& thread : threads_) thread.join();
  }

 private:
  std::vector<std::thread> threads_;
};

// In a block of exactly that size, so that a sanitizer sees any access past it.
std::vector<char> Read(int64_t bytes) {
  std::vector<char> data(bytes);
  if (bytes && std::fread(data.data(), bytes, 1, stdin) != 1) std::exit(0);
  return data;
}

int64_t ReadNumber() { return Load<int64_t>(Read(8).data()); }

}  // namespace

int main() {
  FlushSubnormals();
  std::printf("%s %d\n", kInstructionSet, kLanes);
  for (;;) {
    std::fflush(stdout);
    const std::vector<char> name = Read(ReadNumber()), settings = Read(ReadNumber());
    const int64_t results = ReadNumber();
    std::vector<Array> arrays(ReadNumber());
    std::vector<std::vector<char>> blocks;
    for (Array& array : arrays) {
      array = Load<Array>(Read(sizeof array).data());
      array.data = blocks.emplace_back(Read(array.size() * array.item_bytes)).data();
    }
    Threads pool;
#define RUN(kernel)                                     \
  if (std::string(name.begin(), name.end()) == #kernel) \
    kernels::kernel({arrays.data(), arrays.size(), settings.data(), settings.size(), pool});
    NUMFMT_KERNELS(RUN)
    for (auto block = blocks.end() - results; block != blocks.end(); ++block) {
      if (!block->empty()) std::fwrite(block->data(), block->size(), 1, stdout);
    }
  }
}
