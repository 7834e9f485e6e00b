// The target that runs generated loops. jaxgather/_backends/llvm.py writes its calls.
#pragma once

#include "ffi/module.h"
// ffi/module.h includes Python.h, which must come before any standard header.
#include <algorithm>
#include <memory>
#include <mutex>

#include "kernels/cpu/memory.h"
#include "kernels/cpu/parallel.h"

namespace jaxgather {

using Numbers = ffi::Span<const int64_t>;

// A call's machine code, which XLA holds for as long as the executable.
class Loops {
 public:
  using Nest = void (*)(int64_t task, void* const* buffers);

  static inline ffi::TypeId id = {};
  // Takes LLVM text, and returns an object that owns the code and has its `addresses`.
  static inline nb::handle compile;

  explicit Loops(std::string_view code) {
    const nb::gil_scoped_acquire gil;
    release_unused(nullptr);
    try {
      nb::object compiled = compile(code);
      for (const auto address : nb::cast<std::vector<uintptr_t>>(compiled.attr("addresses"))) {
        nests_.push_back(reinterpret_cast<Nest>(address));
      }
      owner_ = compiled.release();
    } catch (const nb::python_error& error) {
      throw std::runtime_error(nb::str(error.value()).c_str());
    }
  }

  // XLA may free an executable on a thread that must not wait for the GIL. So Python is asked to
  // drop the code when it next runs.
  ~Loops() {
    const std::lock_guard<std::mutex> lock(unused().mutex);
    unused().owners.push_back(owner_);
    if (unused().owners.size() == 1 && Py_IsInitialized())
      Py_AddPendingCall(release_unused, nullptr);
  }

  // Runs the nests in turn, after checking that the buffers are those the code was made for.
  void run(const Buffers& buffers, Numbers tasks, Numbers sizes, const cpu::Pool& pool) const {
    std::vector<Buffer> all = buffers.arguments;
    all.insert(all.end(), buffers.results.begin(), buffers.results.end());
    if (all.size() != sizes.size() || tasks.size() != nests_.size()) {
      throw std::invalid_argument("the code was made for another call");
    }
    std::vector<void*> addresses;
    for (size_t n = 0; n < all.size(); ++n) {
      if (all[n].bytes != sizes[n]) throw std::invalid_argument("a buffer has the wrong size");
      if (n >= buffers.arguments.size()) cpu::advise_huge_pages(all[n].data, all[n].bytes);
      addresses.push_back(all[n].data);
    }
    const auto copies = copy_overwritten(buffers, addresses);
    for (size_t n = 0; n < nests_.size(); ++n) {
      cpu::parallel_for(pool, tasks[n],
                        [&](int64_t task, int) { nests_[n](task, addresses.data()); });
    }
  }

 private:
  // A result may take over the memory of one argument, which the code then never reads. If XLA has
  // passed that memory as a further argument too, the code gets a copy.
  static std::vector<std::vector<char>> copy_overwritten(const Buffers& buffers,
                                                         std::vector<void*>& addresses) {
    std::vector<std::vector<char>> copies;
    for (const Buffer& result : buffers.results) {
      const auto is_overwritten = [&](const Buffer& argument) { return overlap(argument, result); };
      if (std::count_if(buffers.arguments.begin(), buffers.arguments.end(), is_overwritten) < 2)
        continue;
      for (size_t n = 0; n < buffers.arguments.size(); ++n) {
        if (!is_overwritten(buffers.arguments[n])) continue;
        const auto* first = static_cast<const char*>(buffers.arguments[n].data);
        addresses[n] = copies.emplace_back(first, first + buffers.arguments[n].bytes).data();
      }
    }
    return copies;
  }

  struct Unused {
    std::mutex mutex;
    std::vector<nb::handle> owners;
  };

  // It is never destroyed, since an executable may outlive this library's static objects.
  static Unused& unused() {
    static auto* list = new Unused;
    return *list;
  }

  static int release_unused(void*) {
    std::vector<nb::handle> owners;
    {
      const std::lock_guard<std::mutex> lock(unused().mutex);
      owners.swap(unused().owners);
    }
    for (const nb::handle owner : owners) owner.dec_ref();
    return 0;
  }

  std::vector<Nest> nests_;
  nb::handle owner_;
};

// XLA wants the state's type before the handlers, but JAX registers the types last. XLA asks each
// handler to describe itself when it is registered, so the type is registered then.
inline XLA_FFI_Error* register_state(const XLA_FFI_Api* api) {
  static constexpr ffi::TypeInfo info = ffi::MakeTypeInfo<Loops>();
  if (Loops::id.type_id) return nullptr;
  return ffi::Ffi::RegisterTypeId(api, "jaxgather_loops", &Loops::id, &info);
}

inline XLA_FFI_Error* instantiate_loops(XLA_FFI_CallFrame* frame) {
  if (XLA_FFI_Error* error = register_state(frame->api)) return error;
  static auto* handler =
      ffi::Ffi::BindInstantiate()
          .Attr<std::string_view>("code")
          .Attr<Numbers>("tasks")
          .Attr<Numbers>("sizes")
          .To([](std::string_view code, Numbers, Numbers) -> ffi::ErrorOr<std::unique_ptr<Loops>> {
            std::unique_ptr<Loops> loops;
            ffi::Error error =
                guarded("jaxgather_loops", [&] { loops = std::make_unique<Loops>(code); });
            if (error.failure()) return ffi::Unexpected(std::move(error));
            return loops;
          })
          .release();
  return handler->Call(frame);
}

template <cpu::Pool (*kPoolOf)(ffi::ThreadPool&)>
XLA_FFI_Error* execute_loops(XLA_FFI_CallFrame* frame) {
  if (XLA_FFI_Error* error = register_state(frame->api)) return error;
  static auto* handler =
      ffi::Ffi::Bind()
          .Ctx<ffi::ThreadPool>()
          .Ctx<ffi::State<Loops>>()
          .RemainingArgs()
          .RemainingRets()
          .Attr<std::string_view>("code")
          .Attr<Numbers>("tasks")
          .Attr<Numbers>("sizes")
          .To([](ffi::ThreadPool threads, Loops* loops, ffi::RemainingArgs args,
                 ffi::RemainingRets results, std::string_view, Numbers tasks, Numbers sizes) {
            return guarded("jaxgather_loops", [&] {
              loops->run(buffers_of(args, results), tasks, sizes, kPoolOf(threads));
            });
          })
          .release();
  return handler->Call(frame);
}

// The capsules for `jax.ffi.register_ffi_target`.
template <cpu::Pool (*kPoolOf)(ffi::ThreadPool&)>
nb::dict loop_handlers(nb::object compile) {
  Loops::compile = compile.release();
  nb::dict stages;
  stages["instantiate"] = nb::capsule(reinterpret_cast<void*>(instantiate_loops));
  stages["execute"] = nb::capsule(reinterpret_cast<void*>(execute_loops<kPoolOf>));
  return stages;
}

}  // namespace jaxgather
