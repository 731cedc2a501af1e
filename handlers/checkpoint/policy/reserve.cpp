#include <lockstep/handlers/checkpoint/policy/reserve.h>

#include <algorithm>

#include <lockstep/engine/supervised.h>
#include <lockstep/handlers/checkpoint/run_state/placement.h>

namespace lockstep::detail {
namespace {

FileSum sum_of_values(const at::Tensor& tensor) {
  FileSum sum;
  EncodedSafetensors encoded({.tensors = {{"values", tensor}}});
  for (std::string_view piece; !(piece = encoded.next()).empty();) sum.extend(piece);
  return sum;
}

/// Whether one of this rank's handlers is likely to run another engine in the next optimizer step, which takes up to
/// so many `iterations`, or at the end of an epoch that it completes.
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

}  // namespace

void Reserve::attach_to(EngineBase& engine) {
  engine.hooks().after_restoring.emplace_back(
      [this](EngineBase& running) { step_began_after_ = running.state().iteration; });
  engine.on(Event::IterationCompleted, "Checkpointer", [this](EngineBase& running) {
    if (!running.hooks().is_between_steps()) return;
    const int64_t iteration = running.state().iteration;
    longest_step_ = std::max(longest_step_, iteration - std::exchange(step_began_after_, iteration));
    if (expects_validation(running, longest_step_)) running.detail_request_reserve();
  });
  engine.on(Event::Interrupt | Event::ExceptionRaised, "Checkpointer", [this] { drop(); });
}

void Reserve::keep(Snapshot snapshot, bool as_copy, const World& world) {
  constexpr size_t kLargestUnborrowed = size_t{16} << 10U;
  bool are_dense = true;
  for (const auto& [name, part] : snapshot.parts) {
    for (const auto& [key, tensor] : part.file.tensors)
      are_dense &= tensor.defined() && tensor.layout() == at::kStrided;
  }
  if (!world.labelled("the Checkpointer's reserve").all_reduce(are_dense, ReduceOp::Min)) return;
  held_ = {.snapshot = std::move(snapshot), .may_outlast_step = as_copy};
  for (auto& [name, part] : held_->snapshot.parts) {
    if (as_copy) {
      part.file = detached(std::move(part.file));
      continue;
    }
    for (auto& [key, tensor] : part.file.tensors) {
      if (tensor.nbytes() <= kLargestUnborrowed) {
        tensor = tensor.detach().clone();
      } else {
        held_->borrowed.emplace_back(tensor, sum_of_values(tensor));
      }
    }
  }
}

void Reserve::note_step(const State& state) {
  const bool ends_epoch = state.iteration_in_epoch == state.epoch_length;
  if (held_ && !(ends_epoch && std::exchange(held_->may_outlast_step, false))) drop();
}

std::optional<Snapshot> Reserve::take(const World& world) {
  std::optional<Held> held = std::exchange(held_, std::nullopt);
  if (!held) return std::nullopt;
  const bool is_intact =
      std::ranges::all_of(held->borrowed, [](const auto& loan) { return sum_of_values(loan.first) == loan.second; });
  if (!world.labelled("the Checkpointer's reserve").all_reduce(is_intact, ReduceOp::Min)) return std::nullopt;
  return std::move(held->snapshot);
}

}  // namespace lockstep::detail
