// Moves a whole state out of a store or into it, as a checkpoint does.
#pragma once

#include "offload/store.h"

namespace jk::offload {

// Gets the next run of bytes of one array of a leaf. Each array's runs come in order.
using Exchange = std::function<void(size_t leaf, int array, char* memory, int64_t bytes)>;

// `exchange` takes each run out of the memory, or if `writes` puts it there.
void transfer(const Store& store, Handle& handle, const Pool::Lease& pool, bool writes,
              const Exchange& exchange);

}  // namespace jk::offload
