// EngineBase's handlers and saved state. Its loop is in engine_loop.cpp.

#include <lockstep/engine/engine_base.h>

#include <algorithm>
#include <cmath>
#include <filesystem>

#include <ATen/ops/full.h>
#include <c10/util/Type.h>

#include <lockstep/distributed/collectives/dispatch.h>
#include <lockstep/distributed/job_identity.h>
#include <lockstep/formats/checkpoint_format.h>

namespace lockstep {

using detail::concat;
using detail::fail;

namespace {

/// "EarlyStopping" for `lockstep::EarlyStopping<Score>`.
std::string plain_name(const std::type_info& type) {
  std::string name = c10::demangle(type.name());
  name = name.substr(0, name.find('<'));
  return name.substr(name.rfind(':') + 1);
}

/// A row from before the optimizer gained a group ends in NaN.
at::Tensor save_history(const std::vector<std::vector<double>>& history) {
  int64_t groups = 0;
  for (const std::vector<double>& row : history) groups = std::max(groups, std::ssize(row));
  const at::Tensor table = at::full({std::ssize(history), groups}, NAN, at::kDouble);
  for (int64_t row = 0; row < std::ssize(history); ++row)
    std::ranges::copy(history[row], table.data_ptr<double>() + row * groups);
  return table;
}

std::vector<std::vector<double>> load_history(const at::Tensor& saved) {
  const at::Tensor table = saved.contiguous();
  std::vector<std::vector<double>> history;
  for (int64_t row = 0; row < table.size(0); ++row) {
    const double* first = table.const_data_ptr<double>() + row * table.size(1);
    std::vector<double>& values = history.emplace_back(first, first + table.size(1));
    while (values.size() > 1 && std::isnan(values.back())) values.pop_back();
  }
  return history;
}

}  // namespace

bool detail::is_library_type(const std::type_info& type) {
  return c10::demangle(type.name()).starts_with("lockstep::");
}

EngineBase::EngineBase(const std::optional<World>& world, bool takes_pieces, std::unique_ptr<State> state)
    : world_(world),
      peers_(world && world->size() > 1 ? world : std::nullopt),
      takes_pieces_(takes_pieces),
      division_(takes_pieces ? detail::Division::of(world.value()) : std::make_shared<const detail::Division>(world)),
      state_(std::move(state)) {}

EngineBase::EngineBase(EngineBase&&) noexcept = default;
EngineBase& EngineBase::operator=(EngineBase&&) noexcept = default;
EngineBase::~EngineBase() = default;

HandlerHandle EngineBase::add_handler(const Triggers& triggers, const HandlerOptions& options,
                                      std::function<void(EngineBase&)> function, std::source_location where) {
  if (world_ && !world_->in_scope(options.scope)) return {};
  const std::string place = concat(std::filesystem::path(where.file_name()).filename().string(), ':', where.line());
  const std::string name = options.name.empty() ? "added at " + place : quote(options.name);
  const auto handler = std::make_shared<detail::Handler>(detail::Handler{
      .function = std::move(function),
      .scope = options.scope,
      .name = options.name.empty() ? place : options.name,
      .description = concat(options.scope == Scope::RankZero ? "the rank-0 handler " : "the per-node handler ", name),
      .narrowed_within = world_ && options.scope != Scope::EveryRank ? &detail::Dispatch::group(*world_) : nullptr});
  handlers_.add(triggers, handler);
  return HandlerHandle(handler);
}

Seconds EngineBase::now() const {
  return clock_ ? clock_() : Seconds(std::chrono::steady_clock::now().time_since_epoch());
}

detail::Timepiece EngineBase::detail_timepiece() const {
  return {world_ ? world_->device() : at::kCPU, clock_};
}

void EngineBase::add_tracked(const std::string& name, const void* object, TrackedState tracked,
                             detail::TrackingDetails details) {
  if (!detail::is_part_name(name)) {
    fail("cannot track ", quote(name),
         ": the name becomes a file's, so it takes 1 to 100 letters, digits, '_', '-' and '.', and no leading '.'");
  }
  if (name == detail::kEnginePart || name == detail::kGeneratorsPart || name == detail::kDifferencesPart ||
      !tracked_.emplace(name, std::move(tracked)).second) {
    fail("cannot track ", quote(name), ": the engine's checkpoints already hold something of that name");
  }
  tracking_details_[name] = std::move(details);
  tracked_objects_.insert(object);
}

std::string EngineBase::unused_name(const std::string& wanted, const std::type_info& type) const {
  constexpr size_t kLongestStem = 80;
  std::string stem = concat(plain_name(type), wanted.empty() ? "" : ".", wanted).substr(0, kLongestStem);
  std::ranges::replace_if(stem, [](char character) { return !detail::is_part_name(std::string{'_', character}); }, '_');
  std::string name = stem;
  for (int number = 2; tracked_.contains(name); ++number) name = concat(stem, '.', number);
  return name;
}

void EngineBase::check_ranks_agree(const RunOptions& options) const {
  if (!peers_) return;
  Identity all = identity_;
  all.add(detail::job_identity(*world_));
  // They are not in the identity that checkpoints hold, since a longer run is the same job.
  for (const auto& [name, limit] :
       {std::pair("max_epochs", state_->max_epochs), std::pair("max_iterations", state_->max_iterations),
        std::pair("epoch_length", options.epoch_length)})
    all.set(name, limit ? concat(*limit) : "none");
  detail::check_same_identity(world_->labelled("the engine's check of the job"), all);
}

StateDict EngineBase::state_dict() const {
  StateDict saved;
  saved.set("iteration", state_->iteration);
  saved.set("epoch", state_->epoch);
  saved.set("iteration_in_epoch", state_->iteration_in_epoch);
  if (state_->epoch_length) saved.set("epoch_length", *state_->epoch_length);
  if (relearn_epoch_length_) saved.set("relearn_epoch_length", true);
  saved.set("samples", state_->samples);
  saved.set("in_epoch", phase_ != Phase::BetweenEpochs);
  saved.set("epoch_cut_short", phase_ == Phase::EpochCutShort);
  if (state_->detail_latest_loss.defined()) saved.set("loss", state_->detail_latest_loss.cpu());
  saved.set("data", feed_.state_dict());
  for (const auto& [name, count] : handlers_.firings) saved.set("firings." + name, count);
  for (const auto& [name, value] : state_->metrics) saved.set("metrics." + name, value.tensor());
  for (const auto& [name, history] : state_->parameter_history)
    saved.set("parameter_history." + name, save_history(history));
  return saved;
}

void EngineBase::load_state_dict(const StateDict& saved) {
  state_->iteration = saved.get<int64_t>("iteration");
  state_->epoch = saved.get<int64_t>("epoch");
  state_->iteration_in_epoch = saved.get<int64_t>("iteration_in_epoch");
  state_->epoch_length =
      saved.contains("epoch_length") ? std::optional(saved.get<int64_t>("epoch_length")) : std::nullopt;
  relearn_epoch_length_ = saved.contains("relearn_epoch_length");
  state_->samples = saved.get<int64_t>("samples");
  phase_ = saved.get<bool>("in_epoch") ? Phase::InEpoch : Phase::BetweenEpochs;
  if (saved.get<bool>("epoch_cut_short")) phase_ = Phase::EpochCutShort;
  state_->detail_latest_loss.reset();
  if (saved.contains("loss"))
    state_->detail_latest_loss = saved.get<at::Tensor>("loss").to(world_ ? world_->device() : at::kCPU);
  feed_.load_state_dict(saved.get<StateDict>("data"));

  const auto entries = [&](const char* prefix) { return saved.get<StateDict>(prefix).contents().tensors; };
  handlers_.firings.clear();
  for (const auto& [name, count] : entries("firings")) handlers_.firings[name] = count.item<int64_t>();
  state_->metrics.clear();
  for (const auto& [name, value] : entries("metrics")) state_->metrics[name] = value;
  state_->parameter_history.clear();
  for (const auto& [name, table] : entries("parameter_history")) state_->parameter_history[name] = load_history(table);
  history_ = History::Loaded;
}

}  // namespace lockstep
