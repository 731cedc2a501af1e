// Stands in for distributed/gpu/cuda.cpp in the wheel, which must also run with a PyTorch that has no CUDA.

#include <dlfcn.h>

#include <filesystem>

#include <lockstep/core/log.h>
#include <lockstep/distributed/gpu/platform.h>

namespace lockstep::detail {
namespace {

std::filesystem::path library_of(void* function) {
  Dl_info info{};
  return dladdr(function, &info) != 0 ? info.dli_fname : "";
}

}  // namespace

std::shared_ptr<GpuPlatform> make_cuda_platform() {
  std::filesystem::path pytorch = library_of(reinterpret_cast<void*>(&c10::isValidDeviceType));
  if (!exists(pytorch.replace_filename("libtorch_cuda.so"))) return nullptr;

  std::filesystem::path own = library_of(reinterpret_cast<void*>(&library_of));
  void* const module = dlopen(own.replace_filename("liblockstep_cuda.so").c_str(), RTLD_NOW | RTLD_GLOBAL);
  // The module's function of this same name.
  void* const make = module != nullptr ? dlsym(module, "_ZN8lockstep6detail18make_cuda_platformEv") : nullptr;
  if (make != nullptr) return reinterpret_cast<decltype(&make_cuda_platform)>(make)();
  log::warning("no GPU will be used, since CUDA's libraries did not load: ", dlerror());
  return nullptr;
}

// LibTorch looks for its CUDA part only once, so that is loaded before `main`.
[[gnu::constructor]] static void open_cuda() {
  gpu_platform();
}

}  // namespace lockstep::detail
