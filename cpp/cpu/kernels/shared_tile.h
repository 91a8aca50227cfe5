// A PreciseTile whose code is compiled once for all rules, and not into each.
#pragma once

#include "core/storage.h"

namespace jk {
inline namespace JK_TARGET {

template <class Team>
class SharedTile : public PreciseTile<Team> {
  using Base = PreciseTile<Team>;

 public:
  JK_INLINE SharedTile(const Leaf& leaf, int64_t index, int count) : Base(leaf, index, count) {}

  // NOLINTBEGIN(bugprone-derived-method-shadowing-base-method): callers know this type.
  [[gnu::noinline]] void read_param(Tile<Team>& p) { Base::read_param(p); }
  [[gnu::noinline]] void read_slot(int slot, Tile<Team>& x) const { Base::read_slot(slot, x); }
  [[gnu::noinline]] void write_scale(int slot, const Tile<Team>& x) { Base::write_scale(slot, x); }
  [[gnu::noinline]] void write_slot(int slot, Tile<Team>& x) const { Base::write_slot(slot, x); }
  [[gnu::noinline]] void apply(Tile<Team>& p, Tile<Team>& update) const { Base::apply(p, update); }
  // NOLINTEND(bugprone-derived-method-shadowing-base-method)
};

}  // namespace JK_TARGET
}  // namespace jk
