#include <lockstep/models/exported/schema.h>

#include <array>
#include <limits>
#include <map>

#include <lockstep/core/error.h>
#include <lockstep/core/tensor_text.h>

namespace lockstep::detail::exported {
namespace {

template <class Enum>
Enum decoded(const Json& json, const char* what, const std::map<int64_t, Enum>& codes) {
  const auto found = codes.find(integer_of(json));
  if (found == codes.end()) fail("it has the unknown ", what, ' ', integer_of(json));
  return found->second;
}

std::vector<Size> sizes_of(const Json& json) {
  std::vector<Size> sizes;
  for (const Json& size : list_of(json)) sizes.push_back(size_of(size));
  return sizes;
}

}  // namespace

std::optional<int64_t> Size::evaluate(const Sizes& sizes) const {
  if (is_fixed) return example;
  const std::optional<c10::Scalar> value = expression ? expression->evaluate(sizes) : std::nullopt;
  return value ? std::optional(value->toLong()) : std::nullopt;
}

std::string describe_meta(const TensorMeta& meta) {
  std::vector<std::string> sizes;
  sizes.reserve(meta.sizes.size());
  for (const Size& size : meta.sizes) sizes.push_back(size.is_fixed ? concat(size.example.value()) : "dynamic");
  return concat(type_name(meta.type), '[', join(sizes), ']');
}

std::pair<std::string, const Json&> choice_of(const Json& json) {
  if (!json.is_object() || json.size() != 1) fail("it is damaged: a union does not have one member");
  return {json.begin().key(), json.begin().value()};
}

const Json::array_t& list_of(const Json& json) {
  return json.get_ref<const Json::array_t&>();
}

int64_t integer_of(const Json& json) {
  if (!json.is_number_integer() || (json.is_number_unsigned() && json.get<uint64_t>() > INT64_MAX))
    fail("it is damaged: a value is not the 64-bit integer that it should be");
  return json.get<int64_t>();
}

double float_of(const Json& json) {
  using Limits = std::numeric_limits<double>;
  if (json == "Infinity") return Limits::infinity();
  if (json == "-Infinity") return -Limits::infinity();
  return json == "NaN" ? Limits::quiet_NaN() : json.get<double>();
}

void check_name_length(const std::string& name) {
  constexpr size_t kLongest = 1000;
  if (name.size() > kLongest) fail("it has a name of ", name.size(), " bytes, past the limit of ", kLongest);
}

std::string name_of(const Json& json) {
  auto name = json.get<std::string>();
  check_name_length(name);
  return name;
}

c10::ScalarType scalar_type_of(const Json& json) {
  using enum c10::ScalarType;
  static const std::map<int64_t, c10::ScalarType> codes{{1, Byte},
                                                        {2, Char},
                                                        {3, Short},
                                                        {4, Int},
                                                        {5, Long},
                                                        {6, Half},
                                                        {7, Float},
                                                        {8, Double},
                                                        {9, ComplexHalf},
                                                        {10, ComplexFloat},
                                                        {11, ComplexDouble},
                                                        {12, Bool},
                                                        {13, BFloat16},
                                                        {28, UInt16},
                                                        {29, Float8_e4m3fn},
                                                        {30, Float8_e5m2},
                                                        {31, Float8_e4m3fnuz},
                                                        {32, Float8_e5m2fnuz},
                                                        {33, Float8_e8m0fnu},
                                                        {34, UInt32},
                                                        {35, UInt64}};
  return decoded(json, "type", codes);
}

c10::Layout layout_of(const Json& json) {
  using enum c10::Layout;
  static const std::map<int64_t, c10::Layout> codes{{1, Sparse},    {2, SparseCsr}, {3, SparseCsc}, {4, SparseBsr},
                                                    {5, SparseBsc}, {6, Mkldnn},    {7, Strided}};
  return decoded(json, "layout", codes);
}

c10::MemoryFormat memory_format_of(const Json& json) {
  using enum c10::MemoryFormat;
  static const std::map<int64_t, c10::MemoryFormat> codes{
      {1, Contiguous}, {2, ChannelsLast}, {3, ChannelsLast3d}, {4, Preserve}};
  return decoded(json, "memory format", codes);
}

c10::DeviceType device_type_of(const Json& json) {
  return c10::Device(name_of(json.at("type"))).type();
}

Size size_of(const Json& json) {
  const auto [kind, value] = choice_of(json);
  if (kind == "as_int") return {.example = integer_of(value)};
  Size size{.is_fixed = false};
  if (const Json& hint = value.at("hint"); hint.contains("as_int")) size.example = integer_of(hint.at("as_int"));
  if (auto expression = Expression::parse(value.at("expr_str").get_ref<const std::string&>()))
    size.expression = std::make_shared<const Expression>(*std::move(expression));
  return size;
}

TensorMeta tensor_meta_of(const Json& json) {
  TensorMeta meta{.type = scalar_type_of(json.at("dtype")),
                  .sizes = sizes_of(json.at("sizes")),
                  .strides = sizes_of(json.at("strides")),
                  .offset = size_of(json.at("storage_offset")),
                  .device = device_type_of(json.at("device")),
                  .layout = layout_of(json.at("layout")),
                  .requires_grad = json.at("requires_grad").get<bool>()};
  if (meta.layout == c10::kStrided && meta.strides.size() != meta.sizes.size())
    fail("it is damaged: a tensor has ", meta.sizes.size(), " sizes and ", meta.strides.size(), " strides");
  return meta;
}

}  // namespace lockstep::detail::exported
