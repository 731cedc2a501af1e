#include <lockstep/core/sample_random.h>

#include <lockstep/core/error.h>
#include <lockstep/core/generators.h>

namespace lockstep {

int64_t SampleRandom::below(int64_t limit) {
  if (limit < 1) detail::fail("SampleRandom::below needs a limit from 1 up, not ", limit);
  const uint64_t unbiased_end = max() - max() % limit;
  uint64_t bits = (*this)();
  while (bits >= unbiased_end) bits = (*this)();
  return static_cast<int64_t>(bits % limit);
}

at::Generator SampleRandom::generator() {
  return detail::new_generator((*this)());
}

}  // namespace lockstep
