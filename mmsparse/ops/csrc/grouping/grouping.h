#pragma once

namespace mmsparse {

template <class Module>
void bind_grouping(Module&) {}

}  // namespace mmsparse
