// The kernels as XLA calls them. They share one signature, since each further one takes half a second to compile.
#include "call.h"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

static Buffer plain(const ffi::AnyBuffer& buffer) {
  return {buffer.untyped_data(), buffer.dimensions().begin(), long(buffer.element_count()),
          buffer.element_type() == ffi::BF16};
}

template <void (*kernel)(const Call&)>
static ffi::Error run(ffi::ThreadPool pool, ffi::RemainingArgs inputs, ffi::RemainingRets outputs) {
  auto schedule = [&](std::function<void()> task) { pool.Schedule(std::move(task)); };
  Call call{{}, {}, {std::max<long>(pool.num_threads(), 1), schedule}};
  for (size_t i = 0; i < inputs.size(); i++) call.inputs.push_back(plain(*inputs.get<ffi::AnyBuffer>(i)));
  for (size_t i = 0; i < outputs.size(); i++) call.outputs.push_back(plain(**outputs.get<ffi::AnyBuffer>(i)));
  kernel(call);
  return ffi::Error::Success();
}

static auto signature() { return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().RemainingArgs().RemainingRets(); }

XLA_FFI_DEFINE_HANDLER_SYMBOL(marin_matmul, run<matmul>, signature());
XLA_FFI_DEFINE_HANDLER_SYMBOL(marin_attention, run<attention>, signature());
XLA_FFI_DEFINE_HANDLER_SYMBOL(marin_attention_gradients, run<attention_gradients>, signature());
XLA_FFI_DEFINE_HANDLER_SYMBOL(marin_head, run<head>, signature());
