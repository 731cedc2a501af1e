#include <lockstep/distributed/optim/optimizer.h>

#include <lockstep/core/error.h>
#include <lockstep/formats/weights.h>

namespace lockstep::detail {

void check_group(const Optimizer& optimizer, size_t group) {
  if (group >= optimizer.group_count()) {
    fail("the optimizer has no group ", group, ". It has ", optimizer.group_count(), ", counted from 0");
  }
}

void fail_on_option(std::string_view name, const std::vector<std::string_view>& known) {
  fail("the optimizer has no option ", quote(name), ". It has ", join(known));
}

std::string group_key(size_t group, std::string_view option) {
  return concat("group.", group, '.', option);
}

std::string state_key(std::string_view parameter, std::string_view entry) {
  return concat("state.", parameter, '.', entry);
}

void check_optimizer_state(const StateDict& wanted, const StateDict& saved) {
  std::vector<std::string> differences = list_differences(wanted.contents().tensors, saved.contents().tensors);
  for (const auto& [name, tensor] : differences.empty() ? wanted.contents().tensors : TensorMap()) {
    if (name.ends_with(".group") && saved.get<int64_t>(name) != wanted.get<int64_t>(name)) {
      differences.push_back(
          concat(quote(name), " is ", saved.get<int64_t>(name), ", but should be ", wanted.get<int64_t>(name)));
    }
  }
  if (!differences.empty()) fail("the saved optimizer does not fit this one:\n  ", join(differences, "\n  "));
}

}  // namespace lockstep::detail
