// FFI handlers for test_handlers.py, which builds them against jaxlib's headers.
#include <chrono>
#include <cstring>
#include <thread>

#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;
using In = ffi::Buffer<ffi::F32>;
using Out = ffi::ResultBuffer<ffi::F32>;

static void Fill(In x, Out y, size_t first, size_t step, float offset) {
  for (size_t i = first; i < x.element_count(); i += step)
    y->typed_data()[i] = x.typed_data()[i] + offset;
}

static ffi::Error Split(ffi::ThreadPool pool, In x, Out y) {
  size_t parts = pool.num_threads();
  for (size_t part = 0; part < parts; ++part) Fill(x, y, part, parts, 1);
  return ffi::Error::Success();
}
XLA_FFI_DEFINE_HANDLER_SYMBOL(split, Split,
                              ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<In>().Ret<In>());

static ffi::Future Tasks(ffi::ThreadPool pool, In x, Out y) {
  ffi::CountDownPromise promise(3);
  ffi::Future future(promise);
  for (size_t part = 0; part < 3; ++part)
    pool.Schedule([=]() mutable {
      Fill(x, y, part, 3, 1);
      promise.CountDown();
    });
  return future;
}
XLA_FFI_DEFINE_HANDLER_SYMBOL(tasks, Tasks,
                              ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<In>().Ret<In>());

static ffi::Future Later(In x, Out y) {
  ffi::Promise promise;
  ffi::Future future(promise);
  std::thread([=]() mutable {
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
    Fill(x, y, 0, 1, 1);
    if (x.typed_data()[0] < 0) return promise.SetError(ffi::Error::Internal("it is negative"));
    promise.SetAvailable();
  }).detach();
  return future;
}
XLA_FFI_DEFINE_HANDLER_SYMBOL(later, Later, ffi::Ffi::Bind().Arg<In>().Ret<In>());

static ffi::Error Ordinal(int32_t ordinal, In x, Out y) {
  Fill(x, y, 0, 1, 1 + ordinal);
  return ffi::Error::Success();
}
XLA_FFI_DEFINE_HANDLER_SYMBOL(ordinal, Ordinal,
                              ffi::Ffi::Bind().Ctx<ffi::DeviceOrdinal>().Arg<In>().Ret<In>());

static ffi::Error Plain(In x, Out y) { return Ordinal(0, x, y); }
XLA_FFI_DEFINE_HANDLER_SYMBOL(replayable, Plain, ffi::Ffi::Bind().Arg<In>().Ret<In>(),
                              {ffi::Traits::kCmdBufferCompatible});

static ffi::Error Run(ffi::RunId, In x, Out y) { return Ordinal(0, x, y); }
XLA_FFI_DEFINE_HANDLER_SYMBOL(run_id, Run, ffi::Ffi::Bind().Ctx<ffi::RunId>().Arg<In>().Ret<In>());

static ffi::Error CopyBytes(ffi::AnyBuffer x, ffi::Result<ffi::AnyBuffer> y, int64_t count) {
  std::memcpy(y->untyped_data(), x.untyped_data(), count);
  return ffi::Error::Success();
}
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    copy_bytes, CopyBytes,
    ffi::Ffi::Bind().Arg<ffi::AnyBuffer>().Ret<ffi::AnyBuffer>().Attr<int64_t>("count"));
