// The kernels as XLA custom calls.
#include "xla/ffi/api/ffi.h"

#include "runtime/call.h"
#include "simd/simd.h"

namespace ffi = xla::ffi;

namespace {

constexpr size_t kMostArrays = 16;

class XlaPool final : public Pool {
 public:
  explicit XlaPool(ffi::ThreadPool& pool) : pool_(pool) {}
  int size() const override { return pool_.num_threads(); }
  void Schedule(void (*task)(void*), void* argument) override {
    pool_.Schedule([=] { task(argument); });
  }

 private:
  ffi::ThreadPool& pool_;
};

Array Described(const ffi::AnyBuffer& buffer) {
  Array array{buffer.untyped_data(), int64_t(ffi::ByteWidth(buffer.element_type())), {1, 1, 1, 1}};
  const auto shape = buffer.dimensions();
  const int rank = shape.size();
  for (int axis = 0; axis < rank; ++axis) array.shape[std::max(axis + 4 - rank, 0)] *= shape[axis];
  return array;
}

using Kernel = void (*)(const Call&);

ffi::Error Run(Kernel kernel, ffi::ThreadPool threads, ffi::Span<const int32_t> settings,
               ffi::RemainingArgs operands, ffi::RemainingRets results) {
  Array arrays[kMostArrays], *next = arrays;
  for (size_t i = 0; i < operands.size(); ++i)
    *next++ = Described(*operands.get<ffi::AnyBuffer>(i));
  for (size_t i = 0; i < results.size(); ++i) *next++ = Described(**results.get<ffi::AnyBuffer>(i));
  XlaPool pool(threads);
  try {
    kernel({arrays, settings.begin(), pool});
  } catch (const std::bad_alloc&) {
    return {ffi::ErrorCode::kResourceExhausted, "a numfmt kernel ran out of memory"};
  }
  return ffi::Error::Success();
}

// Every handler has this one type, so that the binding is compiled once.
auto* Handler(Kernel kernel) {
  return ffi::Ffi::Bind()
      .Ctx<ffi::ThreadPool>()
      .Attr<ffi::Span<const int32_t>>("settings")
      .RemainingArgs()
      .RemainingRets()
      .To([kernel](auto... arguments) { return Run(kernel, arguments...); })
      .release();
}

}  // namespace

#define EXPORTED extern "C" __attribute__((visibility("default")))
#define NUMFMT_HANDLER(name)                                        \
  EXPORTED XLA_FFI_Error* numfmt_##name(XLA_FFI_CallFrame* frame) { \
    static auto* handler = Handler(kernels::name);                  \
    return handler->Call(frame);                                    \
  }
NUMFMT_KERNELS(NUMFMT_HANDLER)

// Files are decoded outside XLA, which would compile for each shape and copy each array.
EXPORTED void numfmt_unarchive_on_host(const Array* arrays, const int32_t* settings) {
  NoPool pool;
  kernels::unarchive({arrays, settings, pool});
}

EXPORTED int numfmt_lanes() { return kLanes; }
EXPORTED const char* numfmt_instruction_set() { return kInstructionSet; }
