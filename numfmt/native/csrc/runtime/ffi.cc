// The kernels as XLA custom calls.
#include "xla/ffi/api/ffi.h"

#include "runtime/call.h"
#include "simd/simd.h"

namespace ffi = xla::ffi;

namespace {

constexpr size_t kMostArrays = 24;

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
  const ffi::DataType type = buffer.element_type();
  Array array{buffer.untyped_data(), Type(type), int64_t(ffi::ByteWidth(type)), {1, 1, 1, 1}};
  const auto shape = buffer.dimensions();
  const int rank = shape.size();
  for (int axis = 0; axis < rank; ++axis) array.shape[std::max(axis + 4 - rank, 0)] *= shape[axis];
  return array;
}

ffi::Error Refusal(const std::string& what) {
  return ffi::Error::InvalidArgument("a numfmt kernel was given the wrong type or size for " +
                                     what);
}

using Kernel = void (*)(const Call&);

ffi::Error Run(Kernel kernel, ffi::ThreadPool threads, ffi::Span<const int32_t> settings,
               ffi::RemainingArgs operands, ffi::RemainingRets results) {
  const size_t count = operands.size() + results.size();
  if (count > kMostArrays) return Refusal("the number of arrays");
  Array arrays[kMostArrays], *next = arrays;
  for (size_t i = 0; i < operands.size(); ++i)
    *next++ = Described(*operands.get<ffi::AnyBuffer>(i));
  for (size_t i = 0; i < results.size(); ++i) *next++ = Described(**results.get<ffi::AnyBuffer>(i));
  XlaPool pool(threads);
  try {
    kernel({arrays, count, settings.begin(), settings.size() * sizeof(int32_t), pool});
  } catch (const BadOperand& bad) {
    return Refusal(bad.what);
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
// The result names the operand that was refused, or is null.
EXPORTED const char* numfmt_unarchive_on_host(const Array* arrays, int array_count,
                                              const int32_t* settings, int settings_bytes) {
  NoPool pool;
  try {
    kernels::unarchive({arrays, size_t(array_count), settings, size_t(settings_bytes), pool});
  } catch (const BadOperand& bad) {
    return bad.what;
  }
  return nullptr;
}

EXPORTED int numfmt_lanes() { return kLanes; }
EXPORTED const char* numfmt_instruction_set() { return kInstructionSet; }
