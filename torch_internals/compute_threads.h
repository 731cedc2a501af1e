#pragma once

#include <omp.h>

#include <ATen/Parallel.h>

namespace lockstep::detail {

/// From now on this thread's operators start no team of threads, and those of other threads go on as before.
/// `at::set_num_threads` would change the number for every thread that starts later.
inline void compute_alone_on_this_thread() {
  at::internal::lazy_init_num_threads();  // Otherwise the first operator would set the number again.
  omp_set_num_threads(1);
}

}  // namespace lockstep::detail
