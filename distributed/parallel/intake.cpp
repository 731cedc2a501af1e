#include <lockstep/distributed/parallel/intake.h>

#include <ATen/ops/_foreach_add.h>
#include <ATen/ops/_foreach_copy.h>

#include <lockstep/core/error.h>

namespace lockstep::detail {

void check_dense(const Slot& slot, const at::Tensor& gradient) {
  if (!gradient.defined() || gradient.layout() == at::kStrided) return;
  fail(quote(slot.name),
       " got a sparse gradient, which DataParallel does not support. Turn its layer's sparse option off");
}

void store_arrivals(const Bucket& bucket, const std::vector<Arrival>& arrivals, const at::Tensor& is_void,
                    bool is_fresh) {
  for (const bool adds : {false, true}) {
    std::vector<at::Tensor> places;
    std::vector<at::Tensor> gradients;
    for (const Arrival& arrival : arrivals) {
      if (arrival.adds != adds) continue;
      if (is_void.defined() && !is_fresh) arrival.gradient.masked_fill_(is_void, 0);
      places.push_back(arrival.place);
      gradients.push_back(arrival.gradient);
    }
    if (places.empty()) continue;
    adds ? at::_foreach_add_(places, gradients) : at::_foreach_copy_(places, gradients);
  }
  if (is_void.defined() && is_fresh) bucket.gradients.masked_fill_(is_void, 0);
}

}  // namespace lockstep::detail
