#include <lockstep/formats/state_dict.h>

#include <ATen/ops/scalar_tensor.h>

#include <lockstep/core/error.h>
#include <lockstep/core/tensor_text.h>

namespace lockstep {
namespace {

template <class Map>
const auto& find_entry(const Map& entries, const std::string& name) {
  const auto found = entries.find(name);
  if (found == entries.end()) detail::fail(quote(name), " is missing");
  return found->second;
}

template <class Number>
Number read_number(const std::string& name, const at::Tensor& tensor) {
  constexpr at::ScalarType kType = c10::CppTypeToScalarType<Number>::value;
  if (tensor.dim() != 0 || tensor.scalar_type() != kType) {
    detail::fail(quote(name), " is ", detail::describe(tensor), ", but should be ", detail::describe(kType, {}));
  }
  return tensor.item<Number>();
}

template <class Map>
void copy_section(const Map& entries, const std::string& start, Map& section) {
  for (auto entry = entries.lower_bound(start); entry != entries.end() && entry->first.starts_with(start); ++entry) {
    section[entry->first.substr(start.size())] = entry->second;
  }
}

}  // namespace

void StateDict::set(const std::string& prefix, const StateDict& inner) {
  for (const auto& [name, value] : inner.contents_.tensors) set(detail::concat(prefix, '.', name), value);
  for (const auto& [name, value] : inner.contents_.metadata) set(detail::concat(prefix, '.', name), value);
}

bool StateDict::contains(const std::string& name) const {
  return contents_.tensors.contains(name) || contents_.metadata.contains(name);
}

void StateDict::set_integer(const std::string& name, int64_t value) {
  set(name, at::scalar_tensor(value, at::kLong));
}

void StateDict::set_real(const std::string& name, double value) {
  set(name, at::scalar_tensor(value, at::kDouble));
}

int64_t StateDict::integer(const std::string& name) const {
  return read_number<int64_t>(name, tensor(name));
}

double StateDict::real(const std::string& name) const {
  return read_number<double>(name, tensor(name));
}

const std::string& StateDict::text(const std::string& name) const {
  return find_entry(contents_.metadata, name);
}

const at::Tensor& StateDict::tensor(const std::string& name) const {
  return find_entry(contents_.tensors, name);
}

StateDict StateDict::section(const std::string& prefix) const {
  Safetensors section;
  copy_section(contents_.tensors, prefix + '.', section.tensors);
  copy_section(contents_.metadata, prefix + '.', section.metadata);
  return StateDict(std::move(section));
}

}  // namespace lockstep
