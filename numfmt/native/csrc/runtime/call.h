// What a kernel is given. Nothing here knows XLA, so kernels also run in a plain test program.
#pragma once

#include <cstdint>
#include <cstring>
#include <memory>
#include <new>

// A row-major array. Missing leading axes have length 1, and extra ones are merged into the first.
struct Array {
  void* data;
  int64_t item_bytes, shape[4];

  int64_t size() const { return shape[0] * shape[1] * shape[2] * shape[3]; }
  int64_t rows() const { return shape[0] * shape[1] * shape[2]; }
  int64_t columns() const { return shape[3]; }
  int64_t row_bytes() const { return shape[3] * item_bytes; }
  uint8_t* row(int64_t index) const { return as<uint8_t>() + index * row_bytes(); }

  template <class T>
  T* as() const {
    return static_cast<T*>(data);
  }
};

class Pool {
 public:
  virtual int size() const = 0;
  virtual void Schedule(void (*task)(void*), void* argument) = 0;

 protected:
  ~Pool() = default;
};

class NoPool final : public Pool {
 public:
  int size() const override { return 1; }
  void Schedule(void (*task)(void*), void* argument) override { task(argument); }
};

struct Call {
  const Array* arrays;  // operands, then results
  const void* settings;
  Pool& pool;

  // `T` lists the arrays, or the settings, in the order that Python gives them.
  template <class T>
  T Arrays() const {
    return Read<T>(arrays);
  }

  template <class T>
  T Settings() const {
    return Read<T>(settings);
  }

 private:
  template <class T>
  static T Read(const void* from) {
    T value;
    std::memcpy(&value, from, sizeof value);
    return value;
  }
};

#define NUMFMT_KERNELS(each) \
  each(matmul) each(amax) each(quantize) each(attention) each(rms_norm) each(unarchive)

#define NUMFMT_DECLARE(name) void name(const Call& call);
namespace kernels {
NUMFMT_KERNELS(NUMFMT_DECLARE)
}

constexpr int64_t Ceil(int64_t count, int64_t divisor) { return (count + divisor - 1) / divisor; }

// Uninitialized, and aligned for any vector.
template <class T>
class Scratch {
 public:
  explicit Scratch(int64_t count) : data_(::operator new(count * sizeof(T), kAlignment)) {}
  Scratch(const Scratch&) = delete;
  ~Scratch() { ::operator delete(data_, kAlignment); }
  operator T*() const { return static_cast<T*>(data_); }

 private:
  static constexpr std::align_val_t kAlignment{64};
  void* data_;
};
