#include <lockstep/handlers/metrics/totals.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <iomanip>
#include <span>

#include <ATen/ops/cat.h>
#include <ATen/ops/full.h>
#include <ATen/ops/stack.h>
#include <c10/core/InferenceMode.h>

#include <lockstep/core/exact_sum.h>
#include <lockstep/core/tensor_text.h>

namespace lockstep::detail {
namespace {

using Kind = Totals::Kind;

// Checkpoints hold these.
constexpr auto kPrefixes = std::to_array<std::string_view>(
    {"", "least:", "greatest:", "rows:", "moments:", "residues:", "piece moments:", "row order:"});
constexpr std::string_view kExactMark = "exact:";  // An empty entry in those of earlier releases.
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

at::Tensor join_on_host(std::vector<at::Tensor> parts) {
  if (parts.size() == 1) return parts.front().to(at::kCPU, parts.front().scalar_type(), false, /*copy=*/true);
  for (at::Tensor& part : parts) part = part.cpu();
  return at::cat(parts);
}

at::Tensor dense_doubles(const at::Tensor& tensor) {
  return tensor.to(at::kDouble, /*non_blocking=*/false, /*copy=*/true, at::MemoryFormat::Contiguous);
}

/// Adds `amount` to `sum`, leaves in `amount` what the rounding lost, and returns whether that is anything. That is
/// Knuth's TwoSum.
bool add_with_residue(at::Tensor& sum, const at::Tensor& amount) {
  sum = dense_doubles(sum);  // A copy of a metric shares the old one.
  double* total = sum.mutable_data_ptr<double>();
  bool has_residue = false;
  for (double& term : std::span(amount.mutable_data_ptr<double>(), amount.numel())) {
    const double before = std::exchange(*total, *total + term);
    const double arrived = *total - before;
    const double lost = (before - (*total - arrived)) + (term - arrived);
    term = std::isfinite(lost) ? lost : 0;
    has_residue = has_residue || term != 0;
    ++total;
  }
  return has_residue;
}

at::Tensor with_residues(const at::Tensor& sum, const at::Tensor& residues) {
  const at::Tensor terms = at::cat({sum.reshape({1, -1}), residues.reshape({residues.size(0), -1})}).t().contiguous();
  at::Tensor rounded = sum.new_empty(sum.sizes());
  for (int64_t element = 0; element < rounded.numel(); ++element) {
    ExactSum exact;
    for (const double term : std::span(terms.const_data_ptr<double>() + element * terms.size(1), terms.size(1)))
      exact.add(term);
    rounded.mutable_data_ptr<double>()[element] = exact.value();
  }
  return rounded;
}

/// In the order of their bits, which is the same wherever each came from.
at::Tensor combine_piece_moments(const at::Tensor& rows, at::Tensor earlier) {
  const at::Tensor sorted = rows.to(at::kDouble).clone(at::MemoryFormat::Contiguous);
  std::ranges::sort(std::span(static_cast<std::array<uint64_t, 3>*>(sorted.data_ptr()), sorted.size(0)));
  for (const at::Tensor& row : sorted.unbind()) earlier = earlier.defined() ? combine_moments(earlier, row) : row;
  return earlier;
}

/// Folds the last three kinds into the others.
TensorMap settled(TensorMap saved) {
  for (const auto& [key, extra] : TensorMap(saved)) {
    const auto [kind, name] = parse_key(key);
    if (kind < Kind::Residues) continue;
    saved.erase(key);
    if (kind == Kind::Residues) {
      saved[name] = with_residues(saved.at(name), extra);
    } else if (kind == Kind::PieceMoments) {
      at::Tensor& moments = saved[key_of(Kind::Moments, name)];
      moments = combine_piece_moments(extra, moments);
    } else if (at::Tensor& rows = saved.at(key_of(Kind::Rows, name)); rows.size(0) == extra.size(0)) {
      rows = rows.index_select(0, extra.argsort(/*stable=*/true, 0, /*descending=*/false));
    }
  }
  return saved;
}

}  // namespace

void Totals::put(Kind kind, const std::string& name, const at::Tensor& amount) {
  const bool are_rows = kind == Kind::Rows || kind >= Kind::Residues;
  if (!amount.defined() || (are_rows && amount.dim() == 0))
    fail("the total ", quote(name), " cannot take ", describe(amount));
  std::vector<at::Tensor>& parts = entries_[key_of(kind, name)];
  if (!parts.empty() && parts.back().sizes().slice(are_rows ? 1 : 0) != amount.sizes().slice(are_rows ? 1 : 0)) {
    fail("the total ", quote(name), " is ", describe(parts.back()), ", and cannot take ", describe(amount),
         ". All batches and ranks must agree on its shape");
  }
  if (are_rows || parts.empty()) {
    parts.push_back(amount.detach().to(are_rows ? amount.scalar_type() : at::kDouble, false, /*copy=*/true));
    return;
  }
  // A total that a checkpoint or a number began moves to the GPU, and never back.
  const at::Device device = amount.is_cpu() ? parts.back().device() : amount.device();
  if (kind == Kind::Sum && device.is_cpu()) return add_exactly(name, parts.back(), dense_doubles(amount.detach()));
  const auto there = [&](const at::Tensor& tensor) { return tensor.to(device, at::kDouble, /*non_blocking=*/true); };
  parts.back() = combine(kind, there(parts.back()), there(amount.detach()));
}

void Totals::put_piece(Kind kind, const std::string& name, const at::Tensor& amount, uint64_t order) {
  if (kind == Kind::Moments) return put(Kind::PieceMoments, name, amount.unsqueeze(0));
  put(kind, name, kind == Kind::Sum && amount.defined() ? amount.cpu() : amount);
  if (kind == Kind::Rows)
    put(Kind::RowOrder, name, at::full({amount.size(0)}, std::bit_cast<int64_t>(order), at::kLong));
}

void Totals::count_at(const std::string& name, at::IntArrayRef shape, const at::Tensor& places,
                      const at::Tensor& holds) {
  const auto known = entries_.find(name);
  if (known == entries_.end() || known->second.back().sizes() != shape)
    put(Kind::Sum, name, places.new_zeros({}, at::kDouble).expand(shape));
  at::Tensor& sum = entries_.at(name).back();
  if (sum.is_cpu()) sum = sum.to(places.device(), at::kDouble, /*non_blocking=*/true);
  sum = sum.contiguous();
  const c10::InferenceMode whichever_made_it;
  sum.view(-1).scatter_add_(0, places.flatten().to(sum.device()), holds.flatten().to(sum.device(), at::kDouble));
}

/// Each residue takes in what the one before it lost, so a few hold a sum of any length.
void Totals::add_exactly(const std::string& name, at::Tensor& sum, const at::Tensor& amount) {
  if (!add_with_residue(sum, amount)) return;
  std::vector<at::Tensor>& residues = entries_[key_of(Kind::Residues, name)];
  for (at::Tensor& residue : residues) {
    if (!add_with_residue(residue, amount)) return;
  }
  residues.push_back(amount.unsqueeze(0));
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
    if (kind == Kind::Residues) {
      for (const at::Tensor& residue : total.unbind()) put(Kind::Sum, name, residue);
    } else if (key != kExactMark) {
      put(kind, name, total);
    }
  }
}

TensorMap Totals::saved() const {
  TensorMap saved;
  for (const auto& [key, parts] : entries_) saved[key] = join_on_host(parts);
  return saved;
}

TensorMap Totals::values() const {
  TensorMap values;
  for (const auto& [key, total] : settled(saved())) {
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
