#include <ATen/ops/_foreach_add.h>
#include <ATen/ops/_foreach_copy.h>

#include <lockstep/distributed/arithmetic/gradient_writer.h>

namespace lockstep::detail {
namespace {

/// Gradients, and their places in a bucket.
struct Writes {
  std::vector<at::Tensor> gradients;
  std::vector<at::Tensor> places;

  /// In copies, since autograd may give two parameters one tensor.
  void weigh(const DeviceScalar& factor, const at::Tensor& is_dropped) {
    if (gradients.empty()) return;
    gradients = factor.times(gradients);
    for (size_t i = 0; is_dropped.defined() && i < gradients.size(); ++i) gradients[i].masked_fill_(is_dropped, 0);
  }
};

class BatchedWriter final : public GradientWriter {
 public:
  explicit BatchedWriter(GradientStore& gradients)
      : memory_(gradients.memory()), gradients_(gradients), held_(memory_.slots.size()) {}

  /// Nested backward passes can give a parameter several gradients.
  void write(size_t slot, const at::Tensor& gradient, const Weighting& /*weighting*/) override {
    held_[slot] = held_[slot].defined() ? held_[slot].add(gradient) : gradient;
  }

  void flush(size_t index, const Weighting& weighting) override {
    const Bucket& bucket = memory_.buckets[index];
    Writes copies;
    Writes additions;
    bool was_empty = true;
    for (const size_t slot : bucket.slots) {
      was_empty = was_empty && !gradients_.is_in_bucket(slot);
      if (!held_[slot].defined()) continue;
      gradients_.acquire(index);
      Writes& writes = gradients_.is_in_bucket(slot) ? additions : copies;
      writes.gradients.push_back(as_real(std::exchange(held_[slot], {})));
      writes.places.push_back(as_real(memory_.slots[slot].gradient));
      gradients_.set_has_gradient(slot, true);
    }
    if (copies.places.empty() && additions.places.empty()) return;

    const at::Tensor is_dropped = weighting.counts.is_known()
                                      ? at::Tensor()
                                      : weighting.counts.tensor(bucket.gradients.device(), at::kBool).logical_not();
    if (was_empty) {
      at::_foreach_copy_(copies.places, copies.gradients);
      weighting.factor.scale(bucket.gradients);
      if (is_dropped.defined()) bucket.gradients.masked_fill_(is_dropped, 0);
      return;
    }
    copies.weigh(weighting.factor, is_dropped);
    additions.weigh(weighting.factor, is_dropped);
    if (!copies.places.empty()) at::_foreach_copy_(copies.places, copies.gradients);
    if (!additions.places.empty()) at::_foreach_add_(additions.places, additions.gradients);
  }

  void release() override {
    for (at::Tensor& gradient : held_) gradient.reset();
  }

 private:
  const Buckets& memory_;
  GradientStore& gradients_;
  std::vector<at::Tensor> held_;
};

}  // namespace

std::unique_ptr<GradientWriter> make_batched_writer(GradientStore& gradients) {
  return std::make_unique<BatchedWriter>(gradients);
}

}  // namespace lockstep::detail
