// The few CUDA runtime calls that host code needs.
#pragma once

#include "common/context.h"

namespace mmsparse::cuda {

// Makes `device` current and returns the one that was.
int exchange_device(int device);
void restore_device(int device) noexcept;
void describe_device(int device, Context& context);
// Null if every launch so far was accepted.
const char* take_error();

}  // namespace mmsparse::cuda
