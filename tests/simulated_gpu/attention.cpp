// Attention asks the device which kernel to use, which shows what it was given.

#include <ATen/native/transformers/attention.h>

#include <mutex>

#include <ATen/ops/_fused_sdp_choice_native.h>

#include <lockstep/core/tensor_text.h>
#include <lockstep/core/text.h>

#include "simulated_gpu/parts.h"
#include "simulated_gpu/simulated_gpu.h"
#include "simulated_gpu/streams.h"

namespace lockstep::testing::simulated {
namespace {

std::mutex attentions_mutex;

std::vector<std::string>& attentions() {
  static std::vector<std::string> calls;
  return calls;
}

/// The CPU's fused kernel stands in for CUDA's. It too has no second derivative.
int64_t choose_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                         const std::optional<at::Tensor>& mask, double dropout, bool is_causal,
                         std::optional<double> scale, bool groups_queries) {
  const std::string unmasked = is_causal ? "causal" : "no mask";
  const std::string call =
      detail::concat(detail::describe(query), ", ", mask ? "mask " + detail::describe(*mask) : unmasked);
  tell("attention of " + call);
  const std::scoped_lock lock(attentions_mutex);
  attentions().push_back(call);
  return at::native::_fused_sdp_choice_cpp(query, key, value, mask, dropout, is_causal, scale, groups_queries);
}

}  // namespace

std::vector<std::string> take_attentions() {
  const std::scoped_lock lock(attentions_mutex);
  return std::exchange(attentions(), {});
}

void register_attention() {
  at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(choose_attention);
}

}  // namespace lockstep::testing::simulated
