#pragma once

// The commands of the `lockstep` program. Each takes its own name as `argv[0]`, and returns the exit status.

namespace lockstep::launch {

int launch(int argc, const char* const* argv);
int doctor(int argc, const char* const* argv);
int inspect(int argc, const char* const* argv);
int export_part(int argc, const char* const* argv);

}  // namespace lockstep::launch
