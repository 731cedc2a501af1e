#include <lockstep/distributed/operators/matmul.h>

#include <algorithm>
#include <optional>

#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/addmm_cpu_dispatch.h>
#include <ATen/ops/mm_cpu_dispatch.h>
#include <torch/library.h>

#include <lockstep/core/environment.h>
#include <lockstep/core/error.h>

namespace lockstep::detail {
namespace {

// Smaller products do not repay oneDNN's fixed cost of about 10 microseconds.
constexpr double kLeastMultiplications = 1 << 20;
constexpr int64_t kShortestSide = 16;

/// LibTorch's way into its own oneDNN. Linking a second copy is no option: their symbols clash, and slow both down.
const std::optional<c10::OperatorHandle>& onednn_linear() {
  static const auto handle = c10::Dispatcher::singleton().findSchema({"mkldnn::_linear_pointwise", ""});
  return handle;
}

bool is_dense_matrix(const at::Tensor& matrix) {
  return matrix.dim() == 2 && matrix.scalar_type() == at::kFloat && matrix.is_non_overlapping_and_dense();
}

/// False for what is better left to LibTorch, which includes every mistake.
bool suits_onednn(const at::Tensor& left, const at::Tensor& right) {
  return is_dense_matrix(left) && is_dense_matrix(right) && left.size(1) == right.size(0) &&
         std::min({left.size(0), left.size(1), right.size(1)}) >= kShortestSide &&
         static_cast<double>(left.numel()) * static_cast<double>(right.size(1)) >= kLeastMultiplications &&
         at::globalContext().userEnabledMkldnn();
}

at::Tensor multiply(const at::Tensor& left, const at::Tensor& right, const std::optional<at::Tensor>& bias) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  torch::jit::Stack arguments{left, right.t(), bias, "none", c10::List<std::optional<at::Scalar>>(), ""};
  onednn_linear()->callBoxed(arguments);
  ++onednn_products;
  return std::move(arguments.front()).toTensor();
}

at::Tensor mm(const at::Tensor& left, const at::Tensor& right) {
  return suits_onednn(left, right) ? multiply(left, right, std::nullopt) : at::cpu::mm(left, right);
}

at::Tensor addmm(const at::Tensor& addend, const at::Tensor& left, const at::Tensor& right, const at::Scalar& beta,
                 const at::Scalar& alpha) {
  const bool is_linear = suits_onednn(left, right) && beta.equal(1) && alpha.equal(1) &&
                         addend.scalar_type() == at::kFloat && addend.dim() == 1 && addend.size(0) == right.size(1) &&
                         addend.is_contiguous();
  return is_linear ? multiply(left, right, addend) : at::cpu::addmm(addend, left, right, beta, alpha);
}

/// LibTorch warns when a kernel is replaced, which here is the intent.
class Silence final : public c10::WarningHandler {
  void process(const c10::Warning& /*warning*/) override {}
};

bool use_onednn() {
  if (!onednn_linear()) return false;
  Silence silence;
  const c10::WarningUtils::WarningHandlerGuard quiet(&silence);
  // Never destroyed, since that would remove the kernels.
  static auto* const library =
      new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CPU, __FILE__, __LINE__);
  library->impl("mm", TORCH_FN(mm));
  library->impl("addmm", TORCH_FN(addmm));
  return true;
}

bool mkl_is_slow_here() {
#ifdef __x86_64__
  return at::hasMKL() && __builtin_cpu_is("amd") && __builtin_cpu_supports("avx512f");
#else
  return false;
#endif
}

}  // namespace

void choose_matmul() {
  const std::string choice = process_variable("LOCKSTEP_MATMUL").value_or("auto");
  if (choice != "auto" && choice != "libtorch" && choice != "onednn") {
    fail("the environment variable LOCKSTEP_MATMUL is ", quote(choice), ", but must be auto, libtorch or onednn");
  }
  static const bool uses_onednn = (choice == "onednn" || (choice == "auto" && mkl_is_slow_here())) && use_onednn();
  if (choice == "onednn" && !uses_onednn) fail("LOCKSTEP_MATMUL is onednn, but this LibTorch was built without oneDNN");
}

}  // namespace lockstep::detail
