#pragma once

#include "offload/pool.h"

namespace jk {

// The buffers of the CPU's offloaded steps.
offload::Pools& host_pools();

// Saving and loading a checkpoint uses the buffers of the first shard.
inline offload::Pool& host_pool() { return host_pools().of_shard(0); }

}  // namespace jk
