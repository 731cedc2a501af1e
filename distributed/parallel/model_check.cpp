#include <lockstep/distributed/parallel/model_check.h>

#include <algorithm>
#include <array>
#include <unordered_map>
#include <unordered_set>

#include <c10/core/GradMode.h>

#include <lockstep/core/tensor_text.h>
#include <lockstep/distributed/job_identity.h>
#include <lockstep/distributed/parallel/model_identity.h>
#include <lockstep/torch_internals/deferred_tensor.h>
#include <lockstep/torch_internals/tensors.h>

namespace lockstep::detail {
namespace {

std::string outline(const ModuleAccess& module, const DataParallelOptions& options) {
  std::string lines =
      concat("the options bucket_bytes ", options.bucket_bytes, ", channels_last ", options.channels_last,
             ", nominal_weight ", options.nominal_weight, ", compression ", to_string(options.compression),
             ", holds_collectives ", options.holds_collectives, ", overlap_parameters ", options.overlap_parameters,
             ", sharding ", to_string(options.sharding), ", shard_within_node ", options.shard_within_node,
             ", compare_replicas_every ", options.compare_replicas_every.value_or(0), '\n');
  std::unordered_map<TensorId, std::string> first_names;
  for (const auto& [name, tensor] : module.parameters()) {
    const auto [first, is_first] = first_names.try_emplace(id_of(tensor), name);
    lines += concat(
        "parameter ", quote(name), ' ', describe(tensor), tensor.requires_grad() ? "" : ", frozen",
        is_first ? "" : ", tied to " + quote(first->second),
        tensor.layout() != at::kStrided || tensor.is_contiguous() ? "" : ", strides " + join(tensor.strides()), '\n');
  }
  for (const auto& [name, tensor] : module.buffers())
    lines += concat("buffer ", quote(name), ' ', describe(tensor), '\n');
  return lines + "nothing more";
}

void check_supported(const NamedTensor& entry) {
  if (entry.tensor.layout() != at::kStrided) {
    fail(quote(entry.name), " is sparse, and DataParallel supports only dense tensors");
  }
}

}  // namespace

void check_no_shared_memory(std::vector<NamedTensor> parameters) {
  std::erase_if(parameters, [](const NamedTensor& entry) {
    return entry.tensor.numel() == 0 || !entry.tensor.is_non_overlapping_and_dense();
  });
  const auto start = [](const NamedTensor& entry) { return place_of(entry.tensor); };
  std::ranges::stable_sort(parameters, {}, start);
  for (size_t i = 1; i < parameters.size(); ++i) {
    const NamedTensor& before = parameters[i - 1];
    const auto [storage, place] = start(before);
    if (std::pair(storage, place + before.tensor.nbytes()) > start(parameters[i]) &&
        (before.tensor.requires_grad() || parameters[i].tensor.requires_grad())) {
      fail(quote(before.name), " and ", quote(parameters[i].name),
           " are separate parameters that share memory. To tie them, register the same tensor under both names");
    }
  }
}

std::vector<NamedTensor> without_repeats(std::vector<NamedTensor> tensors) {
  std::unordered_set<TensorId> seen;
  std::erase_if(tensors, [&](const NamedTensor& entry) { return !seen.insert(id_of(entry.tensor)).second; });
  return tensors;
}

void check_same_model(const World& world, const ModuleAccess& module, const DataParallelOptions& options) {
  const World checking = world.labelled("DataParallel's check of the model");
  const std::vector<std::string> own = split(outline(module, options), '\n');
  const std::vector<std::string> first = split(checking.broadcast(join(own, "\n")), '\n');
  const auto [ours, theirs] = std::ranges::mismatch(own, first);
  const bool differs = ours != own.end() && theirs != first.end();
  for (const std::string& difference : checking.all_gather(
           differs ? concat("rank ", world.rank(), " has ", *ours, " where rank 0 has ", *theirs) : "")) {
    if (!difference.empty()) fail("the ranks hold different models: ", difference);
  }
  Identity identity = job_identity(world);
  identity.add(model_identity(module, "the model"));
  check_same_identity(checking, identity);

  for (const NamedTensor& buffer : module.buffers()) check_supported(buffer);
  for (const NamedTensor& parameter : module.parameters()) {
    check_supported(parameter);
    constexpr std::array kTrainable{at::kFloat,    at::kDouble,       at::kHalf,
                                    at::kBFloat16, at::kComplexFloat, at::kComplexDouble};
    const at::ScalarType type = parameter.tensor.scalar_type();
    if (parameter.tensor.requires_grad() && std::ranges::count(kTrainable, type) == 0) {
      fail(quote(parameter.name), " is ", type_name(type),
           ", but DataParallel trains only float32, float64, float16, bfloat16, complex64 and complex128");
    }
    if (!parameter.tensor.is_leaf()) {
      fail(quote(parameter.name), " is the result of an operation, so it gets no gradient. Register a detached tensor");
    }
  }
  check_no_shared_memory(without_repeats(module.parameters()));
}

void move_model(ModuleAccess& module, at::Device device) {
  const auto is_elsewhere = [&](const NamedTensor& entry) { return entry.tensor.device() != device; };
  if (std::ranges::none_of(module.parameters(), is_elsewhere) && std::ranges::none_of(module.buffers(), is_elsewhere)) {
    return;
  }
  const c10::NoGradGuard no_grad;
  module.move_to(device);
}

}  // namespace lockstep::detail
