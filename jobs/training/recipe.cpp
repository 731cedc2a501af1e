#include <lockstep/jobs/training/recipe.h>

#include <algorithm>
#include <map>

#include <lockstep/distributed/optim/adam.h>
#include <lockstep/distributed/optim/lion.h>
#include <lockstep/distributed/optim/sgd.h>

namespace lockstep::jobs {
namespace {

DataLoaderOptions batch_sizes_of(const Job& job) {
  return {.global_batch_size = job.get<int64_t>("batch_size"),
          .micro_batch_size = job.find<int64_t>("micro_batch_size")};
}

BatchNormMode batch_norm_of(const World& world, const Job& job, const Prepared& prepared) {
  const std::string mode = prepared.facts.at("has_batch_norm").get<bool>() ? job.get<std::string>("batch_norm") : "";
  if (mode == "frozen") return BatchNormMode::Frozen;
  if (mode != "synchronized") return BatchNormMode::PerRank;
  const int64_t share = (job.get<int64_t>("batch_size") - 1) / world.size() + 1;
  if (job.find<int64_t>("micro_batch_size").value_or(share) < share) {
    job.refuse("micro_batch_size",
               "this model's batch norms need a rank's whole share at once, so raise it to " + std::to_string(share) +
                   ". A new run can instead have a lower batch_size, or batch_norm=frozen, which keeps the model's "
                   "statistics, or batch_norm=local, which takes those of each micro-batch");
  }
  return world.size() > 1 ? BatchNormMode::Synchronized : BatchNormMode::PerRank;
}

bool is_in_head(const Prepared& prepared, const std::string& parameter) {
  const Json head = prepared.facts.value("head", Json::array());
  return std::find(head.begin(), head.end(), Json(parameter)) != head.end();
}

template <class Rule>
std::unique_ptr<Optimizer> optimizer_with(Rule rule, const Job& job, const Prepared& prepared, const Model& model) {
  std::vector<at::Tensor> head;
  for (const auto& [name, parameter] : model.named_parameters()) {
    if (is_in_head(prepared, name)) head.push_back(parameter);
  }
  std::map<std::pair<double, double>, std::vector<at::Tensor>> by_rate_and_decay;
  for (const at::Tensor& parameter : model.parameters()) {
    if (!parameter.requires_grad()) continue;
    const bool is_new = std::ranges::any_of(head, [&](const at::Tensor& part) { return part.is_same(parameter); });
    const auto rate = job.get<double>(is_new ? "head_lr" : "lr");
    by_rate_and_decay[{rate, parameter.dim() > 1 ? job.get<double>("weight_decay") : 0}].push_back(parameter);
  }
  if (by_rate_and_decay.empty()) job.refuse("model", "none of its parameters can be trained");
  std::vector<ParameterGroup<Rule>> groups;
  for (const auto& [options, parameters] : by_rate_and_decay) {
    std::tie(rule.lr, rule.weight_decay) = options;
    groups.push_back({parameters, rule});
  }
  return std::make_unique<ShardedOptimizer<Rule>>(model, groups);
}

}  // namespace

DataLoader<Batch> training_batches(const World& world, const Job& job, const Samples& samples) {
  DataLoaderOptions options = batch_sizes_of(job);
  options.shuffle = true;
  // A last batch of a few samples would spoil the running statistics just before each validation.
  options.drop_last =
      job.find<std::string>("batch_norm").value_or("frozen") != "frozen" && samples.size() > options.global_batch_size;
  return samples.loader(world, options);
}

DataLoader<Batch> batches_in_order(const World& world, const Job& job, const Samples& samples) {
  return samples.loader(world, batch_sizes_of(job));
}

Model model_to_train(const World& world, const Job& job, const Prepared& prepared) {
  const ExportedModelOptions options{.batch_norm = batch_norm_of(world, job, prepared),
                                     .recompute = job.get<bool>("recompute")};
  const bool trains_head_alone = job.get<double>("lr") == 0 && job.find<double>("head_lr") > 0;
  const auto load = [&] {
    ExportedModel network(prepared.model_file(), options);
    for (const auto& [name, parameter] : network.named_parameters()) {
      if (trains_head_alone && !is_in_head(prepared, name)) parameter.requires_grad_(false);
    }
    return network;
  };
  return {world, load, {.channels_last = true, .sharding = parse_sharding(job.get<std::string>("shard"))}};
}

int64_t count_trained(const ExportedModel& model) {
  int64_t count = 0;
  for (const at::Tensor& parameter : model.parameters()) count += parameter.requires_grad() ? parameter.numel() : 0;
  return count;
}

std::unique_ptr<Optimizer> optimizer_of(const Job& job, const Prepared& prepared, const Model& model) {
  const auto name = job.get<std::string>("optimizer");
  if (name == "sgd") return optimizer_with(SGDOptions{.momentum = 0.9}, job, prepared, model);
  if (name == "lion") return optimizer_with(LionOptions(), job, prepared, model);
  if (name == "adam") return optimizer_with(AdamOptions(), job, prepared, model);
  return optimizer_with(AdamWOptions(), job, prepared, model);
}

int64_t count_steps(const Job& job, int64_t steps_in_epoch) {
  const int64_t most = job.find<int64_t>("max_steps").value_or(INT64_MAX);
  const int64_t epochs = job.find<int64_t>("epochs").value_or(INT64_MAX);
  return epochs <= most / steps_in_epoch ? epochs * steps_in_epoch : most;
}

Schedule schedule_of(const Job& job, int64_t steps) {
  const auto warmup = job.get<double>("warmup");
  const auto rising = static_cast<int64_t>(warmup < 1 ? warmup * static_cast<double>(steps) : warmup);
  const int64_t falling = std::max<int64_t>(steps - rising, 1);  // A short trial may end within its warm-up.
  const auto name = job.get<std::string>("schedule");
  const Schedule rest = name == "cosine"   ? Schedule::cosine(1, 0, falling)
                        : name == "linear" ? Schedule::linear(1, 0, falling)
                                           : Schedule(1.0);
  return rest.with_warm_up(rising);
}

}  // namespace lockstep::jobs
