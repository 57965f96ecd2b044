//! The exact r-robustness of a graph, in O(n · 2^n) time. A node set is represented as a bit mask.

use petgraph::graph::UnGraph;

/// Maximum node count for the exact check, which is coNP-complete. At this size it takes 2 MB and tens of
/// milliseconds.
pub const MAX_CHECKED_NODES: usize = 20;

/// `None` if `graph` has more than [`MAX_CHECKED_NODES`] nodes.
pub fn compute_exact_robustness(graph: &UnGraph<(), ()>) -> Option<usize> {
    let node_count = graph.node_count();
    if node_count > MAX_CHECKED_NODES {
        return None;
    }
    let build_neighbour_mask = |node| graph.neighbors(node).map(|other| 1 << other.index()).sum();
    let neighbour_masks: Vec<usize> = graph.node_indices().map(build_neighbour_mask).collect();

    // The reachability of a set is the maximum, over its members, of the number of neighbours outside the
    // set. The empty set gets `u8::MAX`, so that it never is a minimum.
    let compute_reachability = |set: usize| {
        iter_members(set)
            .map(|node| (neighbour_masks[node] & !set).count_ones() as u8)
            .max()
            .unwrap_or(u8::MAX)
    };
    // After the loop, element `set` is the minimum reachability over all subsets of `set`.
    let mut min_subset_reachability: Vec<u8> = (0..1 << node_count).map(compute_reachability).collect();
    for node in 0..node_count {
        for sets in min_subset_reachability.chunks_exact_mut(2 << node) {
            let (without, with) = sets.split_at_mut(1 << node);
            with.iter_mut().zip(without).for_each(|(min, subset)| *min = (*min).min(*subset));
        }
    }

    // Any two disjoint sets are subsets of some set and of its complement. The complement of mask `i` is
    // `2^n - 1 - i`, so reversing the table pairs them.
    let partitions = min_subset_reachability.iter().zip(min_subset_reachability.iter().rev());
    let partition_robustness = partitions.map(|(inside, outside)| usize::from(*inside.max(outside)));
    Some(partition_robustness.fold(node_count.div_ceil(2), usize::min))
}

fn iter_members(set: usize) -> impl Iterator<Item = usize> {
    std::iter::successors(Some(set), |remaining| Some(remaining & remaining.wrapping_sub(1)))
        .take_while(|&remaining| remaining != 0)
        .map(|remaining| remaining.trailing_zeros() as usize)
}
