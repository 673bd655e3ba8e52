//! The one solver of data-flow problems.

use cranelift_entity::{EntityRef, SecondaryMap};

/// The least solution of a problem in either direction, with `None` at the nodes that no fact reaches.
///
/// `transfer` is given a node and its fact, and sends facts on to other nodes. `join` merges one that arrives
/// at a node into the one that is there, and must be able to change that only so often. Later `seeds` are
/// visited first.
pub fn solve<Node: EntityRef, Fact: Copy + PartialEq>(
    seeds: impl IntoIterator<Item = (Node, Fact)>,
    transfer: impl FnMut(Node, Fact, &mut dyn FnMut(Node, Fact)),
    join: impl Fn(Node, Fact, Fact) -> Fact,
) -> SecondaryMap<Node, Option<Fact>> {
    let mut solver = Solver::new(false);
    seeds.into_iter().for_each(|(node, fact)| solver.send(node, fact, &join));
    solver.settle(transfer, join);
    solver.facts
}

/// The same for a problem that keeps its own facts: `visit` names the nodes that have to be visited again.
pub fn revisit<Node: EntityRef>(
    nodes: impl IntoIterator<Item = Node>,
    mut visit: impl FnMut(Node, &mut dyn FnMut(Node)),
) {
    let transfer =
        |node, _, send: &mut dyn FnMut(Node, u32)| visit(node, &mut |again| send(again, 1));
    solve(nodes.into_iter().map(|node| (node, 0)), transfer, |_, visits, more| visits + more);
}

/// For a problem whose seeds depend on what earlier ones have led to.
pub struct Solver<Node: EntityRef, Fact: Copy> {
    /// A fact that is put here goes no further until it is [spread](Self::spread_from).
    pub facts: SecondaryMap<Node, Option<Fact>>,
    is_pending: SecondaryMap<Node, bool>,
    pending: Vec<Node>,
    is_depth_first: bool,
}

impl<Node: EntityRef, Fact: Copy + PartialEq> Solver<Node, Fact> {
    /// A node whose fact changes while it waits goes to the front, so that less is derived from facts that
    /// are out of date. That matters to a `transfer` which takes notes on its way.
    pub fn depth_first() -> Self {
        Self::new(true)
    }

    fn new(is_depth_first: bool) -> Self {
        Self {
            facts: SecondaryMap::new(),
            is_pending: SecondaryMap::new(),
            pending: Vec::new(),
            is_depth_first,
        }
    }

    /// Goes on as [`solve`] does, from a node that has a fact. It takes time only for what changes.
    pub fn spread_from(
        &mut self,
        node: Node,
        transfer: impl FnMut(Node, Fact, &mut dyn FnMut(Node, Fact)),
        join: impl Fn(Node, Fact, Fact) -> Fact,
    ) {
        self.schedule(node);
        self.settle(transfer, join);
    }

    fn settle(
        &mut self,
        mut transfer: impl FnMut(Node, Fact, &mut dyn FnMut(Node, Fact)),
        join: impl Fn(Node, Fact, Fact) -> Fact,
    ) {
        while let Some(node) = self.pending.pop() {
            if std::mem::take(&mut self.is_pending[node]) {
                let fact = self.facts[node].expect("a pending node has a fact");
                transfer(node, fact, &mut |to, fact| self.send(to, fact, &join));
            }
        }
    }

    fn send(&mut self, node: Node, fact: Fact, join: impl Fn(Node, Fact, Fact) -> Fact) {
        let joined = Some(self.facts[node].map_or(fact, |known| join(node, known, fact)));
        if std::mem::replace(&mut self.facts[node], joined) != joined {
            self.schedule(node);
        }
    }

    fn schedule(&mut self, node: Node) {
        if !std::mem::replace(&mut self.is_pending[node], true) || self.is_depth_first {
            self.pending.push(node);
        }
    }
}
