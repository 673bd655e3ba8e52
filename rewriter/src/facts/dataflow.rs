//! The one solver of data-flow problems.

use cranelift_entity::{EntityRef, SecondaryMap};

/// The least solution of a problem in either direction, with `None` at the nodes that no fact reaches.
///
/// `transfer` is given a node and its fact, and sends facts on to other nodes. `join` merges one that arrives
/// at a node into the one that is there, and must be able to change that only so often. Later `seeds` are
/// visited first.
pub fn solve<Node: EntityRef, Fact: Copy + PartialEq>(
    seeds: impl IntoIterator<Item = (Node, Fact)>,
    mut transfer: impl FnMut(Node, Fact, &mut dyn FnMut(Node, Fact)),
    join: impl Fn(Node, Fact, Fact) -> Fact,
) -> SecondaryMap<Node, Option<Fact>> {
    let mut solver =
        Solver { facts: SecondaryMap::new(), is_pending: SecondaryMap::new(), pending: Vec::new() };
    seeds.into_iter().for_each(|(node, fact)| solver.send(node, fact, &join));
    while let Some(node) = solver.pending.pop() {
        solver.is_pending[node] = false;
        let fact = solver.facts[node].expect("a pending node has been sent a fact");
        transfer(node, fact, &mut |to, fact| solver.send(to, fact, &join));
    }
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

struct Solver<Node: EntityRef, Fact: Copy> {
    facts: SecondaryMap<Node, Option<Fact>>,
    is_pending: SecondaryMap<Node, bool>,
    pending: Vec<Node>,
}

impl<Node: EntityRef, Fact: Copy + PartialEq> Solver<Node, Fact> {
    fn send(&mut self, node: Node, fact: Fact, join: impl Fn(Node, Fact, Fact) -> Fact) {
        let joined = Some(self.facts[node].map_or(fact, |known| join(node, known, fact)));
        if std::mem::replace(&mut self.facts[node], joined) != joined
            && !std::mem::replace(&mut self.is_pending[node], true)
        {
            self.pending.push(node);
        }
    }
}
