#include <lockstep/distributed/step/gradient_collector.h>

#include <algorithm>

#include <lockstep/core/error.h>
#include <lockstep/core/stream.h>
#include <lockstep/torch_internals/gradient_hooks.h>

namespace lockstep::detail {

class GradientCollector::Hook final : public GradientListener {
 public:
  Hook(GradientCollector& owner, size_t index) : collector(owner), slot(index) {}
  void on_gradient() override { collector.on_gradient(slot); }
  void on_missing_gradient() override { collector.listener_.on_missing_gradient(slot); }

  at::Tensor lend_for(const at::Tensor& left, const at::Tensor& right) override {
    return collector.lend_for(slot, left, right);
  }

  GradientCollector& collector;
  size_t slot;
};

GradientCollector::GradientCollector(const Buckets& memory, GradientWriter& writer, Listener& listener)
    : device_(memory.world.device()), memory_(memory), writer_(writer), listener_(listener) {
  for (size_t slot = 0; slot < memory_.slots.size(); ++slot)
    set_gradient_listener(memory_.slots[slot].parameter, std::make_unique<Hook>(*this, slot));
}

GradientCollector::~GradientCollector() {
  for (const Slot& slot : memory_.slots) set_gradient_listener(slot.parameter, nullptr);
}

void GradientCollector::begin_backward(const Weighting& weighting, Departure departure,
                                       std::vector<at::Tensor>& trained) {
  weighting_ = weighting;
  departure_ = departure;
  stream_ = current_stream(device_);
  is_awaited_.clear();
  awaited_slots_.assign(memory_.buckets.size(), 0);
  for (const Slot& slot : memory_.slots) {
    is_awaited_.push_back(slot.parameter.requires_grad());
    if (!is_awaited_.back()) continue;
    trained.push_back(slot.parameter);
    ++awaited_slots_[slot.bucket];
  }
  is_in_backward_ = true;
}

void GradientCollector::expect(const LossGraph& graph) {
  if (departure_ == Departure::AfterBackward || memory_.buckets.size() < 2) return;
  std::vector<bool> is_unreached = is_awaited_;
  for (const at::Tensor& leaf : graph.leaves()) {
    const auto* const hook = dynamic_cast<const Hook*>(listener_of(leaf));
    if (hook != nullptr && &hook->collector == this) is_unreached[hook->slot] = false;
  }
  if (std::ranges::count(is_unreached, true) == 0) return;
  skip_unreached_ = graph.after_user_code([this, is_unreached] {
    const OnStream on_own(stream_.value());
    for (size_t slot = 0; slot < is_unreached.size(); ++slot) {
      if (is_unreached[slot] && is_awaited_[slot]) stop_waiting_for(slot);
    }
    complete_full_buckets();
  });
}

at::Tensor GradientCollector::lend_for(size_t slot, const at::Tensor& left, const at::Tensor& right) {
  if (!is_in_backward_ || memory_.slots[slot].bucket < complete_buckets_) return {};
  return writer_.lend_for(slot, left, right);
}

void GradientCollector::on_gradient(size_t slot) {
  const Slot& place = memory_.slots[slot];
  if (!is_in_backward_) {
    fail("a plain backward() reached ", quote(place.name),
         ", whose gradient would then differ between ranks. Call model.backward(loss, weight) instead");
  }
  if (place.bucket < complete_buckets_) {
    fail(quote(place.name),
         " got a second gradient in one backward pass, after its bucket had left. A model that nests backward passes "
         "needs DataParallel's overlap turned off");
  }
  at::Tensor& gradient = place.parameter.mutable_grad();
  if (gradient.defined() && gradient.layout() != at::kStrided) {
    fail(quote(place.name),
         " got a sparse gradient, which DataParallel does not support. Turn its layer's sparse option off");
  }

  // Autograd works on the stream that the layer's forward used, so the step's own has to follow them all.
  const bool is_elsewhere = current_stream(device_) != stream_;
  const StreamEvent made = is_elsewhere ? StreamEvent(device_) : StreamEvent();
  const OnStream on_own(stream_.value());
  made.hold_current_stream();

  if (gradient.defined()) {
    if (is_elsewhere) note_use(gradient, *stream_);
    writer_.write(slot, std::exchange(gradient, {}), weighting_);
  }
  stop_waiting_for(slot);
  complete_full_buckets();
}

void GradientCollector::stop_waiting_for(size_t slot) {
  const size_t bucket = memory_.slots[slot].bucket;
  if (is_awaited_[slot]) --awaited_slots_[bucket];
  is_awaited_[slot] = false;
  if (awaited_slots_[bucket] == 0) flush(bucket);
}

void GradientCollector::flush(size_t bucket) {
  writer_.flush(bucket, weighting_);
  if (departure_ == Departure::AtOnce) listener_.on_bucket_complete(bucket);
}

void GradientCollector::complete_full_buckets() {
  while (departure_ == Departure::InOrder && complete_buckets_ < awaited_slots_.size() &&
         awaited_slots_[complete_buckets_] == 0) {
    listener_.on_bucket_complete(complete_buckets_++);
  }
}

void GradientCollector::end_backward(bool completes_all) {
  const size_t first = complete_buckets_;
  for (size_t bucket = first; bucket < memory_.buckets.size(); ++bucket) flush(bucket);
  reset();
  for (size_t bucket = first; completes_all && bucket < memory_.buckets.size(); ++bucket)
    listener_.on_bucket_complete(bucket);
}

void GradientCollector::reset() {
  complete_buckets_ = 0;
  is_in_backward_ = false;
  weighting_ = {};
  skip_unreached_.reset();
  writer_.release();
}

}  // namespace lockstep::detail
