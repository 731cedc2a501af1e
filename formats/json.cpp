#include <lockstep/formats/json.h>

#include <string>
#include <unordered_set>
#include <vector>

#include <lockstep/core/error.h>

namespace lockstep::detail {
namespace {

class LimitChecker final : public nlohmann::json::json_sax_t {
 public:
  explicit LimitChecker(size_t max_depth) : max_depth_(max_depth) {}

  bool null() override { return true; }
  bool boolean(bool /*value*/) override { return true; }
  bool number_integer(number_integer_t /*value*/) override { return true; }
  bool number_unsigned(number_unsigned_t /*value*/) override { return true; }
  bool number_float(number_float_t /*value*/, const string_t& /*text*/) override { return true; }
  bool string(string_t& /*value*/) override { return true; }
  bool binary(binary_t& /*value*/) override { return true; }
  bool start_object(size_t /*size*/) override { return enter(); }
  bool start_array(size_t /*size*/) override { return enter(); }
  bool end_object() override { return leave(); }
  bool end_array() override { return leave(); }

  bool key(string_t& name) override {
    if (!keys_by_depth_.back().insert(name).second) fail("its JSON has the key ", quote(name), " twice");
    return true;
  }

  bool parse_error(size_t position, const std::string& /*token*/, const nlohmann::json::exception& /*error*/) override {
    fail("its JSON is malformed at byte ", position);
  }

 private:
  bool enter() {
    if (keys_by_depth_.size() == max_depth_) fail("its JSON nests deeper than the limit of ", max_depth_, " levels");
    keys_by_depth_.emplace_back();
    return true;
  }

  bool leave() {
    keys_by_depth_.pop_back();
    return true;
  }

  size_t max_depth_;
  std::vector<std::unordered_set<std::string>> keys_by_depth_;
};

}  // namespace

nlohmann::json parse_json(std::string_view text, size_t max_depth) {
  LimitChecker checker(max_depth);
  nlohmann::json::sax_parse(text, &checker);
  return nlohmann::json::parse(text);
}

}  // namespace lockstep::detail
