# What Lockstep assumes of LibTorch's private interfaces. These are the first tests to run under a new release.
target_sources(any_device_tests PRIVATE
  autograd_test.cpp dispatcher_test.cpp gradient_hooks_test.cpp process_test.cpp tensors_test.cpp zip_reader_test.cpp)
