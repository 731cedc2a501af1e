#include <lockstep/core/tensor_tree.h>

#include <algorithm>
#include <ranges>

#include <ATen/ops/scalar_tensor.h>

#include <lockstep/core/error.h>

namespace lockstep {

using detail::fail;

TensorTree::TensorTree(std::initializer_list<Field> fields) {
  for (const Field& field : fields) add(field.name, field.value);
}

TensorTree::TensorTree(const std::vector<at::Tensor>& tensors) {
  for (const at::Tensor& child : tensors) add("", child);
}

TensorTree::TensorTree(const std::map<std::string, at::Tensor>& tensors) {
  for (const auto& [key, child] : tensors) add(key, child);
}

at::Tensor TensorTree::tensor_of(int64_t number) {
  return at::scalar_tensor(number, at::kLong);
}

void TensorTree::add(std::string name, TensorTree child) {
  if (contains(name)) fail("a TensorTree cannot hold ", quote(name), " twice");
  if (is_tensor()) add("", std::exchange(tensor_, {}));
  names_.push_back(std::move(name));
  children_.push_back(std::move(child));
}

at::Tensor TensorTree::tensor() const {
  if (is_tensor()) return tensor_;
  const std::vector<NamedTensor> found = leaves();
  if (found.empty()) fail("one tensor is needed, but there is none");
  if (found.size() > 1) {
    fail("one tensor is needed, but there are ", found.size(), ": ",
         detail::join(found | std::views::transform([](const NamedTensor& leaf) { return quote(leaf.name); })),
         ". Choose one by name or position, as in output[\"logits\"] or output[0]");
  }
  return found.front().tensor;
}

bool TensorTree::contains(std::string_view name) const {
  return !name.empty() && std::ranges::find(names_, name) != names_.end();
}

const TensorTree& TensorTree::operator[](size_t position) const {
  if (position >= size()) fail("there is nothing at position ", position, " of ", list_children());
  return is_tensor() ? *this : children_[position];
}

const TensorTree& TensorTree::operator[](std::string_view name) const {
  if (!contains(name)) fail("there is no ", quote(name), " in ", list_children());
  return children_[std::ranges::find(names_, name) - names_.begin()];
}

std::vector<NamedTensor> TensorTree::leaves() const {
  if (is_tensor()) return {{"", tensor_}};
  std::vector<NamedTensor> found;
  for (size_t position = 0; position < size(); ++position) {
    for (const auto& [path, leaf] : children_[position].leaves())
      found.push_back({path.empty() ? label(position) : label(position) + '.' + path, leaf});
  }
  return found;
}

int64_t TensorTree::sample_count() const {
  if (is_tensor()) return tensor_.dim() > 0 ? tensor_.size(0) : 0;
  for (const TensorTree& child : children_) {
    if (const int64_t rows = child.sample_count(); rows > 0) return rows;
  }
  return 0;
}

std::string TensorTree::label(size_t position) const {
  return names_[position].empty() ? std::to_string(position) : names_[position];
}

std::string TensorTree::list_children() const {
  if (is_tensor()) return "a single tensor";
  std::vector<std::string> labels;
  labels.reserve(size());
  for (size_t position = 0; position < size(); ++position) labels.push_back(printable(label(position)));
  return '[' + detail::join(labels) + ']';
}

}  // namespace lockstep
