#pragma once

// Programs include Autocast by this path too.

#include <lockstep/core/autocast.h>
