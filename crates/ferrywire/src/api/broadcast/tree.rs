//! Choosing who feeds whom.

/// Gives each receiver's feeder: an earlier receiver, or `None` for the source.
///
/// Each in turn takes the feeder by which it would finish first, if all links are alike. A path is
/// as slow as its busiest sender, and each hop adds one piece. So equal receivers of a large model
/// form a chain, and those of a small one a tree. `bytes` is best in falling order.
pub(super) fn feeders(
    bytes: &[u64],
    piece_bytes: u64,
    mut can_feed: impl FnMut(usize, usize) -> bool,
) -> Vec<Option<usize>> {
    // The source is node 0, and receiver `n` is node `n + 1`.
    let mut nodes = vec![Node::default()];
    for (receiver, &needed) in bytes.iter().enumerate() {
        let time = |node: &Node| {
            let delay = node.depth.saturating_mul(piece_bytes.min(needed));
            node.busiest_above.max(node.sent.saturating_add(needed)).saturating_add(delay)
        };
        // Among equals the latest wins, which is the likeliest to share the receiver's host.
        let candidates = (0..nodes.len()).rev().filter(|&at| at == 0 || can_feed(at - 1, receiver));
        let feeder = candidates.min_by_key(|&at| time(&nodes[at])).unwrap_or(0);
        nodes[feeder].sent = nodes[feeder].sent.saturating_add(needed);
        nodes.push(Node { feeder, depth: nodes[feeder].depth + 1, ..Node::default() });
        for at in 1..nodes.len() {
            let above = &nodes[nodes[at].feeder];
            nodes[at].busiest_above = above.busiest_above.max(above.sent);
        }
    }
    nodes[1..].iter().map(|node| node.feeder.checked_sub(1)).collect()
}

#[derive(Default)]
struct Node {
    feeder: usize,
    depth: u64,
    sent: u64,
    /// The most that any node on the way here sends.
    busiest_above: u64,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equal_receivers_of_a_large_model_form_a_chain() {
        assert_eq!(feeders(&[256; 4], 1, |_, _| true), [None, Some(0), Some(1), Some(2)]);
    }

    #[test]
    fn a_model_of_one_piece_takes_a_shallow_tree() {
        let tree = feeders(&[1; 64], 1, |_, _| true);
        let depth = |at| std::iter::successors(Some(at), |&at: &usize| tree[at]).count();
        assert!((0..64).map(depth).max() < Some(10));
    }

    #[test]
    fn halves_hang_from_a_whole_and_from_their_like() {
        // One whole, then two left and right halves.
        let can_feed = |feeder, receiver| feeder == 0 || feeder % 2 == receiver % 2;
        let tree = feeders(&[256, 128, 128, 128, 128], 1, can_feed);
        assert_eq!(tree, [None, Some(0), Some(0), Some(1), Some(2)]);
    }

    #[test]
    fn with_no_relay_the_source_feeds_all() {
        assert_eq!(feeders(&[256; 3], 1, |_, _| false), [None; 3]);
    }
}
