#include <lockstep/distributed/parallel/intake.h>

#include <ATen/ops/_foreach_add.h>
#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/mul.h>

#include <lockstep/core/error.h>

namespace lockstep::detail {

void check_dense(const Slot& slot, const at::Tensor& gradient) {
  if (!gradient.defined() || gradient.layout() == at::kStrided) return;
  fail(quote(slot.name),
       " got a sparse gradient, which DataParallel does not support. Turn its layer's sparse option off");
}

void store_arrival(const Arrival& arrival, const Figure& factor) {
  at::Tensor place = arrival.place;
  const at::Tensor& gradient = arrival.gradient;
  if (arrival.adds) {
    // A 16-bit type would round the factor itself.
    place.element_size() < 4 ? place.add_(factor.times(gradient)) : place.add_(gradient, factor.value());
  } else if (gradient.const_data_ptr() == place.const_data_ptr() && gradient.strides() == place.strides()) {
    factor.scale(place);
  } else {
    factor.is(1) ? place.copy_(gradient) : at::mul_out(place, gradient, factor.value());
  }
}

void store_arrivals(const Bucket& bucket, const std::vector<Arrival>& arrivals, const Weighting& weighting,
                    bool is_fresh) {
  const at::Tensor is_void = weighting.counts.is_known()
                                 ? at::Tensor()
                                 : weighting.counts.tensor(bucket.gradients.device(), at::kBool).logical_not();
  for (const bool adds : {false, true}) {
    std::vector<at::Tensor> places;
    std::vector<at::Tensor> gradients;
    for (const Arrival& arrival : arrivals) {
      if (arrival.adds != adds) continue;
      places.push_back(arrival.place);
      gradients.push_back(arrival.gradient);
    }
    if (places.empty()) continue;
    if (!is_fresh) {
      // In copies, since autograd may give two parameters one tensor.
      gradients = weighting.factor.times(gradients);
      for (size_t i = 0; is_void.defined() && i < gradients.size(); ++i) gradients[i].masked_fill_(is_void, 0);
    }
    adds ? at::_foreach_add_(places, gradients) : at::_foreach_copy_(places, gradients);
  }
  if (!is_fresh) return;
  weighting.factor.scale(bucket.gradients);
  if (is_void.defined()) bucket.gradients.masked_fill_(is_void, 0);
}

}  // namespace lockstep::detail
