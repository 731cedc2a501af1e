#include <lockstep/distributed/collectives/call.h>

#include <vector>

#include <lockstep/core/random.h>
#include <lockstep/core/tensor_text.h>

namespace lockstep::detail {

Call Call::on(c10::ScalarType element_type, std::span<const int64_t> shape, bool any_length) const {
  Call call = *this;
  call.type = element_type;
  call.dimensions = static_cast<uint8_t>(shape.size());
  for (size_t i = 0; i < shape.size(); ++i) {
    if (i < leading_shape.size()) {
      call.leading_shape[i] = i == 0 && any_length ? kAnyLength : shape[i];
    } else {
      call.trailing_shape_hash = static_cast<uint32_t>(derive_seed(call.trailing_shape_hash, shape[i]));
    }
  }
  return call;
}

uint64_t Call::hash() const {
  uint64_t hash = std::hash<std::string_view>()(label.text());
  for (const int64_t part :
       {static_cast<int64_t>(operation), static_cast<int64_t>(reduce_op), static_cast<int64_t>(type),
        int64_t{dimensions}, int64_t{root}, int64_t{trailing_shape_hash}, static_cast<int64_t>(on_gpu)})
    hash = derive_seed(hash, part);
  for (const int64_t length : leading_shape) hash = derive_seed(hash, length);
  return hash | 1U;
}

std::string Call::describe() const {
  if (operation == Operation::Finish) return "the end of the program";

  std::vector<std::string> arguments;
  if (operation == Operation::AllReduce || operation == Operation::Reduce || operation == Operation::ReduceScatter) {
    arguments.emplace_back(to_string(reduce_op));
  }
  if (type != c10::ScalarType::Undefined) {
    std::vector<std::string> shape;
    for (size_t i = 0; i < std::min<size_t>(dimensions, leading_shape.size()); ++i) {
      shape.push_back(leading_shape[i] == kAnyLength ? "any" : concat(leading_shape[i]));
    }
    if (dimensions > leading_shape.size()) {
      shape.push_back(concat(dimensions - leading_shape.size(), " more with hash ", trailing_shape_hash % 10000));
    }
    arguments.push_back(concat(type_name(type), '[', join(shape), ']'));
  }
  if (on_gpu) arguments.emplace_back("on a GPU");
  if (root >= 0) {
    const char* const role = operation == Operation::Send ? "to rank " : "from rank ";
    arguments.push_back(concat(operation >= Operation::Send ? role : "root ", root));
  }

  constexpr std::array kNames{"barrier", "all_reduce", "broadcast", "all_gather", "reduce", "reduce_scatter",
                              "gather",  "scatter",    "split",     "update",     "finish", "all_to_all",
                              "fetch",   "contribute", "send",      "receive"};
  return concat(kNames.at(static_cast<size_t>(operation)), '(', join(arguments), ')',
                label.text().empty() ? "" : " for " + printable(label.text()));
}

}  // namespace lockstep::detail
