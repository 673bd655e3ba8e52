//! The call graph: which instruction calls which, and where it comes back.

use super::{Index, Program};

/// A view of the edges of calls in the [flow](super::Flow), which alone stores them. A tail call is a jump.
#[derive(Clone, Copy)]
pub struct CallGraph<'a, 'file>(pub(super) &'a Program<'file>);

impl CallGraph<'_, '_> {
    /// Each direct call, with its callee.
    pub fn edges(self) -> impl Iterator<Item = (Index, Index)> {
        self.0.instructions.all.keys().filter_map(move |call| Some((call, self.callee(call)?)))
    }

    /// The instruction that `call` enters, if it is a direct call.
    pub fn callee(self, call: Index) -> Option<Index> {
        self.0.flow.edges[call].target.filter(|_| self.0.instruction(call).is_call_near())
    }

    /// Where a call of either kind comes back. One that ends its function is not expected to.
    pub fn way_back(self, call: Index) -> Option<Index> {
        let site = self.0.flow.edges[call].return_site;
        site.filter(|site| self.0.function_of(*site) == self.0.function_of(call))
    }
}
