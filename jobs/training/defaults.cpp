#include <map>

#include <lockstep/jobs/training/training.h>

namespace lockstep::jobs {
namespace {

/// A batch norm needs about so many samples for statistics that resemble its running ones.
constexpr int64_t kLeastSamplesToNormalize = 8;

/// Tasks give their rates and decay for AdamW.
Json scaled_for(const std::string& optimizer, Json defaults) {
  struct Factors {
    double rate;
    double decay;
  };
  // Adam and SGD add the decay to the gradient, where AdamW's would be far too strong.
  const std::map<std::string, Factors> factors{
      {"adamw", {1, 1}}, {"adam", {1, 0}}, {"sgd", {16, 0}}, {"lion", {0.25, 4}}};
  const auto [rate, decay] = factors.at(optimizer);
  for (const auto& [key, factor] : {std::pair("lr", rate), {"head_lr", rate}, {"weight_decay", decay}}) {
    if (defaults.contains(key)) defaults[key] = defaults[key].get<double>() * factor;
  }
  return defaults;
}

std::string usual_batch_norm(const Job& job, const Prepared& prepared) {
  const int64_t piece = job.find<int64_t>("exact").value_or(0);
  if (piece == 0) return "synchronized";
  return piece < kLeastSamplesToNormalize && prepared.facts.value("pretrained", false) ? "frozen" : "local";
}

void check_exact_mode(const Job& job) {
  const int64_t piece = job.find<int64_t>("exact").value_or(0);
  if (piece == 0) return;
  if (job.find<std::string>("batch_norm") == "synchronized")
    job.refuse("batch_norm", "exact mode computes each piece of a batch by itself. Choose local or frozen");
  if (job.find<int64_t>("micro_batch_size").value_or(piece) < piece) {
    job.refuse("micro_batch_size",
               "exact mode computes " + std::to_string(piece) + " samples at once. To hold fewer, lower 'exact'");
  }
}

}  // namespace

void fill_defaults(Job& job, const Prepared& prepared) {
  Json defaults{{"epochs", 10},         {"batch_size", 32}, {"lr", 1e-3}, {"weight_decay", 0.01},
                {"schedule", "cosine"}, {"warmup", 0.1},    {"clip", 0.0}};
  defaults.update(prepared.facts.value("defaults", Json::object()));
  job.set_default("optimizer", "adamw");
  defaults = scaled_for(job.get<std::string>("optimizer"), defaults);

  if (job.has("max_steps")) defaults.erase("epochs");
  if (prepared.facts.value("head", Json::array()).empty()) {
    if (job.has("head_lr") && job.at("head_lr") != job.values().value("lr", defaults["lr"]))
      job.refuse("head_lr", "this job gives the model no new head. Set 'lr' alone");
    defaults.erase("head_lr");
  } else if (job.find<double>("lr") > 0) {
    defaults["head_lr"] = job.at("lr");
  } else {
    defaults.emplace("head_lr", Json(defaults["lr"]));
  }
  if (prepared.facts.at("has_batch_norm").get<bool>()) defaults["batch_norm"] = usual_batch_norm(job, prepared);

  for (const auto& [key, value] : defaults.items()) job.set_default(key, value);
  check_exact_mode(job);
}

}  // namespace lockstep::jobs
