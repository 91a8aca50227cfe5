// Compiled once for each instruction set. It must define no weak symbol, and so uses no STL:
// see JK_TARGET in core/portability.h.
#include "cpu/kernels.h"

#include "cpu/kernels/dense_loop.h"
#include "cpu/kernels/norm_loop.h"
#include "cpu/kernels/sparse_loop.h"
#include "cpu/kernels/tape_loop.h"

namespace jk {
inline namespace JK_TARGET {
namespace {

template <class List>
struct DenseKernels;

template <class... Rules>
struct DenseKernels<RuleList<Rules...>> {
  static constexpr DenseKernel kEntries[] = {step_range<Rules>..., step_tape};
};

template <class List>
struct SparseKernels;

template <class... Rules>
struct SparseKernels<RuleList<Rules...>> {
  static constexpr SparseKernel kEntries[] = {step_rows<Rules>...};
};

}  // namespace

extern const Kernels kKernels;
const Kernels kKernels = {DenseKernels<DenseRules>::kEntries,
                          sum_squares,
                          SparseKernels<SparseRules>::kEntries,
                          sum_bags,
                          sum_segments,
                          sum_row_squares,
                          sum_tape};

}  // namespace JK_TARGET
}  // namespace jk
