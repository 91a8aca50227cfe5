// Compiled once for each instruction set. It must define no weak symbol, and so uses no STL:
// see JK_TARGET in core/portability.h.
#include "kernels.h"

#include "dense_loop.h"
#include "norm_loop.h"
#include "sparse_loop.h"

namespace jk {
inline namespace JK_TARGET {
namespace {

template <class List>
struct DenseTable;

template <class... Rules>
struct DenseTable<RuleList<Rules...>> {
  static constexpr DenseKernel kEntries[] = {step_range<Rules>...};
};

template <class List>
struct SparseTable;

template <class... Rules>
struct SparseTable<RuleList<Rules...>> {
  static constexpr SparseKernel kEntries[] = {step_rows<Rules>...};
};

}  // namespace

extern const Kernels kKernels;
const Kernels kKernels = {DenseTable<DenseRules>::kEntries,
                          sum_squares,
                          SparseTable<SparseRules>::kEntries,
                          sum_bags,
                          sum_segments,
                          sum_row_squares};

}  // namespace JK_TARGET
}  // namespace jk
