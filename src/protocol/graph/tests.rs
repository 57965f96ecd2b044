use super::*;

fn build_graph(shape: Shape, node_count: usize) -> Graph {
    Graph::new(shape, node_count, node_count.div_ceil(2), Seed::new(0))
}

fn build_adjacency_lists(graph: &Graph) -> Vec<Vec<usize>> {
    (0..graph.0.node_count()).map(|node| graph.neighbours(node)).collect()
}

/// Reference implementation: enumerates every assignment of each node to set 0, set 1 or neither, as a
/// base-3 number.
fn compute_reference_robustness(graph: &Graph) -> usize {
    let adjacency_lists = build_adjacency_lists(graph);
    let compute_pair_reachability = |assignment: usize| {
        let get_set = |node: usize| assignment / 3_usize.pow(node as u32) % 3;
        let compute_reachability = |set: usize| {
            let count_outside_neighbours =
                |node: usize| adjacency_lists[node].iter().filter(|&&other| get_set(other) != set).count();
            (0..adjacency_lists.len())
                .filter(|&node| get_set(node) == set)
                .map(count_outside_neighbours)
                .max()
        };
        Some(compute_reachability(0)?.max(compute_reachability(1)?))
    };
    (0..3_usize.pow(adjacency_lists.len() as u32)).filter_map(compute_pair_reachability).min().unwrap()
}

#[test]
fn merg_has_the_published_robustness_and_edges() {
    let graphs = Vec::from_iter((3..=10).map(|node_count| build_graph(Shape::Merg, node_count)));
    assert_eq!(Vec::from_iter(graphs.iter().flat_map(Graph::compute_robustness)), [2, 2, 3, 3, 4, 4, 5, 5]);
    assert_eq!(
        Vec::from_iter(graphs.iter().map(|graph| graph.0.edge_count())),
        [3, 5, 9, 11, 18, 21, 30, 33]
    );
}

#[test]
fn merg_and_complete_graphs_have_maximum_robustness() {
    for shape in [Shape::Merg, Shape::Complete] {
        for node_count in (1..=16).chain([MAX_CHECKED_NODES]) {
            assert_eq!(
                build_graph(shape, node_count).compute_robustness(),
                Some(node_count.div_ceil(2)),
                "{shape} of {node_count}"
            );
        }
        assert_eq!(build_graph(shape, MAX_CHECKED_NODES + 1).compute_robustness(), None);
    }
}

#[test]
fn sparse_shapes_have_expected_edges() {
    let expected: [(Shape, [&[usize]; 5]); 4] = [
        (Shape::Star, [&[1, 2, 3, 4], &[0], &[0], &[0], &[0]]),
        (Shape::Chain, [&[1], &[0, 2], &[1, 3], &[2, 4], &[3]]),
        (Shape::Tree, [&[1, 2], &[0, 3, 4], &[0], &[1], &[1]]),
        (Shape::Layered, [&[2, 3], &[2, 3], &[0, 1, 4], &[0, 1, 4], &[2, 3]]),
    ];
    for (shape, neighbours) in expected {
        assert_eq!(build_adjacency_lists(&build_graph(shape, 5)), neighbours, "{shape}");
    }
}

#[test]
fn every_shape_is_connected_at_any_size() {
    for shape in Shape::ALL {
        for node_count in (1..=12).chain([MAX_CHECKED_NODES + 1, 64, 255, 256]) {
            let Graph(graph) = build_graph(shape, node_count);
            assert_eq!(
                (graph.node_count(), connected_components(&graph)),
                (node_count, 1),
                "{shape} of {node_count}"
            );
        }
    }
}

#[test]
fn robustness_matches_its_definition() {
    let mut observed_robustness = std::collections::BTreeSet::new();
    for case in 0..300 {
        let seed = Seed::new(1).at(case);
        let (node_count, density) = (2 + case % 7, seed.with("density").fraction().sqrt());
        let graph =
            Graph::from_edge_predicate(node_count, |low, high| seed.at(low).at(high).fraction() <= density);
        let expected = compute_reference_robustness(&graph);
        assert_eq!(graph.compute_robustness(), Some(expected), "{:?}", build_adjacency_lists(&graph));
        assert!(expected <= graph.compute_robustness_bound());
        observed_robustness.insert(expected);
    }
    assert_eq!(Vec::from_iter(observed_robustness), [0, 1, 2, 3, 4]);
}

#[test]
fn random_graph_reaches_target_robustness() {
    for (node_count, target_robustness) in [(2, 1), (5, 3), (7, 2), (7, 4), (12, 3)] {
        for seed in 0..10 {
            let robustness = Graph::new(Shape::Random, node_count, target_robustness, Seed::new(seed))
                .compute_robustness();
            assert!(robustness >= Some(target_robustness), "{node_count} nodes, seed {seed}: {robustness:?}");
        }
    }
}

#[test]
fn target_robustness_is_clamped() {
    let sample_robustness = |target_robustness| {
        Graph::new(Shape::Random, 5, target_robustness, Seed::new(0)).compute_robustness()
    };
    assert!(sample_robustness(0) >= Some(1));
    assert_eq!(sample_robustness(usize::MAX), Some(3));
}

#[test]
fn random_graph_is_determined_by_seed() {
    let sample_graph = |seed| Graph::new(Shape::Random, 200, 5, Seed::new(seed));
    assert_eq!(build_adjacency_lists(&sample_graph(1)), build_adjacency_lists(&sample_graph(1)));
    assert_ne!(build_adjacency_lists(&sample_graph(1)), build_adjacency_lists(&sample_graph(2)));
}

#[test]
fn random_graph_has_expected_density() {
    let Graph(graph) = Graph::new(Shape::Random, 200, 5, Seed::new(1));
    // p = 0.0598 of 19,900 pairs is 1,191 edges, with a standard deviation of 33.
    assert!(graph.edge_count().abs_diff(1191) < 130);
}

#[test]
fn shape_round_trips_through_display() {
    for shape in Shape::ALL {
        assert_eq!(shape.to_string().parse(), Ok(shape));
    }
}

#[test]
fn unknown_shape_error_lists_shapes() {
    assert!("ring".parse::<Shape>().unwrap_err().contains("complete, star"));
}
