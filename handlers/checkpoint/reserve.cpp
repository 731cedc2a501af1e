#include <lockstep/handlers/checkpoint/reserve.h>

#include <algorithm>

#include <lockstep/engine/supervised.h>

namespace lockstep::detail {
namespace {

FileSum sum_of_values(const at::Tensor& tensor) {
  FileSum sum;
  EncodedSafetensors encoded({.tensors = {{"values", tensor}}});
  for (std::string_view piece; !(piece = encoded.next()).empty();) sum.extend(piece);
  return sum;
}

}  // namespace

Reserve Reserve::copy_of(Manifest manifest, Snapshot snapshot) {
  for (auto& [name, part] : snapshot.parts) part.file = detached(std::move(part.file));
  return {.manifest = std::move(manifest), .snapshot = std::move(snapshot), .may_outlast_step = true};
}

Reserve Reserve::loan_of(Manifest manifest, Snapshot snapshot) {
  constexpr size_t kLargestCopy = size_t{16} << 10U;
  Reserve reserve{std::move(manifest), std::move(snapshot)};
  for (auto& [name, part] : reserve.snapshot.parts) {
    for (auto& [key, tensor] : part.file.tensors) {
      if (tensor.nbytes() <= kLargestCopy) {
        tensor = tensor.detach().clone();
      } else {
        reserve.borrowed.emplace_back(tensor, sum_of_values(tensor));
      }
    }
  }
  return reserve;
}

bool Reserve::is_intact() const {
  return std::ranges::all_of(borrowed, [](const auto& loan) { return sum_of_values(loan.first) == loan.second; });
}

bool can_be_written(const Snapshot& snapshot, const World& world) {
  bool are_dense = true;
  for (const auto& [name, part] : snapshot.parts) {
    for (const auto& [key, tensor] : part.file.tensors)
      are_dense = are_dense && tensor.defined() && tensor.layout() == at::kStrided;
  }
  return world.labelled("the Checkpointer's reserve").all_reduce(are_dense, ReduceOp::Min);
}

bool expects_validation(EngineBase& engine, int64_t iterations) {
  const State& state = engine.state();
  const HandlerTable& handlers = engine.detail_handlers();
  const int64_t left = state.max_iterations.value_or(INT64_MAX) - state.iteration;
  for (int64_t ahead = 1; ahead <= std::min(iterations, left); ++ahead) {
    for (const Event& event : {Event::IterationStarted, Event::IterationCompleted}) {
      if (handlers.expects_inner_run(event, state, state.iteration + ahead)) return true;
    }
    if (state.iteration_in_epoch + ahead == state.epoch_length &&
        handlers.expects_inner_run(Event::EpochCompleted, state, state.epoch))
      return true;
  }
  const auto steps = handlers.firings.find(kOptimizerStepped.name());
  return steps != handlers.firings.end() && handlers.expects_inner_run(kOptimizerStepped, state, steps->second + 1);
}

}  // namespace lockstep::detail
