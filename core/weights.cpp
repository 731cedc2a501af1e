#include <lockstep/core/weights.h>

#include <unordered_set>

#include <lockstep/core/error.h>
#include <lockstep/core/tensor_text.h>

namespace lockstep::detail {

at::Tensor distinct_elements(const at::Tensor& tensor, const at::Tensor& layout) {
  at::Tensor distinct = tensor.detach();
  for (int64_t axis = 0; axis < layout.dim(); ++axis) {
    if (layout.stride(axis) == 0 && layout.size(axis) > 1) distinct = distinct.narrow(axis, 0, 1);
  }
  return distinct;
}

std::vector<std::string> list_differences(const TensorMap& wanted, const TensorMap& found) {
  std::unordered_set<const c10::TensorImpl*> supplied;
  for (const auto& [name, tensor] : wanted) {
    if (found.contains(name)) supplied.insert(tensor.unsafeGetTensorImpl());
  }

  std::vector<std::string> differences;
  for (const auto& [name, tensor] : wanted) {
    const auto match = found.find(name);
    if (match == found.end()) {
      if (!supplied.contains(tensor.unsafeGetTensorImpl())) differences.push_back(quote(name) + " is missing");
    } else if (match->second.sizes() != tensor.sizes() || match->second.dtype() != tensor.dtype()) {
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
  for (const auto& [name, source] : sources) {
    const at::Tensor& target = targets.at(name);
    distinct_elements(target, target).copy_(distinct_elements(source, target));
  }
}

}  // namespace lockstep::detail
