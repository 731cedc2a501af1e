#include <lockstep/engine/dataflow/meter.h>

#include <cstring>

#include <lockstep/core/log.h>
#include <lockstep/engine/data/upload.h>

namespace lockstep::detail {
namespace {

constexpr int64_t kMostIterations = 10'000'000;
constexpr Seconds kProgressPeriod{5};

double milliseconds(Seconds duration) {
  return duration.count() * 1000;
}

/// The host waits for each, so that no upload hides behind another batch's loading.
double time_on_device(const EngineBase& engine, const std::function<void()>& work) {
  const Timepiece timepiece = engine.detail_timepiece();
  const Moment start = timepiece.now();
  work();
  return milliseconds(timepiece.now().since(start));
}

template <class Change>
std::vector<at::Tensor> changed(std::vector<at::Tensor> tensors, const Change& change) {
  for (at::Tensor& tensor : tensors) tensor = change(tensor);
  return tensors;
}

}  // namespace

DataflowMeter::DataflowMeter(const DataflowOptions& options) : options_(options) {
  if (options.iterations < 1 || options.iterations > kMostIterations) {
    fail("the dataflow benchmark takes 1 to ", kMostIterations, " iterations, not ", options.iterations);
  }
}

void DataflowMeter::attach_to(EngineBase& engine) & {
  const char* const name = "DataflowBenchmark";
  engine.on(Event::Started, name, [this](const EngineBase& running) {
    costs_.clear();
    last_shown_ = running.now();
  });
  engine.on(Event::GetBatchStarted, name, [this](const EngineBase& running) { fetch_start_ = running.now(); });
  engine.on(Event::GetBatchCompleted, name, [this](const EngineBase& running) {
    costs_.push_back({.wait = milliseconds(running.now() - fetch_start_)});
  });
  engine.on(Event::IterationCompleted, {on_rank_zero, name},
            [this](const EngineBase& running) { show_progress(running); });
  engine.on(Event::Completed, name, [this](const EngineBase& running) { gather(running); });
}

void DataflowMeter::measure(const EngineBase& engine, int64_t samples, const std::vector<at::Tensor>& tensors,
                            const std::function<void()>& prepare) {
  BatchCost& cost = costs_.back();
  cost.samples = static_cast<double>(samples);
  for (const at::Tensor& tensor : tensors) cost.bytes += static_cast<double>(tensor.numel() * tensor.element_size());

  const at::Device device = engine.world().value().device();
  const auto time_upload = [&](const std::vector<at::Tensor>& sources) {
    const auto send = [&](const at::Tensor& tensor) {
      return tensor.to(device, tensor.scalar_type(), /*non_blocking=*/true);
    };
    return time_on_device(engine, [&] { changed(sources, send); });
  };
  if (options_.compare_pageable) {
    cost.pageable_upload = time_upload(changed(tensors, [](const at::Tensor& tensor) { return tensor.clone(); }));
  }
  if (prepare) {
    cost.upload = time_on_device(engine, prepare);
    return;
  }
  const Seconds start = engine.now();
  const std::vector<at::Tensor> pinned = device.is_cpu() ? tensors : changed(tensors, pinned_copy);
  if (!device.is_cpu()) cost.pin = milliseconds(engine.now() - start);
  cost.upload = time_upload(pinned);
}

void DataflowMeter::show_progress(const EngineBase& engine) {
  if (engine.state().iteration > 1 && engine.now() - last_shown_ < kProgressPeriod) return;
  last_shown_ = engine.now();
  log::info("Dataflow benchmark: batch ", engine.state().iteration, " of ", options_.iterations);
}

void DataflowMeter::gather(const EngineBase& engine) {
  const World& world = engine.world().value();
  const std::string_view own(reinterpret_cast<const char*>(costs_.data()), costs_.size() * sizeof(BatchCost));
  std::vector<std::vector<BatchCost>> costs_by_rank;
  for (const std::string& bytes : world.labelled("the dataflow benchmark's times").all_gather(own)) {
    auto& costs = costs_by_rank.emplace_back(bytes.size() / sizeof(BatchCost));
    if (!costs.empty()) std::memcpy(costs.data(), bytes.data(), bytes.size());
  }
  const std::string timer = engine.detail_timepiece().is_on_device()
                                ? c10::DeviceTypeName(world.device().type(), /*lower_case=*/true)
                                : "host";
  report_ = summarise_dataflow(costs_by_rank, timer, options_.compare_pageable);
}

}  // namespace lockstep::detail
