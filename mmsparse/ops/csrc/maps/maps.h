#pragma once

namespace mmsparse {

template <class Module>
void bind_maps(Module&) {}

}  // namespace mmsparse
