//! Selects each row's experts, and sorts the rows by expert.

use std::ops::Range;

use crate::backend::cpu::CpuBackend;
use crate::backend::cpu::gemm::RowGroup;
use crate::backend::{ExpertShape, ExpertWeighting};

/// One row's use of one expert.
#[derive(Clone, Copy, Default)]
pub struct Route {
    pub expert: usize,
    pub input_weight: f32,
    pub output_weight: f32,
    /// The route's index in [`Routing::sorted_rows`].
    pub sorted_index: usize,
}

/// The routes of all rows of a step.
#[derive(Default)]
pub struct Routing {
    /// `[row][active_count]`, in ascending order of `expert` within a row.
    pub routes: Vec<Route>,
    /// The row of each route, in ascending order of expert and then row.
    pub sorted_rows: Vec<usize>,
    /// For each expert, the end of its range of `sorted_rows`.
    expert_ends: Vec<usize>,
}

/// The routes of consecutive experts.
pub struct Partition {
    /// A range of [`Routing::sorted_rows`].
    pub sorted_indices: Range<usize>,
    /// One per expert that has routes. Rows count from the start of `sorted_indices`.
    pub groups: Vec<RowGroup>,
}

impl Routing {
    /// Routes the rows of `logits`, which is `[row][expert_count]`.
    pub fn route_rows(
        &mut self,
        cpu: &CpuBackend,
        shape: ExpertShape,
        weighting: ExpertWeighting,
        logits: &[f32],
    ) {
        let ExpertShape { expert_count, active_count, .. } = shape;
        self.routes.resize(logits.len() / expert_count * active_count, Route::default());
        let rows = logits.chunks_exact(expert_count).zip(self.routes.chunks_exact_mut(active_count));
        cpu.for_each(rows, |(logits, routes)| {
            select_experts(logits, routes);
            compute_weights(weighting, logits, routes);
        });

        // A counting sort. While the routes are inserted, each end advances from its expert's start.
        self.expert_ends.clear();
        self.expert_ends.resize(expert_count, 0);
        self.routes.iter().for_each(|route| self.expert_ends[route.expert] += 1);
        self.expert_ends.iter_mut().fold(0, |start, count| start + std::mem::replace(count, start));
        self.sorted_rows.resize(self.routes.len(), 0);
        for (row, routes) in self.routes.chunks_exact_mut(active_count).enumerate() {
            for route in routes {
                route.sorted_index = self.expert_ends[route.expert];
                self.sorted_rows[route.sorted_index] = row;
                self.expert_ends[route.expert] += 1;
            }
        }
    }

    /// Divides the experts, in ascending order, into partitions of at most `max_routes` routes or else one expert.
    pub fn list_partitions(&self, max_routes: usize) -> Vec<Partition> {
        let (mut partitions, mut start) = (Vec::<Partition>::new(), 0);
        for (matrix_index, &end) in self.expert_ends.iter().enumerate() {
            if end == start {
                continue;
            }
            if partitions.last().is_none_or(|last| end - last.sorted_indices.start > max_routes) {
                partitions.push(Partition { sorted_indices: start..start, groups: Vec::new() });
            }
            let Partition { sorted_indices, groups } = partitions.last_mut().expect("one was just ensured");
            groups.push(RowGroup { matrix_index, rows: sorted_indices.len()..end - sorted_indices.start });
            (sorted_indices.end, start) = (end, end);
        }
        partitions
    }
}

/// Sets the experts of `routes` to those with the largest `logits`, in ascending order. Of equal logits, the lower
/// index is selected. The experts are distinct even if logits are NaN.
fn select_experts(logits: &[f32], routes: &mut [Route]) {
    // An insertion sort by descending logit, which drops what falls past the end of `routes`.
    for (expert, &logit) in logits.iter().enumerate() {
        let mut rank = expert.min(routes.len());
        while rank > 0 && logit > logits[routes[rank - 1].expert] {
            if rank < routes.len() {
                routes[rank].expert = routes[rank - 1].expert;
            }
            rank -= 1;
        }
        if let Some(route) = routes.get_mut(rank) {
            route.expert = expert;
        }
    }
    routes.sort_unstable_by_key(|route| route.expert);
}

/// Sets the weights of `routes`. The output weights are NaN unless all `logits` are finite.
fn compute_weights(weighting: ExpertWeighting, logits: &[f32], routes: &mut [Route]) {
    let is_finite = logits.iter().fold(true, |is_finite, logit| is_finite & logit.is_finite());
    let max_logit = routes.iter().map(|route| logits[route.expert]).fold(f32::MIN, f32::max);
    let exponentiate = |logit: f32| libm::expf(logit - max_logit);
    let softmax_sum: Option<f32> = match weighting {
        ExpertWeighting::SoftmaxOverSelected => {
            Some(routes.iter().map(|route| exponentiate(logits[route.expert])).sum())
        }
        ExpertWeighting::SoftmaxOverAll => Some(logits.iter().copied().map(exponentiate).sum()),
        ExpertWeighting::SigmoidOnInput => None,
    };
    for route in routes {
        let logit = logits[route.expert];
        (route.input_weight, route.output_weight) = match softmax_sum {
            _ if !is_finite => (1.0, f32::NAN),
            Some(sum) => (1.0, exponentiate(logit) / sum),
            None => (1.0 / (1.0 + libm::expf(-logit)), 1.0),
        };
    }
}
