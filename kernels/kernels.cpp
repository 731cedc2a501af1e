#include <lockstep/kernels/kernels.h>

#include <array>
#include <mutex>

#include <ATen/Context.h>

#include <lockstep/core/error.h>
#include <lockstep/core/log.h>
#include <lockstep/kernels/choice.h>
#include <lockstep/kernels/registration.h>
#include <lockstep/kernels/replacements.h>
#include <lockstep/torch_internals/onednn_linear.h>

namespace lockstep::detail {
namespace {

/// MKL leaves AVX-512 unused on AMD's processors, and without it spends a fifth of a small product on copying.
Products fastest_products() {
  if (!at::hasMKL() || !__builtin_cpu_is("amd") || simd::avx2_loops() == nullptr) return Products::LibTorch;
  return simd::avx512_loops() != nullptr && has_onednn_linear() ? Products::OneDnn : Products::Own;
}

std::string in_use = "libtorch";

void register_kernels(Products products, const simd::Loops* loops) {
  simd::loops = loops;
  constexpr std::array kProductNames{"LibTorch's", "oneDNN's", "Lockstep's"};
  const char* const width = loops == nullptr ? "plain" : loops == simd::avx512_loops() ? "avx512" : "avx2";
  in_use = concat(width, " with ", kProductNames.at(static_cast<size_t>(products)), " products");
  try {
    register_cpu_kernels([&](torch::Library& library) {
      replace_products(library, products);
      replace_embedding_backward(library);
      if (loops == nullptr) return;
      replace_gelu(library);
      replace_max_pool(library);
      replace_convolution(library, products);
      if (products != Products::LibTorch) replace_attention(library);
    });
  } catch (const c10::Error&) {
    log::warning("this LibTorch has changed an operator, so some steps are slower than they could be: ", message_of());
  }
}

}  // namespace

std::string kernels_in_use() {
  return in_use;
}

void replace_kernels() {
  const KernelChoice choice = chosen_kernels();
  if (choice == KernelChoice::LibTorch) return;
  if (choice == KernelChoice::OneDnn && !has_onednn_linear()) {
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
