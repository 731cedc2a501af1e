#include <lockstep/formats/weights.h>

#include <unordered_map>
#include <unordered_set>

#include <lockstep/core/error.h>
#include <lockstep/core/tensor_text.h>
#include <lockstep/formats/checkpoint_parts.h>
#include <lockstep/formats/mapped_weights.h>
#include <lockstep/formats/omitted_weights.h>
#include <lockstep/torch_internals/deferred_tensor.h>
#include <lockstep/torch_internals/tensors.h>

namespace lockstep::detail {

at::Tensor distinct_elements(const at::Tensor& tensor, const at::Tensor& layout) {
  at::Tensor distinct = tensor.detach();
  for (int64_t axis = 0; axis < layout.dim(); ++axis) {
    if (layout.stride(axis) == 0 && layout.size(axis) > 1) distinct = distinct.narrow(axis, 0, 1);
  }
  return distinct;
}

namespace {

std::vector<std::string> missing_names(const TensorMap& wanted, const TensorMap& found) {
  std::unordered_set<TensorId> supplied;
  for (const auto& [name, tensor] : wanted) {
    if (found.contains(name)) supplied.insert(id_of(tensor));
  }
  std::vector<std::string> missing;
  for (const auto& [name, tensor] : wanted) {
    if (!supplied.contains(id_of(tensor))) missing.push_back(name);
  }
  return missing;
}

TensorMap renamed(const TensorMap& sources, const LoadOptions& options, const std::string& source_name) {
  if (!options.rename) return sources;
  TensorMap tensors;
  std::map<std::string, std::string> origins;
  for (const auto& [name, tensor] : sources) {
    const std::optional<std::string> chosen = options.rename(name);
    if (!chosen) continue;
    if (const auto [origin, is_new] = origins.try_emplace(*chosen, name); !is_new) {
      fail("both ", quote(origin->second), " and ", quote(name), " of ", quote(source_name), " were renamed to ",
           quote(*chosen));
    }
    tensors[*chosen] = tensor;
  }
  return tensors;
}

at::Tensor converted(const at::Tensor& source, at::ScalarType type, const std::string& name,
                     const std::string& source_name) {
  if (std::cmp_less_equal(c10::elementSize(type), source.element_size())) {
    const at::Tensor values = with_memory(source);
    if (values.to(type).isinf().logical_and(values.isfinite()).any().item<bool>())
      fail(quote(name), " of ", quote(source_name), " holds values that are too large for the model's ",
           type_name(type));
  }
  return loaded_on_use(TensorLayout::contiguous(type, source.sizes()), source.device(),
                       [source, type] { return source.to(type).contiguous(); });
}

void copy_whole_or_share(const at::Tensor& target, const at::Tensor& source) {
  if (source.is_same(target)) return;
  if (const std::optional<Share> share = share_of(target)) {
    DeferredStorage& storage = *deferred_storage_of(target);
    storage.await_readers();
    storage.edit_share([&] { fill_share(*share, storage.layout(), source); });
    mark_written(target);
  } else {
    distinct_elements(target, target).copy_(distinct_elements(source, target));
  }
  if (std::shared_ptr<const Origin> origin = origin_of(source)) note_origin(target, std::move(origin));
  map_if_unchanged(target);
}

}  // namespace

std::vector<std::string> list_differences(const TensorMap& wanted, const TensorMap& found) {
  std::vector<std::string> differences;
  for (const std::string& name : missing_names(wanted, found)) differences.push_back(quote(name) + " is missing");
  for (const auto& [name, tensor] : wanted) {
    const auto match = found.find(name);
    if (match != found.end() && (match->second.sizes() != tensor.sizes() || match->second.dtype() != tensor.dtype())) {
      differences.push_back(concat(quote(name), " is ", describe(match->second), ", but should be ", describe(tensor)));
    }
  }
  for (const auto& [name, tensor] : found) {
    if (!wanted.contains(name)) differences.push_back(quote(name) + " is unexpected");
  }
  return differences;
}

void copy_by_name(const TensorMap& targets, const TensorMap& sources, const std::string& source_name) {
  if (const auto differences = list_differences(targets, sources); !differences.empty()) {
    fail(quote(source_name), " does not fit the model:\n  ", join(differences, "\n  "));
  }
  for (const auto& [name, source] : sources) copy_whole_or_share(targets.at(name), source);
}

LoadReport load_by_name(const TensorMap& targets, const TensorMap& sources, const std::string& source_name,
                        const LoadOptions& options) {
  TensorMap found = renamed(sources, options, source_name);
  LoadReport report{.missing = missing_names(targets, found)};
  std::unordered_map<TensorId, std::string> loaded_from;
  for (auto& [name, tensor] : found) {
    const auto target = targets.find(name);
    if (target == targets.end()) {
      report.unexpected.push_back(name);
      continue;
    }
    const at::ScalarType type = target->second.scalar_type();
    if (options.convert_types && tensor.scalar_type() != type && tensor.is_floating_point() &&
        at::isFloatingType(type)) {
      tensor = converted(tensor, type, name, source_name);
      report.converted.push_back(name);
    }
    const auto [first, is_first] = loaded_from.try_emplace(id_of(target->second), name);
    if (const at::Tensor& other = found.at(first->second); !is_first && !other.is_same(tensor) &&
                                                           describe(other) == describe(tensor) &&
                                                           !other.isclose(tensor, 0, 0, true).all().item<bool>()) {
      fail(quote(first->second), " and ", quote(name), " are one tied tensor in the model, but differ in ",
           quote(source_name));
    }
  }

  TensorMap wanted = targets;
  if (!options.strict) {
    for (const std::string& name : report.missing) wanted.erase(name);
    for (const std::string& name : report.unexpected) found.erase(name);
  }
  copy_by_name(wanted, found, source_name);
  return report;
}

LoadReport load_from_files(const TensorMap& targets, const std::filesystem::path& path, const LoadOptions& options) {
  const auto target_for = [&](const std::string& name) {
    const std::optional<std::string> chosen = options.rename ? options.rename(name) : name;
    return chosen && targets.contains(*chosen) ? targets.at(*chosen) : at::Tensor();
  };
  const Safetensors found = without_non_persistent_buffers(completed(read_weight_files(path), {.target = target_for}));
  return load_by_name(targets, found.tensors, path.string(), options);
}

bool is_learnt(const std::string& name, const at::Tensor& weight) {
  return weight.requires_grad() || name.ends_with("running_mean") || name.ends_with("running_var");
}

bool are_spoilt(const at::Tensor& values, bool are_learnt) {
  if (values.layout() != at::kStrided || !(values.is_floating_point() || values.is_complex())) return false;
  // The types of one byte have no arithmetic.
  const at::Tensor numbers = values.element_size() == 1 ? values.detach().to(at::kFloat) : values.detach();
  if (numbers.sum().isfinite().item<bool>()) return false;  // One pass, with no temporary.
  return are_learnt ? !numbers.isfinite().all().item<bool>() : numbers.isnan().any().item<bool>();
}

void save_unless_spoilt(const TensorMap& weights, const std::filesystem::path& path) {
  for (const auto& [name, weight] : weights) {
    if (!are_spoilt(weight, is_learnt(name, weight))) continue;
    fail(quote(path.string()), " was not written, since ", quote(name),
         " holds NaN or infinity, as after a run that has diverged. Try a lower learning rate, or clip the gradients. "
         "If those values are meant, call save_safetensors(path, {weights_of(model)})");
  }
  save_safetensors(path, {.tensors = weights, .metadata = {{"format", "pt"}}});
}

}  // namespace lockstep::detail
