#pragma once

namespace mmsparse {

template <class Module>
void bind_conv(Module&) {}

}  // namespace mmsparse
