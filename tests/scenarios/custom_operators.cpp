// Operators that take the kinds of argument which none of LibTorch's does. test_exported_graphs.py has their twins.

#include <ATen/core/Dict.h>
#include <ATen/core/Tensor.h>
#include <torch/library.h>

namespace {

template <class Lists>
double total_of(const Lists& lists) {
  double total = 0;
  for (double place = 1; const auto& list : lists) {
    for (const auto element : list) total += place * static_cast<double>(element);
    ++place;
  }
  return total;
}

at::Tensor mix(const at::Tensor& x, const std::vector<std::vector<at::Tensor>>& groups,
               const std::vector<std::vector<int64_t>>& integers, const std::vector<std::vector<double>>& floats,
               const std::vector<std::string>& words, const c10::List<bool>& switches) {
  at::Tensor result = x.mul(total_of(integers)).add(total_of(floats));
  for (int64_t place = 1; const std::vector<at::Tensor>& group : groups) {
    for (const at::Tensor& tensor : group) result = result.add(tensor, place);
    ++place;
  }
  for (size_t place = 0; place < words.size(); ++place) {
    if (switches.get(place)) result = result.add(std::ssize(words[place]));
  }
  return result;
}

at::Tensor weigh(const at::Tensor& x, const c10::Dict<std::string, at::Tensor>& terms, at::ArrayRef<double> factors) {
  return x.mul(terms.at("scale")).mul(factors[0]).add(terms.at("shift"), factors[1]);
}

}  // namespace

TORCH_LIBRARY(lockstep_test, library) {
  library.def(
      "mix(Tensor x, Tensor[][] groups, int[][] integers, float[][] floats, str[] words, bool[] switches) -> Tensor",
      mix);
  library.def("weigh(Tensor x, Dict(str, Tensor) terms, float[] factors) -> Tensor", weigh);
}
