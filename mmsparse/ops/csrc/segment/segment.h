#pragma once

namespace mmsparse {

template <class Module>
void bind_segment(Module&) {}

}  // namespace mmsparse
