#include <lockstep/kernels/kernels.h>

#include <mutex>

#include <ATen/Context.h>

#include <lockstep/core/error.h>
#include <lockstep/core/log.h>
#include <lockstep/kernels/choice.h>
#include <lockstep/kernels/registration.h>
#include <lockstep/kernels/replacements.h>

namespace lockstep::detail {
namespace {

/// MKL leaves AVX-512 unused on AMD's processors, and without it spends a fifth of a small product on copying.
Products fastest_products() {
  const bool beats_mkl = at::hasMKL() && __builtin_cpu_is("amd") && simd::avx2_loops() != nullptr;
  return beats_mkl ? Products::Own : Products::LibTorch;
}

/// LibTorch's convolutions are oneDNN's, whose products do use AVX-512.
Products fastest_in_convolutions() {
  return simd::avx512_loops() == nullptr ? fastest_products() : Products::LibTorch;
}

std::string in_use = "libtorch";

void register_kernels(const simd::Loops* loops, bool is_named) {
  simd::loops = loops;
  const Products products = is_named ? Products::Own : fastest_products();
  const char* const width = loops == nullptr ? "plain" : loops == simd::avx512_loops() ? "avx512" : "avx2";
  in_use = concat(width, " with ", products == Products::Own ? "Lockstep's" : "LibTorch's", " products");
  try {
    register_cpu_kernels([&](torch::Library& library) {
      replace_products(library, products);
      replace_embedding_backward(library);
      if (loops == nullptr) return;
      replace_gelu(library);
      replace_max_pool(library);
      replace_convolution(library, is_named ? Products::Own : fastest_in_convolutions());
      if (products == Products::Own) replace_attention(library);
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
  const simd::Loops* loops = choice == KernelChoice::Avx2 ? nullptr : simd::avx512_loops();
  if (choice == KernelChoice::Avx512 && loops == nullptr) {
    fail("LOCKSTEP_OPERATORS is avx512, but this processor has no AVX-512");
  }
  if (loops == nullptr) loops = simd::avx2_loops();
  if (choice == KernelChoice::Avx2 && loops == nullptr)
    fail("LOCKSTEP_OPERATORS is avx2, but this processor has no AVX2");
  static std::once_flag once;
  std::call_once(once, register_kernels, loops, choice != KernelChoice::Auto);
}

}  // namespace lockstep::detail
