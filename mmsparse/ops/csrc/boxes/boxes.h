#pragma once

namespace mmsparse {

template <class Module>
void bind_boxes(Module&) {}

}  // namespace mmsparse
