#pragma once

// The small types of torch.export's schema, from their JSON. Each function throws on what is not one.

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <c10/core/Device.h>
#include <c10/core/Layout.h>
#include <c10/core/MemoryFormat.h>
#include <c10/core/ScalarType.h>
#include <nlohmann/json.hpp>

#include <lockstep/models/exported/expression.h>

namespace lockstep::detail::exported {

using Json = nlohmann::json;

/// One of a tensor's sizes, or a number that is computed from them.
struct Size {
  bool is_fixed = true;

  /// What it was for the example inputs. Unknown if it depends on their values.
  std::optional<int64_t> example;

  /// Null if it is fixed, or cannot be read.
  std::shared_ptr<const Expression> expression;

  [[nodiscard]] std::optional<int64_t> evaluate(const Sizes& sizes) const;
};

/// A tensor as it was when the model was exported.
struct TensorMeta {
  c10::ScalarType type = c10::kFloat;
  std::vector<Size> sizes;
  std::vector<Size> strides;
  Size offset;
  c10::DeviceType device = c10::kCPU;
  c10::Layout layout = c10::kStrided;
  bool requires_grad = false;
};

/// Such as "int64[dynamic, 128]".
std::string describe_meta(const TensorMeta& meta);

/// The name and value of the one member that a union has.
std::pair<std::string, const Json&> choice_of(const Json& json);

const Json::array_t& list_of(const Json& json);
int64_t integer_of(const Json& json);
double float_of(const Json& json);

/// A string that is short enough to be joined with others, and repeated.
std::string name_of(const Json& json);
void check_name_length(const std::string& name);

c10::ScalarType scalar_type_of(const Json& json);
c10::Layout layout_of(const Json& json);
c10::MemoryFormat memory_format_of(const Json& json);
c10::DeviceType device_type_of(const Json& json);
Size size_of(const Json& json);
TensorMeta tensor_meta_of(const Json& json);

}  // namespace lockstep::detail::exported
