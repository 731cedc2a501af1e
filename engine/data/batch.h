#pragma once

#include <optional>
#include <tuple>
#include <utility>
#include <vector>

#include <ATen/core/Tensor.h>

#include <lockstep/core/tensor_tree.h>
#include <lockstep/engine/data/upload.h>

namespace lockstep {

/// How samples lie end to end in one row. See PackCollate.
struct Packing {
  std::vector<int64_t> lengths;  ///< Of the samples, in order, as `split_with_sizes` takes them.
  bool tries_model = true;
};

/// Inputs and their targets, with a sample in each row unless they are packed. A default-constructed one has no
/// samples. A structured binding takes the first two members.
struct Batch {
  at::Tensor inputs;
  at::Tensor targets;

  /// For a model of several inputs: those after `inputs`, or all of them, by position or by name.
  TensorTree fields = {};

  std::optional<Packing> packing = {};

  /// Takes the targets from the field named "labels", "targets", "label" or "target". Of two or more fields without
  /// names, it takes the last.
  static Batch from_fields(const TensorTree& all);

  /// A first argument that is a tensor without a name becomes `inputs`.
  static Batch from_arguments(const TensorTree& arguments, at::Tensor targets = {});

  /// What a model is called with: `inputs` if it is defined, and then each of `fields`.
  [[nodiscard]] TensorTree arguments() const;

  [[nodiscard]] int64_t sample_count() const {
    if (packing) return std::ssize(packing->lengths);
    return inputs.defined() ? inputs.size(0) : fields.sample_count();
  }

  /// See `upload`.
  [[nodiscard]] Batch to(at::Device device) const {
    Batch moved = *this;
    moved.for_each_tensor([&](at::Tensor& tensor) { tensor = upload(tensor, device); });
    return moved;
  }

  /// With such a function, a batch type of one's own is uploaded by its DataLoader too.
  template <class Visitor>
  void for_each_tensor(const Visitor& visit) {
    visit(inputs);
    visit(targets);
    fields.for_each_tensor(visit);
  }

  // For structured bindings.
  template <size_t Place>
  at::Tensor& get() & {
    return Place == 0 ? inputs : targets;
  }
  template <size_t Place>
  [[nodiscard]] const at::Tensor& get() const& {
    return Place == 0 ? inputs : targets;
  }
  template <size_t Place>
  at::Tensor&& get() && {
    return std::move(get<Place>());
  }
};

namespace detail {

/// Stacks each tensor of the samples, which must all have the same ones.
Batch stack(const std::vector<Batch>& samples);

/// The same, but joins them along their first dimension, in one row.
Batch join_in_one_row(const std::vector<Batch>& samples);

/// A batch of no samples, with the shapes and types of this one.
Batch without_rows(Batch batch);

}  // namespace detail
}  // namespace lockstep

template <>
struct std::tuple_size<lockstep::Batch> : std::integral_constant<size_t, 2> {};

template <size_t Place>
struct std::tuple_element<Place, lockstep::Batch> : std::type_identity<at::Tensor> {};
