#pragma once

#include "offload/pool.h"

namespace jk {

// The buffers that the CPU's offloaded steps and all checkpoints share.
offload::Pool& host_pool();

}  // namespace jk
