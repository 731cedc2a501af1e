#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <lockstep/engine/data/for_each_tensor.h>
#include <lockstep/engine/diverged.h>
#include <lockstep/engine/engine.h>

namespace lockstep {

/// Ends the run when a step's output holds NaN or infinity on any rank. From then on no checkpoint is taken, so the
/// good ones stay. Attach it on every rank.
///
/// It looks at the output's `loss` if it has one, and otherwise at all its numbers and tensors. A tensor on a GPU is
/// read one iteration late, so that the GPU does not run dry; a checkpoint waits for it.
class StopOnNan {
 public:
  template <class Batch, class Output>
  void attach_to(Engine<Batch, Output>& engine) & {
    engine.on(Event::IterationCompleted, "StopOnNan", [this](Engine<Batch, Output>& running) {
      Values values;
      if constexpr (requires(Output& output) { output.loss; }) {
        collect(running.output().loss, values);
      } else {
        collect(running.output(), values);
      }
      inspect(running, values);
    });
    attach_run_handlers(engine);
  }

  /// Makes `run` throw Diverged, where it would return. `attach_defaults` calls it.
  void fail_runs() { fails_runs_ = true; }

  /// The first iteration whose output was not finite, the same on all ranks, once the run has completed.
  [[nodiscard]] std::optional<int64_t> diverged_at() const { return diverged_at_; }

 private:
  struct Values {
    std::vector<double> numbers;
    std::vector<at::Tensor> tensors;
  };

  template <class Value>
  static void collect([[maybe_unused]] Value& value, [[maybe_unused]] Values& values) {
    if constexpr (std::is_floating_point_v<Value>) {
      values.numbers.push_back(static_cast<double>(value));
    } else if constexpr (requires { value.named_values(); }) {
      for (const auto& [name, number] : value.named_values()) values.numbers.push_back(number);
    } else if constexpr (std::ranges::range<Value>) {
      for (auto&& element : value) collect(element, values);
    } else if constexpr (requires { std::tuple_size<std::remove_const_t<Value>>::value; }) {
      std::apply([&](auto&... parts) { (collect(parts, values), ...); }, value);
    } else {
      detail::for_each_tensor(value, [&](at::Tensor& tensor) { values.tensors.push_back(tensor); });
    }
  }

  /// An iteration's verdict, on its way from a GPU.
  struct Pending {
    int64_t iteration;
    at::Tensor is_finite;
    detail::StreamEvent arrived;
  };

  void attach_run_handlers(EngineBase& engine);
  void inspect(EngineBase& engine, const Values& values);
  void read_pending(const std::optional<Pending>& pending);
  void agree_on_outcome(const EngineBase& engine);
  void report(const EngineBase& engine) const;

  std::optional<Pending> pending_;
  int64_t first_own_ = INT64_MAX;
  std::optional<int64_t> diverged_at_;
  std::string culprits_;  ///< Empty if all ranks are.
  bool fails_runs_ = false;
};

}  // namespace lockstep
