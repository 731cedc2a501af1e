#include <lockstep/handlers/metrics/totals.h>

#include <array>
#include <cmath>
#include <iomanip>

#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>

#include <lockstep/core/tensor_text.h>

namespace lockstep::detail {
namespace {

using Kind = Totals::Kind;

// Checkpoints hold these.
constexpr std::array<std::string_view, 5> kPrefixes{"", "least:", "greatest:", "rows:", "moments:"};
constexpr std::string_view kViolation = "violation:";

std::string key_of(Kind kind, const std::string& name) {
  return std::string(kPrefixes.at(static_cast<size_t>(kind))) + name;
}

std::pair<Kind, std::string> parse_key(const std::string& key) {
  size_t kind = kPrefixes.size() - 1;
  while (!key.starts_with(kPrefixes.at(kind))) --kind;
  return {static_cast<Kind>(kind), key.substr(kPrefixes.at(kind).size())};
}

/// By Chan's formula, which unlike a sum of squares does not cancel for values far from 0.
at::Tensor combine_moments(const at::Tensor& left, const at::Tensor& right) {
  const at::Tensor count = left[0].add(right[0]);
  const at::Tensor distance = right[1].sub(left[1]);
  const at::Tensor shift = distance.mul(right[0]).div(count);
  return at::stack({count, left[1].add(shift), left[2].add(right[2]).add(distance.mul(shift).mul(left[0]))});
}

at::Tensor combine(Kind kind, const at::Tensor& left, const at::Tensor& right) {
  if (kind == Kind::Moments) return combine_moments(left, right);
  if (kind == Kind::Least) return left.minimum(right);
  return kind == Kind::Greatest ? left.maximum(right) : left.add(right);
}

at::Tensor join_on_host(std::vector<at::Tensor> pieces) {
  for (at::Tensor& piece : pieces) piece = piece.cpu();
  return pieces.size() == 1 ? pieces.front() : at::cat(pieces);
}

}  // namespace

void Totals::put(Kind kind, const std::string& name, const at::Tensor& amount) {
  const bool are_rows = kind == Kind::Rows;
  if (!amount.defined() || (are_rows && amount.dim() == 0))
    fail("the total ", quote(name), " cannot take ", describe(amount));
  std::vector<at::Tensor>& pieces = entries_[key_of(kind, name)];
  if (!pieces.empty() && pieces.back().sizes().slice(are_rows ? 1 : 0) != amount.sizes().slice(are_rows ? 1 : 0)) {
    fail("the total ", quote(name), " is ", describe(pieces.back()), ", and cannot take ", describe(amount),
         ". All batches and ranks must agree on its shape");
  }
  if (are_rows || pieces.empty()) {
    pieces.push_back(amount.detach().to(are_rows ? amount.scalar_type() : at::kDouble, false, /*copy=*/true));
    return;
  }
  // A total that a checkpoint or a number began moves to the GPU, and never back.
  const at::Device device = amount.is_cpu() ? pieces.back().device() : amount.device();
  const auto there = [&](const at::Tensor& tensor) { return tensor.to(device, at::kDouble, /*non_blocking=*/true); };
  pieces.back() = combine(kind, there(pieces.back()), there(amount.detach()));
}

void Totals::put_violations(const std::string& rule, const at::Tensor& values, const at::Tensor& is_wrong) {
  if (values.numel() == 0) return;
  const std::string name = std::string(kViolation) + rule;
  const at::Tensor numbers = values.to(at::kDouble);
  const at::Tensor is_right = is_wrong.logical_not();
  put(Kind::Sum, name, is_wrong.sum());
  put(Kind::Least, name, numbers.masked_fill(is_right, INFINITY).min());
  put(Kind::Greatest, name, numbers.masked_fill(is_right, -INFINITY).max());
}

void Totals::absorb(const TensorMap& saved) {
  for (const auto& [key, total] : saved) {
    const auto [kind, name] = parse_key(key);
    put(kind, name, total);
  }
}

TensorMap Totals::saved() const {
  TensorMap saved;
  for (const auto& [key, pieces] : entries_) saved[key] = join_on_host(pieces);
  return saved;
}

TensorMap Totals::values() const {
  TensorMap values;
  for (const auto& [key, total] : saved()) {
    const std::string name = parse_key(key).second;
    if (!name.starts_with(kViolation) && !values.emplace(name, total).second)
      fail("totals of two kinds are both named ", quote(name));
  }
  return values;
}

std::string Totals::find_violation(const TensorMap& saved) {
  for (const auto& [name, count] : saved) {
    if (!name.starts_with(kViolation) || count.item<double>() == 0) continue;
    const auto least = saved.at(key_of(Kind::Least, name)).item<double>();
    const auto greatest = saved.at(key_of(Kind::Greatest, name)).item<double>();
    const auto text = [](double value) { return std::isnan(value) ? "NaN" : concat(std::setprecision(9), value); };
    const auto times = count.item<int64_t>();
    return concat(name.substr(kViolation.size()), ", but saw ",
                  least < greatest ? concat(times, " other values, from ", text(least), " to ", text(greatest))
                                   : concat(text(least), times > 1 ? concat(" among ", times, " other values") : ""));
  }
  return "";
}

}  // namespace lockstep::detail
