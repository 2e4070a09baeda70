#pragma once

namespace mmsparse {

template <class Module>
void bind_voxels(Module&) {}

}  // namespace mmsparse
