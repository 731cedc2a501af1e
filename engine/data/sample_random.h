#pragma once

// Programs include SampleRandom by this path too.

#include <lockstep/core/sample_random.h>
