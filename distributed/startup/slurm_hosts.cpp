#include <lockstep/distributed/startup/slurm_hosts.h>

#include <cctype>

#include <lockstep/core/error.h>

namespace lockstep::detail {
namespace {

/// Reads Slurm's host-list syntax: names separated by commas, in which `[1,3-5]` stands for several numbers.
class NodeListReader {
 public:
  explicit NodeListReader(std::string_view list) : list_(list), rest_(list) {}

  std::string first_host() {
    std::string first = host();
    while (take(',')) host();
    if (!rest_.empty()) malformed();
    return first;
  }

 private:
  [[noreturn]] void malformed() const {
    fail("the Slurm node list ", quote(list_), " in SLURM_STEP_NODELIST is malformed at character ",
         list_.size() - rest_.size() + 1, ". Set MASTER_ADDR to the first node's name");
  }

  bool take(char expected) {
    if (!rest_.starts_with(expected)) return false;
    rest_.remove_prefix(1);
    return true;
  }

  std::string take_while(bool (*accepts)(unsigned char)) {
    std::string taken;
    for (; !rest_.empty() && accepts(rest_.front()); rest_.remove_prefix(1)) taken += rest_.front();
    return taken;
  }

  /// One number or range. Returns its first number, with any leading zeros.
  std::string range() {
    const auto digit = [](unsigned char character) { return std::isdigit(character) != 0; };
    std::string low = take_while(digit);
    if (low.empty() || (take('-') && parse_integer(take_while(digit)) < parse_integer(low))) malformed();
    return low;
  }

  std::string host() {
    const auto in_name = [](unsigned char c) { return std::isalnum(c) != 0 || c == '-' || c == '_' || c == '.'; };
    std::string name = take_while(in_name);
    while (take('[')) {
      name += range();
      while (take(',')) range();
      if (!take(']')) malformed();
      name += take_while(in_name);
    }
    if (name.empty()) malformed();
    return name;
  }

  std::string_view list_;
  std::string_view rest_;
};

}  // namespace

std::string first_slurm_host(std::string_view node_list) {
  return NodeListReader(node_list).first_host();
}

}  // namespace lockstep::detail
