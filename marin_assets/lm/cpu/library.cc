// The kernels as XLA calls them.
#include "attention.h"
#include "head.h"
#include "matmul.h"

extern "C" const char* const marin_instructions = INSTRUCTIONS;

using Ids = ffi::Buffer<ffi::S32>;

static auto with_threads() { return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>(); }
static auto with_heads() {
  return with_threads().Arg<Floats>().Arg<Floats>().Arg<Floats>().Arg<Ids>().Arg<ffi::Buffer<ffi::PRED>>();
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(marin_matmul, matmul,
                              with_threads().Arg<Floats>().Arg<ffi::AnyBuffer>().Arg<Ids>().RemainingArgs()
                                  .Attr<bool>("a_transposed").Attr<bool>("b_transposed").Ret<Floats>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(marin_attention, attention, with_heads().Ret<Floats>().Ret<Floats>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(marin_attention_gradients, attention_gradients,
                              with_heads().Arg<Floats>().Arg<Floats>().Arg<Floats>()
                                  .Ret<Floats>().Ret<Floats>().Ret<Floats>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(marin_head, head,
                              with_threads().Arg<Floats>().Arg<Floats>().Arg<Ids>().Arg<Floats>()
                                  .Attr<float>("z_loss").Attr<float>("likelihood")
                                  .Ret<Floats>().Ret<Floats>().Ret<Floats>().Ret<Floats>().Ret<Floats>().Ret<Floats>());
