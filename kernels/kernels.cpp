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

/// MKL leaves AVX-512 unused on AMD's processors, and without it spends a fifth of a small product on copying.
Products fastest_products() {
  if (!at::hasMKL() || !__builtin_cpu_is("amd") || simd::avx2_loops() == nullptr) return Products::LibTorch;
  return simd::avx512_loops() != nullptr && has_onednn_products() ? Products::OneDnn : Products::Own;
}

/// LibTorch warns when a kernel is replaced, which here is the intent.
class Silence final : public c10::WarningHandler {
  void process(const c10::Warning& /*warning*/) override {}
};

void register_kernels(Products products, const simd::Loops* loops) {
  simd::loops = loops;
  Silence silence;
  const c10::WarningUtils::WarningHandlerGuard quiet(&silence);
  // Never destroyed, since that would remove the kernels.
  static auto* const library =
      new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CPU, __FILE__, __LINE__);
  try {
    replace_products(*library, products);
    replace_embedding_backward(*library);
    if (loops == nullptr) return;
    replace_cross_entropy();
    replace_gelu(*library);
    replace_max_pool(*library);
    replace_convolution(*library, products);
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
  const simd::Loops* loops = choice == KernelChoice::Avx2 ? nullptr : simd::avx512_loops();
  if (choice == KernelChoice::Avx512 && loops == nullptr) {
    fail("LOCKSTEP_OPERATORS is avx512, but this processor has no AVX-512");
  }
  if (loops == nullptr) loops = simd::avx2_loops();
  if (choice == KernelChoice::Avx2 && loops == nullptr)
    fail("LOCKSTEP_OPERATORS is avx2, but this processor has no AVX2");
  const Products named = choice == KernelChoice::OneDnn ? Products::OneDnn : Products::Own;
  static std::once_flag once;
  std::call_once(once, register_kernels, choice == KernelChoice::Auto ? fastest_products() : named, loops);
}

}  // namespace lockstep::detail
