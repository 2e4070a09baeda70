#pragma once

namespace mmsparse {

template <class Module>
void bind_spline(Module&) {}

}  // namespace mmsparse
