#include <lockstep/kernels/kernels.h>

#include <array>
#include <mutex>

#include <ATen/Context.h>

#include <lockstep/core/error.h>
#include <lockstep/core/log.h>
#include <lockstep/kernels/choice.h>
#include <lockstep/kernels/replacements.h>

namespace lockstep::detail {
namespace {

bool has_avx2() {
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

/// MKL leaves AVX-512 unused on AMD's processors, and without it spends a fifth of a small product on copying.
Products fastest_products() {
  if (!at::hasMKL() || !__builtin_cpu_is("amd") || !has_avx2()) return Products::LibTorch;
  return __builtin_cpu_supports("avx512f") && has_onednn_products() ? Products::OneDnn : Products::Avx2;
}

/// LibTorch warns when a kernel is replaced, which here is the intent.
class Silence final : public c10::WarningHandler {
  void process(const c10::Warning& /*warning*/) override {}
};

void register_kernels(Products products) {
  Silence silence;
  const c10::WarningUtils::WarningHandlerGuard quiet(&silence);
  // Never destroyed, since that would remove the kernels.
  static auto* const library =
      new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CPU, __FILE__, __LINE__);
  try {
    replace_products(*library, products);
    replace_embedding_backward(*library);
    if (!has_avx2()) return;
    replace_cross_entropy();
    replace_gelu(*library);
    replace_max_pool(*library);
    products == Products::Avx2 ? replace_convolution(*library) : guard_convolution(*library);
    if (products != Products::LibTorch) replace_attention(*library);
  } catch (const c10::Error&) {
    log::warning("this LibTorch has changed an operator, so some steps are slower than they could be: ", message_of());
  }
}

}  // namespace

void replace_kernels() {
  const KernelChoice choice = chosen_kernels();
  if (choice == KernelChoice::LibTorch) return;
  if (choice == KernelChoice::OneDnn && !has_onednn_products()) {
    fail("LOCKSTEP_OPERATORS is onednn, but this LibTorch was built without oneDNN");
  }
  if (choice == KernelChoice::Avx2 && !has_avx2()) fail("LOCKSTEP_OPERATORS is avx2, but this processor has no AVX2");
  const Products named = choice == KernelChoice::OneDnn ? Products::OneDnn : Products::Avx2;
  static std::once_flag once;
  std::call_once(once, register_kernels, choice == KernelChoice::Auto ? fastest_products() : named);
}

}  // namespace lockstep::detail
