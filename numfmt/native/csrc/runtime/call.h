// What a kernel is given. Nothing here knows XLA, so kernels also run in a plain test program.
#pragma once

#include <cstdint>
#include <cstring>
#include <memory>
#include <new>

// An array's element type, numbered as XLA numbers them.
enum class Type : int64_t {
  kS8 = 2,
  kS32 = 4,
  kU8 = 6,
  kU16 = 7,
  kU32 = 8,
  kF16 = 10,
  kF32 = 11,
  kBf16 = 16
};

// A kernel throws this, before it reads an element, if its arrays do not fit its settings.
struct BadOperand {
  const char* what;
};

inline void Require(bool holds, const char* what) {
  if (!holds) throw BadOperand{what};
}

// A row-major array. Missing leading axes have length 1, and extra ones are merged into the first.
struct Array {
  void* data;
  Type type;
  int64_t item_bytes, shape[4];

  int64_t size() const { return shape[0] * shape[1] * shape[2] * shape[3]; }
  int64_t rows() const { return shape[0] * shape[1] * shape[2]; }
  int64_t columns() const { return shape[3]; }
  int64_t row_bytes() const { return shape[3] * item_bytes; }
  uint8_t* row(int64_t index) const { return as<uint8_t>() + index * row_bytes(); }

  // An operand that Python leaves out is empty, and then its type does not matter.
  bool Holds(Type wanted, int64_t count) const {
    return size() == count && (type == wanted || !count);
  }
  bool HasShape(int64_t a, int64_t b, int64_t c, int64_t d) const {
    return shape[0] == a && shape[1] == b && shape[2] == c && shape[3] == d;
  }
  bool IsFloat32OrBf16() const { return type == Type::kF32 || type == Type::kBf16; }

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
  size_t array_count;
  const void* settings;
  size_t settings_bytes;
  Pool& pool;

  // `T` lists the arrays, or the settings, in the order that Python gives them.
  template <class T>
  T Arrays() const {
    Require(sizeof(T) == array_count * sizeof(Array), "the number of arrays");
    return Read<T>(arrays);
  }

  template <class T>
  T Settings() const {
    Require(sizeof(T) == settings_bytes, "the number of settings");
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

#define NUMFMT_KERNELS(each)                                                                    \
  each(matmul) each(column_sums) each(amax) each(quantize) each(attention) each(self_attention) \
      each(rms_norm) each(cast_maxima) each(cast_codes) each(unarchive) each(scaled_matmul)     \
          each(accumulate) each(int16_matmul) each(cholesky) each(triangular_solve)             \
              each(rounding_trials) each(attention_gradients)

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
