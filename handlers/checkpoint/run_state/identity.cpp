#include <lockstep/handlers/checkpoint/run_state/identity.h>

#include <algorithm>

#include <ATen/ops/empty.h>

#include <lockstep/core/log.h>
#include <lockstep/distributed/job_identity.h>
#include <lockstep/distributed/parallel/model_identity.h>
#include <lockstep/distributed/step/step.h>
#include <lockstep/handlers/checkpoint/ranks.h>
#include <lockstep/handlers/checkpoint/run_state/tracked_part.h>

namespace lockstep::detail {
namespace {

/// A tensor of bytes, since the names of classes need not be UTF-8, which a text must be.
constexpr const char* kIdentityEntry = "identity";

Identity saved_identity(const StateDict& engine_state) {
  if (!engine_state.contains(kIdentityEntry)) return {};
  const at::Tensor bytes = engine_state.get<at::Tensor>(kIdentityEntry).contiguous();
  return decode_identity({static_cast<const char*>(bytes.const_data_ptr()), bytes.nbytes()});
}

/// A part for each option, with its value in each group.
Identity optimizer_identity(const Optimizer& optimizer, const StateDict& state, const std::string& title) {
  std::map<std::string, std::vector<std::string>> options;
  for (size_t group = 0; group < optimizer.group_count(); ++group) {
    const StateDict of_group = state.get<StateDict>(concat("group.", group));
    for (const auto& [name, value] : of_group.contents().tensors) {
      if (value.defined() && value.dim() == 0) options[name].push_back(rounded_text(value.item<double>()));
    }
  }
  Identity identity;
  for (const auto& [name, values] : options)
    identity.set_list(concat("the ", name, " of ", title), values, IfChanged::Restore);
  return identity;
}

/// Of the shared models and optimizers, as they are now.
Identity tracked_identity(const EngineBase& engine) {
  Identity identity;
  for (const auto& [name, part] : tracked_parts(engine)) {
    if (part.placement == PartKind::PerRank) continue;
    if (part.optimizer != nullptr)
      identity.add(optimizer_identity(*part.optimizer, StateDict(part.state().contents), quote(name)));
    if (part.model == nullptr) continue;
    identity.add(model_identity(part.model->detail_module(), quote(name)));
    identity.set("the compression of " + quote(name), to_string(part.model->detail_step()->options().compression));
  }
  return identity;
}

struct ResumedIdentity {
  World world;
  Identity saved;
  std::string checkpoint;
  bool strict;

  /// Rank 0's counts, since the ranks may each have their own data. `in_use` has the parts that were restored.
  void compare_with(const Identity& given, const Identity& in_use = {}) const {
    on_rank_zero_for_all(world, [&] {
      const std::vector<ChangedPart> changes = list_changes(saved, given);
      std::vector<std::string> refused;
      for (const ChangedPart& change : changes) {
        if (strict && change.if_changed == IfChanged::Refuse) refused.push_back(told(change));
      }
      if (!refused.empty()) {
        fail("the checkpoint ", quote(checkpoint), " is of another job, which differs in ", join(refused, "; and in "),
             ". Undo that change, or start a new run in another folder, where load_weights can take the checkpoint's "
             "weights. If the change leaves their meaning as it was, resume once with the Checkpointer's 'strict' off");
      }
      for (const ChangedPart& change : changes) {
        std::string line = "resuming with a change in " + told(change);
        if (const auto restored = in_use.parts().find(change.name);
            change.if_changed == IfChanged::Restore && restored != in_use.parts().end())
          line += concat(". The checkpoint overrides that with ", excerpt_of(restored->second.values));
        log::write(change.if_changed == IfChanged::Note ? log::Level::Info : log::Level::Warning, line);
      }
      return "";
    });
  }

  static std::string told(const ChangedPart& change) {
    return concat(change.name, ": ", change.before, " in the saved run, and ", change.after, " in this one");
  }
};

/// It waits for the first iteration, by which a scheduler has had its say.
void log_rates_in_use(EngineBase& engine) {
  if (engine.optimizer() == nullptr) return;
  engine.on(Event::IterationStarted.once(engine.state().iteration + 1), "Checkpointer", [](EngineBase& running) {
    const Optimizer& optimizer = *running.optimizer();
    std::vector<std::string> rates(optimizer.group_count());
    for (size_t group = 0; group < rates.size(); ++group) rates[group] = rounded_text(optimizer.learning_rate(group));
    log::info("The learning rate in use is ", excerpt_of(rates));
  });
}

}  // namespace

void complete_identity(EngineBase& engine, const World& world) {
  engine.identity().add(job_identity(world));
  engine.identity().add(tracked_identity(engine));
  engine.detail_keep_data_identity();
  check_same_identity(world.labelled("the Checkpointer's check of the job"), engine.identity());
}

StateDict state_with_identity(EngineBase& engine) {
  StateDict state = engine.state_dict();
  Identity identity = engine.identity();
  identity.add(engine.detail_data_identity());
  const std::string text = encode_identity(identity);
  const at::Tensor bytes = at::empty({std::ssize(text)}, at::kByte);
  std::ranges::copy(text, static_cast<char*>(bytes.data_ptr()));
  state.set(kIdentityEntry, bytes);
  return state;
}

void check_resumed_identity(EngineBase& engine, const World& world, const StateDict& engine_state,
                            const std::filesystem::path& checkpoint, bool strict) {
  const ResumedIdentity resumed{world, saved_identity(engine_state), checkpoint.string(), strict};
  resumed.compare_with(engine.identity(), tracked_identity(engine));
  engine.hooks().after_restoring.emplace_back([resumed, is_due = true](EngineBase& running) mutable {
    if (running.detail_is_past_limits() || !std::exchange(is_due, false)) return;
    resumed.compare_with(running.detail_data_identity());
    log_rates_in_use(running);
  });
}

}  // namespace lockstep::detail
