#pragma once

#include <concepts>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <lockstep/engine/engine.h>
#include <lockstep/handlers/metrics/select.h>

namespace lockstep {

/// Keeps a tensor or number from each of an epoch's outputs, such as an evaluator's predictions, until the next epoch
/// starts. Tensors are copied on their own device, and undefined ones are passed over.
class OutputStore {
 public:
  /// For `engine.attach(name, OutputStore(), select)`. Without `select`, it keeps the output itself.
  template <class Batch, class Output, std::invocable<Output&> Select = std::identity>
  void attach_to(Engine<Batch, Output>& engine, const std::string& name, Select select = {}) & {
    bind(engine, name);
    engine.on(Event::IterationCompleted, name, [this, select = std::move(select)](Engine<Batch, Output>& running) {
      const auto take = [&](Output& output, int64_t piece) {
        const at::Tensor kept = detail::as_tensor(std::invoke(select, output));
        if (kept.defined()) pieces_[{running.state().iteration, piece}] = kept.detach().clone();
      };
      detail::for_each_output(running, take, [] {});
    });
  }

  /// This rank's, in the order of the iterations. After a resume on fewer ranks, it includes those of the missing ones.
  [[nodiscard]] std::vector<at::Tensor> local() const;

  /// Those of all ranks on the CPU, by iteration and then by rank or piece. That is a DataLoader's order, unless it has
  /// `tokens`. A collective.
  [[nodiscard]] std::vector<at::Tensor> gather() const;

  [[nodiscard]] StateDict state_dict() const;
  void load_state_dict(const StateDict& state);

 private:
  /// By iteration, and by the piece's number, which for a whole share is its rank.
  using Pieces = std::map<std::pair<int64_t, int64_t>, at::Tensor>;

  void bind(EngineBase& engine, const std::string& name);

  World world_ = World::alone();
  Pieces pieces_;
};

}  // namespace lockstep
