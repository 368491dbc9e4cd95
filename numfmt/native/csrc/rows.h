// A row of float32, bf16 or int8, told apart by their width, as vectors of floats.
#pragma once

#include <algorithm>
#include <cmath>

#include "runtime/call.h"
#include "simd/simd.h"

class Row {
 public:
  INLINE Row(const Array& array, int64_t index)
      : Row(array.row(index), array.columns(), array.item_bytes) {}
  INLINE Row(void* data, int64_t length, int64_t bytes)
      : data_(static_cast<uint8_t*>(data)), length_(length), bytes_(bytes) {}

  // Places past the end are zero.
  INLINE F32 Load(int64_t at) const {
    if (__builtin_expect(at + kLanes <= length_, 1)) return Widened(data_ + at * bytes_, bytes_);
    return at < length_ ? LoadPart(data_ + at * bytes_, length_ - at, bytes_) : F32{};
  }

  // For float32 and bf16. Places past the end are dropped.
  INLINE void Store(int64_t at, F32 v) const {
    if (__builtin_expect(at + kLanes <= length_, 1))
      return Narrowed(data_ + at * bytes_, bytes_, v);
    if (at < length_) StorePart(data_ + at * bytes_, length_ - at, bytes_, v);
  }

 private:
  static INLINE F32 Widened(const uint8_t* from, int64_t bytes) {
    if (bytes == 4) return ::Load<F32>(from);
    return bytes == 2 ? LoadBf16(from) : ToFloat(I32(WidenBytes(from) << 24) >> 24);
  }

  static INLINE void Narrowed(uint8_t* to, int64_t bytes, F32 v) {
    bytes == 4 ? ::Store(to, v) : StoreWords(to, ToBf16(v));
  }

  // Loops rather than calls of memcpy, which would make the callers spill their vectors.
  static INLINE F32 LoadPart(const volatile uint8_t* from, int64_t count, int64_t bytes) {
    uint8_t padded[kVectorBytes] = {};
    for (int i = 0; i < count * bytes; ++i) padded[i % kVectorBytes] = from[i];
    return Widened(padded, bytes);
  }

  static INLINE void StorePart(volatile uint8_t* to, int64_t count, int64_t bytes, F32 v) {
    uint8_t padded[kVectorBytes];
    Narrowed(padded, bytes, v);
    for (int i = 0; i < count * bytes; ++i) to[i] = padded[i % kVectorBytes];
  }

  uint8_t* const data_;
  const int64_t length_, bytes_;
};
