#include <lockstep/handlers/control/stop_on_nan.h>

#include <algorithm>
#include <cmath>

#include <ATen/ops/empty.h>

#include <lockstep/core/log.h>

namespace lockstep {
namespace {

constexpr int64_t kNever = INT64_MAX;

}  // namespace

void StopOnNan::attach_run_handlers(EngineBase& engine) {
  const auto is_finite_so_far = [this] {
    read_pending(std::exchange(pending_, std::nullopt));
    return first_own_ == kNever;
  };
  engine.on(Event::Started, "StopOnNan", [this] {
    pending_.reset();
    first_own_ = kNever;
    diverged_at_.reset();
  });
  engine.on(Event::Completed, "StopOnNan", [this, is_finite_so_far](const EngineBase& running) {
    is_finite_so_far();
    agree_on_outcome(running);
  });
  engine.hooks().at_boundary.emplace_back([this](const EngineBase& running, const EngineHooks::Boundary& boundary) {
    if (boundary.after == EngineHooks::Boundary::After::Run) report(running);
  });
  engine.hooks().is_fit_to_save.emplace_back(is_finite_so_far);
}

void StopOnNan::inspect(EngineBase& engine, const Values& values) {
  const int64_t iteration = engine.state().iteration;
  bool is_finite = std::ranges::all_of(values.numbers, [](double number) { return std::isfinite(number); });
  at::Tensor on_gpu;
  for (const at::Tensor& tensor : values.tensors) {
    if (tensor.is_cpu() && tensor.numel() == 1 && tensor.is_floating_point()) {
      is_finite = is_finite && std::isfinite(tensor.item<double>());
    } else if (const at::Tensor verdict = tensor.detach().isfinite().all(); verdict.is_cpu()) {
      is_finite = is_finite && verdict.item<bool>();
    } else {
      on_gpu = on_gpu.defined() ? on_gpu.logical_and(verdict) : verdict;
    }
  }

  std::optional<Pending> latest;
  if (on_gpu.defined()) {
    const at::Tensor pinned = at::empty({}, at::dtype(at::kBool).pinned_memory(true));
    pinned.copy_(on_gpu, /*non_blocking=*/true);
    latest = Pending{iteration, pinned, detail::StreamEvent(on_gpu.device())};
  }
  read_pending(std::exchange(pending_, std::move(latest)));
  if (!is_finite) first_own_ = std::min(first_own_, iteration);
  if (first_own_ != kNever) engine.terminate();
}

void StopOnNan::read_pending(const std::optional<Pending>& pending) {
  if (!pending) return;
  pending->arrived.wait();
  if (!pending->is_finite.item<bool>()) first_own_ = std::min(first_own_, pending->iteration);
}

void StopOnNan::agree_on_outcome(const EngineBase& engine) {
  const auto& world = engine.world();
  const std::vector<int64_t> firsts =
      world ? world->labelled("StopOnNan").all_gather(first_own_) : std::vector{first_own_};
  const int64_t first = std::ranges::min(firsts);
  if (first == kNever) return;
  diverged_at_ = first;
  std::vector<int> ranks;
  for (int rank = 0; std::cmp_less(rank, firsts.size()); ++rank) {
    if (firsts[rank] == first) ranks.push_back(rank);
  }
  culprits_ = ranks.size() < firsts.size() ? " on " + detail::name_ranks(ranks) : "";
}

void StopOnNan::report(const EngineBase& engine) const {
  if (!diverged_at_) return;
  const std::string message = detail::concat(
      "the run has diverged: the output of iteration ", *diverged_at_, " holds NaN or infinity", culprits_,
      ". No checkpoint was taken from then on. Try a lower learning rate, or clip the gradients");
  if (fails_runs_) throw Diverged(message);
  if (!engine.world() || engine.world()->rank() == 0) log::warning(message);
}

}  // namespace lockstep
