#include <lockstep/models/exported/row_sizes.h>

#include <algorithm>

#include <lockstep/core/error.h>

namespace lockstep::detail::exported {

RowSizes::RowSizes(const InputCheck& check) : fixed_rows_(check.fixed_rows()) {
  for (const UserInput& input : check.inputs()) {
    for (const Size& size : input.meta.sizes) {
      if (!size.expression) continue;
      for (const std::string& symbol : size.expression->variables()) {
        symbols_.insert(symbol);
        if (!input.is_integer && &size == input.meta.sizes.data()) row_symbols_.insert(symbol);
      }
    }
  }
}

int64_t RowSizes::growth_of(const Size& size) const try {
  if (!size.expression) return 1;
  constexpr int64_t kVeryDivisible = 720;
  Sizes before;
  Sizes after;
  for (const std::string& symbol : size.expression->variables()) {
    const bool grows = row_symbols_.contains(symbol) || !symbols_.contains(symbol);
    before[symbol] = kVeryDivisible;
    after[symbol] = grows ? 2 * kVeryDivisible : kVeryDivisible;
  }
  const int64_t first = size.evaluate(before).value();
  const int64_t second = size.evaluate(after).value();
  if (first == second) return 1;
  return first > 0 && second % first == 0 ? second / first : 0;
} catch (const Error&) {
  return 0;
}

int64_t RowSizes::dimension_in(const TensorMeta& meta, bool made_from_rows) const {
  int64_t found = kNoRows;
  for (int64_t dimension = 0; const Size& size : meta.sizes) {
    if (const int64_t growth = growth_of(size); growth != 1)
      found = growth == 2 && found == kNoRows ? dimension : kTangled;
    ++dimension;
  }
  if (found != kNoRows || fixed_rows_.value_or(0) < 1 || !made_from_rows) return found;
  const auto multiple =
      std::ranges::find_if(meta.sizes, [&](const Size& size) { return size.example.value_or(0) % *fixed_rows_ == 0; });
  return multiple == meta.sizes.end() ? kNoRows : multiple - meta.sizes.begin();
}

bool RowSizes::is_known(const Size& size) const {
  const auto is_given = [&](const std::string& symbol) { return symbols_.contains(symbol); };
  return size.is_fixed || (size.expression && std::ranges::all_of(size.expression->variables(), is_given));
}

bool RowSizes::are_known(const TensorMeta& meta) const {
  return std::ranges::all_of(meta.sizes, [&](const Size& size) { return is_known(size); });
}

}  // namespace lockstep::detail::exported
