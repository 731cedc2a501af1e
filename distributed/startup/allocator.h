#pragma once

namespace lockstep::detail {

/// Makes glibc keep freed memory, and makes tensors reuse it. glibc's own MALLOC_ variables win, and so does a CPU
/// allocator that the program has set.
void tune_allocator();

}  // namespace lockstep::detail
