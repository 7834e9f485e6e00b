// A handler that claims to have been built with version 0.CLAIMED_MINOR of XLA's FFI.
#include "xla/ffi/api/c_api.h"

#undef XLA_FFI_API_MINOR
#define XLA_FFI_API_MINOR CLAIMED_MINOR

#include "xla/ffi/api/ffi.h"

static xla::ffi::Error do_nothing() { return xla::ffi::Error::Success(); }

XLA_FFI_DEFINE_HANDLER_SYMBOL(handler, do_nothing, xla::ffi::Ffi::Bind());
