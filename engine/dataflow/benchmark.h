#pragma once

#include <functional>
#include <memory>
#include <ranges>
#include <utility>

#include <lockstep/core/generators.h>
#include <lockstep/core/log.h>
#include <lockstep/engine/data/batch.h>
#include <lockstep/engine/dataflow/meter.h>
#include <lockstep/engine/engine.h>

namespace lockstep {

/// An engine that only fetches batches and uploads them to the rank's device, to show how fast training could be fed.
template <class BatchType = Batch>
class DataflowBenchmark : public Engine<BatchType> {
 public:
  /// Moves a batch to the device in the program's own way, in place of pinning and uploading its tensors.
  using PrepareBatch = std::function<void(BatchType& batch, at::Device device)>;

  explicit DataflowBenchmark(const World& world, const DataflowOptions& options = {}, PrepareBatch prepare_batch = {})
      : DataflowBenchmark(std::make_shared<detail::DataflowMeter>(options), world, std::move(prepare_batch)) {}

  /// Runs over any data that an engine takes. A collective, whose report all ranks get. It leaves the random generators
  /// as they were.
  template <class Data>
  const DataflowReport& run(Data&& data) {
    const detail::KeepGenerators kept(this->world()->device());
    const RunOptions limit{.max_iterations = meter_->options().iterations};
    if constexpr (requires { data.detail_on_host(); }) {
      Engine<BatchType>::run(data.detail_on_host(), limit);
    } else {
      Engine<BatchType>::run(std::forward<Data>(data), limit);
    }
    return report();
  }

  /// That of the latest run.
  [[nodiscard]] const DataflowReport& report() const { return meter_->report(); }

  /// Runs over `data` whenever `trainer` starts, and prints the table. The training sees the same batches as without.
  /// This benchmark and the data must stay where they are until then.
  template <class Data>
    requires detail::Seekable<Data> || std::ranges::forward_range<Data>
  void attach_to(EngineBase& trainer, Data& data) & {
    trainer.on(Event::Started, "DataflowBenchmark", [this, &data] { log::info(run(data).table()); });
  }

 private:
  DataflowBenchmark(const std::shared_ptr<detail::DataflowMeter>& meter, const World& world, PrepareBatch prepare_batch)
      : Engine<BatchType>(world, step_for(meter, std::move(prepare_batch))), meter_(meter) {
    this->repeat_runs();
    meter_->attach_to(*this);
  }

  static auto step_for(const std::shared_ptr<detail::DataflowMeter>& meter, PrepareBatch prepare_batch) {
    return [meter, prepare = std::move(prepare_batch)](Engine<BatchType>& engine, BatchType& batch) {
      std::vector<at::Tensor> tensors;
      detail::for_each_tensor(batch, [&](at::Tensor& tensor) { tensors.push_back(tensor); });
      std::function<void()> own_way;
      if (prepare) own_way = [&] { prepare(batch, engine.world()->device()); };
      meter->measure(engine, sample_count(batch), tensors, own_way);
    };
  }

  std::shared_ptr<detail::DataflowMeter> meter_;
};

}  // namespace lockstep
