// The commands that need LibTorch. They are a program of their own, so that `lockstep launch` need not load it.

#include <iostream>
#include <string_view>

#include <lockstep/core/exit_status.h>
#include <lockstep/distributed/gpu/platform.h>
#include <lockstep/launch/commands.h>
#include <lockstep/launch/output.h>

int main(int argc, char** argv) {
  return lockstep::launch::status_of([&] {
    const std::string_view command = argc > 1 ? argv[1] : "";
    if (command == "doctor") return lockstep::launch::doctor(argc - 1, argv + 1);
    if (command == "inspect") return lockstep::launch::inspect(argc - 1, argv + 1);
    if (command == "export") return lockstep::launch::export_part(argc - 1, argv + 1);
    if (command == "count-gpus") {
      const auto& platform = lockstep::detail::gpu_platform();
      std::cout << (platform ? platform->device_count() : 0) << std::flush;
      return lockstep::kExitSuccess;
    }
    lockstep::launch::say("this program is only a part of 'lockstep'. Run 'lockstep --help'");
    return lockstep::kExitUsage;
  });
}
